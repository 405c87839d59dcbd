//! Locks on single bytes of a file. They belong to an open file, so they last while any process has it open or
//! mapped, and they work across PID namespaces.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::permissions::open_shared;

/// How long a sidecar that was just killed may take to let go.
const PREDECESSOR_GRACE: Duration = Duration::from_secs(1);

/// Opens a file, which is made empty if it is missing, and takes the sidecar's lock on byte 0.
pub(super) fn open_locked(path: &Path) -> Result<File> {
    let attempt = || {
        let file = open_shared(path)?;
        match lock(&file, 0) {
            // The last holder may have replaced the file between our opening and locking it.
            Ok(()) => {
                let ours = file.metadata()?.ino();
                Ok(fs::metadata(path).is_ok_and(|now| now.ino() == ours).then_some(file))
            }
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot lock {path:?}")),
        }
    };
    after_predecessor(attempt)?.ok_or_else(|| taken(path))
}

/// Fails if `claim` would find the lock taken.
pub(super) fn check_is_unclaimed(path: &Path) -> Result<()> {
    let is_free = || Ok((!File::open(path).is_ok_and(|file| is_locked(&file, 0, 1))).then_some(()));
    after_predecessor(is_free)?.ok_or_else(|| taken(path))
}

/// Tries until there is a value, or until a sidecar that is exiting has had its time.
pub(super) fn after_predecessor<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let deadline = Instant::now() + PREDECESSOR_GRACE;
    loop {
        match attempt()? {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            outcome => return Ok(outcome),
        }
    }
}

pub(super) fn lock(file: &File, byte: u64) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&write_lock(byte, 1))).map(drop)
}

/// A length of 0 reaches to the last possible byte. In doubt it is locked: taking a living client for dead would
/// be unsafe.
pub(super) fn is_locked(file: &File, start: u64, length: u64) -> bool {
    let mut lock = write_lock(start, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err() || i32::from(lock.l_type) != libc::F_UNLCK
}

fn taken(path: &Path) -> anyhow::Error {
    anyhow!("another sidecar is serving this pool (it has locked {path:?}): stop it, or set --pool")
}

fn write_lock(start: u64, length: u64) -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: start as _, l_len: length as _, l_pid: 0 }
}
