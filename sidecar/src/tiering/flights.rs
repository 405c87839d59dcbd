//! The flights that ask and read: starting them, what their answers teach, and cancelling those that stall.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::{ClientId, HoldId, Key};
use tracing::warn;

use super::backlog::Cause;
use super::port::{Answer, FlightId, Loan, Port, Received, Work};
use super::wants::{Shape, Want, Wants};
use super::{Erasure, Moment, Removal, Shortfall, TierState};
use crate::store::Store;
use crate::tiers::{Fault, Header};

/// A chunk's wait doubles with each of its stalls, this many times at most.
const DOUBLINGS: u32 = 6;

/// A chunk to read into pages that were reserved for parts of these lengths.
pub struct Reading {
    pub key: Key,
    pub lengths: Vec<u64>,
    pub loan: Loan,
}

enum Purpose {
    Contains,
    Peek,
    /// Each chunk's lengths and holds.
    Read(Vec<(Vec<u64>, Vec<HoldId>)>),
}

struct Flight {
    tier: usize,
    keys: Vec<Key>,
    purpose: Purpose,
    /// Those of its keys that were removed after it was sent.
    void: HashSet<Key>,
    bytes: u64,
    received: u64,
    sent: Instant,
    heard: Instant,
    /// The bytes that were in the air then.
    queued: u64,
    longest_silence: Duration,
    stalls: u32,
    /// Whether it had the link to itself, and has yet to give a sample of the latency.
    is_timed: bool,
}

#[derive(Default)]
pub struct Flights(BTreeMap<FlightId, Flight>);

/// All that starting a flight changes.
pub struct Dispatcher<'a> {
    pub flights: &'a mut Flights,
    pub wants: &'a mut Wants,
    pub states: &'a mut [TierState],
    pub port: &'a mut Port,
    pub now: Instant,
}

impl Dispatcher<'_> {
    pub fn has_room(&mut self, tier: usize, is_urgent: bool) -> bool {
        let state = &mut self.states[tier];
        state.link.has_room(state.traits, is_urgent, self.now)
    }

    pub fn ask(&mut self, tier: usize, keys: Vec<Key>) {
        self.start(tier, Work::Contains(keys.clone()), keys, Purpose::Contains, 0);
    }

    pub fn peek(&mut self, tier: usize, keys: Vec<Key>) {
        self.start(tier, Work::Peek(keys.clone()), keys, Purpose::Peek, 0);
    }

    pub fn read(&mut self, tier: usize, chunks: Vec<Reading>) {
        let keys = chunks.iter().map(|chunk| chunk.key).collect();
        let bytes = chunks.iter().flat_map(|chunk| &chunk.lengths).sum();
        let expected = chunks.iter().map(|chunk| (chunk.lengths.clone(), chunk.loan.holds.clone())).collect();
        let work = Work::Read(chunks.into_iter().map(|chunk| (chunk.key, chunk.loan)).collect());
        self.start(tier, work, keys, Purpose::Read(expected), bytes);
    }

    fn start(&mut self, tier: usize, work: Work, keys: Vec<Key>, purpose: Purpose, bytes: u64) {
        let mut stalls = 0;
        for key in &keys {
            let Some(want) = self.wants.get_mut(key) else { continue };
            stalls = stalls.max(want.stalls);
            match purpose {
                Purpose::Contains => want.asking.insert(tier),
                Purpose::Peek | Purpose::Read(_) => want.flying = Some(tier),
            }
        }
        let link = &mut self.states[tier].link;
        let flight = Flight {
            tier,
            keys,
            purpose,
            void: HashSet::new(),
            bytes,
            received: 0,
            sent: self.now,
            heard: self.now,
            queued: link.bytes_in_air,
            longest_silence: Duration::ZERO,
            stalls,
            is_timed: link.flights == 0,
        };
        link.flights += 1;
        link.bytes_in_air += bytes;
        self.flights.0.insert(self.port.start(tier, work), flight);
    }

    /// Cancels the flights that have been silent for too long, whose keys are then sent again, and the reads
    /// that nobody wants any more. Returns when the next may have stalled.
    pub fn cancel_hopeless(&mut self) -> Option<Instant> {
        let (mut cancelled, mut next) = (Vec::new(), None);
        for (&id, flight) in &self.flights.0 {
            let state = &self.states[flight.tier];
            let patience = state.link.patience(flight.queued) * (1 << flight.stalls.min(DOUBLINGS));
            let stalls_at = state.traits.is_streamed.then_some(flight.heard + patience);
            let is_stalled = stalls_at.is_some_and(|at| self.now >= at);
            // A small one is let end, which keeps its connection.
            let is_large = flight.received > 0 && flight.received < flight.bytes;
            let is_unwanted = flight.keys.iter().all(|key| self.wants.get(key).is_none());
            if is_stalled || is_large && is_unwanted {
                cancelled.push((id, is_stalled));
            } else {
                next = next.into_iter().chain(stalls_at).min();
            }
        }
        for (id, is_stalled) in cancelled {
            let flight = self.flights.take(id, self.states, self.wants).expect("it was just seen");
            self.port.cancel(id, flight.tier, is_stalled);
            self.states[flight.tier].counts.stalled_requests += u64::from(is_stalled);
            for key in flight.keys.iter().filter(|_| is_stalled) {
                self.wants.get_mut(key).into_iter().for_each(|want| want.stalls += 1);
            }
        }
        next
    }
}

