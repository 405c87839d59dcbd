//! The chunks that belong to a chunk of a chain, their anchor, and leave the pool with it.
//!
//! One may come before its anchor, since another rank may be writing that. Until then it is a leaf with no parent,
//! which no match can use and a restart forgets.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvsidecar_protocol::Key;
use smallvec::SmallVec;

use crate::core::ids::ChunkId;

type Ids = SmallVec<[ChunkId; 2]>;

#[derive(Default)]
pub(crate) struct Anchors {
    of_chunk: HashMap<ChunkId, Key>,
    by_anchor: HashMap<Key, Ids>,
}

impl Anchors {
    /// A chunk keeps its first anchor, which is returned.
    pub(crate) fn add(&mut self, id: ChunkId, anchor: Key) -> Key {
        if self.of_chunk.try_insert(id, anchor).is_ok() {
            self.by_anchor.entry(anchor).or_default().push(id);
        }
        self.of_chunk[&id]
    }

    pub(crate) fn remove(&mut self, id: ChunkId) {
        let Some(anchor) = self.of_chunk.remove(&id) else { return };
        if let Entry::Occupied(mut ids) = self.by_anchor.entry(anchor) {
            ids.get_mut().retain(|other| *other != id);
            if ids.get().is_empty() {
                ids.remove();
            }
        }
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn anchor_of(&self, id: ChunkId) -> Option<&Key> {
        self.of_chunk.get(&id)
    }

    pub(crate) fn anchored_to(&self, anchor: &Key) -> Ids {
        self.by_anchor.get(anchor).cloned().unwrap_or_default()
    }
}
