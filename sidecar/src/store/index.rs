//! The chunks by key, the forest that their parents form, and which of them can be evicted.
//!
//! Only a chunk with no child and no guard can be evicted. The forest never has a cycle, so once its guards
//! are gone, every chunk can be. An anchored chunk never has children.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap};
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Name, NamespaceSlot, Page};
use slotmap::{Key as _, SlotMap};
use smallvec::SmallVec;

use super::PartId;
use super::eviction::{Leaves, Standing};
use super::shards::Shards;
use super::tenants::TenantId;

slotmap::new_key_type! {
    /// Goes stale when its chunk is removed, even if the key is stored again.
    pub struct ChunkId;
}

/// Time, counted in calls. It gives the order of LRU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(pub u64);

pub struct Chunk {
    pub key: Key,
    pub namespace: NamespaceSlot,
    pub tenant: TenantId,
    pub parts: SmallVec<[Option<PartId>; 2]>,
    /// The head of the part whose record keeps the chunk's parent and last use.
    pub home: Page,
    pub is_anchored: bool,
    missing_parts: u16,
    pages: u32,
    parent: Option<ChunkId>,
    children: u32,
    /// Pins, views, and requests in progress.
    guards: u32,
    last_use: Tick,
    standing: Standing,
    /// How often it has been passed over because a tier had yet to get it.
    reprieves: u8,
}

impl Chunk {
    pub fn is_whole(&self) -> bool {
        self.missing_parts == 0
    }

    pub fn missing_parts(&self) -> u16 {
        self.missing_parts
    }

    pub fn pages(&self) -> u32 {
        self.pages
    }

    pub fn part(&self, number: u16) -> Option<PartId> {
        *self.parts.get(usize::from(number))?
    }

    pub fn last_use(&self) -> Tick {
        self.last_use
    }

    pub fn standing(&self) -> Standing {
        self.standing
    }

    fn is_evictable(&self) -> bool {
        self.children == 0 && self.guards == 0
    }
}

