//! The chunks by key, the forest that their parents form, and which of them to evict next.
//!
//! Only a chunk with no child and no guard can be evicted. The forest never has a cycle, so once its guards
//! are gone, every chunk can be.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{ModelSlot, Page};
use slotmap::SlotMap;
use smallvec::SmallVec;

use super::PartId;

slotmap::new_key_type! {
    /// Goes stale when its chunk is removed, even if the key is stored again.
    pub struct ChunkId;
}

/// Time, counted in requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(pub u64);

pub struct Chunk {
    pub key: Key,
    pub model: ModelSlot,
    pub parts: SmallVec<[Option<PartId>; 2]>,
    /// The head of the part whose record keeps the chunk's parent and last use.
    pub home: Page,
    missing_parts: u16,
    pages: u32,
    parent: Option<ChunkId>,
    children: u32,
    /// Pins, views, and requests in progress.
    guards: u32,
    last_use: Tick,
}

impl Chunk {
    pub fn is_whole(&self) -> bool {
        self.missing_parts == 0
    }

    pub fn part(&self, number: u16) -> Option<PartId> {
        *self.parts.get(usize::from(number))?
    }

    pub fn last_use(&self) -> Tick {
        self.last_use
    }

    fn is_evictable(&self) -> bool {
        self.children == 0 && self.guards == 0
    }
}

#[derive(Default)]
pub struct Index {
    chunks: SlotMap<ChunkId, Chunk>,
    by_key: HashTable<ChunkId>,
    hasher: DefaultHashBuilder,
    evictable: BTreeSet<(Tick, ChunkId)>,
    totals: Totals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub whole_chunks: u64,
    pub pages: u32,
    pub guarded_chunks: u64,
    pub guarded_pages: u32,
}

impl Index {
    pub fn with_capacity(chunks: usize) -> Self {
        let by_key = HashTable::with_capacity(chunks);
        Self { chunks: SlotMap::with_capacity_and_key(chunks), by_key, ..Self::default() }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn iter(&self) -> impl Iterator<Item = (ChunkId, &Chunk)> {
        self.chunks.iter()
    }

    pub fn find(&self, key: &Key) -> Option<ChunkId> {
        self.by_key.find(self.hasher.hash_one(key), |&id| self.chunks[id].key == *key).copied()
    }

    pub fn next_victim(&self) -> Option<ChunkId> {
        self.evictable.first().map(|&(_, id)| id)
    }

    /// Adds a chunk that has none of its parts yet.
    pub fn insert(&mut self, key: Key, model: ModelSlot, parts: u16, home: Page, now: Tick) -> ChunkId {
        let id = self.chunks.insert(Chunk {
            key,
            model,
            parts: SmallVec::from_elem(None, parts.into()),
            home,
            missing_parts: parts,
            pages: 0,
            parent: None,
            children: 0,
            guards: 0,
            last_use: now,
        });
        let Self { by_key, chunks, hasher, .. } = self;
        by_key.insert_unique(hasher.hash_one(key), id, |&id| hasher.hash_one(chunks[id].key));
        self.evictable.insert((now, id));
        id
    }

    pub fn add_part(&mut self, id: ChunkId, number: u16, part: PartId, pages: u32) {
        let chunk = &mut self.chunks[id];
        chunk.parts[usize::from(number)] = Some(part);
        chunk.missing_parts -= 1;
        chunk.pages += pages;
        self.totals.pages += pages;
        self.totals.whole_chunks += u64::from(chunk.is_whole());
        if chunk.guards > 0 {
            self.totals.guarded_pages += pages;
        }
    }

    /// Its children become orphans.
    pub fn remove(&mut self, id: ChunkId) -> Chunk {
        let chunk = self.chunks.remove(id).expect("a chunk is removed once");
        if let Ok(entry) = self.by_key.find_entry(self.hasher.hash_one(chunk.key), |&other| other == id) {
            entry.remove();
        }
        self.evictable.remove(&(chunk.last_use, id));
        self.totals.pages -= chunk.pages;
        self.totals.whole_chunks -= u64::from(chunk.is_whole());
        if chunk.guards > 0 {
            self.totals.guarded_chunks -= 1;
            self.totals.guarded_pages -= chunk.pages;
        }
        if let Some(parent) = chunk.parent {
            self.change(parent, |parent| parent.children -= 1);
        }
        chunk
    }

    /// Takes the hint, unless the child has a parent already or the link would close a cycle.
    pub fn link(&mut self, child: ChunkId, parent: ChunkId) -> bool {
        if child == parent || self.parent(child).is_some() {
            return false;
        }
        let mut ancestors = std::iter::successors(Some(parent), |&id| self.parent(id));
        if self.chunks[child].children > 0 && ancestors.any(|id| id == child) {
            return false;
        }
        self.chunks[child].parent = Some(parent);
        self.change(parent, |parent| parent.children += 1);
        true
    }

    pub fn touch(&mut self, id: ChunkId, now: Tick) {
        self.change(id, |chunk| chunk.last_use = now);
    }

    pub fn guard(&mut self, id: ChunkId) {
        self.change(id, |chunk| chunk.guards += 1);
    }

    /// Does nothing if the chunk has been removed since it was guarded.
    pub fn unguard(&mut self, id: ChunkId) {
        self.change(id, |chunk| chunk.guards -= 1);
    }

    pub fn parent(&self, id: ChunkId) -> Option<ChunkId> {
        self.chunks[id].parent.filter(|&parent| self.chunks.contains_key(parent))
    }

    /// Every change to what eviction depends on goes through here, which keeps the order and totals right.
    fn change(&mut self, id: ChunkId, change: impl FnOnce(&mut Chunk)) {
        let Some(chunk) = self.chunks.get_mut(id) else { return };
        if chunk.is_evictable() {
            self.evictable.remove(&(chunk.last_use, id));
        }
        let was_guarded = chunk.guards > 0;
        change(chunk);
        if chunk.is_evictable() {
            self.evictable.insert((chunk.last_use, id));
        }
        match (was_guarded, chunk.guards > 0) {
            (false, true) => {
                self.totals.guarded_chunks += 1;
                self.totals.guarded_pages += chunk.pages;
            }
            (true, false) => {
                self.totals.guarded_chunks -= 1;
                self.totals.guarded_pages -= chunk.pages;
            }
            _ => {}
        }
    }
}

impl std::ops::Index<ChunkId> for Index {
    type Output = Chunk;

    fn index(&self, id: ChunkId) -> &Chunk {
        &self.chunks[id]
    }
}
