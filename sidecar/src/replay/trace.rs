//! Reads traces: one JSON object a line, whose `hash_ids` are a request's chain. Ours and Mooncake's differ only
//! in that their ids are text and numbers, and that ours give each request's `chunk_bytes`. A trace of
//! agents may add `stop` and `session_id`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;
use hashbrown::HashMap;
use kvsidecar_protocol::messages::{Hint, Outlook};
use kvsidecar_protocol::{Key, limits};
use serde::Deserialize;
use serde_json::Value;

const LINE_BYTES: u64 = 16 << 20;

pub(crate) struct Request {
    /// Numbered in the order of their first appearance.
    pub chunks: Vec<u32>,
    pub chunk_bytes: Option<u64>,
    outlook: Option<Outlook>,
    session: Option<u64>,
}

impl Request {
    pub(crate) fn keys(&self) -> Vec<Key> {
        self.chunks.iter().map(key).collect()
    }

    pub(crate) fn hint(&self) -> Option<Hint> {
        let last = self.chunks.last().filter(|_| self.outlook.is_some() || self.session.is_some())?;
        Some(Hint { key: key(last), outlook: self.outlook, session: self.session })
    }
}

fn key(number: &u32) -> Key {
    Key(std::array::from_fn(|byte| number.to_le_bytes()[byte % 4]))
}

#[derive(Default)]
pub(crate) struct Trace {
    pub requests: Vec<Request>,
    /// For each id, the first chunk that had it.
    firsts: HashMap<String, u32>,
    /// By the chunk before, and the first chunk with the same id. A block after another prefix is another chunk.
    numbers: HashMap<(Option<u32>, u32), u32>,
    sessions: HashMap<String, u64>,
}

#[derive(Deserialize)]
struct Line {
    hash_ids: Vec<Value>,
    chunk_bytes: Option<Value>,
    stop: Option<Value>,
    session_id: Option<Value>,
}

impl Trace {
    /// A directory stands for its `.jsonl` and `.jsonl.gz` files, in the order of their names.
    pub(crate) fn load(paths: &[PathBuf]) -> Result<Self> {
        let mut trace = Self::default();
        for path in paths {
            for file in files(path).with_context(|| format!("cannot read {path:?}"))? {
                let opened = open(&file).with_context(|| format!("cannot read {file:?}"))?;
                trace.read(opened).with_context(|| format!("bad trace {file:?}"))?;
            }
        }
        ensure!(trace.distinct_chunks() > 0, "there is no request with a chunk in {paths:?}");
        Ok(trace)
    }

    pub(crate) fn distinct_chunks(&self) -> u64 {
        self.numbers.len() as u64
    }

    pub(crate) fn total_chunks(&self) -> u64 {
        self.requests.iter().map(|request| request.chunks.len() as u64).sum()
    }

    fn read(&mut self, input: impl Read) -> Result<()> {
        let mut input = BufReader::new(DecodeReaderBytes::new(input));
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
        let Line { hash_ids, chunk_bytes, stop, session_id } = serde_json::from_str(line.trim_end())
            .map_err(|error| {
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
            chunks.push(self.number(chunks.last().copied(), id));
        }
        let chunk_bytes =
            chunk_bytes.map(|value| whole_number(&value).context("chunk_bytes is no whole number"));
        let chunk_bytes = chunk_bytes.transpose()?.filter(|&bytes| bytes > 0);
        let outlook =
            stop.as_ref().and_then(Value::as_str).filter(|name| !name.is_empty()).map(Outlook::named);
        let sessions = self.sessions.len() as u64;
        let session = session_id
            .filter(|id| id != "")
            .map(|id| *self.sessions.entry(id.to_string()).or_insert(sessions));
        self.requests.push(Request { chunks, chunk_bytes, outlook, session });
        Ok(())
    }

    fn number(&mut self, parent: Option<u32>, id: String) -> u32 {
        let next = self.numbers.len() as u32;
        let first = *self.firsts.entry(id).or_insert(next);
        // An engine that has a prefix itself looks up only the rest, so a request can begin within a chain.
        if parent.is_none() && first != next {
            return first;
        }
        *self.numbers.entry((parent, first)).or_insert(next)
    }
}

/// pandas writes a column that has gaps as floats.
fn whole_number(value: &Value) -> Option<u64> {
    let float = value.as_f64().filter(|float| *float >= 0.0 && float.fract() == 0.0);
    value.as_u64().or(float.map(|float| float as u64))
}

fn open(path: &Path) -> std::io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

fn files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.to_string_lossy().to_lowercase().trim_end_matches(".gz").ends_with(".jsonl"));
    files.sort();
    Ok(files)
}
