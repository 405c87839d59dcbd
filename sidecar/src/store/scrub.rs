//! Overwrites erased bytes, a few pages at a time.
//!
//! A chunk's bytes outlast it in free pages, and past the end of a later chunk in its last page. Nothing records
//! whose they were, so a clear condemns all of them. A restart knows only whether any page was condemned.

use kvsidecar_protocol::control::{Header, Memory, Page};
use kvsidecar_protocol::{ClientId, Extent, HoldId};

use super::{Departure, PartId, Store};

/// The most pages that one step looks at.
const SCANNED: usize = 1 << 16;

/// What a page has beside the bytes of a chunk that is in the pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Leftovers {
    None,
    Harmless,
    Condemned,
}

/// It has an entry for each usable page, from `track_leftovers` on.
#[derive(Default)]
pub struct Scrub {
    /// What the pages have that the pool has yet to grow into. `None` until they are tracked.
    beyond: Option<Leftovers>,
    leftovers: Vec<Leftovers>,
    /// For the last page of a committed part, the bytes that the part has there. Otherwise zero.
    filled: Vec<u32>,
    condemned: u32,
    cursor: usize,
}

impl Scrub {
    pub fn condemned_pages(&self) -> u32 {
        self.condemned
    }

    pub fn grow_to(&mut self, pages: usize) {
        let Some(beyond) = self.beyond else { return };
        if beyond == Leftovers::Condemned {
            self.condemned += (pages - self.leftovers.len()) as u32;
        }
        self.leftovers.resize(pages, beyond);
        self.filled.resize(pages, 0);
    }

    fn set(&mut self, page: usize, leftovers: Leftovers) {
        self.condemned -= u32::from(self.leftovers[page] == Leftovers::Condemned);
        self.condemned += u32::from(leftovers == Leftovers::Condemned);
        self.leftovers[page] = leftovers;
    }
}

impl<M: Memory> Store<M> {
    /// A pool `is_blank` if nothing has ever been written to it.
    pub fn track_leftovers(&mut self, is_blank: bool) {
        self.scrub.beyond = Some(if is_blank { Leftovers::None } else { Leftovers::Harmless });
        self.scrub.grow_to(self.usable_pages as usize);
        if self.control.get(Header::Claim) != 0 {
            self.scrub.leftovers[0] = Leftovers::None;
        }
        let committed: Vec<PartId> =
            self.parts.iter().filter(|(_, part)| part.chunk.is_some()).map(|(id, _)| id).collect();
        committed.into_iter().for_each(|part| self.note_filled(part));
        if self.control.get(Header::Scrubbing) != 0 {
            self.condemn_leftovers();
        }
    }

    /// For a reservation that a tier may have written to. If it is not committed, it may have an erased object.
    pub fn condemn_unless_committed(&mut self, client: ClientId, hold: HoldId) {
        let hold = self.clients.get(client).ok().and_then(|client| client.holds.get(&hold));
        if let Some(part) = hold.map(|hold| hold.part).filter(|&part| self.parts[part].chunk.is_none()) {
            self.note_leftovers(part, Some(Departure::Removed));
        }
    }

    pub fn has_condemned_pages(&self) -> bool {
        self.scrub.condemned > 0
    }

    /// Has `zero` overwrite about this many bytes. Returns false once it has been through the whole pool, which
    /// leaves only the pages that clients hold.
    pub fn scrub(&mut self, mut bytes: u64, mut zero: impl FnMut(Extent)) -> bool {
        let geometry = self.geometry();
        let end = (self.scrub.cursor + SCANNED).min(self.usable_pages as usize);
        while self.scrub.cursor < end && bytes > 0 {
            let page = self.scrub.cursor;
            self.scrub.cursor += 1;
            if self.scrub.leftovers[page] != Leftovers::Condemned {
                continue;
            }
            let filled = u64::from(self.scrub.filled[page]);
            if filled > 0 || self.free.has(Page(page as u32)) {
                let length = geometry.page_bytes() - filled;
                zero(Extent { offset: geometry.bytes(page as u32) + filled, length });
                bytes = bytes.saturating_sub(length);
                self.scrub.set(page, Leftovers::None);
            }
        }
        self.note_scrubbing();
        let goes_on = self.scrub.condemned > 0 && self.scrub.cursor < self.usable_pages as usize;
        if !goes_on {
            self.scrub.cursor = 0;
        }
        goes_on
    }

    pub(super) fn condemn_leftovers(&mut self) {
        if self.scrub.beyond == Some(Leftovers::Harmless) {
            self.scrub.beyond = Some(Leftovers::Condemned);
        }
        for page in 0..self.scrub.leftovers.len() {
            if self.scrub.leftovers[page] == Leftovers::Harmless {
                self.scrub.set(page, Leftovers::Condemned);
            }
        }
        self.note_scrubbing();
    }

    /// For a part that has been committed.
    pub(super) fn note_filled(&mut self, id: PartId) {
        if self.scrub.beyond.is_none() {
            return;
        }
        let page_bytes = self.geometry().page_bytes();
        let mut left = self.parts[id].length;
        for page in self.parts[id].runs.iter().flat_map(|run| run.range()) {
            if left < page_bytes {
                self.scrub.filled[page as usize] = left as u32;
            } else {
                self.scrub.set(page as usize, Leftovers::None);
                left -= page_bytes;
            }
        }
    }

    /// Call it before a part is withdrawn, and for a new reservation, which may never be committed.
    pub(super) fn note_leftovers(&mut self, id: PartId, reason: Option<Departure>) {
        if self.scrub.beyond.is_none() {
            return;
        }
        let is_erased = self.expiry.is_some() || reason == Some(Departure::Removed);
        let least = if is_erased { Leftovers::Condemned } else { Leftovers::Harmless };
        for page in self.parts[id].runs.iter().flat_map(|run| run.range()).map(|page| page as usize) {
            self.scrub.set(page, self.scrub.leftovers[page].max(least));
            self.scrub.filled[page] = 0;
        }
        self.note_scrubbing();
    }

    /// Tells a restart whether anything is left to overwrite.
    pub(super) fn note_scrubbing(&self) {
        let Some(beyond) = self.scrub.beyond else { return };
        let will_grow_into_some =
            beyond == Leftovers::Condemned && self.usable_pages < self.geometry().pages();
        self.control.set(Header::Scrubbing, u64::from(self.scrub.condemned > 0 || will_grow_into_some));
    }
}
