//! The removals and clears that one tier has yet to carry out. Until it has, it is not read for the removed keys.
//!
//! Each starts after the writes before it have ended. Later writes wait for a removal to end. A clear may take
//! minutes and spares what is written after its start, so they wait only for that.

use std::collections::{BTreeMap, VecDeque};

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

struct Job {
    /// Rises with each push.
    number: u64,
    erasure: Erasure,
    attempts: u8,
}

#[derive(Default)]
pub struct Erasures {
    queue: VecDeque<Job>,
    flights: BTreeMap<FlightId, Job>,
    hidden: HashMap<Key, u32>,
    last_number: u64,
}

impl Erasures {
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub fn count(&self) -> usize {
        self.queue.len() + self.flights.len()
    }

    pub fn hides(&self, key: &Key) -> bool {
        self.hidden.contains_key(key)
    }

    pub fn is_flying(&self, flight: FlightId) -> bool {
        self.flights.contains_key(&flight)
    }

    /// Whether a write that started now might be erased.
    pub fn holds_back_writes(&self) -> bool {
        !self.queue.is_empty() || self.is_removing()
    }

    pub fn has_passed(&self, mark: u64) -> bool {
        self.flights.values().chain(&self.queue).all(|job| job.number > mark)
    }

    /// Returns a mark for `has_passed`, or `None` if too many are queued.
    pub fn push(&mut self, erasure: &Erasure) -> Option<u64> {
        if self.count() >= QUEUED {
            return None;
        }
        match erasure {
            Erasure::Clear(_) => self.enqueue(erasure.clone()),
            Erasure::Remove(Removal { keys, tenant }) => {
                keys.iter().for_each(|&key| *self.hidden.entry(key).or_default() += 1);
                for keys in keys.chunks(REMOVED_KEYS) {
                    self.enqueue(Erasure::Remove(Removal { keys: keys.to_vec(), tenant: tenant.clone() }));
                }
            }
        }
        Some(self.last_number)
    }

    /// Call it while no write is in the air.
    pub fn pump(&mut self, port: &mut Port, tier: usize) {
        while !self.is_removing()
            && let Some(job) = self.queue.pop_front()
        {
            let work = match &job.erasure {
                Erasure::Remove(removal) => Work::Remove(removal.clone()),
                Erasure::Clear(cutoffs) => Work::Clear(cutoffs.clone()),
            };
            self.flights.insert(port.start(tier, work), job);
        }
    }

    /// One that a tier refuses is given up. Any other failure has it sent again, once the tier is up.
    /// Returns whether it has been given up.
    pub fn land(&mut self, flight: FlightId, outcome: &Result<Answer, Fault>) -> bool {
        let Some(mut job) = self.flights.remove(&flight) else { return false };
        job.attempts += u8::from(!matches!(outcome, Err(Fault::Down | Fault::Throttled(_))));
        if !matches!(outcome, Ok(_) | Err(Fault::Refused(_))) && job.attempts < ATTEMPTS {
            self.queue.push_front(job);
            return false;
        }
        if let Erasure::Remove(removal) = job.erasure {
            self.reveal(removal.keys);
        }
        outcome.is_err()
    }

    fn enqueue(&mut self, erasure: Erasure) {
        self.last_number += 1;
        self.queue.push_back(Job { number: self.last_number, erasure, attempts: 0 });
    }

    /// No flight starts while a removal is in the air, so that is always the last.
    fn is_removing(&self) -> bool {
        self.flights.values().next_back().is_some_and(|job| matches!(job.erasure, Erasure::Remove(_)))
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
