//! A disk tier's notes: one file each in `notes/`, named after a hash of the note's name.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::directory::make_directory;
use crate::pool::MODE;

pub(super) fn read(root: &Path, name: &str) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path(root, name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some),
    }
}

pub(super) fn write(root: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let path = path(root, name);
    let draft = path.with_extension("draft");
    make_directory(path.parent().expect("it is in a directory"))?;
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(MODE).open(&draft)?;
    file.write_all(bytes)?;
    // Unlike a chunk, a note that a power cut tears cannot be computed again.
    file.sync_all()?;
    fs::rename(draft, path)
}

fn path(root: &Path, name: &str) -> PathBuf {
    root.join("notes").join(hex::encode(&Sha256::digest(name)[..16]))
}
