//! Who owns each page of the pool: a state machine with no I/O, which is told the time.
//!
//! Every change that a restart must know of is written to the control segment before the method returns, in
//! an order that is safe to stop at any point. A page is free, set aside, or belongs to one part. A part lives while a
//! chunk names it or a client holds it, and no timer ever ends a hold.

mod admission;
mod anchors;
pub mod audit;
mod clears;
mod clients;
mod evict;
mod eviction;
mod expected;
mod hints;
mod holds;
mod index;
mod lifetime;
mod namespaces;
mod outline;
mod pages;
mod pins;
mod query;
mod read;
mod rekey;
mod relayout;
mod restore;
mod room;
mod scrub;
mod shards;
mod stops;
mod survey;
mod tenants;
#[cfg(test)]
pub mod tests;
mod tiering;
mod write;

use std::collections::VecDeque;

use hashbrown::HashMap;
use kvsidecar_protocol::control::{
    Control, Geometry, Header, Memory, Name, NamespaceSlot, Page, ParentLink, Run,
};
use kvsidecar_protocol::messages::Statistics;
use kvsidecar_protocol::{Extent, Generation, Key, Timestamp};
use slotmap::SlotMap;

use self::anchors::Anchors;
pub use self::clears::Clearing;
use self::clients::Clients;
use self::eviction::Learner;
use self::expected::Expected;
use self::index::{ChunkId, Index, Tick};
use self::namespaces::Namespaces;
pub use self::outline::{Inheritance, Outline, OutlineDraft};
use self::pages::{FreePages, Runs};
use self::pins::Pins;
pub use self::pins::{Pin, PinOwner};
pub use self::query::{Place, Query};
pub use self::survey::Survey;
pub use self::tiering::{Guarded, Lent, TierSet};

slotmap::new_key_type! {
    pub struct PartId;
}

struct Part {
    runs: Runs,
    length: u64,
    /// What its pages are charged to.
    namespace: NamespaceSlot,
    /// The chunk that names it, and its generation there. A reservation has neither.
    chunk: Option<ChunkId>,
    generation: Generation,
    holds: u32,
}

impl Part {
    fn head(&self) -> Page {
        self.runs[0].start
    }

    fn pages(&self) -> u32 {
        self.runs.iter().map(|run| run.pages).sum()
    }
}

/// The bytes of `runs` that a part of this length fills.
fn extents(geometry: Geometry, runs: &[Run], mut length: u64) -> Vec<Extent> {
    let extent = |run: &Run| {
        let filled = length.min(geometry.bytes(run.pages));
        length -= filled;
        Extent { offset: geometry.bytes(run.start.0), length: filled }
    };
    runs.iter().map(extent).collect()
}

/// Why a chunk left the pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    Evicted,
    /// By `remove` or `clear`.
    Removed,
    Expired,
}

pub struct Store<M> {
    control: Control<M>,
    /// Pages from here on have no memory behind them yet.
    usable_pages: u32,
    free: FreePages,
    is_first_page_aside: bool,
    /// Whether a chunk has been evicted for lack of room, as opposed to a quota.
    has_been_full: bool,
    parts: SlotMap<PartId, Part>,
    index: Index,
    anchors: Anchors,
    clients: Clients,
    namespaces: Namespaces,
    /// In pages, by tenant.
    quotas: HashMap<String, u32>,
    /// `None` if chunks have no age limit.
    expiry: Option<lifetime::Expiry>,
    clears: VecDeque<Clearing>,
    scrub: scrub::Scrub,
    pins: Pins,
    cuts: write::Cuts,
    underway: room::Underway,
    expected: Expected,
    /// `None` under LRU.
    learner: Option<Learner>,
    /// The tiers that each new chunk is owed to.
    tiers: TierSet,
    /// Kept from the first `take_departures` on.
    departures: Option<Vec<(Key, Departure)>>,
    now: Tick,
    /// What the clock said last, and what it said first.
    time: Timestamp,
    started_at: Timestamp,
    /// Among the chunks that clients have stored.
    newest_birth: Timestamp,
    /// Only the running totals in here are kept up to date.
    counters: Statistics,
}

