//! Lookups as JSON lines, in files whose names sort by time and whose total size is capped. Only files that
//! are named as ours are counted or removed.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use kvsidecar_protocol::Key;
use nix::unistd::{AccessFlags, access};
use serde::Serialize;
use tracing::warn;

use crate::pool::MODE;

/// The cap is shared by about this many files.
const FILES: u64 = 10;
const WRITE_BYTES: u64 = 1 << 20;

#[derive(Serialize)]
struct Line<'a> {
    timestamp: u64,
    hash_ids: Vec<String>,
    chunk_bytes: Option<u64>,
    model: &'a str,
}

/// Whether files can be made there, once the directory itself is. It changes nothing.
pub(crate) fn check_directory(path: &Path) -> Result<()> {
    let path = std::path::absolute(path)?;
    let nearest = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&path);
    ensure!(nearest.is_dir(), "{nearest:?} is not a directory: set another --reuse-dir");
    access(nearest, AccessFlags::W_OK | AccessFlags::X_OK)
        .with_context(|| format!("cannot write in {nearest:?}: allow that, or set another --reuse-dir"))
}

pub(crate) struct Files {
    directory: PathBuf,
    most_bytes: u64,
    /// Each file's number and size, oldest first. The number is the millisecond when it was made, or later.
    files: VecDeque<(u64, u64)>,
    /// The last of them, while it is being added to.
    current: Option<File>,
    pending: Vec<u8>,
    pending_lines: u64,
    written: u64,
    unwritten: u64,
    failures: u64,
}

impl Files {
    pub(crate) fn open(directory: &Path, most_bytes: u64) -> Result<Self> {
        check_directory(directory)?;
        let listing = make_directory(directory).and_then(|()| fs::read_dir(directory));
        let ours = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let number = name.strip_prefix("lookups-")?.strip_suffix(".jsonl")?.parse().ok()?;
            (name == file_name(number)).then_some((number, entry.metadata().ok()?.len()))
        };
        let listing = listing.with_context(|| format!("cannot use --reuse-dir {directory:?}"))?;
        let mut files: Vec<_> = listing.flatten().filter_map(ours).collect();
        files.sort_unstable();
        Ok(Self {
            directory: directory.to_owned(),
            most_bytes,
            files: files.into(),
            current: None,
            pending: Vec::new(),
            pending_lines: 0,
            written: 0,
            unwritten: 0,
            failures: 0,
        })
    }

    /// The lookups that were written, and those that could not be.
    pub(crate) fn counts(&self) -> (u64, u64) {
        (self.written, self.unwritten)
    }

    pub(crate) fn add(&mut self, time: SystemTime, keys: &[Key], chunk_bytes: Option<u64>, model: &str) {
        let hash_ids = keys.iter().map(|key| hex::encode(key.0)).collect();
        let line = Line { timestamp: milliseconds(time), hash_ids, chunk_bytes, model };
        let line = serde_json::to_vec(&line).expect("a line is plain data");
        if (self.pending.len() + line.len()) as u64 >= WRITE_BYTES.min(self.most_bytes / FILES) {
            self.flush();
        }
        self.pending.extend(line);
        self.pending.push(b'\n');
        self.pending_lines += 1;
    }

    pub(crate) fn flush(&mut self) {
        let lines = std::mem::take(&mut self.pending_lines);
        if lines == 0 {
            return;
        }
        if let Err(error) = self.write() {
            self.unwritten += lines;
            self.failures += 1;
            // Ever more rarely, so that a full disk does not fill the log as well.
            if self.failures.is_power_of_two() {
                warn!(directory = ?self.directory, %error, so_far = self.unwritten, "cannot record lookups");
            }
        } else {
            self.written += lines;
        }
        self.pending.clear();
    }

    /// Later lookups go to a new file, and the earlier files stay.
    pub(crate) fn reset(&mut self) {
        self.flush();
        (self.current, self.written, self.unwritten) = (None, 0, 0);
    }

    fn write(&mut self) -> io::Result<()> {
        let bytes = self.pending.len() as u64;
        if bytes > self.most_bytes {
            return Err(io::Error::other("one lookup takes more than --reuse-dir-size"));
        }
        // Someone may have moved or removed the file, to analyse it.
        let takes_more = self.files.back().is_some_and(|&(number, size)| {
            (size == 0 || size + bytes <= self.most_bytes / FILES) && self.path(number).exists()
        });
        let mut file = match self.current.take().filter(|_| takes_more) {
            Some(file) => file,
            None => self.start_file()?,
        };
        let size = self.files.back().map_or(0, |&(_, size)| size);
        let outcome = self.make_room(bytes).and_then(|()| file.write_all(&self.pending));
        match (&outcome, self.files.back_mut()) {
            (Ok(()), Some((_, size))) => *size += bytes,
            // Half a line would make the whole file unreadable.
            _ => file.set_len(size)?,
        }
        self.current = Some(file);
        outcome
    }

    fn start_file(&mut self) -> io::Result<File> {
        // After every other, even if the clock has been set back.
        let after = self.files.back().map_or(0, |&(number, _)| number.saturating_add(1));
        let number = milliseconds(SystemTime::now()).max(after);
        make_directory(&self.directory)?;
        let file = File::options().append(true).create_new(true).mode(MODE).open(self.path(number))?;
        self.files.push_back((number, 0));
        Ok(file)
    }

    fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        let mut total = bytes + self.files.iter().map(|&(_, size)| size).sum::<u64>();
        while total > self.most_bytes && self.files.len() > 1 {
            let (number, size) = self.files[0];
            match fs::remove_file(self.path(number)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => total -= size,
            }
            self.files.pop_front();
        }
        Ok(())
    }

    fn path(&self, number: u64) -> PathBuf {
        self.directory.join(file_name(number))
    }
}

/// Keys are hashes of prompts, so they are no more public than the pool.
fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o770).create(path)
}

fn file_name(number: u64) -> String {
    format!("lookups-{number:013}.jsonl")
}

fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
