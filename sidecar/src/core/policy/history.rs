//! The last use of keys that are not in the pool: those that were evicted, and those asked for but not yet put.
//!
//! It is a table of small sets, each of which forgets its oldest entry when it is full. It grows by linear
//! hashing, a set at a time, so no call ever waits for a rehash.

use kvsidecar_protocol::Key;

use super::usage::Usage;

const WAYS: usize = 8;

/// Stands for a key where a rare collision costs only a wrong hint. It is the same in every run, so that a
/// replay is repeatable.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    /// Keys are usually hashes already, but a client may as well count them up.
    pub(crate) fn of(key: &Key) -> Self {
        let mix = |state: u64, word: &[u8; 8]| {
            let product = u128::from(state ^ u64::from_le_bytes(*word)) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        Self(key.0.as_chunks().0.iter().fold(0x243f_6a88_85a3_08d3, mix))
    }
}

type Set = [(Fingerprint, Usage); WAYS];

pub(crate) struct History {
    sets: Vec<Set>,
    entries: usize,
}

impl History {
    pub(crate) fn new() -> Self {
        Self { sets: vec![Set::default()], entries: 0 }
    }

    pub(crate) fn get(&self, key: Fingerprint) -> Usage {
        let set = &self.sets[self.place(key)];
        set.iter().find(|entry| entry.0 == key).map_or_else(Usage::default, |entry| entry.1)
    }

    pub(crate) fn take(&mut self, key: Fingerprint) -> Usage {
        let place = self.place(key);
        let entry = self.sets[place].iter_mut().find(|entry| entry.0 == key);
        let usage = entry.map_or_else(Usage::default, |entry| std::mem::take(entry).1);
        self.entries -= usize::from(usage.is_known());
        usage
    }

    /// The table grows until it has room for `most` entries.
    pub(crate) fn set(&mut self, key: Fingerprint, usage: Usage, most: usize) {
        if !usage.is_known() {
            return;
        }
        // Sets that are yet to be split are twice as full as the others, and should not overflow either.
        while self.entries > self.sets.len() && self.sets.len() * WAYS < most {
            self.split();
        }
        let place = self.place(key);
        let demand = |entry: &&mut (Fingerprint, Usage)| (entry.0 != key, entry.1.request);
        let entry = self.sets[place].iter_mut().min_by_key(demand).expect("a set has ways");
        self.entries += usize::from(!entry.1.is_known());
        *entry = (key, usage);
    }

    fn place(&self, key: Fingerprint) -> usize {
        let span = self.sets.len().next_power_of_two();
        let place = key.0 as usize & (span - 1);
        if place < self.sets.len() { place } else { place - span / 2 }
    }

    fn split(&mut self) {
        let new = self.sets.len();
        let old = new - (1 << new.ilog2());
        self.sets.push(Set::default());
        for way in 0..WAYS {
            if self.place(self.sets[old][way].0) == new {
                self.sets[new][way] = std::mem::take(&mut self.sets[old][way]);
            }
        }
    }
}