impl<M: Memory> Store<M> {
    pub fn control(&self) -> &Control<M> {
        &self.control
    }

    pub fn usable_bytes(&self) -> u64 {
        self.geometry().bytes(self.usable_pages)
    }

    /// Takes the pool's first `bytes` into use.
    pub fn grow_to(&mut self, bytes: u64) {
        let pages = (bytes / self.geometry().page_bytes()) as u32;
        if pages > self.usable_pages {
            self.free.give(Run { start: Page(self.usable_pages), pages: pages - self.usable_pages });
            self.usable_pages = pages;
            self.scrub.grow_to(pages as usize);
            self.note_scrubbing();
            self.control.set(Header::UsableBytes, self.usable_bytes());
        }
    }

    /// Keeps chunks out of the pool's first page, unless it is in use. Returns whether it does.
    pub fn set_first_page_aside(&mut self) -> bool {
        self.is_first_page_aside = self.free.take_first();
        self.is_first_page_aside
    }

    /// Returns how many of these the pool had. What is anchored to them goes too.
    pub fn remove(&mut self, keys: &[Key]) -> u64 {
        let removed = self.remove_all(keys.iter().filter_map(|key| self.index.find(key)).collect());
        self.remove_all(keys.iter().flat_map(|key| self.anchors.anchored_to(key)).collect());
        removed
    }

    /// The chunks that have left since the last call.
    pub fn take_departures(&mut self) -> Vec<(Key, Departure)> {
        self.departures.replace(Vec::new()).unwrap_or_default()
    }

    /// Whether the pool has some of a chunk's parts, and not all.
    pub fn lacks_parts(&self, key: &Key) -> bool {
        self.index.find(key).is_some_and(|id| !self.index[id].is_whole())
    }

    /// The room that a chunk takes, in whole pages.
    pub fn chunk_bytes(&self, key: &Key) -> Option<u64> {
        let parts = self.index[self.index.find(key)?].parts.iter().flatten();
        Some(self.geometry().bytes(parts.map(|&part| self.parts[part].pages()).sum()))
    }

    pub fn statistics(&self) -> Statistics {
        let (geometry, totals) = (self.geometry(), self.index.totals());
        let (reservations, views) = self.clients.count_holds();
        let used_pages = self.usable_pages - self.free.count();
        Statistics {
            epoch: self.control.get(Header::Epoch),
            size_bytes: geometry.data_bytes(),
            capacity_bytes: self.usable_bytes(),
            page_bytes: geometry.page_bytes(),
            used_bytes: geometry.bytes(used_pages),
            held_bytes: geometry.bytes(used_pages - totals.pages - u32::from(self.is_first_page_aside)),
            free_bytes: geometry.bytes(self.free.count()),
            erasing_bytes: geometry.bytes(self.scrub.condemned_pages()),
            chunks: totals.whole_chunks,
            pinned_chunks: totals.guarded_chunks,
            clients: self.clients().count() as u64,
            reservations,
            views,
            pins: self.pins.len() as u64,
            models: self.namespaces.model_statistics(),
            stopped_models: self.stopped_models(),
            tenants: self.tenant_statistics(),
            ..self.counters.clone()
        }
    }

    fn geometry(&self) -> Geometry {
        self.control.geometry()
    }

    fn tick(&mut self) {
        self.now.0 += 1;
    }

    fn extents(&self, part: PartId) -> Vec<Extent> {
        extents(self.geometry(), &self.parts[part].runs, self.parts[part].length)
    }

