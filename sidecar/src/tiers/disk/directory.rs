//! The files of a disk tier: `1/ab/abcd….kv` for the key `abcd…`, in either format. No other name is ever removed,
//! but for our own drafts. Every method may wait for the disk, except `leading_run` and `contains`.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use kvsidecar_protocol::Key;
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};
use tracing::info;

use super::catalogue::Catalogue;
use super::transfer;
use crate::core::{Purge, Purged};
use crate::pool::MODE;
use crate::tiers::format::{self, Keyring};
use crate::tiers::object::{Object, parse_key, time};
use crate::tiers::purging::Purging;
use crate::tiers::tier::Arrival;

const FORMAT: &str = "1";
const PROBE: &str = "probe";
const DRAFT: &str = "draft";

pub(crate) struct Directory {
    root: PathBuf,
    /// `None` if nothing in it may be changed.
    cap: Option<u64>,
    /// The directory itself, once it is ours and has been listed.
    lock: Mutex<Option<File>>,
    catalogue: Mutex<Catalogue>,
    /// Of the files that are being written, which count against the cap.
    draft_bytes: AtomicU64,
    drafts: AtomicU64,
}

impl Directory {
    pub(crate) fn new(path: &Path, cap: Option<u64>) -> Self {
        let (draft_bytes, drafts) = Default::default();
        Self {
            root: path.join(FORMAT),
            cap,
            lock: Mutex::default(),
            catalogue: Mutex::default(),
            draft_bytes,
            drafts,
        }
    }

    pub(crate) fn probe(&self) -> io::Result<()> {
        let mut lock = self
            .lock
            .try_lock()
            .map_err(|_| io::Error::other("it is still being listed, or its disk hangs"))?;
        if lock.is_none() {
            *lock = Some(self.take_over().map_err(|error| at(&self.root, error))?);
        }
        // Only a hang counts. A disk that is full or read-only is still worth reading.
        let _ = self.reach_the_disk();
        Ok(())
    }

    pub(crate) fn contains(&self, keys: &[Key]) -> Vec<bool> {
        let catalogue = self.catalogue();
        keys.iter().map(|key| catalogue.has(key)).collect()
    }

    /// Marks the run as used, its head last.
    pub(crate) fn leading_run(&self, keys: &[Key]) -> usize {
        let mut catalogue = self.catalogue();
        let count = keys.iter().take_while(|key| catalogue.has(key)).count();
        keys[..count].iter().rev().for_each(|key| _ = catalogue.touch(key));
        count
    }

    pub(crate) fn header(&self, key: &Key) -> io::Result<Option<Vec<u8>>> {
        self.open(key)?.as_ref().map(transfer::read_header).transpose()
    }

    pub(crate) fn read(&self, object: &mut Object) -> io::Result<Arrival> {
        self.open(&object.key)?.map_or(Ok(Arrival::Absent), |file| transfer::read(file, object))
    }

    pub(crate) fn write(&self, object: &Object) -> io::Result<()> {
        let (bytes, path) = (transfer::file_bytes(object), self.path(&object.key));
        if Some(bytes) > self.cap {
            return Err(io::Error::other(format!(
                "a chunk of {} is larger than its size cap",
                ByteSize(bytes)
            )));
        }
        self.draft_bytes.fetch_add(bytes, Ordering::SeqCst);
        let draft = path.with_extension(format!("{}.{DRAFT}", self.drafts.fetch_add(1, Ordering::Relaxed)));
        let outcome = self
            .make_room()
            .and_then(|()| self.write_draft(&draft, object))
            .and_then(|()| fs::rename(&draft, &path));
        let mut catalogue = self.catalogue();
        self.draft_bytes.fetch_sub(bytes, Ordering::SeqCst);
        outcome.map_err(|error| at(&self.root, error))?;
        catalogue.insert_new(object.key, bytes, object.birth());
        Ok(())
    }

    pub(crate) fn remove(&self, key: &Key) -> io::Result<()> {
        let Some(bytes) = self.catalogue().remove(key) else { return Ok(()) };
        match fs::remove_file(self.path(key)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                self.catalogue().insert(*key, bytes);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// The file's time keeps the order for the next start.
    pub(crate) fn touch(&self, key: &Key) -> bool {
        let is_there = self.catalogue().touch(key);
        if is_there {
            let _ = File::open(self.path(key)).and_then(|file| file.set_modified(SystemTime::now()));
        }
        is_there
    }

    /// It reads a file's header only if it has to, and goes on past a file that it cannot delete.
    pub(crate) fn purge(&self, purge: &Purge, keys: &Keyring, started: Instant) -> io::Result<Purged> {
        let now = time();
        let suspects = self.catalogue().except_births(|birth| purge.spares_birth(birth, now));
        let mut outcome = Ok(());
        let mut purging = Purging::new(purge, keys);
        for key in suspects {
            let is_certain =
                purge.all_before().is_some_and(|moment| self.catalogue().has_from_before(&key, moment));
            let is_covered = is_certain || purging.covers(&key, &self.header_to_purge(&key));
            if is_covered && self.catalogue().has_from_before(&key, started) {
                outcome = outcome.and(self.remove(&key));
            }
        }
        outcome.and(purging.finish().map_err(io::Error::other))
    }

    /// A file that cannot be read counts as damaged.
    fn header_to_purge(&self, key: &Key) -> Vec<u8> {
        let bytes = self.header(key).ok().flatten().unwrap_or_default();
        if format::is_header_of(&bytes, key) {
            self.catalogue().set_birth(key, format::birth_of(&bytes));
        }
        bytes
    }

    /// Reads a block and writes one, both around the page cache.
    fn reach_the_disk(&self) -> io::Result<()> {
        let any = self.catalogue().keys().next().copied();
        any.map(|key| self.header(&key)).transpose()?;
        if self.cap.is_none() {
            return Ok(());
        }
        let path = self.root.join(PROBE);
        let file = transfer::open(&path, OpenOptions::new().write(true).create(true).mode(MODE))?;
        fs::remove_file(&path)?;
        transfer::write_block(file)
    }

    fn catalogue(&self) -> MutexGuard<'_, Catalogue> {
        self.catalogue.lock().unwrap()
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.root.join(format!("{:02x}/{key:?}.kv", key.0[0]))
    }

    fn open(&self, key: &Key) -> io::Result<Option<File>> {
        match transfer::open(&self.path(key), OpenOptions::new().read(true)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.catalogue().remove(key);
                Ok(None)
            }
            opened => opened.map(Some).map_err(|error| at(&self.path(key), error)),
        }
    }

