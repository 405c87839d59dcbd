//! What the pool knows of one chunk that has all its parts.

use std::sync::Arc;

use kvsidecar_protocol::control::Page;
use kvsidecar_protocol::{Generation, Key, Timestamp};

use super::state::Store;
use crate::core::ids::{ChunkId, PartId, TierSet};
use crate::core::scopes::ScopeName;

#[derive(Clone, Copy)]
pub(crate) struct Cached<'a> {
    store: &'a Store,
    id: ChunkId,
}

impl<'a> Cached<'a> {
    pub(crate) fn find(store: &'a Store, key: &Key) -> Option<Self> {
        Some(Self { store, id: store.whole(key)? })
    }

    pub(crate) fn all(store: &'a Store) -> impl Iterator<Item = Self> {
        let whole =
            store.index().iter().filter(|&(id, chunk)| chunk.is_whole() && store.why_stale(id).is_none());
        whole.map(move |(id, _)| Self { store, id })
    }

    pub(crate) fn key(self) -> Key {
        self.store.index()[self.id].key
    }

    pub(crate) fn scope(self) -> &'a Arc<ScopeName> {
        &self.store.scopes[self.store.index()[self.id].scope].name
    }

    pub(crate) fn birth(self) -> Timestamp {
        self.store.control.birth(self.store.index()[self.id].home)
    }

    pub(crate) fn parent(self) -> Option<Key> {
        Some(self.store.index()[self.store.index().parent(self.id)?].key)
    }

    pub(crate) fn parts(self) -> impl Iterator<Item = PartId> {
        self.store.index()[self.id].parts()
    }

    pub(crate) fn lengths(self) -> Vec<u64> {
        self.parts().map(|part| self.store.pages[part].length).collect()
    }

    /// The room that it takes, in whole pages.
    pub(crate) fn bytes(self) -> u64 {
        self.store.geometry().bytes(self.store.index()[self.id].pages)
    }

    /// It tells this chunk from a later one under the same key.
    pub(crate) fn generation(self) -> Generation {
        self.parts().map(|part| self.store.pages[part].generation).max().unwrap_or_default()
    }

    /// From 0 to 3, by how often it or its conversation has come back. Under LRU it is 0.
    pub(crate) fn reuses(self) -> u8 {
        let usage = self.store.policy().usage(self.id);
        usage.uses().saturating_sub(1).max(usage.turn()).min(3)
    }

    /// That it is ever used again, if the policy can tell.
    pub(crate) fn chance_of_reuse(self) -> Option<f32> {
        self.store.policy().chance_of_reuse(self.id)
    }

    /// The tiers that have yet to get it. That is in its records, so a restart finishes the queued writes.
    pub(crate) fn owed(self) -> TierSet {
        TierSet(self.heads().fold(0, |owed, head| owed | self.store.control.owed(head)) & self.store.tiers.0)
    }

    /// Records that a tier has it.
    pub(crate) fn settle(self, tier: usize) {
        let control = &self.store.control;
        self.heads().for_each(|head| control.set_owed(head, control.owed(head) & !(1 << tier)));
    }

    /// `places` has for each tier the place that it had before. One that had none is owed the chunk.
    pub(crate) fn renumber_tiers(self, places: &[Option<usize>]) {
        let control = &self.store.control;
        for head in self.heads() {
            let before = TierSet(control.owed(head));
            let is_owed = |&tier: &usize| places[tier].is_none_or(|place| before.has(place));
            control.set_owed(head, (0..places.len()).filter(is_owed).collect::<TierSet>().0);
        }
    }

    fn heads(self) -> impl Iterator<Item = Page> {
        self.parts().map(move |part| self.store.pages[part].head())
    }
}
