//! The file beside the control file that says what is kept. It exists once something has been.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tracing::warn;

use super::files::Files;
use super::permissions::open_shared;
use crate::core::KeptRecord;

pub(super) fn read(files: &Files) -> KeptRecord {
    let path = path(files);
    let damaged = || io::Error::other("it is damaged, or of a later release");
    match fs::read(&path).and_then(|bytes| KeptRecord::decode(&bytes).ok_or_else(damaged)) {
        Ok(record) => return record,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => warn!(?path, %error, "nothing is kept but what the tiers name"),
    }
    KeptRecord::default()
}

/// A crash leaves the old record or the new one.
pub(super) fn write(files: &Files, record: &[u8]) -> io::Result<()> {
    let draft = files.control.with_extension("kept-draft");
    remove_file(&draft)?;
    open_shared(&draft).map_err(io::Error::other)?.write_all(record)?;
    fs::rename(draft, path(files))
}

/// For a file that an earlier pool may have left.
pub(super) fn remove(files: &Files) -> io::Result<()> {
    remove_file(&path(files))
}

fn path(files: &Files) -> PathBuf {
    files.control.with_extension("kept")
}

fn remove_file(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