    /// The chunk that a part with this name would join, which is made if need be. `None` if it has that part,
    /// or is another tenant's.
    fn chunk_lacking(&mut self, name: &Name, head: Page, last_use: Tick) -> Option<ChunkId> {
        let tenant = self.namespaces[name.namespace].tenant;
        let Some(id) = self.index.find(&name.key) else {
            self.namespaces[name.namespace].chunks += 1;
            return Some(self.index.insert(name, tenant, head, last_use));
        };
        let chunk = &self.index[id];
        let is_alike = chunk.tenant == tenant && chunk.parts.len() == usize::from(name.parts);
        (is_alike && chunk.part(name.part).is_none()).then_some(id)
    }

    fn add_part(&mut self, runs: Runs, length: u64, namespace: NamespaceSlot) -> PartId {
        let part = Part { runs, length, namespace, chunk: None, generation: Generation(0), holds: 0 };
        self.namespaces.charge(namespace, part.pages());
        self.parts.insert(part)
    }

    fn recharge(&mut self, id: PartId, namespace: NamespaceSlot) {
        let part = &mut self.parts[id];
        self.namespaces.refund(part.namespace, part.pages());
        self.namespaces.charge(namespace, part.pages());
        part.namespace = namespace;
    }

    fn join_chunk(&mut self, id: PartId, chunk: ChunkId, number: u16, generation: Generation) {
        self.recharge(id, self.index[chunk].namespace);
        let part = &mut self.parts[id];
        (part.chunk, part.generation) = (Some(chunk), generation);
        self.index.add_part(chunk, number, id, part.pages());
        (0..part.holds).for_each(|_| self.index.guard(chunk));
    }

    /// Records a use of a chunk, and the hint that it follows `parent`.
    fn visit(&mut self, id: ChunkId, parent: Option<ChunkId>) {
        let home = self.index[id].home;
        if let Some(parent) = parent.filter(|_| !self.index[id].is_anchored)
            && self.index.link(id, parent)
        {
            self.control.set_parent(home, Some(self.parent_link(parent)));
        }
        self.index.touch(id, self.now);
        self.namespaces.tenants[self.index[id].tenant].used_at = self.time;
        self.control.set_last_use(home, self.now.0);
    }

    fn parent_link(&self, parent: ChunkId) -> ParentLink {
        let part = self.index[parent].parts.iter().flatten().next().expect("a chunk has a part");
        ParentLink::new(self.parts[*part].head(), self.parts[*part].generation)
    }

    fn remove_all(&mut self, mut ids: Vec<ChunkId>) -> u64 {
        ids.sort_unstable_by_key(|&id| (!self.index[id].is_anchored, id));
        ids.dedup();
        ids.iter().for_each(|&id| self.remove_chunk(id, Departure::Removed));
        ids.len() as u64
    }

    /// What is anchored to it goes first, so that no crash leaves that behind.
    fn remove_chunk(&mut self, id: ChunkId, reason: Departure) {
        if self.index[id].is_anchored {
            self.anchors.remove(id);
        } else {
            for anchored in self.anchors.anchored_to(&self.index[id].key) {
                self.remove_chunk(anchored, reason);
            }
        }
        if let Some(expiry) = &mut self.expiry {
            expiry.by_birth.remove(&(self.control.birth(self.index[id].home), id));
        }
        self.counters.expired_chunks += u64::from(reason == Departure::Expired);
        let chunk = self.index.remove(id);
        if let Some(departures) = &mut self.departures {
            departures.push((chunk.key, reason));
        }
        self.namespaces[chunk.namespace].chunks -= 1;
        for part in chunk.parts.into_iter().flatten() {
            self.note_leftovers(part, Some(reason));
            self.control.withdraw(self.parts[part].head());
            self.parts[part].chunk = None;
            self.free_if_unused(part);
        }
    }

    fn free_if_unused(&mut self, id: PartId) {
        let part = &self.parts[id];
        if part.chunk.is_none() && part.holds == 0 {
            part.runs.iter().for_each(|&run| self.free.give(run));
            self.namespaces.refund(part.namespace, part.pages());
            self.parts.remove(id);
            self.underway.end(id);
        }
    }
}
