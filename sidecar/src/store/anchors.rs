//! The chunks that belong to a chunk of a chain, their anchor, and leave the pool with it.
//!
//! One may come before its anchor, since another rank may be writing that. Until then it is a leaf with no parent,
//! which no match can use and a restart forgets.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::Memory;
use smallvec::SmallVec;

use super::Store;
use super::index::ChunkId;

type Ids = SmallVec<[ChunkId; 2]>;

#[derive(Default)]
pub struct Anchors {
    of_chunk: HashMap<ChunkId, Key>,
    by_anchor: HashMap<Key, Ids>,
}

impl Anchors {
    /// A chunk keeps its first anchor.
    pub fn add(&mut self, id: ChunkId, anchor: Key) {
        if self.of_chunk.try_insert(id, anchor).is_ok() {
            self.by_anchor.entry(anchor).or_default().push(id);
        }
    }

    pub fn remove(&mut self, id: ChunkId) {
        let Some(anchor) = self.of_chunk.remove(&id) else { return };
        if let Entry::Occupied(mut ids) = self.by_anchor.entry(anchor) {
            ids.get_mut().retain(|other| *other != id);
            if ids.get().is_empty() {
                ids.remove();
            }
        }
    }

    pub fn anchor_of(&self, id: ChunkId) -> Option<&Key> {
        self.of_chunk.get(&id)
    }

    pub fn anchored_to(&self, anchor: &Key) -> Ids {
        self.by_anchor.get(anchor).cloned().unwrap_or_default()
    }
}

impl<M: Memory> Store<M> {
    /// The chunks in the pool that are anchored to any of these.
    pub fn anchored_to(&self, keys: &[Key]) -> Vec<Key> {
        keys.iter().flat_map(|key| self.anchors.anchored_to(key)).map(|id| self.index[id].key).collect()
    }

    /// Makes an anchored chunk its anchor's child, if that is here.
    pub(super) fn link_to_anchor(&mut self, id: ChunkId) {
        if let Some(anchor) = self.anchors.anchor_of(id).and_then(|key| self.index.find(key)) {
            self.index.link(id, anchor);
        }
    }

    /// For a chunk of a chain that has just entered the pool.
    pub(super) fn adopt_early_arrivals(&mut self, anchor: ChunkId) {
        for id in self.anchors.anchored_to(&self.index[anchor].key) {
            self.link_to_anchor(id);
            self.control.set_parent(self.index[id].home, Some(self.parent_link(anchor)));
            self.visit_anchored(id);
        }
    }

    /// After a restart, when only the parents are known.
    pub(super) fn restore_anchors(&mut self) {
        let mut adrift = Vec::new();
        for (id, _) in self.index.iter().filter(|(_, chunk)| chunk.is_anchored) {
            match self.index.parent(id) {
                Some(anchor) => self.anchors.add(id, self.index[anchor].key),
                None => adrift.push(id),
            }
        }
        self.remove_all(adrift);
    }
}
