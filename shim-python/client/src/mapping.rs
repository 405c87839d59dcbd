//! A mapping of one of the pool's files. It is left out of forks and core dumps.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use kvsidecar_mmap::map_aligned;
use nix::sys::mman::{MmapAdvise, ProtFlags, madvise, munmap};

/// Part of a file, mapped shared.
pub struct Mapping {
    start: NonNull<c_void>,
    bytes: u64,
}

// SAFETY: the memory is tied to no thread, and this type hands out no reference to it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `bytes` of the file from `offset` on.
    pub fn new(file: &File, offset: u64, bytes: u64, writable: bool) -> io::Result<Self> {
        let length = NonZeroUsize::new(bytes as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        let access =
            if writable { ProtFlags::PROT_READ | ProtFlags::PROT_WRITE } else { ProtFlags::PROT_READ };
        let start = map_aligned(file, offset, length, access)?;
        let mapping = Self { start, bytes };
        mapping.advise(0..bytes, MmapAdvise::MADV_DONTFORK)?;
        let _ = mapping.advise(0..bytes, MmapAdvise::MADV_DONTDUMP);
        Ok(mapping)
    }

    pub(crate) fn start(&self) -> usize {
        self.start.as_ptr() as usize
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The address of a range, if the mapping has all of it.
    pub(crate) fn address(&self, offset: u64, length: u64) -> Option<usize> {
        (offset.checked_add(length)? <= self.bytes).then(|| self.start() + offset as usize)
    }

    /// The little-endian word at a byte offset.
    pub(crate) fn load(&self, offset: u64) -> Option<u64> {
        let address = self.address(offset, 8).filter(|_| offset.is_multiple_of(8))?;
        // SAFETY: it is mapped and aligned, and a relaxed load of one word is allowed on read-only memory.
        Some(u64::from_le(unsafe { &*(address as *const AtomicU64) }.load(Ordering::Relaxed)))
    }

    /// Builds the page tables now, so that no copy has to.
    pub(crate) fn populate(&self, range: Range<u64>) -> io::Result<()> {
        self.advise(range, MmapAdvise::MADV_POPULATE_WRITE)
    }

    fn advise(&self, range: Range<u64>, advice: MmapAdvise) -> io::Result<()> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        // SAFETY: the range is within the mapping, and no advice given here changes its contents.
        Ok(unsafe {
            madvise(self.start.byte_add(range.start as usize), (range.end - range.start) as usize, advice)
        }?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whoever uses an address in the mapping keeps the mapping alive.
        let _ = unsafe { munmap(self.start, self.bytes as usize) };
    }
}
