//! A shared, writable mapping of a range of a file.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use kvsidecar_mmap::HUGE_PAGE;
use kvsidecar_mmap::map_aligned;
use kvsidecar_protocol::Extent;
use kvsidecar_protocol::control::Memory;
use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// The mapped control file.
pub(crate) type Segment = Arc<Mapping>;

/// Not every C library names it.
const MADV_COLLAPSE: i32 = 25;

pub(crate) struct Mapping {
    start: NonNull<c_void>,
    bytes: u64,
}

// SAFETY: the memory is tied to no thread, and plain access through `&self` is to ranges that the caller has alone.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(file: &File, offset: u64, bytes: u64) -> io::Result<Self> {
        let length = NonZeroUsize::new(bytes as usize).ok_or(io::ErrorKind::InvalidInput)?;
        let start = map_aligned(file, offset, length, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let mapping = Self { start, bytes };
        let _ = mapping.advise(0..bytes, libc::MADV_DONTDUMP);
        Ok(mapping)
    }

    /// Addresses with no memory behind them, to learn what the kernel would say to a mapping of this size.
    pub(crate) fn placeholder(bytes: u64) -> io::Result<Self> {
        let length = NonZeroUsize::new(bytes as usize).ok_or(io::ErrorKind::InvalidInput)?;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        Ok(Self { start: unsafe { mmap_anonymous(None, length, ProtFlags::PROT_READ, flags) }?, bytes })
    }

    /// Whether the kernel knows the request, which came with Linux 6.1.
    pub(crate) fn can_collapse() -> bool {
        Self::placeholder(1).is_ok_and(|mapping| mapping.collapse(0..0))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Gathers `from` and scatters it to `to`, which is as long. Nobody else may be using either.
    pub(crate) fn copy_within(&self, from: &[Extent], to: &[Extent]) {
        let mut bytes = Vec::new();
        for &Extent { offset, length } in from {
            // SAFETY: the range is mapped, and the slice ends before anything is written.
            bytes.extend_from_slice(unsafe {
                std::slice::from_raw_parts(self.address(offset, length), length as usize)
            });
        }
        let mut rest = &bytes[..];
        for &Extent { offset, length } in to {
            let piece = rest.split_off(..length as usize).expect("the lengths agree");
            // SAFETY: the range is mapped and as long as the piece, which is not in it.
            unsafe { self.address(offset, length).copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
        }
    }

    /// Nobody else may be using the range.
    pub(crate) fn zero(&self, Extent { offset, length }: Extent) {
        // SAFETY: the range is mapped, and no reference to it exists.
        unsafe { self.address(offset, length).write_bytes(0, length as usize) };
    }

    /// The address of a range, which must be within the mapping.
    pub(crate) fn address(&self, offset: u64, length: u64) -> *mut u8 {
        assert!(offset.checked_add(length).is_some_and(|end| end <= self.bytes));
        self.start.as_ptr().cast::<u8>().wrapping_add(offset as usize)
    }

    /// Builds our page tables, and has the kernel clear new pages now, so that no copy pays for either.
    pub(crate) fn populate(&self, range: Range<u64>) -> io::Result<()> {
        match self.advise(range, libc::MADV_POPULATE_WRITE) {
            // Before Linux 5.14 both happen on the first touch instead.
            Err(Errno::EINVAL) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Drops our page tables. The file keeps the pages.
    pub(crate) fn depopulate(&self, range: Range<u64>) {
        let _ = self.advise(range, libc::MADV_DONTNEED);
    }

    /// Turns each aligned `HUGE_PAGE` of a tmpfs file that has any memory into one huge page, if it can.
    pub(crate) fn collapse(&self, range: Range<u64>) -> bool {
        // A page that is busy is most often so for just a moment.
        let mut attempts = (0..3).map(|_| self.advise(range.clone(), MADV_COLLAPSE));
        attempts.find(|outcome| *outcome != Err(Errno::EAGAIN)) == Some(Ok(()))
    }

    fn advise(&self, range: Range<u64>, advice: i32) -> nix::Result<()> {
        let length = range.end - range.start;
        // SAFETY: the range is within the mapping, and no advice given here changes a shared file's contents.
        Errno::result(unsafe {
            libc::madvise(self.address(range.start, length).cast(), length as usize, advice)
        })
        .map(drop)
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and words that are shared are reached only here.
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
