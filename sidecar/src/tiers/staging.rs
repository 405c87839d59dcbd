//! One tier's memory for the objects that are compressed or encrypted on their way out. It is bounded, it is used
//! again so that its pages stay warm, and it is a file, so that Mooncake's helper can map it too.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use tokio::sync::Notify;

/// Direct I/O needs it.
const ALIGNMENT: usize = 4096;

pub(crate) struct Staging {
    file: File,
    start: NonNull<c_void>,
    size: usize,
    /// Only a request that is larger by itself goes past this.
    limit: usize,
    /// The start and the end of each range that is in use.
    used: Mutex<BTreeMap<usize, usize>>,
    /// Requests are served in order, so that small ones cannot starve a large one.
    line: tokio::sync::Mutex<()>,
    freed: Notify,
}

// SAFETY: the memory is tied to no thread, and only a `Staged` reaches it.
unsafe impl Send for Staging {}
// SAFETY: as above.
unsafe impl Sync for Staging {}

impl Staging {
    /// No request may be for more than `largest` bytes. A page takes memory only once it has been used.
    pub(crate) fn new(limit: u64, largest: u64) -> io::Result<Arc<Self>> {
        // Child processes inherit it.
        let file = File::from(memfd_create("kvsidecar-staging", MFdFlags::empty())?);
        let size = (limit.max(largest) as usize).next_multiple_of(ALIGNMENT);
        file.set_len(size as u64)?;
        let length = NonZeroUsize::new(size).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0) }?;
        let (used, line, freed) = Default::default();
        Ok(Arc::new(Self { file, start, size, limit: limit as usize, used, line, freed }))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// Call it once no more helpers will start, so that a reload does not inherit it too.
    pub(crate) fn close_on_exec(&self) {
        let _ = fcntl(&self.file, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// Waits for room for all of them at once. No length may be 0.
    pub(crate) async fn take(self: &Arc<Self>, lengths: &[usize]) -> Vec<Staged> {
        let _turn = self.line.lock().await;
        loop {
            if let Some(taken) = self.try_take(lengths) {
                return taken;
            }
            self.freed.notified().await;
        }
    }

    fn try_take(self: &Arc<Self>, lengths: &[usize]) -> Option<Vec<Staged>> {
        let total: usize = lengths.iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        assert!(total <= self.size && !lengths.contains(&0), "a request fits the file");
        let mut used = self.used.lock().unwrap();
        let mut offset = 0;
        for (&start, &end) in used.iter() {
            if start - offset >= total {
                break;
            }
            offset = end;
        }
        if offset + total > self.limit.max(total) {
            return None;
        }
        let mut taken = Vec::new();
        for &length in lengths {
            let end = offset + length.next_multiple_of(ALIGNMENT);
            used.insert(offset, end);
            taken.push(Staged { staging: self.clone(), offset, length });
            offset = end;
        }
        Some(taken)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: every `Staged` has gone, since each holds this.
        let _ = unsafe { munmap(self.start, self.size) };
    }
}

/// A range that is this value's alone. Whatever reads or writes it, in any process, must keep it alive.
pub(crate) struct Staged {
    staging: Arc<Staging>,
    offset: usize,
    length: usize,
}

impl Staged {
    pub(crate) fn staging(&self) -> &Staging {
        &self.staging
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped, and no other `Staged` overlaps it.
        unsafe { std::slice::from_raw_parts(self.address(), self.length) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.length) }
    }

    /// Gives the rest back.
    pub(crate) fn truncate(&mut self, length: usize) {
        assert!((1..=self.length).contains(&length), "a range only shrinks, and is never empty");
        self.length = length;
        self.staging
            .used
            .lock()
            .unwrap()
            .insert(self.offset, self.offset + length.next_multiple_of(ALIGNMENT));
        self.staging.freed.notify_one();
    }

    fn address(&self) -> *mut u8 {
        self.staging.start.as_ptr().cast::<u8>().wrapping_add(self.offset)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.staging.used.lock().unwrap().remove(&self.offset);
        self.staging.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn ranges_stay_within_the_limit_but_for_a_larger_request_that_is_alone() {
        let staging = Staging::new(4 * 4096, 8 * 4096).unwrap();
        let take = |lengths: &[usize]| staging.take(lengths).now_or_never();
        let mut first = take(&[3 * 4096, 1]).unwrap();
        assert!(take(&[1]).is_none());
        first[0].truncate(4096);
        assert!(take(&[2 * 4096 + 1]).is_none());
        assert_eq!(take(&[2 * 4096]).unwrap()[0].offset(), 4096);
        assert!(take(&[8 * 4096]).is_none());
        drop(first);
        assert!(take(&[8 * 4096]).is_some());
    }
}
