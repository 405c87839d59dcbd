//! The parts, the pages that each one has, and their records in the control segment.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvsidecar_protocol::control::{Geometry, Header, Name, Page, ParentLink, Run, ScopeId};
use kvsidecar_protocol::{Extent, Generation, Key};
use slotmap::SlotMap;

use super::free::{FreePages, Runs};
use super::scrub::Scrub;
use crate::core::host::Control;
use crate::core::ids::{ChunkId, PartId};

pub(crate) struct Part {
    pub runs: Runs,
    pub length: u64,
    /// What its pages are charged to.
    pub scope: ScopeId,
    /// The chunk that names it, and its generation there. A reservation has neither.
    pub chunk: Option<ChunkId>,
    pub generation: Generation,
    pub holds: u32,
}

impl Part {
    pub(crate) fn head(&self) -> Page {
        self.runs[0].start
    }

    pub(crate) fn pages(&self) -> u32 {
        self.runs.iter().map(|run| run.pages).sum()
    }

    pub(crate) fn link(&self) -> ParentLink {
        ParentLink::new(self.head(), self.generation)
    }

    fn is_used(&self) -> bool {
        self.chunk.is_some() || self.holds > 0
    }
}

/// The bytes of `runs` that a part of this length fills.
pub(crate) fn extents(geometry: Geometry, runs: &[Run], mut length: u64) -> Vec<Extent> {
    let extent = |run: &Run| {
        let filled = length.min(geometry.bytes(run.pages));
        length -= filled;
        Extent { offset: geometry.bytes(run.start.0), length: filled }
    };
    runs.iter().map(extent).collect()
}

pub(crate) struct Pages {
    control: Control,
    parts: SlotMap<PartId, Part>,
    free: FreePages,
    /// Pages from here on have no memory behind them yet.
    usable: u32,
    is_first_aside: bool,
    /// Whether a chunk has been evicted for lack of room, as opposed to a quota.
    has_been_full: bool,
    /// The keys that reservations are meant for, if their chunks have several parts, and how many each key has.
    /// A restart forgets them, which for a moment makes the store ask for more room than it needs.
    meant_for: HashMap<PartId, Key>,
    reserved: HashMap<Key, u16>,
    /// `None` for a pool with no bytes.
    scrub: Option<Scrub>,
}

impl Pages {
    /// No page is free until `finish_restoring`.
    pub(crate) fn new(control: Control, usable: u32, expected_parts: usize) -> Self {
        Self {
            parts: SlotMap::with_capacity_and_key(expected_parts),
            free: FreePages::none(control.geometry()),
            usable,
            is_first_aside: false,
            has_been_full: false,
            meant_for: HashMap::new(),
            reserved: HashMap::new(),
            scrub: None,
            control,
        }
    }

    /// For a part that the control segment has already.
    pub(crate) fn restore(&mut self, runs: Runs, length: u64, scope: ScopeId) -> PartId {
        self.parts.insert(Part { runs, length, scope, chunk: None, generation: Generation(0), holds: 0 })
    }

    pub(crate) fn finish_restoring(&mut self) {
        self.parts.retain(|_, part| part.is_used());
        let mut taken = vec![false; self.usable as usize];
        for run in self.parts.values().flat_map(|part| &part.runs) {
            taken[run.start.0 as usize..][..run.pages as usize].fill(true);
        }
        self.free = FreePages::except(self.control.geometry(), &taken);
    }

