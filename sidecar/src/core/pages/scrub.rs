//! Overwrites erased bytes, a few pages at a time.
//!
//! A chunk's bytes outlast it in free pages, and past the end of a later chunk in its last page. Nothing records
//! whose they were, so a clear erases all of them. A restart knows only whether any page was left to overwrite.

use kvsidecar_protocol::Extent;
use kvsidecar_protocol::control::{Header, Page, Run};

use super::free::FreePages;
use crate::core::host::Control;

/// The most pages that one step looks at.
const SCANNED: usize = 1 << 16;

/// What a page has beside the bytes of a chunk that is in the pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Leftovers {
    None,
    Harmless,
    Erased,
}

pub(crate) struct Scrub {
    control: Control,
    erases_all: bool,
    /// For each usable page, and for all that the pool has yet to grow into.
    leftovers: Vec<Leftovers>,
    beyond: Leftovers,
    /// For the last page of a committed part, the bytes that the part has there. Otherwise zero.
    filled: Vec<u32>,
    erased: u32,
    cursor: usize,
}

impl Scrub {
    /// `committed` has each committed part's runs and length.
    pub(crate) fn new<'a>(
        control: Control,
        pages: u32,
        committed: impl Iterator<Item = (&'a [Run], u64)>,
        is_blank: bool,
        erases_all: bool,
    ) -> Self {
        let beyond = if is_blank { Leftovers::None } else { Leftovers::Harmless };
        let leftovers = vec![beyond; pages as usize];
        let filled = vec![0; pages as usize];
        let mut scrub = Self { control, erases_all, leftovers, beyond, filled, erased: 0, cursor: 0 };
        if scrub.control.get(Header::Claim) != 0 {
            scrub.leftovers[0] = Leftovers::None;
        }
        committed.for_each(|(runs, length)| scrub.fill(runs, length));
        if erases_all || scrub.control.get(Header::Scrubbing) != 0 {
            scrub.erase_all();
        }
        scrub
    }

    pub(crate) fn erased_pages(&self) -> u32 {
        self.erased
    }

    pub(crate) fn grow_to(&mut self, pages: u32) {
        if self.beyond == Leftovers::Erased {
            self.erased += pages - self.leftovers.len() as u32;
        }
        self.leftovers.resize(pages as usize, self.beyond);
        self.filled.resize(pages as usize, 0);
        self.record();
    }

    pub(crate) fn erase_all(&mut self) {
        if self.beyond == Leftovers::Harmless {
            self.beyond = Leftovers::Erased;
        }
        for leftovers in self.leftovers.iter_mut().filter(|leftovers| **leftovers == Leftovers::Harmless) {
            *leftovers = Leftovers::Erased;
            self.erased += 1;
        }
        self.record();
    }

    /// For a part that has been committed.
    pub(crate) fn note_filled(&mut self, runs: &[Run], length: u64) {
        self.fill(runs, length);
        self.record();
    }

    /// Call it before a part is withdrawn, and for a new reservation, which may never be committed.
    pub(crate) fn note_leftovers(&mut self, runs: &[Run], is_erased: bool) {
        let least = if is_erased || self.erases_all { Leftovers::Erased } else { Leftovers::Harmless };
        for page in runs.iter().flat_map(|run| run.range()).map(|page| page as usize) {
            self.set(page, self.leftovers[page].max(least));
            self.filled[page] = 0;
        }
        self.record();
    }

    /// Returns whether this pass over the pool goes on.
    pub(crate) fn step(&mut self, free: &FreePages, mut bytes: u64, mut zero: impl FnMut(Extent)) -> bool {
        let geometry = self.control.geometry();
        let end = self.leftovers.len().min(self.cursor + SCANNED);
        while self.cursor < end && bytes > 0 {
            let page = self.cursor;
            self.cursor += 1;
            let filled = u64::from(self.filled[page]);
            if self.leftovers[page] == Leftovers::Erased && (filled > 0 || free.has(Page(page as u32))) {
                let length = geometry.page_bytes() - filled;
                zero(Extent { offset: geometry.bytes(page as u32) + filled, length });
                bytes = bytes.saturating_sub(length);
                self.set(page, Leftovers::None);
            }
        }
        self.record();
        let goes_on = self.erased > 0 && self.cursor < self.leftovers.len();
        if !goes_on {
            self.cursor = 0;
        }
        goes_on
    }

    fn fill(&mut self, runs: &[Run], mut length: u64) {
        let page_bytes = self.control.geometry().page_bytes();
        for page in runs.iter().flat_map(|run| run.range()) {
            if length < page_bytes {
                self.filled[page as usize] = length as u32;
            } else {
                self.set(page as usize, Leftovers::None);
                length -= page_bytes;
            }
        }
    }

    fn set(&mut self, page: usize, leftovers: Leftovers) {
        self.erased -= u32::from(self.leftovers[page] == Leftovers::Erased);
        self.erased += u32::from(leftovers == Leftovers::Erased);
        self.leftovers[page] = leftovers;
    }

    /// Tells a restart whether anything is left to overwrite.
    fn record(&self) {
        let will_grow = self.leftovers.len() < self.control.geometry().pages() as usize;
        let has_work = self.erased > 0 || will_grow && self.beyond == Leftovers::Erased;
        self.control.set(Header::Scrubbing, has_work.into());
    }
}
