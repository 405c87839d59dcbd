//! The chunks that one tier has yet to get. The queue holds only keys: pages are lent just before they are
//! written, and few at a time, so a slow tier never keeps a put from finding room.
//!
//! Chunks that have proved their worth go first, and no chunk goes before its parent. So when writes outrun the
//! tier, what eviction or the queue's limit drops is the tail of the least valuable chain.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use hashbrown::HashMap;
use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::messages::TierStatistics;
use kvsidecar_protocol::{Generation, Key};

use super::freshness::Freshness;
use super::pace::Pace;
use super::port::{Answer, FlightId, Port, Work};
use super::{Erasure, Moment};
use crate::store::Store;
use crate::tiers::{Fault, Header, Traits};

const QUEUED_CHUNKS: usize = if cfg!(test) { 1 << 12 } else { 1 << 18 };
const ATTEMPTS: u8 = 3;
/// All tiers together are lent at most this fraction of the pool for writes, or else a chunk each.
const POOL_SHARE: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// A client has put it, and `flush` waits for it.
    Put,
    /// It came from a slower tier.
    Promoted,
    /// The tier has chunks that are useless without it.
    Repair,
}

struct Entry {
    cause: Cause,
    worth: u8,
    /// Rises with each push.
    turn: u64,
    attempts: u8,
}

impl Entry {
    fn order(&self) -> (Reverse<u8>, u64) {
        (Reverse(self.worth), self.turn)
    }
}

struct Batch {
    chunks: Vec<(Key, Generation)>,
    bytes: u64,
    sent: Instant,
}

#[derive(Default)]
pub struct Backlog {
    tier: usize,
    /// Those in the queue and those in flights.
    entries: HashMap<Key, Entry>,
    turns: BTreeSet<u64>,
    queue: BTreeMap<(Reverse<u8>, u64), Key>,
    flights: BTreeMap<FlightId, Batch>,
    last_turn: u64,
    pace: Pace,
    freshness: Freshness,
    /// When a pause ends that has kept the queue from being written.
    resumes_at: Option<Instant>,
}

impl Backlog {
    pub fn new(tier: usize) -> Self {
        Self { tier, ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn has_flights(&self) -> bool {
        !self.flights.is_empty()
    }

    pub fn is_flying(&self, flight: FlightId) -> bool {
        self.flights.contains_key(&flight)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.resumes_at
    }

    /// Marks the end of the queue, for `has_passed`.
    pub fn mark(&self) -> u64 {
        self.last_turn
    }

    pub fn has_passed(&self, mark: u64) -> bool {
        self.turns.first().is_none_or(|&turn| turn > mark)
    }

    pub fn push(&mut self, store: &Store<impl Memory>, key: Key, cause: Cause, counts: &mut TierStatistics) {
        if self.entries.contains_key(&key) {
            return;
        }
        self.last_turn += 1;
        let entry = Entry { cause, worth: self.worth(store, &key), turn: self.last_turn, attempts: 0 };
        self.turns.insert(entry.turn);
        self.queue.insert(entry.order(), key);
        self.entries.insert(key, entry);
        if self.entries.len() > QUEUED_CHUNKS
            && let Some((_, last)) = self.queue.pop_last()
        {
            self.give_up(store, &last, counts);
        }
    }

    /// Moves up those of a lookup's keys that are still queued, since they are wanted again.
    pub fn raise(&mut self, store: &Store<impl Memory>, keys: &[Key]) {
        if self.queue.is_empty() {
            return;
        }
        for key in keys {
            let Some(order) = self.entries.get(key).map(Entry::order) else { continue };
            let worth = self.below_parent(store, key, order.0.0.max(store.worth(key)).max(1));
            if worth > order.0.0 && self.queue.remove(&order).is_some() {
                self.queue.insert((Reverse(worth), order.1), *key);
                self.entries.entry(*key).and_modify(|entry| entry.worth = worth);
            }
        }
    }

    /// Forgets the queued chunks that were removed on purpose.
    pub fn forget(&mut self, erasure: &Erasure, is_removed: impl Fn(&Key) -> bool) {
        let keys = match erasure {
            Erasure::Remove(removal) => removal.keys.clone(),
            Erasure::Clear(_) => self.queue.values().copied().collect(),
        };
        for key in keys.iter().filter(|key| is_removed(key)) {
            if self.entries.get(key).is_some_and(|entry| self.queue.remove(&entry.order()).is_some()) {
                self.end(key);
            }
        }
    }

    /// Starts as many flights as the tier may have. `tiers` is how many share the pool.
    pub fn pump<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        port: &mut Port,
        traits: Traits,
        tiers: usize,
        counts: &mut TierStatistics,
    ) {
        let share = moment.store.usable_bytes() / POOL_SHARE / tiers as u64;
        while !self.queue.is_empty()
            && self.flights.len() < traits.parallel
            && self.pace.allows(self.flights.len(), moment.now)
            && let Some(room) = share.checked_sub(self.flights.values().map(|batch| batch.bytes).sum())
        {
            self.send(moment, port, (traits.chunks, traits.bytes.min(room)), counts);
        }
    }

    /// Call it after `pump`, or in its place.
    pub fn note_time(&mut self, now: Instant) {
        self.resumes_at = self.pace.paused_until().filter(|&until| until > now);
    }

    pub fn land<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        flight: FlightId,
        outcome: Result<Answer, Fault>,
        counts: &mut TierStatistics,
    ) {
        let store = &mut *moment.store;
        let Some(Batch { chunks, bytes, sent }) = self.flights.remove(&flight) else { return };
        // Otherwise a chain that is longer than the tier would be written for ever.
        let may_repair = chunks.iter().any(|(key, _)| self.entries[key].cause != Cause::Repair);
        match outcome {
            Ok(_) => {
                self.pace.succeed();
                counts.written_chunks += chunks.len() as u64;
                counts.written_bytes += bytes;
                chunks.iter().for_each(|(key, generation)| store.settle(key, *generation, self.tier));
            }
            Err(Fault::Throttled(_)) => {
                counts.throttled_requests += 1;
                self.pace.slow_down(self.flights.len() + 1, sent, moment.now);
            }
            Err(_) => {}
        }
        let cost = match outcome {
            Err(Fault::Throttled(_) | Fault::Down) => 0,
            Err(Fault::Refused(_)) => ATTEMPTS,
            Ok(_) | Err(Fault::Unreachable(_)) => 1,
        };
        for (key, _) in &chunks {
            let entry = self.entries.get_mut(key).expect("a flight's chunks have entries");
            entry.attempts = entry.attempts.saturating_add(cost);
            // It may have been removed and put again meanwhile.
            if outcome.is_ok() && !store.owed(key).has(self.tier) {
                self.end(key);
            } else if entry.attempts >= ATTEMPTS {
                self.give_up(store, key, counts);
            } else {
                self.queue.insert(entry.order(), *key);
            }
        }
        if let (Ok(Answer::Written { lacking }), true) = (outcome, may_repair) {
            let ancestors =
                lacking.iter().rev().filter(|&key| chunks.iter().all(|(written, _)| written != key));
            ancestors.for_each(|&key| self.push(store, key, Cause::Repair, counts));
        }
    }