pub struct Index {
    chunks: SlotMap<ChunkId, Chunk>,
    /// The last chunk that each slot of `chunks` has had. It lets a walk through all chunks pause and go on.
    by_slot: Vec<ChunkId>,
    by_key: Shards<ChunkId>,
    hasher: DefaultHashBuilder,
    /// For each tenant.
    evictable: Vec<BTreeSet<(Tick, ChunkId)>>,
    /// The same chunks, as the learned policy sorts them.
    leaves: Option<Leaves>,
    arriving: Vec<ChunkId>,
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
    /// For at most `most` chunks, with room for `expected` of them from the start.
    pub fn new(most: usize, expected: usize) -> Self {
        Self {
            chunks: SlotMap::with_capacity_and_key(expected),
            by_slot: Vec::with_capacity(expected),
            by_key: Shards::new(most, expected),
            hasher: DefaultHashBuilder::default(),
            evictable: Vec::new(),
            leaves: None,
            arriving: Vec::new(),
            totals: Totals::default(),
        }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn len(&self) -> usize {
        self.chunks.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (ChunkId, &Chunk)> {
        self.chunks.iter()
    }

    /// A chunk stays in its slot, which is a number below this.
    pub fn slots(&self) -> usize {
        self.by_slot.len()
    }

    pub fn in_slot(&self, slot: usize) -> Option<ChunkId> {
        Some(self.by_slot[slot]).filter(|&id| self.chunks.contains_key(id))
    }

    pub fn get(&self, id: ChunkId) -> Option<&Chunk> {
        self.chunks.get(id)
    }

    pub fn find(&self, key: &Key) -> Option<ChunkId> {
        let hash = self.hasher.hash_one(key);
        self.by_key.of(hash).find(hash, |&id| self.chunks[id].key == *key).copied()
    }

    /// Every chunk that a tenant could be made to give up, each after its children. A guard keeps a chunk's
    /// ancestors too, and so does another tenant's chunk.
    pub fn removable(&self, tenant: TenantId) -> impl Iterator<Item = &Chunk> {
        let mut leaves = self.leaves_of(tenant);
        let mut removed_children: HashMap<ChunkId, u32> = HashMap::new();
        let mut new_leaf = None;
        std::iter::from_fn(move || {
            let id = new_leaf.take().or_else(|| leaves.next())?;
            let is_free = |parent: &Chunk| parent.guards == 0 && parent.tenant == tenant;
            if let Some(parent) = self.parent(id).filter(|&parent| is_free(&self.chunks[parent])) {
                // Most chunks are an only child, and need no counting.
                let children = self.chunks[parent].children;
                let removed = if children == 1 { 1 } else { count_up(&mut removed_children, parent) };
                new_leaf = (removed == children).then_some(parent);
            }
            Some(&self.chunks[id])
        })
    }

    pub fn oldest_leaf(&self, tenant: TenantId) -> Option<ChunkId> {
        self.leaves_of(tenant).next()
    }

    pub fn leaves(&self) -> Option<&Leaves> {
        self.leaves.as_ref()
    }

    pub fn sort_leaves(&mut self) {
        let leaves = self.leaves.insert(Leaves::new());
        for &(_, id) in self.evictable.iter().flatten() {
            leaves.insert(id, self.chunks[id].tenant, self.chunks[id].standing);
        }
    }

    pub fn forget_leaves(&mut self) {
        self.leaves = None;
    }

    /// Returns up to `most` leaves whose rest is over to their classes.
    pub fn wake(&mut self, most: usize) {
        let Some(leaves) = &mut self.leaves else { return };
        for _ in 0..most {
            let Some(id) = leaves.take_rested() else { return };
            leaves.insert(id, self.chunks[id].tenant, self.chunks[id].standing);
        }
    }

    /// How many chunks can be evicted: counted, and by each order.
    pub fn count_evictable(&self) -> [usize; 3] {
        let counted = self.chunks.values().filter(|chunk| chunk.is_evictable()).count();
        [
            counted,
            self.evictable.iter().map(BTreeSet::len).sum(),
            self.leaves.as_ref().map_or(counted, Leaves::count),
        ]
    }

    /// Adds a chunk that has none of its parts yet. It is guarded until `finish_arrivals`, by when most of a
    /// chain have a child, and need never be sorted among the leaves.
    pub fn insert(&mut self, name: &Name, tenant: TenantId, home: Page, now: Tick) -> ChunkId {
        let &Name { key, namespace, parts, is_anchored, .. } = name;
        self.evictable.resize_with(self.evictable.len().max(usize::from(tenant.0) + 1), BTreeSet::new);
        let id = self.chunks.insert(Chunk {
            key,
            namespace,
            tenant,
            parts: SmallVec::from_elem(None, parts.into()),
            home,
            is_anchored,
            missing_parts: parts,
            pages: 0,
            parent: None,
            children: 0,
            guards: 1,
            last_use: now,
            standing: Standing::default(),
            reprieves: 0,
        });
        // The lower half of an id is its slot.
        let slot = id.data().as_ffi() as u32 as usize;
        self.by_slot.resize(self.by_slot.len().max(slot + 1), ChunkId::null());
        self.by_slot[slot] = id;
        self.list(id);
        self.totals.guarded_chunks += 1;
        self.arriving.push(id);
        id
    }

    pub fn finish_arrivals(&mut self) {
        std::mem::take(&mut self.arriving).into_iter().for_each(|id| self.unguard(id));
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
        if let Some(leaves) = &mut self.leaves {
            leaves.count_written(pages);
        }
    }

    /// No chunk may have that key yet.
    pub fn rekey(&mut self, id: ChunkId, key: Key) {
        let old = std::mem::replace(&mut self.chunks[id].key, key);
        self.unlist(id, &old);
        self.list(id);
    }

    fn list(&mut self, id: ChunkId) {
        let Self { by_key, chunks, hasher, .. } = self;
        let hash = hasher.hash_one(chunks[id].key);
        by_key.of_mut(hash).insert_unique(hash, id, |&id| hasher.hash_one(chunks[id].key));
    }

    fn unlist(&mut self, id: ChunkId, key: &Key) {
        let hash = self.hasher.hash_one(key);
        if let Ok(entry) = self.by_key.of_mut(hash).find_entry(hash, |&other| other == id) {
            entry.remove();
        }
    }

    /// Its children become orphans.
    pub fn remove(&mut self, id: ChunkId) -> Chunk {
        let chunk = self.chunks.remove(id).expect("a chunk is removed once");
        self.unlist(id, &chunk.key);
        self.evictable[usize::from(chunk.tenant.0)].remove(&(chunk.last_use, id));
        if let Some(leaves) = &mut self.leaves {
            leaves.remove(id, chunk.tenant, chunk.standing);
        }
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

    /// Takes the hint, unless the child has a parent already, the parent is anchored or a cycle would close.
    pub fn link(&mut self, child: ChunkId, parent: ChunkId) -> bool {
        if child == parent || self.parent(child).is_some() || self.chunks[parent].is_anchored {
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

    pub fn set_standing(&mut self, id: ChunkId, standing: Standing) {
        self.change(id, |chunk| chunk.standing = standing);
    }

    /// Lets a chunk rest again, unless it has done so `most` times.
    pub fn reprieve(&mut self, id: ChunkId, until: u64, most: u8) -> bool {
        let granted = self.chunks[id].reprieves < most;
        if granted {
            self.change(id, |chunk| {
                (chunk.reprieves, chunk.standing.rests_until) = (chunk.reprieves + 1, until)
            });
        }
        granted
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

    /// The least recently used first.
    fn leaves_of(&self, tenant: TenantId) -> impl Iterator<Item = ChunkId> {
        self.evictable.get(usize::from(tenant.0)).into_iter().flatten().map(|&(_, id)| id)
    }

    /// Every change to what eviction depends on goes through here, which keeps the order and totals right.
    fn change(&mut self, id: ChunkId, change: impl FnOnce(&mut Chunk)) {
        let Some(chunk) = self.chunks.get_mut(id) else { return };
        let places = |chunk: &Chunk| chunk.is_evictable().then_some((chunk.last_use, chunk.standing)).unzip();
        let (was_guarded, (old_use, old_standing)) = (chunk.guards > 0, places(chunk));
        change(chunk);
        let (new_use, new_standing) = places(chunk);
        if old_use != new_use {
            let evictable = &mut self.evictable[usize::from(chunk.tenant.0)];
            old_use.map(|last_use| evictable.remove(&(last_use, id)));
            evictable.extend(new_use.map(|last_use| (last_use, id)));
        }
        if let Some(leaves) = self.leaves.as_mut().filter(|_| old_standing != new_standing) {
            old_standing.into_iter().for_each(|standing| leaves.remove(id, chunk.tenant, standing));
            new_standing.into_iter().for_each(|standing| leaves.insert(id, chunk.tenant, standing));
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

fn count_up(counts: &mut HashMap<ChunkId, u32>, id: ChunkId) -> u32 {
    let count = counts.entry(id).or_default();
    *count += 1;
    *count
}

impl std::ops::Index<ChunkId> for Index {
    type Output = Chunk;

    fn index(&self, id: ChunkId) -> &Chunk {
        &self.chunks[id]
    }
}
