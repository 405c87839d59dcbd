//! Files that are given their full length at once and their memory from the front, as they are needed.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use kvsidecar_protocol::control::Memory;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

use super::mapping::Segment;

const BLOCK: usize = 4096;

/// Puts memory behind a range. Without this, touching it would raise SIGBUS once the filesystem is full.
pub(crate) fn reserve(file: &File, range: Range<u64>) -> io::Result<()> {
    while !range.is_empty() {
        match fallocate(file, FallocateFlags::empty(), range.start as _, (range.end - range.start) as _) {
            Err(Errno::EINTR) => {}
            result => return Ok(result?),
        }
    }
    Ok(())
}

/// How much of a tmpfs file's front has memory, without a walk over its pages. It is 0 for a file with gaps,
/// as a copy may have.
pub(crate) fn reserved_bytes(file: &File) -> io::Result<u64> {
    let metadata = file.metadata()?;
    let allocated = metadata.len().min(metadata.blocks() * 512);
    Ok(if lseek(file, allocated as _, Whence::SeekData) == Err(Errno::ENXIO) { allocated } else { 0 })
}

/// Where the last bytes end that have been written in a range.
pub(crate) fn data_end(file: &File, range: Range<u64>) -> io::Result<u64> {
    let mut end = range.start;
    loop {
        match lseek(file, end as _, Whence::SeekData) {
            Ok(start) if (start as u64) < range.end => end = lseek(file, start, Whence::SeekHole)? as u64,
            Ok(_) | Err(Errno::ENXIO) => return Ok(end.min(range.end)),
            Err(error) => return Err(error.into()),
        }
    }
}

/// A view for reading that leaves alone the blocks of a tmpfs file that were never touched. To load from one
/// would allocate and clear it.
pub(crate) struct Touched {
    segment: Segment,
    blocks: Vec<bool>,
}

impl Touched {
    pub(crate) fn of(file: &File, segment: Segment) -> nix::Result<Self> {
        let (mut blocks, mut end) = (Vec::new(), 0);
        loop {
            let start = match lseek(file, end, Whence::SeekData) {
                Err(Errno::ENXIO) => return Ok(Self { segment, blocks }),
                start => start?,
            };
            end = lseek(file, start, Whence::SeekHole)?;
            blocks.resize(start as usize / BLOCK, false);
            blocks.resize((end as usize).div_ceil(BLOCK), true);
        }
    }

    /// From here on all is zero.
    pub(crate) fn end(&self) -> u64 {
        (self.blocks.len() * BLOCK) as u64
    }
}

impl Memory for Touched {
    fn load(&self, word: usize) -> u64 {
        if self.blocks.get(word * 8 / BLOCK) == Some(&true) { self.segment.load(word) } else { 0 }
    }

    fn store(&self, _: usize, _: u64) {
        unreachable!("a survey only reads");
    }
}