    fn send<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        port: &mut Port,
        (most_chunks, most_bytes): (usize, u64),
        counts: &mut TierStatistics,
    ) {
        let store = &mut *moment.store;
        let (mut chunks, mut batch) = (Vec::new(), Batch { chunks: Vec::new(), bytes: 0, sent: moment.now });
        while chunks.len() < most_chunks
            && (chunks.is_empty() || batch.bytes < most_bytes)
            && let Some((_, key)) = self.queue.pop_first()
        {
            let fits = store.lengths(&key).is_some_and(|lengths| lengths.len() <= Header::MAX_PARTS);
            let Some((loan, header, generation)) = fits.then(|| port.lend(store, &key)).flatten() else {
                self.give_up(store, &key, counts);
                continue;
            };
            batch.bytes += header.payload_bytes();
            batch.chunks.push((key, generation));
            chunks.push((header, loan));
        }
        if chunks.is_empty() {
            return;
        }
        let keys: Vec<Key> = batch.chunks.iter().map(|&(key, _)| key).collect();
        let mut touch = self.freshness.write(store, &keys, moment.now);
        // An ancestor that is still on its way would be taken for lacking, and written twice.
        touch.retain(|key| !self.entries.contains_key(key) || keys.contains(key));
        self.flights.insert(port.start(self.tier, Work::Write { chunks, touch }), batch);
    }

    fn worth(&self, store: &Store<impl Memory>, key: &Key) -> u8 {
        self.below_parent(store, key, store.worth(key))
    }

    fn below_parent(&self, store: &Store<impl Memory>, key: &Key, worth: u8) -> u8 {
        let parent = store.parent(key).and_then(|parent| self.entries.get(&parent));
        parent.map_or(worth, |parent| worth.min(parent.worth))
    }

    fn give_up(&mut self, store: &Store<impl Memory>, key: &Key, counts: &mut TierStatistics) {
        self.end(key);
        counts.dropped_chunks += 1;
        // The store has counted it already if it was evicted.
        if store.owed(key).has(self.tier) {
            store.count_loss();
        }
    }

    fn end(&mut self, key: &Key) {
        self.entries.remove(key).inspect(|entry| _ = self.turns.remove(&entry.turn));
    }
}
