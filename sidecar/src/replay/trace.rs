//! Reads traces, and numbers their chunks.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;
use hashbrown::HashMap;
use kvsidecar_protocol::messages::{Hint, Outlook};
use kvsidecar_protocol::{Key, limits};

use super::row::Row;

const LINE_BYTES: u64 = 16 << 20;

pub(crate) struct Request {
    /// Numbered in the order of their first appearance.
    pub chunks: Vec<u32>,
    pub chunk_bytes: Option<u64>,
    outlook: Option<Outlook>,
    session: Option<u64>,
    time: f64,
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
    /// While reading, the place of each session's latest request.
    last_turns: HashMap<u64, usize>,
    has_turns: bool,
}

impl Trace {
    /// A directory stands for its `.jsonl` and `.jsonl.gz` files, in the order of their names.
    pub(crate) fn load(paths: &[PathBuf]) -> Result<Self> {
        let (mut trace, mut file_ends) = (Self::default(), Vec::new());
        for path in paths {
            for file in files(path).with_context(|| format!("cannot read {path:?}"))? {
                let opened = open(&file).with_context(|| format!("cannot read {file:?}"))?;
                trace.read(opened).with_context(|| format!("bad trace {file:?}"))?;
                file_ends.push(trace.requests.len());
            }
        }
        if trace.has_turns {
            trace.put_in_time_order(&file_ends);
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
                    Row::parse(line)
                        .and_then(|row| self.add(row))
                        .with_context(|| format!("line {number}"))?;
                }
            }
        }
    }

    fn add(&mut self, row: Row) -> Result<()> {
        let Row { ids, chunk_bytes, outlook, session, timestamp, delay } = row;
        let sessions = self.sessions.len() as u64;
        let session = session.map(|id| *self.sessions.entry(id).or_insert(sessions));
        let place = self.requests.len();
        let earlier = session.and_then(|session| self.last_turns.insert(session, place));
        let (mut chunks, mut time) = (Vec::new(), self.requests.last().map_or(0.0, |last| last.time));
        if let (Some(earlier), Some(delay)) = (earlier.map(|place| &self.requests[place]), delay) {
            (time, self.has_turns) = (earlier.time + delay, true);
            // AIPerf gives only the turn's new blocks, and its client sends the conversation before them.
            let is_whole = ids.first().and_then(|id| self.firsts.get(id)) == earlier.chunks.first();
            if !is_whole {
                chunks.clone_from(&earlier.chunks);
            }
        }
        ensure!(
            chunks.len() + ids.len() <= limits::BATCH,
            "the request is past the limit of {} hash_ids",
            limits::BATCH
        );
        for id in ids {
            chunks.push(self.number(chunks.last().copied(), id));
        }
        self.requests.push(Request {
            chunks,
            chunk_bytes,
            outlook,
            session,
            time: timestamp.unwrap_or(time),
        });
        Ok(())
    }

    /// AIPerf writes one session after another, and runs them side by side.
    fn put_in_time_order(&mut self, file_ends: &[usize]) {
        let mut start = 0;
        for &end in file_ends {
            self.requests[start..end].sort_by(|a, b| a.time.total_cmp(&b.time));
            start = end;
        }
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
