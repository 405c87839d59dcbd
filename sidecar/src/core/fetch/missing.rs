//! What is known of each key that some job lacks.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvsidecar_protocol::Key;

use crate::core::ids::TierSet;
use crate::core::miss::Miss;
use crate::core::query::Place;
use crate::core::scopes::ScopeName;
use crate::core::store::{Pinned, Store};
use crate::core::tiers::{Header, Tier};

/// A key, and which of its job's sizes it is expected to have: 0 for a chain's, and then each group's from 1.
pub(crate) type Item = (Key, usize);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Size {
    /// It is taken to be like its neighbours.
    #[default]
    Usual,
    /// That has failed, so its header must be read first.
    Doubtful,
    /// The lengths of its parts, as a tier's header gives them.
    Known(usize, Vec<u64>),
}

#[derive(Default)]
pub(crate) struct Missing {
    place: Place,
    jobs: u32,
    /// Whether any but warming has wanted it, which evicts nothing.
    may_evict: bool,
    offered_by: TierSet,
    /// Those that cannot supply it, and the worst of their reasons.
    ruled_out: TierSet,
    why: Miss,
    /// Those that are being asked whether they have it.
    asked: TierSet,
    /// The tier that its header or its bytes are on their way from.
    reading: Option<usize>,
    size: Size,
    /// What its header names, once that has been read.
    owner: Option<Arc<ScopeName>>,
    stalls: u32,
    /// The tier that it came from.
    source: Option<usize>,
    /// Once it is in the pool, it stays there for as long as a job lacks the rest.
    pinned: Pinned,
}

impl Missing {
    pub(crate) fn place(&self) -> Place {
        self.place
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.jobs > 1
    }

    pub(crate) fn may_evict(&self) -> bool {
        self.may_evict
    }

    pub(crate) fn offered_by(&self) -> TierSet {
        self.offered_by
    }

    pub(crate) fn is_asked(&self, tier: usize) -> bool {
        self.asked.has(tier)
    }

    pub(crate) fn reading(&self) -> Option<usize> {
        self.reading
    }

    pub(crate) fn size(&self) -> &Size {
        &self.size
    }

    pub(crate) fn owner(&self) -> Option<&Arc<ScopeName>> {
        self.owner.as_ref()
    }

    pub(crate) fn stalls(&self) -> u32 {
        self.stalls
    }

    pub(crate) fn source(&self) -> Option<usize> {
        self.source
    }

    /// Those of the allowed tiers that may still have it.
    pub(crate) fn candidates(&self, key: &Key, allowed: TierSet, tiers: &[Tier]) -> TierSet {
        let may_have = |&tier: &usize| {
            !self.ruled_out.has(tier) && !tiers[tier].is_down() && !tiers[tier].is_removing(key)
        };
        allowed.iter().filter(may_have).collect()
    }

    /// For a key with no candidates.
    pub(crate) fn why_not(&self, key: &Key, allowed: TierSet, tiers: &[Tier]) -> Miss {
        let unasked = (0..tiers.len()).filter(|&tier| !self.ruled_out.has(tier));
        let reason = |tier: usize| match () {
            () if tiers[tier].is_removing(key) => Miss::Cleared,
            () if tiers[tier].is_down() => Miss::TierDown,
            () if !allowed.has(tier) => Miss::Declined,
            () => Miss::NeverSeen,
        };
        unasked.map(reason).fold(self.why, Miss::max)
    }

    /// For a task that begins or ends. Unless it `only_asks`, it reads the header or the chunk.
    pub(crate) fn set_busy(&mut self, tier: usize, only_asks: bool, is_busy: bool) {
        match (only_asks, is_busy) {
            (true, true) => self.asked.insert(tier),
            (true, false) => self.asked.remove(tier),
            (false, _) => self.reading = is_busy.then_some(tier),
        }
    }

    pub(crate) fn note_stall(&mut self) {
        self.stalls += 1;
    }

    pub(crate) fn note_offer(&mut self, tier: usize) {
        if !self.ruled_out.has(tier) {
            self.offered_by.insert(tier);
        }
    }

    pub(crate) fn note_header(&mut self, tier: usize, header: Header) {
        self.offered_by.insert(tier);
        self.size = Size::Known(tier, header.lengths);
        self.owner = Some(header.origin.scope);
    }

    pub(crate) fn doubt_size(&mut self) {
        self.size = Size::Doubtful;
    }

    pub(crate) fn note_arrival(&mut self, tier: usize) {
        self.source = Some(tier);
    }

    pub(crate) fn rule_out(&mut self, tier: usize, why: Miss) {
        self.offered_by.remove(tier);
        self.ruled_out.insert(tier);
        self.why = self.why.max(why);
    }

    /// Returns whether it was lacking only because a read had failed.
    pub(crate) fn forget_failures(&mut self) -> bool {
        let has_failed = self.why == Miss::TierDown;
        if has_failed {
            self.ruled_out = TierSet::default();
            self.why = Miss::NeverSeen;
        }
        has_failed
    }

    /// Returns whether the pool has it.
    pub(crate) fn pin(&mut self, store: &mut Store, key: &Key) -> bool {
        self.unpin(store);
        store.pin_key(&mut self.pinned, key)
    }

    pub(crate) fn unpin(&mut self, store: &mut Store) {
        store.unpin(std::mem::take(&mut self.pinned));
    }
}

#[derive(Default)]
pub(crate) struct MissingKeys(HashMap<Key, Missing>);

impl MissingKeys {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Counts one more job that lacks each.
    pub(crate) fn add(&mut self, items: Vec<(Item, Place)>, may_evict: bool) -> Vec<Item> {
        for &((key, _), place) in &items {
            let missing = self.0.entry(key).or_insert_with(|| Missing { place, ..Missing::default() });
            missing.jobs += 1;
            missing.may_evict |= may_evict;
        }
        items.into_iter().map(|(item, _)| item).collect()
    }

    /// Counts one job fewer.
    pub(crate) fn release(&mut self, store: &mut Store, items: &[Item]) {
        for &(key, _) in items {
            let Entry::Occupied(mut missing) = self.0.entry(key) else {
                unreachable!("a job releases a key once")
            };
            missing.get_mut().jobs -= 1;
            if missing.get().jobs == 0 {
                store.unpin(missing.remove().pinned);
            }
        }
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Missing> {
        self.0.get(key)
    }

    pub(crate) fn get_mut(&mut self, key: &Key) -> Option<&mut Missing> {
        self.0.get_mut(key)
    }

    /// For a key that its job has not released.
    pub(crate) fn of(&mut self, key: &Key) -> &mut Missing {
        self.0.get_mut(key).expect("a job's keys are known")
    }
}