    /// A pool `is_blank` if nothing has ever been written to it. With `erases_all`, evicted chunks are overwritten too.
    pub(crate) fn start_scrubbing(&mut self, is_blank: bool, erases_all: bool) {
        let committed = self.parts.values().filter(|part| part.chunk.is_some());
        let committed = committed.map(|part| (&part.runs[..], part.length));
        self.scrub = Some(Scrub::new(self.control.clone(), self.usable, committed, is_blank, erases_all));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Part> {
        self.parts.values()
    }

    pub(crate) fn free(&self) -> &FreePages {
        &self.free
    }

    pub(crate) fn usable(&self) -> u32 {
        self.usable
    }

    /// How many pages no part has and none can get.
    pub(crate) fn set_aside(&self) -> u32 {
        self.is_first_aside.into()
    }

    pub(crate) fn has_been_full(&self) -> bool {
        self.has_been_full
    }

    pub(crate) fn note_full(&mut self) {
        self.has_been_full = true;
    }

    pub(crate) fn extents(&self, id: PartId) -> Vec<Extent> {
        extents(self.control.geometry(), &self.parts[id].runs, self.parts[id].length)
    }

    /// How many parts of this chunk are reserved, and not yet committed.
    pub(crate) fn reserved_parts(&self, key: &Key) -> u16 {
        self.reserved.get(key).copied().unwrap_or(0)
    }

    pub(crate) fn grow_to(&mut self, pages: u32) {
        self.free.give(Run { start: Page(self.usable), pages: pages - self.usable });
        self.usable = pages;
        if let Some(scrub) = &mut self.scrub {
            scrub.grow_to(pages);
        }
        self.control.set(Header::UsableBytes, self.control.geometry().bytes(pages));
    }

    /// Keeps parts out of the pool's first page, unless it is in use. Returns whether it does.
    pub(crate) fn set_first_aside(&mut self) -> bool {
        self.is_first_aside = self.free.take_first();
        self.is_first_aside
    }

    /// `key` is that of the chunk that it is meant for, if that has other parts too.
    pub(crate) fn allocate(
        &mut self,
        length: u64,
        contiguous: bool,
        scope: ScopeId,
        key: Option<Key>,
    ) -> Option<PartId> {
        let pages = self.control.geometry().pages_for(length).try_into().ok()?;
        let runs = self.free.take(pages, contiguous)?;
        self.control.set_shape(length, &runs);
        self.control.set_owner(runs[0].start, scope);
        if let Some(scrub) = &mut self.scrub {
            scrub.note_leftovers(&runs, false);
        }
        let id = self.restore(runs, length, scope);
        if let Some(key) = key {
            self.meant_for.insert(id, key);
            let count = self.reserved.entry(key).or_default();
            *count = count.saturating_add(1);
        }
        Some(id)
    }

    pub(crate) fn set_scope(&mut self, id: PartId, scope: ScopeId) {
        self.parts[id].scope = scope;
    }

    /// For a part that the control segment has as committed already.
    pub(crate) fn set_chunk(&mut self, id: PartId, chunk: ChunkId, generation: Generation) {
        let part = &mut self.parts[id];
        assert!(part.chunk.is_none(), "a part is committed once");
        part.chunk = Some(chunk);
        part.generation = generation;
    }

    pub(crate) fn commit(&mut self, id: PartId, chunk: ChunkId, name: &Name) {
        let generation = self.control.next_generation();
        self.control.publish(self.parts[id].head(), name, generation);
        self.set_chunk(id, chunk, generation);
        self.forget_key(id);
        if let Some(scrub) = &mut self.scrub {
            scrub.note_filled(&self.parts[id].runs, self.parts[id].length);
        }
    }

    /// Readers see a miss from now on, but its holders keep its bytes.
    pub(crate) fn withdraw(&mut self, id: PartId, is_erased: bool) {
        self.note_leftovers(id, is_erased);
        self.control.withdraw(self.parts[id].head());
        self.parts[id].chunk = None;
    }

    pub(crate) fn add_hold(&mut self, id: PartId) {
        self.parts[id].holds += 1;
    }

    pub(crate) fn drop_hold(&mut self, id: PartId) {
        let holds = &mut self.parts[id].holds;
        *holds = holds.checked_sub(1).expect("a hold ends once");
    }

    /// Returns the part if its pages are free now.
    pub(crate) fn free_if_unused(&mut self, id: PartId) -> Option<Part> {
        if self.parts[id].is_used() {
            return None;
        }
        self.forget_key(id);
        let part = self.parts.remove(id)?;
        part.runs.iter().for_each(|&run| self.free.give(run));
        Some(part)
    }

    /// For a part whose bytes are about to be nobody's.
    pub(crate) fn note_leftovers(&mut self, id: PartId, is_erased: bool) {
        if let Some(scrub) = &mut self.scrub {
            scrub.note_leftovers(&self.parts[id].runs, is_erased);
        }
    }

    /// Has all bytes overwritten that belong to no chunk of the pool.
    pub(crate) fn erase_leftovers(&mut self) {
        if let Some(scrub) = &mut self.scrub {
            scrub.erase_all();
        }
    }

    /// How many pages have erased bytes.
    pub(crate) fn to_overwrite(&self) -> u32 {
        self.scrub.as_ref().map_or(0, Scrub::erased_pages)
    }

    /// Has `zero` overwrite about this many bytes. Returns false once it has been through the whole pool, which
    /// leaves only the pages that clients hold.
    pub(crate) fn overwrite(&mut self, bytes: u64, zero: impl FnMut(Extent)) -> bool {
        self.scrub.as_mut().is_some_and(|scrub| scrub.step(&self.free, bytes, zero))
    }

    fn forget_key(&mut self, id: PartId) {
        let Some(key) = self.meant_for.remove(&id) else { return };
        if let Entry::Occupied(mut count) = self.reserved.entry(key) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl std::ops::Index<PartId> for Pages {
    type Output = Part;

    fn index(&self, id: PartId) -> &Part {
        &self.parts[id]
    }
}
