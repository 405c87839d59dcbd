//! Moves a tenant's chunk from the key that its client gave, where release 0.1 stored it, to the tenant's own.
//!
//! Nothing in a chunk says which kind of key it has, so this is done only when a client gives that key again.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Memory, Name};

use super::index::ChunkId;
use super::{Departure, Store};

impl<M: Memory> Store<M> {
    /// Whose chunk the pool has under this key. It is empty for no tenant.
    pub fn tenant_of(&self, key: &Key) -> Option<&str> {
        Some(&self.namespaces.name(self.index[self.index.find(key)?].namespace).tenant)
    }

    /// Afterwards, no tenant has a chunk under any of these keys. Returns the old and the new key of each that had.
    pub fn rekey_for_tenants(&mut self, given: &[Key]) -> Vec<(Key, Key)> {
        let mut moved = Vec::new();
        if !self.namespaces.tenants.has_named_one() {
            return moved;
        }
        for &old in given {
            let Some(tenant) = self.tenant_of(&old).filter(|tenant| !tenant.is_empty()) else { continue };
            let (new, id) = (old.of_tenant(tenant), self.index.find(&old).expect("it has a tenant"));
            if self.index.find(&new).is_some() {
                self.remove_chunk(id, Departure::Evicted);
            } else {
                self.rekey(id, new);
            }
            moved.push((old, new));
        }
        moved
    }

    /// The tiers are owed it under the new key. Its bytes stay, and so its generations do. A crash loses at most
    /// this chunk and what is anchored to it.
    fn rekey(&mut self, id: ChunkId, key: Key) {
        for &part in self.index[id].parts.iter().flatten() {
            let (head, generation) = (self.parts[part].head(), self.parts[part].generation);
            let name = self.control.name(head, generation);
            self.control.withdraw(head);
            self.control.set_owed(head, self.tiers.0);
            if let Ok(name) = name {
                self.control.publish(head, &Name { key, ..name }, generation);
            }
        }
        for anchored in self.anchors.anchored_to(&self.index[id].key) {
            self.anchors.remove(anchored);
            self.anchors.add(anchored, key);
        }
        self.index.rekey(id, key);
        if !self.index[id].is_anchored {
            self.adopt_early_arrivals(id);
        }
    }
}