impl Flights {
    pub fn void(&mut self, removed: &[Key]) {
        if self.0.is_empty() {
            return;
        }
        let removed: HashSet<&Key> = removed.iter().collect();
        for flight in self.0.values_mut() {
            flight.void.extend(flight.keys.iter().filter(|key| removed.contains(key)));
        }
    }

    pub fn hear(
        &mut self,
        states: &mut [TierState],
        wants: &mut Wants,
        id: FlightId,
        bytes: u64,
        now: Instant,
    ) {
        let Some(flight) = self.0.get_mut(&id) else { return };
        let state = &mut states[flight.tier];
        if std::mem::take(&mut flight.is_timed) {
            state.link.note_latency(now.saturating_duration_since(flight.sent));
        }
        // Bytes are flowing, so the tier very likely has this chain.
        if let Some(want) = wants.get_mut(&flight.keys[0]).filter(|want| !want.lacks.has(flight.tier)) {
            want.has.insert(flight.tier);
        }
        state.link.bytes_in_air -= bytes.min(flight.bytes).saturating_sub(flight.received);
        flight.deliver(state, bytes, now);
    }

    pub fn land<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        states: &mut [TierState],
        wants: &mut Wants,
        port: &mut Port,
        (id, outcome): (FlightId, Result<Answer, Fault>),
    ) {
        let Some(mut flight) = self.take(id, states, wants) else { return };
        let state = &mut states[flight.tier];
        let answer = match outcome {
            Ok(answer) => answer,
            Err(Fault::Throttled(_)) => {
                state.counts.throttled_requests += 1;
                return state.link.pace.slow_down(state.link.flights + 1, flight.sent, moment.now);
            }
            Err(_) => return flight.fail(wants),
        };
        flight.measure(state, &answer, moment.now);
        let mut landing =
            Landing { store: moment.store, states, wants, client: port.client, tier: flight.tier };
        let keys = flight.keys.iter().map(|key| Some(key).filter(|&key| !flight.void.contains(key)));
        match (answer, &flight.purpose) {
            (Answer::Contains(answers), Purpose::Contains) if answers.len() == flight.keys.len() => {
                keys.zip(answers).for_each(|(key, has)| landing.contains(key, has));
            }
            (Answer::Headers(headers), Purpose::Peek) => {
                // The first key after the headers is absent, and nothing is known of the rest.
                let answers = headers.into_iter().map(Some).chain([None]);
                keys.zip(answers).for_each(|(key, header)| landing.header(key, header));
            }
            (Answer::Read(answers), Purpose::Read(expected)) if answers.len() == expected.len() => {
                for ((key, received), (lengths, holds)) in keys.zip(answers).zip(expected) {
                    if matches!(received, Received::Absent) {
                        port.note_unwritten(holds);
                    }
                    landing.chunk(key, received, lengths, holds);
                }
            }
            _ => flight.fail(wants),
        }
    }

    fn take(&mut self, id: FlightId, states: &mut [TierState], wants: &mut Wants) -> Option<Flight> {
        let flight = self.0.remove(&id)?;
        let link = &mut states[flight.tier].link;
        link.flights -= 1;
        link.bytes_in_air -= flight.bytes - flight.received;
        for key in &flight.keys {
            let Some(want) = wants.get_mut(key) else { continue };
            match flight.purpose {
                Purpose::Contains => want.asking.remove(flight.tier),
                Purpose::Peek | Purpose::Read(_) => want.flying = None,
            }
        }
        Some(flight)
    }
}

impl Flight {
    fn deliver(&mut self, state: &mut TierState, bytes: u64, now: Instant) {
        let new = bytes.min(self.bytes).saturating_sub(self.received);
        if new > 0 {
            state.link.note_delivery(state.traits, self.sent, self.received > 0, new, now);
        }
        self.received += new;
        self.longest_silence = self.longest_silence.max(now.saturating_duration_since(self.heard));
        (self.heard, self.queued) = (now, state.link.bytes_in_air);
    }

