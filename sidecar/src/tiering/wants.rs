//! What is known of each key that some fetch lacks. Fetches that share a key share this, and so its one flight.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::Memory;

use super::Shortfall;
use super::fetch::Item;
use crate::store::{Guarded, Place, Store, TierSet};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Shape {
    /// It is taken to be like its neighbours.
    #[default]
    Usual,
    /// That has failed, so its header must be read first.
    Doubtful,
    /// The lengths of its parts, as a tier's header gives them.
    Known(usize, Vec<u64>),
}

pub struct Want {
    pub place: Place,
    pub users: u32,
    /// Whether only warming has wanted it, which evicts nothing.
    pub is_optional: bool,
    pub has: TierSet,
    /// Those that cannot supply it, and the worst of their reasons.
    pub lacks: TierSet,
    pub why: Shortfall,
    /// Those that are being asked whether they have it.
    pub asking: TierSet,
    /// The tier that its header or its bytes are on their way from.
    pub flying: Option<usize>,
    pub shape: Shape,
    /// The tenant that its header names, once that has been read.
    pub owner: Option<String>,
    pub stalls: u32,
    /// The tier that it came from.
    pub from: Option<usize>,
    /// Once it is in the pool, it stays there for as long as it is wanted.
    guard: Guarded,
}

impl Want {
    pub fn rule_out(&mut self, tier: usize, why: Shortfall) {
        self.has.remove(tier);
        self.lacks.insert(tier);
        self.why = self.why.max(why);
    }

    pub fn forget_failures(&mut self) {
        if self.why == Shortfall::Unreachable {
            self.lacks = TierSet::default();
            self.why = Shortfall::Absent;
        }
    }

    /// Returns whether the pool has it.
    pub fn keep(&mut self, store: &mut Store<impl Memory>, key: &Key) -> bool {
        store.unguard(std::mem::take(&mut self.guard));
        store.guard(&mut self.guard, key)
    }
}

#[derive(Default)]
pub struct Wants(HashMap<Key, Want>);

impl Wants {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Counts one more user of each.
    pub fn add_all(&mut self, items: Vec<(Item, Place)>) -> Vec<Item> {
        items.iter().for_each(|&((key, _), place)| self.add(key, place).is_optional = false);
        items.into_iter().map(|(item, _)| item).collect()
    }

    /// The same, for a user that takes only spare room.
    pub fn add_optional(&mut self, items: Vec<(Item, Place)>) -> Vec<Item> {
        items.iter().for_each(|&((key, _), place)| _ = self.add(key, place));
        items.into_iter().map(|(item, _)| item).collect()
    }

    fn add(&mut self, key: Key, place: Place) -> &mut Want {
        let new = || Want {
            place,
            users: 0,
            is_optional: true,
            has: TierSet::default(),
            lacks: TierSet::default(),
            why: Shortfall::Absent,
            asking: TierSet::default(),
            flying: None,
            shape: Shape::Usual,
            owner: None,
            stalls: 0,
            from: None,
            guard: Guarded::default(),
        };
        let want = self.0.entry(key).or_insert_with(new);
        want.users += 1;
        want
    }

    pub fn drop_one(&mut self, store: &mut Store<impl Memory>, key: Key) {
        let Entry::Occupied(mut want) = self.0.entry(key) else { return };
        want.get_mut().users -= 1;
        if want.get().users == 0 {
            store.unguard(want.remove().guard);
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Want> {
        self.0.get(key)
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Want> {
        self.0.get_mut(key)
    }

    /// For a key of a fetch that has not ended.
    pub fn of(&mut self, key: &Key) -> &mut Want {
        self.0.get_mut(key).expect("a fetch's keys are wanted")
    }
}
