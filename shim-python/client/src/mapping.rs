//! A mapping of one of the pool's files. It is left out of forks and core dumps.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

const HUGE_PAGE: u64 = 2 << 20;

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

/// Maps at a multiple of `HUGE_PAGE` where it can, since huge pages are otherwise mapped as small ones.
fn map_aligned(
    file: &File,
    offset: u64,
    length: NonZeroUsize,
    access: ProtFlags,
) -> nix::Result<NonNull<c_void>> {
    let (flags, huge) = (MapFlags::MAP_SHARED | MapFlags::MAP_NORESERVE, HUGE_PAGE as usize);
    // SAFETY: an address is only ever a hint, so nothing that exists is replaced; what is unmapped is unused.
    unsafe {
        // Without a hint, hugetlbfs and DAX devices choose their own alignment, which may be larger.
        let start = mmap(None, length, access, flags, file, offset as _)?;
        if start.addr().get().is_multiple_of(huge) {
            return Ok(start);
        }
        munmap(start, length.get())?;
        let padded = length.saturating_add(huge);
        let gap = mmap_anonymous(None, padded, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE)?;
        munmap(gap, padded.get())?;
        mmap(
            NonZeroUsize::new(gap.addr().get().next_multiple_of(huge)),
            length,
            access,
            flags,
            file,
            offset as _,
        )
    }
}
