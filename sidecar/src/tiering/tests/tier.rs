//! A tier behind a link whose bandwidth its flights share. Time passes a millisecond at a time.

use fastrand::Rng;
use hashbrown::HashMap;
use kvsidecar_protocol::{Key, Namespace, Timestamp};

use super::flaws::Flaw;
use crate::tiering::{Answer, Event, FlightId, Loan, Received, Work};
use crate::tiers::{Fault, Header, Traits};

/// Whose bytes are in the pool, by the offset of each page.
#[derive(Default)]
pub struct Contents(pub HashMap<u64, Option<Key>>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behaviour {
    Well,
    /// One flight in this many never ends.
    Stalling(u32),
    Lying,
    /// It refuses flights beyond this many.
    Throttling(usize),
    Dead,
}

struct Flight {
    id: FlightId,
    work: Work,
    /// What the tier had when the request came.
    found: Vec<Option<Header>>,
    fault: Option<Fault>,
    age: u64,
    /// The age at which bytes begin to flow.
    starts: u64,
    bytes: u64,
    moved: u64,
}

pub struct Tier {
    pub traits: Traits,
    pub latency: u64,
    /// In bytes a millisecond.
    pub bandwidth: u64,
    /// How much longer than other flights a clear takes.
    pub clear_time: u64,
    pub behaviour: Behaviour,
    pub objects: HashMap<Key, Header>,
    /// How many keys its flights have named in all.
    pub named_keys: usize,
    flights: Vec<Flight>,
}

impl Tier {
    pub fn like_valkey(latency: u64, bandwidth: u64) -> Self {
        let local = Traits::local(32, 2 << 20, 4);
        Self::new(
            Traits { most_parallel: 64, asked_keys: 1024, is_streamed: true, ..local },
            latency,
            bandwidth,
        )
    }

    pub fn like_s3(latency: u64, bandwidth: u64) -> Self {
        let local = Traits::local(1, 0, 32);
        Self::new(
            Traits { most_parallel: 256, asked_keys: 1, is_streamed: true, ..local },
            latency,
            bandwidth,
        )
    }

    pub fn like_a_disk() -> Self {
        Self::new(Traits { is_shared: false, ..Traits::local(8, 4 << 20, 8) }, 1, 2_000_000)
    }

    fn new(traits: Traits, latency: u64, bandwidth: u64) -> Self {
        let (objects, flights) = Default::default();
        Self {
            traits,
            latency,
            bandwidth,
            clear_time: 0,
            behaviour: Behaviour::Well,
            objects,
            named_keys: 0,
            flights,
        }
    }

    pub fn with(self, keys: &[Key], size: u64) -> Self {
        self.with_tenant("", keys, size)
    }

    pub fn with_tenant(mut self, tenant: &str, keys: &[Key], size: u64) -> Self {
        let header = |&key| {
            (
                key,
                Header {
                    key,
                    birth: Timestamp(1),
                    namespace: Namespace::new("model", tenant),
                    lengths: vec![size],
                },
            )
        };
        self.objects.extend(keys.iter().map(header));
        self
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    pub fn start(&mut self, id: FlightId, work: Work, rng: &mut Rng) {
        let keys: Vec<Key> = match &work {
            Work::Contains(keys) | Work::Peek(keys) => keys.clone(),
            Work::Remove(removal) => removal.keys.clone(),
            Work::Read(chunks) => chunks.iter().map(|&(key, _)| key).collect(),
            Work::Write { chunks, touch } => {
                chunks.iter().map(|it| it.0.key).chain(touch.iter().copied()).collect()
            }
            Work::Clear(_) => self.objects.keys().copied().collect(),
        };
        let is_change = matches!(work, Work::Write { .. } | Work::Remove(_) | Work::Clear(_));
        assert!(!(is_change && self.traits.is_read_only), "a read-only tier is being changed");
        self.named_keys += keys.len();
        let found: Vec<_> = keys.iter().map(|key| self.objects.get(key).cloned()).collect();
        let bytes = match &work {
            Work::Read(_) => found.iter().flatten().map(Header::payload_bytes).sum(),
            Work::Write { chunks, .. } => chunks.iter().map(|(header, _)| header.payload_bytes()).sum(),
            _ => 0,
        };
        let mut starts = self.latency + rng.u64(..=self.latency / 20);
        if matches!(work, Work::Clear(_)) {
            starts += self.clear_time;
        }
        if matches!(work, Work::Read(_)) && Flaw::HeadersComeFirst.is_planted() {
            starts += self.latency;
        }
        let mut fault = None;
        match self.behaviour {
            Behaviour::Stalling(rarity) if rng.u32(..rarity) == 0 => {
                // The calls that the tiering does not watch have timeouts of their own.
                let is_watched = self.traits.is_streamed && !is_change;
                (starts, fault) =
                    (if is_watched { u64::MAX } else { 300 }, Some(Fault::Unreachable("silent".into())));
            }
            Behaviour::Throttling(most) if self.flights.len() >= most => {
                let kind = if Flaw::ThrottlingCostsAttempts.is_planted() {
                    Fault::Unreachable
                } else {
                    Fault::Throttled
                };
                fault = Some(kind("slow".into()));
            }
            _ => {}
        }
        self.flights.push(Flight { id, work, found, fault, age: 0, starts, bytes, moved: 0 });
    }

    /// Makes the newest flight silent for good.
    pub fn stall_one(&mut self) {
        self.flights.last_mut().unwrap().starts = u64::MAX;
    }

    /// Returns its loans, whose pages it may still be writing to.
    pub fn cancel(&mut self, id: FlightId) -> Vec<Loan> {
        let flights = self.flights.extract_if(.., |flight| flight.id == id);
        flights.flat_map(|flight| loans(flight.work)).collect()
    }

    pub fn tick(&mut self, tier: usize, contents: &mut Contents, rng: &mut Rng) -> Vec<Event> {
        let is_flowing = |flight: &Flight| flight.age >= flight.starts && flight.moved < flight.bytes;
        let share =
            self.bandwidth / self.flights.iter().filter(|flight| is_flowing(flight)).count().max(1) as u64;
        let mut events = Vec::new();
        for mut flight in std::mem::take(&mut self.flights) {
            if self.behaviour == Behaviour::Dead {
                (flight.fault, flight.starts) = (Some(Fault::Down), 0);
            }
            if is_flowing(&flight) && flight.fault.is_none() {
                flight.moved = flight.bytes.min(flight.moved + share.max(1));
                let is_streamed = self.traits.is_streamed && matches!(flight.work, Work::Read(_));
                if is_streamed && (flight.age - flight.starts) % 10 == 0 {
                    events.push(Event::Progress { flight: flight.id, bytes: flight.moved });
                }
            }
            if flight.age < flight.starts || flight.moved < flight.bytes && flight.fault.is_none() {
                flight.age += 1;
                self.flights.push(flight);
                continue;
            }
            let outcome = flight.fault.take().map_or_else(|| Ok(self.answer(&flight, contents, rng)), Err);
            events.push(Event::Ended { flight: flight.id, tier, outcome });
            events.extend(loans(flight.work).into_iter().map(|loan| Event::Released(loan.holds)));
        }
        events
    }

    fn answer(&mut self, flight: &Flight, contents: &mut Contents, rng: &mut Rng) -> Answer {
        let is_liar = self.behaviour == Behaviour::Lying;
        let mut lies = || is_liar && rng.u8(..4) == 0;
        let found = flight.found.iter();
        match &flight.work {
            Work::Read(_) | Work::Contains(_) if lies() && lies() => Answer::Contains(Vec::new()),
            Work::Contains(_) => Answer::Contains(found.map(|header| header.is_some() != lies()).collect()),
            Work::Peek(_) => {
                let told = |header: Header| match (lies(), lies()) {
                    (true, _) => Some(Header { lengths: vec![header.payload_bytes() + 1], ..header }),
                    (false, is_damaged) => Some(header).filter(|_| !is_damaged),
                };
                Answer::Headers(found.map_while(Clone::clone).map(told).collect())
            }
            Work::Read(chunks) => {
                let receive = |((key, loan), header): (&(Key, Loan), &Option<Header>)| {
                    let Some(header) = header.clone().filter(|_| !lies()) else { return Received::Absent };
                    let room: u64 = loan.extents.iter().map(|extent| extent.length).sum();
                    let is_intact = room == header.payload_bytes() && !lies();
                    contents.fill(&loan.extents, is_intact.then_some(*key));
                    if is_intact { Received::Intact(header) } else { Received::Wrong }
                };
                Answer::Read(chunks.iter().zip(found).map(receive).collect())
            }
            Work::Write { chunks, touch } => {
                for (header, loan) in chunks {
                    contents.check(&loan.extents, header.key);
                    self.objects.insert(header.key, header.clone());
                }
                let lacking = touch.iter().filter(|key| !self.objects.contains_key(*key) || lies());
                Answer::Written { lacking: lacking.copied().collect() }
            }
            Work::Remove(removal) => {
                removal.keys.iter().for_each(|key| _ = self.objects.remove(key));
                Answer::Removed
            }
            Work::Clear(cutoffs) => {
                let before = self.objects.len();
                let is_covered =
                    |old: &&Header| cutoffs.iter().any(|it| it.covers(&old.namespace, old.birth));
                for old in found.flatten().filter(is_covered) {
                    if self.objects.get(&old.key).is_some_and(|header| header.birth == old.birth) {
                        self.objects.remove(&old.key);
                    }
                }
                Answer::Cleared((before - self.objects.len()) as u64)
            }
        }
    }
}

fn loans(work: Work) -> Vec<Loan> {
    match work {
        Work::Read(chunks) => chunks.into_iter().map(|(_, loan)| loan).collect(),
        Work::Write { chunks, .. } => chunks.into_iter().map(|(_, loan)| loan).collect(),
        _ => Vec::new(),
    }
}
