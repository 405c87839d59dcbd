//! The file beside the control file that has the tables of erasures and of scopes. Only the sidecar uses it, and
//! it takes memory only where it has been written.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use kvsidecar_protocol::limits;

use super::permissions::open_shared;
use super::sparse;
use crate::core::{Control, ERASURE_BYTES, SCOPE_BYTES, Scopes, Table};

/// The erasures come first, with room for the entry that ends them.
const SCOPES_AT: u64 = ((limits::ERASURES + 64) * ERASURE_BYTES) as u64;
/// Each table has this much from the start, so that a volume which fills up later refuses no usual entry.
const RESERVED_EACH: u64 = 256 * SCOPE_BYTES as u64;
pub(super) const RESERVED_BYTES: u64 = 2 * RESERVED_EACH;

struct Region {
    file: File,
    range: Range<u64>,
}

impl Table for Region {
    fn read(&self) -> io::Result<Vec<u8>> {
        let end = sparse::data_end(&self.file, self.range.clone())?;
        let mut bytes = vec![0; (end - self.range.start) as usize];
        self.file.read_exact_at(&mut bytes, self.range.start)?;
        Ok(bytes)
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.range.start + offset as u64)
    }
}

pub(super) fn load(path: &Path, control: &Control) -> Result<Scopes> {
    let file = open_shared(path)?;
    let region = |range: Range<u64>| -> io::Result<Box<dyn Table>> {
        sparse::reserve(&file, range.start..range.start + RESERVED_EACH)?;
        Ok(Box::new(Region { file: file.try_clone()?, range }))
    };
    let load = || Scopes::load(control, region(SCOPES_AT..u64::MAX)?, region(0..SCOPES_AT)?);
    load().with_context(|| format!("cannot use {path:?}"))
}

/// For a file that an earlier pool may have left.
pub(super) fn empty(path: &Path) -> Result<()> {
    open_shared(path)?.set_len(0).with_context(|| format!("cannot empty {path:?}"))
}
