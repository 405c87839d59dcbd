//! The chunks that could be evicted, by class and age. Those that a request may still need rest apart.
//!
//! Rest is measured in pages written to the pool, so the resting chunks take a bounded share of it.

use std::collections::{BTreeMap, BTreeSet};

use super::class::Class;
use super::usage::Usage;
use crate::store::index::ChunkId;

/// What a chunk's place among the leaves depends on.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Standing {
    pub usage: Usage,
    /// It rests until more pages than this have been written.
    pub rests_until: u64,
}

pub struct Leaves {
    /// No set is empty.
    by_class: BTreeMap<Class, BTreeSet<(u32, ChunkId)>>,
    /// The resting ones too.
    by_request: BTreeSet<(u32, ChunkId)>,
    resting: BTreeSet<(u64, ChunkId)>,
    written: u64,
}

impl Leaves {
    pub fn new() -> Self {
        Self { by_class: BTreeMap::new(), by_request: BTreeSet::new(), resting: BTreeSet::new(), written: 1 }
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn count_written(&mut self, pages: u32) {
        self.written += u64::from(pages);
    }

    pub fn rests(&self, standing: Standing) -> bool {
        standing.rests_until >= self.written
    }

    pub fn insert(&mut self, id: ChunkId, standing: Standing) {
        let leaf = (standing.usage.request, id);
        self.by_request.insert(leaf);
        if self.rests(standing) {
            self.resting.insert((standing.rests_until, id));
        } else {
            self.by_class.entry(standing.usage.class()).or_default().insert(leaf);
        }
    }

    pub fn remove(&mut self, id: ChunkId, Standing { usage, rests_until }: Standing) {
        let leaf = (usage.request, id);
        if !self.by_request.remove(&leaf) || self.resting.remove(&(rests_until, id)) {
            return;
        }
        let class = usage.class();
        if self.by_class.get_mut(&class).is_some_and(|awake| awake.remove(&leaf) && awake.is_empty()) {
            self.by_class.remove(&class);
        }
    }

    pub fn of_request(&self, request: u32) -> impl Iterator<Item = ChunkId> {
        let first = ChunkId::from(slotmap::KeyData::from_ffi(0));
        self.by_request.range((request, first)..).take_while(move |leaf| leaf.0 == request).map(|leaf| leaf.1)
    }

    /// Takes out a chunk whose rest is over, to be inserted again.
    pub fn take_rested(&mut self) -> Option<ChunkId> {
        self.resting.first().filter(|&&(until, _)| until < self.written)?;
        self.resting.pop_first().map(|(_, id)| id)
    }

    /// The oldest and the youngest of a class, with their requests. Worth rises with age and then falls, if it
    /// rises at all, so one of these is worth least.
    pub fn ends(&self, class: Class) -> impl Iterator<Item = (u32, ChunkId)> {
        let leaves = self.by_class.get(&class);
        leaves.into_iter().flat_map(|leaves| leaves.first().into_iter().chain(leaves.last())).copied()
    }

    pub fn classes(&self) -> impl Iterator<Item = Class> {
        self.by_class.keys().copied()
    }

    pub fn count(&self) -> usize {
        self.resting.len() + self.by_class.values().map(BTreeSet::len).sum::<usize>()
    }
}
