//! The system call by which both ends map a pool's files. It is a crate of its own, so that the protocol's has
//! neither I/O nor unsafe code.
#![allow(unsafe_code)]
#![warn(missing_docs, unreachable_pub)]

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

/// The size of a transparent huge page.
pub const HUGE_PAGE: u64 = 2 << 20;

/// Maps at a multiple of `HUGE_PAGE` where it can, since huge pages are otherwise mapped as small ones.
/// The mapping is shared, and the caller must unmap it.
pub fn map_aligned(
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