    fn make_room(&self) -> io::Result<()> {
        loop {
            let catalogue = self.catalogue();
            if self.cap.is_none_or(|cap| catalogue.bytes() + self.draft_bytes.load(Ordering::SeqCst) <= cap) {
                return Ok(());
            }
            drop(catalogue);
            if !self.evict()? {
                return Ok(());
            }
        }
    }

    fn evict(&self) -> io::Result<bool> {
        let oldest = self.catalogue().keys().next().copied();
        oldest.map_or(Ok(false), |key| self.remove(&key).map(|()| true))
    }

    /// A filesystem that fills up before the cap is reached is made room in too.
    fn write_draft(&self, draft: &Path, object: &Object) -> io::Result<()> {
        loop {
            let written = make_directory(draft.parent().expect("it is in a shard"))
                .and_then(|()| {
                    transfer::open(draft, OpenOptions::new().write(true).create_new(true).mode(MODE))
                })
                .and_then(|file| transfer::write(file, object));
            let Err(error) = written else { return Ok(()) };
            let _ = fs::remove_file(draft);
            if !matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) || !self.evict()? {
                return Err(error);
            }
        }
    }

    fn take_over(&self) -> io::Result<File> {
        if self.cap.is_some() {
            make_directory(&self.root)?;
        }
        let lock = File::open(&self.root)?;
        let locked = if self.cap.is_some() { lock.try_lock() } else { lock.try_lock_shared() };
        locked.map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another sidecar is using it"),
            TryLockError::Error(error) => error,
        })?;
        let mut found = Vec::new();
        for shard in
            (0..=u8::MAX).filter_map(|shard| fs::read_dir(self.root.join(format!("{shard:02x}"))).ok())
        {
            for entry in shard {
                let path = entry?.path();
                let key = path.file_stem().and_then(|stem| parse_key(stem.as_encoded_bytes()));
                if let Some(key) = key.filter(|key| self.path(key) == path) {
                    let metadata = fs::metadata(&path)?;
                    found.push((metadata.modified()?, key, metadata.len()));
                } else if self.cap.is_some() && path.extension().is_some_and(|extension| extension == DRAFT) {
                    let _ = fs::remove_file(&path);
                }
            }
        }
        found.sort_unstable();
        let mut catalogue = Catalogue::default();
        found.iter().for_each(|&(_, key, bytes)| catalogue.insert(key, bytes));
        info!(directory = ?self.root, chunks = found.len(), bytes = catalogue.bytes(), "listed a disk tier");
        *self.catalogue() = catalogue;
        // A directory that cannot be written is still worth reading.
        let _ = self.make_room();
        Ok(lock)
    }
}

pub(crate) fn diagnose(path: &Path, cap: Option<u64>) -> Result<Vec<String>> {
    let root = path.join(FORMAT);
    let Some(cap) = cap else {
        fs::read_dir(&root).with_context(|| format!("cannot read {root:?}"))?;
        return Ok(Vec::new());
    };
    let nearest = root.ancestors().find(|path| path.exists()).unwrap_or(path);
    anyhow::ensure!(nearest.is_dir(), "{nearest:?} is not a directory");
    access(nearest, AccessFlags::W_OK | AccessFlags::X_OK).with_context(|| {
        format!("cannot write in {nearest:?}: mount a volume there that this user may write")
    })?;
    let (filesystem, mut advice) = (statvfs(nearest)?, Vec::new());
    let total = filesystem.blocks() * filesystem.fragment_size();
    if total > 0 && total < cap {
        let (total, cap) = (ByteSize(total), ByteSize(cap));
        advice.push(format!("its filesystem has {total} in all, less than the cap of {cap}: lower ?size"));
    }
    if File::open(&root).is_ok_and(|directory| directory.try_lock_shared().is_err()) {
        advice.push("a sidecar is using it now, and a second would wait: give each its own directory".into());
    }
    Ok(advice)
}

pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    if path.is_dir() { Ok(()) } else { DirBuilder::new().recursive(true).mode(0o770).create(path) }
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
