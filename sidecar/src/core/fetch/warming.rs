//! The lists of other pools, from which a new one is filled a batch at a time. That takes only room that nothing
//! uses, and ends at the first eviction for lack of room, or at a clear. The chunks of a list that turns out to be
//! unreadable make room for the others.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::Key;

use super::missing::Item;
use super::route::Sizes;
use crate::core::query::Place;
use crate::core::store::{ChunkList, PastUse, Store};

/// A batch takes at most this fraction of the pool, or else one chunk.
const POOL_SHARE: u64 = 8;
const BATCH_CHUNKS: usize = 2048;

#[derive(Default)]
pub(crate) struct Batch {
    /// The tier that its list came from.
    pub tier: usize,
    pub items: Vec<(Item, Place)>,
    /// These have one entry for each item.
    pub sizes: Sizes,
    pub past_uses: Vec<PastUse>,
}

#[derive(Default)]
pub(crate) struct Lists {
    /// Each with the tier that it came from.
    lists: VecDeque<(usize, ChunkList)>,
    /// How many chunks of the first have been dealt with.
    taken: usize,
    has_ended: bool,
    /// The keys that have been in a batch, by the pool of their list.
    fetched: HashMap<u64, Vec<Key>>,
    /// Those to evict again, each after its parent.
    unreadable: Vec<Key>,
}

impl Lists {
    pub(crate) fn add(&mut self, store: &mut Store, tier: usize, list: ChunkList) {
        if !self.has_ended {
            list.adopt(store);
            self.lists.push_back((tier, list));
        }
    }

    /// How many chunks have yet to be in a batch.
    pub(crate) fn left(&self) -> usize {
        self.lists.iter().map(|(_, list)| list.count()).sum::<usize>() - self.taken
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(crate) fn end(&mut self) {
        self.lists.clear();
        (self.taken, self.has_ended) = (0, true);
    }

    /// Gives up the lists from this pool.
    pub(crate) fn withdraw(&mut self, pool: u64) {
        if self.lists.front().is_some_and(|(_, list)| list.pool == pool) {
            self.taken = 0;
        }
        self.lists.retain(|(_, list)| list.pool != pool);
        self.unreadable.extend(self.fetched.remove(&pool).unwrap_or_default());
    }

    /// Evicts some of what such lists have brought. Returns whether there was any.
    pub(crate) fn take_back(&mut self, store: &mut Store) -> bool {
        let keys = self.unreadable.split_off(self.unreadable.len().saturating_sub(BATCH_CHUNKS));
        keys.iter().rev().for_each(|key| PastUse::take_back(store, key));
        !keys.is_empty()
    }

    pub(crate) fn next_batch(&mut self, store: &Store) -> Option<Batch> {
        let &(tier, ref list) = self.lists.front()?;
        let geometry = store.geometry();
        let share = u64::from(geometry.pages()) / POOL_SHARE;
        let unused = u64::from(geometry.pages() - store.pages.usable() + store.pages.free().count());
        let mut batch = Batch { tier, ..Batch::default() };
        let mut chosen = HashSet::new();
        let mut pages = 0;
        let end = list.count().min(self.taken + BATCH_CHUNKS);
        while self.taken < end && pages <= share.min(unused) {
            self.taken += 1;
            let Some((key, place, lengths, past_use)) = list.chunk(self.taken - 1) else { continue };
            let has_parent =
                place.parent().is_none_or(|parent| chosen.contains(&parent) || store.has(&parent));
            if !has_parent || store.has(&key) || !chosen.insert(key) {
                continue;
            }
            pages += lengths.iter().map(|&length| geometry.pages_for(length)).sum::<u64>();
            if pages <= unused {
                batch.items.push(((key, batch.sizes.len()), place));
                batch.sizes.push(Some(lengths.to_vec()));
                batch.past_uses.push(past_use);
                self.fetched.entry(list.pool).or_default().push(key);
            }
        }
        if pages > unused || self.taken == list.count() {
            self.lists.pop_front();
            self.taken = 0;
        }
        Some(batch)
    }
}
