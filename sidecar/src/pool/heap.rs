//! The system's allocator, which also asks for huge pages for large blocks. A request reaches into the index at
//! random, so at a million chunks it would otherwise spend half its time missing the TLB.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use nix::libc;

use super::mapping::HUGE_PAGE;

const PAGE: usize = 4096;

/// The system allocator, with huge pages for large tables.
pub struct HugeHeap;

fn advise(block: *mut u8, bytes: usize) -> *mut u8 {
    if bytes >= 2 * HUGE_PAGE as usize && !block.is_null() {
        // From the start of its page, since splitting the mapping would keep `realloc` from moving it whole.
        let lead = block.addr() % PAGE;
        // SAFETY: the block lies in these pages, and this advice changes no contents. Failing is harmless.
        unsafe { libc::madvise(block.wrapping_sub(lead).cast(), lead + bytes, libc::MADV_HUGEPAGE) };
    }
    block
}

// SAFETY: each call is passed on to `System` as it is.
unsafe impl GlobalAlloc for HugeHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        advise(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        advise(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        advise(unsafe { System.realloc(block, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
