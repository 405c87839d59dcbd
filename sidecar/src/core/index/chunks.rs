//! The chunks by key, and the forest that their parents form.
//!
//! A chunk with no child and no pin is a leaf, and only a leaf can be evicted. The forest never has a cycle, so
//! once its pins are gone, every chunk can be. An anchored chunk never has children.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap};
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Name, Page, ScopeId};
use slotmap::{Key as _, SlotMap};
use smallvec::SmallVec;

use super::anchors::Anchors;
use super::shards::Shards;
use crate::core::ids::{ChunkId, PartId, TenantId};

/// Time, counted in calls. It gives the order of LRU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub u64);

pub(crate) struct Chunk {
    pub key: Key,
    pub scope: ScopeId,
    pub tenant: TenantId,
    /// The head of the part that came first, whose record keeps the chunk's parent and last use.
    pub home: Page,
    pub is_anchored: bool,
    pub missing_parts: u16,
    pub pages: u32,
    pub last_use: Tick,
    parts: SmallVec<[Option<PartId>; 2]>,
    parent: Option<ChunkId>,
    children: u32,
    /// Each view, each lookup's pin, and each request or fetch in progress counts as one.
    pins: u32,
}

impl Chunk {
    pub(crate) fn is_whole(&self) -> bool {
        self.missing_parts == 0
    }

    pub(crate) fn is_leaf(&self) -> bool {
        self.children == 0 && self.pins == 0
    }

    pub(crate) fn part(&self, number: u16) -> Option<PartId> {
        *self.parts.get(usize::from(number))?
    }

    /// Those that it has, in order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = PartId> {
        self.parts.iter().flatten().copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Totals {
    pub whole_chunks: u64,
    pub pages: u32,
    pub pinned_chunks: u64,
}

pub(crate) struct Index {
    chunks: SlotMap<ChunkId, Chunk>,
    /// The last chunk that each slot of `chunks` has had. It lets a walk through all chunks pause and go on.
    by_slot: Vec<ChunkId>,
    by_key: Shards<ChunkId>,
    hasher: DefaultHashBuilder,
    anchors: Anchors,
    /// For each tenant.
    leaves: Vec<BTreeSet<(Tick, ChunkId)>>,
    /// The chunks that have become leaves, or ceased to be, since `take_flipped`.
    flipped: Vec<ChunkId>,
    arriving: Vec<ChunkId>,
    totals: Totals,
}

impl Index {
    /// For at most `most` chunks, with room for `expected` of them from the start.
    pub(crate) fn new(most: usize, expected: usize) -> Self {
        Self {
            chunks: SlotMap::with_capacity_and_key(expected),
            by_slot: Vec::with_capacity(expected),
            by_key: Shards::new(most, expected),
            hasher: DefaultHashBuilder::default(),
            anchors: Anchors::default(),
            leaves: Vec::new(),
            flipped: Vec::new(),
            arriving: Vec::new(),
            totals: Totals::default(),
        }
    }

    pub(crate) fn totals(&self) -> Totals {
        self.totals
    }

    pub(crate) fn len(&self) -> usize {
        self.chunks.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ChunkId, &Chunk)> {
        self.chunks.iter()
    }

    /// A chunk stays in its slot, which is a number below this.
    pub(crate) fn slots(&self) -> usize {
        self.by_slot.len()
    }

    pub(crate) fn in_slot(&self, slot: usize) -> Option<ChunkId> {
        Some(self.by_slot[slot]).filter(|&id| self.chunks.contains_key(id))
    }

    pub(crate) fn get(&self, id: ChunkId) -> Option<&Chunk> {
        self.chunks.get(id)
    }

    pub(crate) fn find(&self, key: &Key) -> Option<ChunkId> {
        let hash = self.hasher.hash_one(key);
        self.by_key.of(hash).find(hash, |&id| self.chunks[id].key == *key).copied()
    }

    pub(crate) fn parent(&self, id: ChunkId) -> Option<ChunkId> {
        self.chunks[id].parent.filter(|&parent| self.chunks.contains_key(parent))
    }

    /// The chunk, and then each that it follows.
    pub(crate) fn lineage(&self, id: Option<ChunkId>) -> impl Iterator<Item = ChunkId> {
        std::iter::successors(id, |&id| self.parent(id))
    }

    pub(crate) fn anchors(&self) -> &Anchors {
        &self.anchors
    }

    /// The least recently used first.
    pub(crate) fn leaves(&self, tenant: TenantId) -> impl Iterator<Item = ChunkId> {
        self.leaves.get(tenant.0).into_iter().flatten().map(|&(_, id)| id)
    }

    /// Every chunk that a tenant could be made to give up, each after its children. A pin keeps a chunk's
    /// ancestors too, and so does another tenant's chunk.
    pub(crate) fn removable(&self, tenant: TenantId) -> impl Iterator<Item = &Chunk> {
        let mut leaves = self.leaves(tenant);
        let mut removed_children: HashMap<ChunkId, u32> = HashMap::new();
        let mut new_leaf = None;
        std::iter::from_fn(move || {
            let id = new_leaf.take().or_else(|| leaves.next())?;
            let is_free = |parent: &Chunk| parent.pins == 0 && parent.tenant == tenant;
            if let Some(parent) = self.parent(id).filter(|&parent| is_free(&self.chunks[parent])) {
                // Most chunks are an only child, and need no counting.
                let children = self.chunks[parent].children;
                let removed = if children == 1 { 1 } else { count_up(&mut removed_children, parent) };
                new_leaf = (removed == children).then_some(parent);
            }
            Some(&self.chunks[id])
        })
    }

    pub(crate) fn take_flipped(&mut self) -> Option<ChunkId> {
        self.flipped.pop()
    }

