//! A shared, writable mapping of a whole file.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use kvsidecar_protocol::control::Memory;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};

pub struct Mapping {
    start: NonNull<c_void>,
    bytes: u64,
}

// SAFETY: the memory is tied to no thread, and `&self` reaches it only through atomics and system calls.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &File, bytes: u64) -> io::Result<Self> {
        let length = NonZeroUsize::new(bytes as usize).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start =
            unsafe { mmap(None, length, access, MapFlags::MAP_SHARED | MapFlags::MAP_NORESERVE, file, 0) }?;
        Ok(Self { start, bytes })
    }

    /// The address of a range, which must be within the mapping.
    pub fn address(&self, offset: u64, length: u64) -> *mut u8 {
        assert!(offset.checked_add(length).is_some_and(|end| end <= self.bytes));
        self.start.as_ptr().cast::<u8>().wrapping_add(offset as usize)
    }

    /// Has the kernel clear these pages now, so that no client pays for it, and then drops our page tables.
    pub fn prepare(&self, range: Range<u64>) -> io::Result<()> {
        match self.advise(range.clone(), MmapAdvise::MADV_POPULATE_WRITE) {
            // Before Linux 5.14 the pages are cleared on their first touch instead.
            Err(Errno::EINVAL) => Ok(()),
            result => Ok(result.and_then(|()| self.advise(range, MmapAdvise::MADV_DONTNEED))?),
        }
    }

    fn advise(&self, range: Range<u64>, advice: MmapAdvise) -> nix::Result<()> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        // SAFETY: the range is within the mapping, and no advice given here changes a shared file's contents.
        unsafe {
            madvise(self.start.byte_add(range.start as usize), (range.end - range.start) as usize, advice)
        }
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and is shared only as atomics.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.bytes as usize / 8) }
    }
}

impl Memory for Mapping {
    fn load(&self, word: usize) -> u64 {
        u64::from_le(self.words()[word].load(Ordering::Acquire))
    }

    fn store(&self, word: usize, value: u64) {
        self.words()[word].store(value.to_le(), Ordering::Release);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every borrow of the memory has ended with the borrows of `self`.
        let _ = unsafe { munmap(self.start, self.bytes as usize) };
    }
}
