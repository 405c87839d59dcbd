//! The chunks that could be evicted, by class and age. Those that a request may still need rest apart.
//!
//! Rest is measured in pages written to the pool, so the resting chunks take a bounded share of it.

use std::collections::BTreeSet;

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
    by_class: Vec<BTreeSet<(u32, ChunkId)>>,
    resting: BTreeSet<(u64, ChunkId)>,
    written: u64,
}

impl Leaves {
    pub fn new() -> Self {
        Self { by_class: Vec::new(), resting: BTreeSet::new(), written: 1 }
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
        if self.rests(standing) {
            self.resting.insert((standing.rests_until, id));
            return;
        }
        let class = standing.usage.class().index();
        if class >= self.by_class.len() {
            self.by_class.resize_with(class + 1, BTreeSet::new);
        }
        self.by_class[class].insert((standing.usage.request, id));
    }

    pub fn remove(&mut self, id: ChunkId, Standing { usage, rests_until }: Standing) {
        let awake = self.by_class.get_mut(usage.class().index()).filter(|_| rests_until < self.written);
        if !awake.is_some_and(|awake| awake.remove(&(usage.request, id))) {
            self.resting.remove(&(rests_until, id));
        }
    }

    /// Takes out a chunk whose rest is over, to be inserted again.
    pub fn take_rested(&mut self) -> Option<ChunkId> {
        self.resting.first().filter(|&&(until, _)| until < self.written)?;
        self.resting.pop_first().map(|(_, id)| id)
    }

    /// The oldest and the youngest of a class, with their requests. Worth rises with age and then falls, if it
    /// rises at all, so one of these is worth least.
    pub fn ends(&self, class: Class) -> impl Iterator<Item = (u32, ChunkId)> {
        let leaves = self.by_class.get(class.index());
        leaves.into_iter().flat_map(|leaves| leaves.first().into_iter().chain(leaves.last())).copied()
    }

    pub fn classes(&self) -> impl Iterator<Item = Class> {
        let occupied = self.by_class.iter().enumerate().filter(|(_, leaves)| !leaves.is_empty());
        occupied.filter_map(|(index, _)| Class::from_index(index))
    }

    pub fn count(&self) -> usize {
        self.resting.len() + self.by_class.iter().map(BTreeSet::len).sum::<usize>()
    }
}