    fn measure(&mut self, state: &mut TierState, answer: &Answer, now: Instant) {
        let bytes_of = |received: &Received| match received {
            Received::Intact(header) => header.payload_bytes(),
            Received::Absent | Received::Wrong => 0,
        };
        let bytes = if let Answer::Read(answers) = answer { answers.iter().map(bytes_of).sum() } else { 0 };
        if self.is_timed && bytes == 0 {
            state.link.note_latency(now.saturating_duration_since(self.sent));
        }
        self.deliver(state, bytes, now);
        state.link.note_silence(self.longest_silence);
        state.link.pace.succeed();
    }

    fn fail(&self, wants: &mut Wants) {
        for key in &self.keys {
            wants.get_mut(key).into_iter().for_each(|want| want.rule_out(self.tier, Shortfall::Unreachable));
        }
    }
}

/// Takes in one tier's answers. A key of `None` is one that has been removed since it was asked for.
struct Landing<'a, M> {
    store: &'a mut Store<M>,
    states: &'a mut [TierState],
    wants: &'a mut Wants,
    client: ClientId,
    tier: usize,
}

impl<M: Memory> Landing<'_, M> {
    fn contains(&mut self, key: Option<&Key>, has: bool) {
        let Some(want) = key.and_then(|key| self.wants.get_mut(key)) else { return };
        if !has {
            want.rule_out(self.tier, Shortfall::Absent);
        } else if !want.lacks.has(self.tier) {
            want.has.insert(self.tier);
        }
    }

    fn header(&mut self, key: Option<&Key>, header: Option<Option<Header>>) {
        let Some((key, want)) = key.and_then(|key| Some((key, self.wants.get_mut(key)?))) else { return };
        match header {
            None => want.rule_out(self.tier, Shortfall::Absent),
            Some(None) => discard(&mut self.states[self.tier], self.tier, key, want),
            Some(Some(header)) => {
                if let Some(why) = why_unserved(self.store, &header) {
                    return want.rule_out(self.tier, why);
                }
                want.has.insert(self.tier);
                want.shape = Shape::Known(self.tier, header.lengths);
                want.owner = Some(header.namespace.tenant);
            }
        }
    }

    fn chunk(&mut self, key: Option<&Key>, received: Received, lengths: &[u64], holds: &[HoldId]) {
        let Some((key, want)) = key.and_then(|key| Some((key, self.wants.get_mut(key)?))) else { return };
        let header = match received {
            Received::Absent => return want.rule_out(self.tier, Shortfall::Absent),
            Received::Intact(header) if header.lengths == lengths => header,
            _ if want.shape == Shape::Known(self.tier, lengths.to_vec()) => {
                return discard(&mut self.states[self.tier], self.tier, key, want);
            }
            _ => {
                want.has.insert(self.tier);
                want.shape = Shape::Doubtful;
                return;
            }
        };
        let counts = &mut self.states[self.tier].counts;
        counts.read_chunks += 1;
        counts.read_bytes += header.payload_bytes();
        // A clear may have come while it was on its way.
        if let Some(why) = why_unserved(self.store, &header) {
            return want.rule_out(self.tier, why);
        }
        if want.is_optional && self.store.exceeds_quota(&header.namespace.tenant, lengths) {
            return want.rule_out(self.tier, Shortfall::NoRoom);
        }
        let admitted =
            self.store.admit(self.client, holds, (*key, want.place), (&header.namespace, header.birth));
        if admitted.is_err() || !want.keep(self.store, key) {
            return want.rule_out(self.tier, Shortfall::NoRoom);
        }
        want.from = Some(self.tier);
        for faster in self.states[..self.tier].iter_mut().filter(|state| !state.traits.is_read_only) {
            faster.backlog.push(self.store, *key, Cause::Promoted, &mut faster.counts);
        }
    }
}

fn why_unserved(store: &Store<impl Memory>, header: &Header) -> Option<Shortfall> {
    if header.birth <= store.cleared_at(&header.namespace) {
        return Some(Shortfall::Cleared);
    }
    (header.birth <= store.expired_at()).then_some(Shortfall::Expired)
}

fn discard(state: &mut TierState, tier: usize, key: &Key, want: &mut Want) {
    warn!(tier = tier + 1, ?key, "removing a corrupt chunk");
    state.counts.corrupt_chunks += 1;
    state.erase(&Erasure::Remove(Removal::of(vec![*key])));
    want.rule_out(tier, Shortfall::Corrupt);
}
