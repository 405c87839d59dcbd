//! Reads traces: one JSON object a line, whose `hash_ids` are a request's chain. Ours and Mooncake's differ only
//! in that their ids are text and numbers, and that ours give each request's `chunk_bytes`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hashbrown::HashMap;
use kvsidecar_protocol::{Key, limits};
use serde::Deserialize;
use serde_json::Value;

const LINE_BYTES: u64 = 16 << 20;

pub struct Request {
    /// Numbered in the order of their first appearance.
    pub chunks: Vec<u32>,
    pub chunk_bytes: Option<u64>,
}

impl Request {
    pub fn keys(&self) -> Vec<Key> {
        let key = |number: &u32| Key(std::array::from_fn(|byte| number.to_le_bytes()[byte % 4]));
        self.chunks.iter().map(key).collect()
    }
}

#[derive(Default)]
pub struct Trace {
    pub requests: Vec<Request>,
    numbers: HashMap<String, u32>,
}

#[derive(Deserialize)]
struct Line {
    hash_ids: Vec<Value>,
    chunk_bytes: Option<u64>,
}

impl Trace {
    /// A directory stands for its `.jsonl` files, in the order of their names.
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let mut trace = Self::default();
        for path in paths {
            for file in files(path).with_context(|| format!("cannot read {path:?}"))? {
                let opened = File::open(&file).with_context(|| format!("cannot read {file:?}"))?;
                trace.read(BufReader::new(opened)).with_context(|| format!("bad trace {file:?}"))?;
            }
        }
        ensure!(trace.distinct_chunks() > 0, "there is no request with a chunk in {paths:?}");
        Ok(trace)
    }

    pub fn distinct_chunks(&self) -> u64 {
        self.numbers.len() as u64
    }

    pub fn total_chunks(&self) -> u64 {
        self.requests.iter().map(|request| request.chunks.len() as u64).sum()
    }

    fn read(&mut self, mut input: impl BufRead) -> Result<()> {
        match input.fill_buf()? {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("it is UTF-16: save it as UTF-8"),
            [0x1f, 0x8b, ..] => bail!("it is compressed: unpack it with gunzip"),
            _ => {}
        }
        let (mut bytes, mut number) = (Vec::new(), 0);
        loop {
            bytes.clear();
            let length = (&mut input).take(LINE_BYTES + 1).read_until(b'\n', &mut bytes)?;
            if length == 0 {
                return Ok(());
            }
            ensure!(
                length as u64 <= LINE_BYTES,
                "line {} is past the limit of {LINE_BYTES} bytes",
                number + 1
            );
            // A lone CR ends a line too. No JSON string has one.
            for line in String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).split('\r') {
                number += 1;
                // Files that were joined with cat have a BOM on any line.
                let line = line.trim_start_matches('\u{feff}');
                if !line.trim().is_empty() {
                    self.add(line).with_context(|| format!("line {number}"))?;
                }
            }
        }
    }

    fn add(&mut self, line: &str) -> Result<()> {
        ensure!(
            line.trim_start().starts_with('{'),
            "a request is one JSON object, such as {{\"hash_ids\": [0, 1]}}"
        );
        let Line { hash_ids, chunk_bytes } = serde_json::from_str(line.trim_end()).map_err(|error| {
            let (message, column) = (error.to_string(), error.column());
            anyhow!(
                "{} at column {column}",
                message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause)
            )
        })?;
        ensure!(hash_ids.len() <= limits::BATCH, "hash_ids is past the limit of {} items", limits::BATCH);
        let mut chunks = Vec::with_capacity(hash_ids.len());
        for (index, id) in hash_ids.into_iter().enumerate() {
            let id = match id {
                Value::String(text) => text,
                Value::Number(number) if !number.is_f64() => number.to_string(),
                _ => bail!("item {} of hash_ids is neither a 64-bit integer nor a string", index + 1),
            };
            let next = self.numbers.len() as u32;
            chunks.push(*self.numbers.entry(id).or_insert(next));
        }
        self.requests.push(Request { chunks, chunk_bytes: chunk_bytes.filter(|&bytes| bytes > 0) });
        Ok(())
    }
}

fn files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl")));
    files.sort();
    Ok(files)
}