    /// The chunk that a part with this name would join. `None` if it has that part, or is another tenant's.
    ///
    /// A new one has `home` and `now`. It is pinned until `finish_arrivals`, by when most of a chain have a child,
    /// and need never be sorted among the leaves.
    pub(crate) fn chunk_for(
        &mut self,
        name: &Name,
        tenant: TenantId,
        home: Page,
        now: Tick,
    ) -> Option<ChunkId> {
        let &Name { key, scope, parts, is_anchored, .. } = name;
        if let Some(id) = self.find(&key) {
            let chunk = &self.chunks[id];
            let is_alike = chunk.tenant == tenant && chunk.parts.len() == usize::from(parts);
            return (is_alike && chunk.part(name.part).is_none()).then_some(id);
        }
        self.leaves.resize_with(self.leaves.len().max(tenant.0 + 1), BTreeSet::new);
        let id = self.chunks.insert(Chunk {
            key,
            scope,
            tenant,
            home,
            is_anchored,
            missing_parts: parts,
            pages: 0,
            last_use: now,
            parts: SmallVec::from_elem(None, parts.into()),
            parent: None,
            children: 0,
            pins: 1,
        });
        // The lower half of an id is its slot.
        let slot = id.data().as_ffi() as u32 as usize;
        self.by_slot.resize(self.by_slot.len().max(slot + 1), ChunkId::null());
        self.by_slot[slot] = id;
        self.list(id);
        self.totals.pinned_chunks += 1;
        self.arriving.push(id);
        Some(id)
    }

    pub(crate) fn finish_arrivals(&mut self) {
        std::mem::take(&mut self.arriving).into_iter().for_each(|id| self.unpin(id));
    }

    pub(crate) fn add_part(&mut self, id: ChunkId, number: u16, part: PartId, pages: u32) {
        let chunk = &mut self.chunks[id];
        let replaced = chunk.parts[usize::from(number)].replace(part);
        assert!(replaced.is_none(), "a chunk has each part once");
        chunk.missing_parts -= 1;
        chunk.pages += pages;
        self.totals.pages += pages;
        self.totals.whole_chunks += u64::from(chunk.is_whole());
    }

    pub(crate) fn set_home(&mut self, id: ChunkId, home: Page) {
        self.chunks[id].home = home;
    }

    /// An anchored chunk keeps its first anchor, and is its child whenever that is here.
    pub(crate) fn anchor(&mut self, id: ChunkId, anchor: Key) {
        let anchor = self.anchors.add(id, anchor);
        if let Some(anchor) = self.find(&anchor) {
            self.link(id, anchor);
        }
    }

    /// No chunk may have that key yet. What is anchored to it stays so.
    pub(crate) fn rekey(&mut self, id: ChunkId, key: Key) {
        let old = std::mem::replace(&mut self.chunks[id].key, key);
        for anchored in self.anchors.anchored_to(&old) {
            self.anchors.remove(anchored);
            self.anchors.add(anchored, key);
        }
        self.unlist(id, &old);
        self.list(id);
    }

    /// Its children become orphans.
    pub(crate) fn remove(&mut self, id: ChunkId) -> Chunk {
        let chunk = self.chunks.remove(id).expect("a chunk is removed once");
        self.unlist(id, &chunk.key);
        if chunk.is_anchored {
            self.anchors.remove(id);
        }
        self.leaves[chunk.tenant.0].remove(&(chunk.last_use, id));
        self.totals.pages -= chunk.pages;
        self.totals.whole_chunks -= u64::from(chunk.is_whole());
        self.totals.pinned_chunks -= u64::from(chunk.pins > 0);
        if let Some(parent) = chunk.parent {
            self.change(parent, |parent| parent.children -= 1);
        }
        chunk
    }

    /// Takes the hint, unless the child has a parent already, the parent is anchored or a cycle would close.
    pub(crate) fn link(&mut self, child: ChunkId, parent: ChunkId) -> bool {
        if child == parent || self.parent(child).is_some() || self.chunks[parent].is_anchored {
            return false;
        }
        if self.chunks[child].children > 0 && self.lineage(Some(parent)).any(|id| id == child) {
            return false;
        }
        self.chunks[child].parent = Some(parent);
        self.change(parent, |parent| parent.children += 1);
        true
    }

    pub(crate) fn touch(&mut self, id: ChunkId, now: Tick) {
        self.change(id, |chunk| chunk.last_use = now);
    }

    pub(crate) fn pin(&mut self, id: ChunkId) {
        self.change(id, |chunk| chunk.pins += 1);
    }

    /// Does nothing if the chunk has been removed since it was pinned.
    pub(crate) fn unpin(&mut self, id: ChunkId) {
        self.change(id, |chunk| chunk.pins = chunk.pins.checked_sub(1).expect("a pin ends once"));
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

    /// Every change to what eviction depends on goes through here, which keeps the order and the totals right.
    fn change(&mut self, id: ChunkId, change: impl FnOnce(&mut Chunk)) {
        let Some(chunk) = self.chunks.get_mut(id) else { return };
        let place = |chunk: &Chunk| chunk.is_leaf().then_some((chunk.last_use, id));
        let old = place(chunk);
        self.totals.pinned_chunks -= u64::from(chunk.pins > 0);
        change(chunk);
        self.totals.pinned_chunks += u64::from(chunk.pins > 0);
        let new = place(chunk);
        if old == new {
            return;
        }
        let leaves = &mut self.leaves[chunk.tenant.0];
        if let Some(old) = old {
            leaves.remove(&old);
        }
        leaves.extend(new);
        if old.is_some() != new.is_some() {
            self.flipped.push(id);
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
