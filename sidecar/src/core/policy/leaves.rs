//! The chunks that could be evicted, by tenant, class and age. Those that a request may still need rest apart.
//!
//! Rest is measured in pages written to the pool, so the resting chunks take a bounded share of it.

use std::collections::{BTreeMap, BTreeSet};

use super::class::Class;
use super::usage::Usage;
use crate::core::ids::{ChunkId, TenantId};

/// No set is empty.
type Classes = BTreeMap<Class, BTreeSet<(u32, ChunkId)>>;

/// What a chunk's place among the leaves depends on.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Rank {
    pub usage: Usage,
    /// It rests until more pages than this have been written.
    pub rests_until: u64,
}

pub(crate) struct Leaves {
    /// For each tenant.
    by_class: Vec<Classes>,
    /// The resting ones too.
    by_request: BTreeSet<(u32, ChunkId)>,
    resting: BTreeSet<(u64, ChunkId)>,
    written: u64,
}

impl Leaves {
    pub(crate) fn new() -> Self {
        Self { by_class: Vec::new(), by_request: BTreeSet::new(), resting: BTreeSet::new(), written: 1 }
    }

    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    pub(crate) fn count_written(&mut self, pages: u32) {
        self.written += u64::from(pages);
    }

    pub(crate) fn rests(&self, rank: Rank) -> bool {
        rank.rests_until >= self.written
    }

    pub(crate) fn insert(&mut self, id: ChunkId, tenant: TenantId, rank: Rank) {
        let tenant = tenant.0;
        self.by_class.resize_with(self.by_class.len().max(tenant + 1), Classes::new);
        let leaf = (rank.usage.request, id);
        self.by_request.insert(leaf);
        if self.rests(rank) {
            self.resting.insert((rank.rests_until, id));
        } else {
            self.by_class[tenant].entry(rank.usage.class()).or_default().insert(leaf);
        }
    }

    pub(crate) fn remove(&mut self, id: ChunkId, tenant: TenantId, Rank { usage, rests_until }: Rank) {
        let leaf = (usage.request, id);
        if !self.by_request.remove(&leaf) || self.resting.remove(&(rests_until, id)) {
            return;
        }
        let class = usage.class();
        let classes = &mut self.by_class[tenant.0];
        if classes.get_mut(&class).is_some_and(|awake| awake.remove(&leaf) && awake.is_empty()) {
            classes.remove(&class);
        }
    }

    pub(crate) fn of_request(&self, request: u32) -> impl Iterator<Item = ChunkId> {
        let first = ChunkId::from(slotmap::KeyData::from_ffi(0));
        self.by_request.range((request, first)..).take_while(move |leaf| leaf.0 == request).map(|leaf| leaf.1)
    }

    /// Takes out a chunk whose rest is over, to be inserted again.
    pub(crate) fn take_rested(&mut self) -> Option<ChunkId> {
        self.resting.first().filter(|&&(until, _)| until < self.written)?;
        self.resting.pop_first().map(|(_, id)| id)
    }

    /// The oldest and the youngest of a class, with their requests. Worth rises with age and then falls, if it
    /// rises at all, so one of these is worth least.
    pub(crate) fn ends(&self, tenant: TenantId, class: Class) -> impl Iterator<Item = (u32, ChunkId)> {
        let leaves = self.by_class.get(tenant.0).and_then(|classes| classes.get(&class));
        leaves.into_iter().flat_map(|leaves| leaves.first().into_iter().chain(leaves.last())).copied()
    }

    pub(crate) fn classes(&self, tenant: TenantId) -> impl Iterator<Item = Class> {
        self.by_class.get(tenant.0).into_iter().flat_map(Classes::keys).copied()
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn count(&self) -> usize {
        self.resting.len() + self.by_class.iter().flat_map(Classes::values).map(BTreeSet::len).sum::<usize>()
    }
}
