//! The removals and clears that one tier has yet to carry out. Until it has, it is not read for the removed keys.

use std::collections::VecDeque;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvsidecar_protocol::Key;

use super::port::{Answer, FlightId, Port, Work};
use crate::cutoffs::Cutoff;
use crate::tiers::Fault;

/// The most keys in one flight.
const REMOVED_KEYS: usize = 512;
const QUEUED: usize = 4096;
const ATTEMPTS: u8 = 8;

#[derive(Clone)]
pub enum Erasure {
    Remove(Removal),
    Clear(Vec<Cutoff>),
}

#[derive(Clone, Debug)]
pub struct Removal {
    pub keys: Vec<Key>,
    /// If given, an object whose header names another tenant stays.
    pub tenant: Option<String>,
}

impl Removal {
    /// Of whatever is under these keys.
    pub fn of(keys: Vec<Key>) -> Self {
        Self { keys, tenant: None }
    }
}

#[derive(Default)]
pub struct Erasures {
    queue: VecDeque<Erasure>,
    /// The first one's.
    flight: Option<FlightId>,
    attempts: u8,
    hidden: HashMap<Key, u32>,
    ended: u64,
}

impl Erasures {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn count(&self) -> usize {
        self.queue.len()
    }

    pub fn hides(&self, key: &Key) -> bool {
        self.hidden.contains_key(key)
    }

    pub fn is_flying(&self, flight: FlightId) -> bool {
        self.flight == Some(flight)
    }

    pub fn has_passed(&self, mark: u64) -> bool {
        self.ended >= mark
    }

    /// Returns a mark for `has_passed`, or `None` if too many are queued.
    pub fn push(&mut self, erasure: &Erasure) -> Option<u64> {
        if self.queue.len() >= QUEUED {
            return None;
        }
        match erasure {
            Erasure::Clear(_) => self.queue.push_back(erasure.clone()),
            Erasure::Remove(Removal { keys, tenant }) => {
                keys.iter().for_each(|&key| *self.hidden.entry(key).or_default() += 1);
                self.queue
                    .extend(keys.chunks(REMOVED_KEYS).map(|keys| {
                        Erasure::Remove(Removal { keys: keys.to_vec(), tenant: tenant.clone() })
                    }));
            }
        }
        Some(self.ended + self.queue.len() as u64)
    }

    pub fn pump(&mut self, port: &mut Port, tier: usize) {
        let work = match self.queue.front().filter(|_| self.flight.is_none()) {
            Some(Erasure::Remove(removal)) => Work::Remove(removal.clone()),
            Some(Erasure::Clear(cutoffs)) => Work::Clear(cutoffs.clone()),
            None => return,
        };
        self.flight = Some(port.start(tier, work));
    }

    /// One that a tier refuses is given up. Any other failure has it sent again, once the tier is up.
    /// Returns whether it has been given up.
    pub fn land(&mut self, outcome: &Result<Answer, Fault>) -> bool {
        self.flight = None;
        self.attempts += u8::from(!matches!(outcome, Err(Fault::Down | Fault::Throttled(_))));
        if !matches!(outcome, Ok(_) | Err(Fault::Refused(_))) && self.attempts < ATTEMPTS {
            return false;
        }
        (self.attempts, self.ended) = (0, self.ended + 1);
        if let Some(Erasure::Remove(removal)) = self.queue.pop_front() {
            self.reveal(removal.keys);
        }
        outcome.is_err()
    }

    fn reveal(&mut self, keys: Vec<Key>) {
        for key in keys {
            let Entry::Occupied(mut count) = self.hidden.entry(key) else { continue };
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
