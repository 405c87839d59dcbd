//! A mapping of one of Maru's regions. Other processes may change it at any time, so its bytes are only ever
//! copied, and whoever uses a copy checks it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::ptr::{NonNull, copy_nonoverlapping};
use std::sync::atomic::AtomicU64;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

pub(super) struct Region {
    start: NonNull<c_void>,
    bytes: u64,
    /// Unless it is a device: the file, and our offset in it.
    file: Option<(File, u64)>,
}

// SAFETY: the memory is tied to no thread, and no reference to it is made but to atomics.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub(super) fn map(path: &Path, offset: u64, bytes: u64, is_writable: bool) -> io::Result<Self> {
        let file = File::options().read(true).write(is_writable).open(path)?;
        let metadata = file.metadata()?;
        let is_device = metadata.file_type().is_char_device();
        if !is_device && metadata.len() < offset.saturating_add(bytes) {
            return Err(io::Error::other("the file is shorter than the region"));
        }
        let length = NonZeroUsize::new(bytes as usize).ok_or(io::ErrorKind::InvalidInput)?;
        let access =
            if is_writable { ProtFlags::PROT_READ | ProtFlags::PROT_WRITE } else { ProtFlags::PROT_READ };
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, offset as i64) }?;
        Ok(Self { start, bytes, file: (!is_device).then_some((file, offset)) })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn read(&self, offset: u64, target: &mut [u8]) -> io::Result<()> {
        // SAFETY: the range is mapped, and no slice lies in the mapping.
        unsafe {
            copy_nonoverlapping(self.address(offset, target.len())?, target.as_mut_ptr(), target.len())
        };
        Ok(())
    }

    /// The mapping must be writable, and the range reserved.
    pub(super) fn write(&self, offset: u64, source: &[u8]) -> io::Result<()> {
        // SAFETY: the range is mapped, and no slice lies in the mapping.
        unsafe { copy_nonoverlapping(source.as_ptr(), self.address(offset, source.len())?, source.len()) };
        Ok(())
    }

    /// Maru's files are sparse, so a write to a full filesystem would otherwise be a SIGBUS.
    pub(super) fn reserve(&self, offset: u64, bytes: u64) -> io::Result<()> {
        let Some((file, start)) = &self.file else { return Ok(()) };
        match fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, (start + offset) as i64, bytes as i64) {
            Err(Errno::EOPNOTSUPP) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// One of the first words. The mapping must be writable.
    pub(super) fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < 512);
        // SAFETY: at least one aligned page is mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().cast::<u64>().add(index)) }
    }

    fn address(&self, offset: u64, bytes: usize) -> io::Result<*mut u8> {
        if offset.saturating_add(bytes as u64) > self.bytes {
            return Err(io::Error::other("a range is outside its region"));
        }
        Ok(self.start.as_ptr().cast::<u8>().wrapping_add(offset as usize))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: every borrow of the memory has ended with the borrows of `self`.
        let _ = unsafe { munmap(self.start, self.bytes as usize) };
    }
}
