//! Carries out the tiering's commands on simulated tiers, and checks what must always hold.

use std::time::{Duration, Instant};

use fastrand::Rng;
use hashbrown::HashSet;
use kvsidecar_protocol::messages::Selection;
use kvsidecar_protocol::{ClientId, Extent, Key, Namespace, Timestamp};

use super::flaws::Flaw;
use super::tier::{Behaviour, Contents, Tier};
use crate::cutoffs::Cutoff;
use crate::store::Query;
use crate::store::tests::fixture::Fixture;
use crate::store::tests::{attach, empty_pool};
use crate::tiering::{
    Command, Erasure, Event, Loan, Moment, Provenance, Ready, Removal, Request, Shortfall, Tiering, Work,
};

pub const PAGE: u64 = 256 << 10;
const CARRIER: ClientId = ClientId(2);

#[derive(Debug)]
pub struct Asked {
    at: u64,
    most: u64,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub hits: usize,
    pub waited: u64,
    pub shortfall: Option<Shortfall>,
}

/// How long a lookup may wait, in milliseconds.
#[derive(Clone, Copy)]
pub enum Terms {
    Deadline(u64),
    Recompute(u64),
}

pub struct World {
    pub pool: Fixture,
    pub tiering: Tiering<usize>,
    pub tiers: Vec<Tier>,
    pub rng: Rng,
    /// In milliseconds.
    pub clock: u64,
    pub asked: Vec<Asked>,
    /// What must stay out of the pool until it is put again.
    pub erased: HashSet<Key>,
    start: Instant,
    contents: Contents,
    /// Of cancelled flights, which go on writing for a moment.
    straggling: Vec<Loan>,
}

impl Contents {
    pub fn fill(&mut self, extents: &[Extent], key: Option<Key>) {
        self.0.extend(pages(extents).map(|page| (page, key)));
    }

    pub fn check(&self, extents: &[Extent], key: Key) {
        assert!(pages(extents).all(|page| self.0[&page] == Some(key)), "{key:?} has wrong bytes");
    }
}

fn pages(extents: &[Extent]) -> impl Iterator<Item = u64> {
    extents.iter().flat_map(|extent| (extent.offset..extent.offset + extent.length).step_by(PAGE as usize))
}

impl World {
    pub fn new(seed: u64, pages: u64, tiers: Vec<Tier>) -> Self {
        let mut pool = Fixture::over(empty_pool(PAGE, pages));
        pool.store.attach(&attach(CARRIER)).unwrap();
        let mut traits: Vec<_> = tiers.iter().map(|tier| tier.traits).collect();
        if Flaw::NothingIsSentAgain.is_planted() {
            traits.iter_mut().for_each(|traits| traits.is_streamed = false);
        }
        let tiering = Tiering::new(&traits, CARRIER, &mut pool.store);
        let (asked, erased, contents, straggling) = Default::default();
        let (rng, start) = (Rng::with_seed(seed), Instant::now());
        let mut world =
            Self { pool, tiering, tiers, rng, clock: 0, asked, erased, start, contents, straggling };
        (0..traits.len()).for_each(|tier| world.step(vec![Event::Health { tier, is_up: true }]));
        world.settle();
        world
    }

    pub fn set_behaviour(&mut self, tier: usize, behaviour: Behaviour) {
        let was_dead = std::mem::replace(&mut self.tiers[tier].behaviour, behaviour) == Behaviour::Dead;
        if was_dead != (behaviour == Behaviour::Dead) {
            self.step(vec![Event::Health { tier, is_up: was_dead }]);
        }
    }

    pub fn put(&mut self, keys: &[Key], size: u64, parent: Option<Key>) {
        let new: Vec<Key> = keys.iter().filter(|key| !self.pool.store.has(key)).copied().collect();
        self.pool.put(keys, size, parent);
        for key in new {
            let Some(extents) = self.pool.find(key) else { continue };
            self.contents.fill(&extents, Some(key));
            self.erased.remove(&key);
        }
        self.tiering.write_behind(&self.pool.store, keys);
        self.step(Vec::new());
    }

    pub fn remove(&mut self, keys: &[Key]) {
        self.pool.store.remove(keys);
        self.erased.extend(keys);
        while Flaw::RemovalMissesFlights.is_planted() && !self.tiers.iter().all(Tier::is_idle) {
            self.pass(1);
        }
        self.tiering.erase(&self.pool.store, &Erasure::Remove(Removal::of(keys.to_vec())));
        self.step(Vec::new());
    }

    /// `keys` are all that there can be.
    pub fn clear(&mut self, keys: &[Key]) {
        self.pool.store.record_clear(&self.pool.store.cutoff_now(Selection::All));
        self.pool.clear(Selection::All);
        self.tiering.erase(&self.pool.store, &Erasure::Clear(vec![Cutoff::at_any_time(Selection::All)]));
        self.erased.extend(keys);
        self.step(Vec::new());
    }

    /// Returns its number, for `outcome`.
    pub fn ask(&mut self, query: Query, terms: Terms) -> usize {
        self.ask_any(vec![query], terms)
    }

    /// The outcome is that of the chain with the most hits.
    pub fn ask_any(&mut self, queries: Vec<Query>, terms: Terms) -> usize {
        let (Terms::Deadline(most) | Terms::Recompute(most)) = terms;
        let (number, now, span) = (self.asked.len(), self.now(), Duration::from_millis(most));
        self.asked.push(Asked { at: self.clock, most, outcome: None });
        while Flaw::SuffixWaitsForSharedFetch.is_planted() && self.tiering.waiting_lookups() > 0 {
            self.pass(1);
        }
        if let Some(provenance) = self.tiering.answer_now(&self.pool.store, &queries) {
            self.answer(number, &queries, &vec![provenance; queries.len()]);
            return number;
        }
        let (deadline, recompute) = match terms {
            Terms::Deadline(_) => (Some(now + span), None),
            Terms::Recompute(_) => (None, Some(span)),
        };
        let request = Request {
            queries,
            is_scoped: false,
            namespace: Namespace::new("model", ""),
            deadline,
            recompute,
        };
        self.tiering.fetch(&mut self.pool.store, number, request, now);
        self.step(Vec::new());
        number
    }

    pub fn outcome(&mut self, number: usize) -> Outcome {
        while self.asked[number].outcome.is_none() {
            self.pass(1);
        }
        self.asked[number].outcome.unwrap()
    }

    pub fn look_up(&mut self, keys: &[Key], terms: Terms) -> Outcome {
        let number = self.ask(Query::of_chain(keys.to_vec()), terms);
        self.outcome(number)
    }

    pub fn pass(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds {
            self.clock += 1;
            let mut events = Vec::new();
            for loan in std::mem::take(&mut self.straggling) {
                self.contents.fill(&loan.extents, None);
                events.push(Event::Released(loan.holds));
            }
            for (index, tier) in self.tiers.iter_mut().enumerate() {
                events.extend(tier.tick(index, &mut self.contents, &mut self.rng));
            }
            // The machine runs only when the real one would be woken.
            if !events.is_empty()
                || self.tiering.next_deadline().is_some_and(|deadline| deadline <= self.now())
            {
                self.step(events);
            }
            let is_late = |asked: &&Asked| asked.outcome.is_none() && self.clock > asked.at + asked.most;
            assert!(self.asked.iter().find(is_late).is_none(), "a lookup is late");
        }
    }

    /// Waits until nothing is left to do, and checks that nothing is held then.
    pub fn settle(&mut self) {
        let end = self.clock + 200_000;
        while !self.tiers.iter().all(Tier::is_idle)
            || !self.straggling.is_empty()
            || self.tiering.next_deadline().is_some()
        {
            assert!(self.clock < end, "it never comes to rest");
            self.pass(1);
        }
        let stats = self.pool.store.statistics();
        assert_eq!((stats.views, stats.reservations, stats.held_bytes), (0, 0, 0));
        assert!(self.tiering.statistics().iter().all(|tier| tier.queued_chunks == 0));
        self.pool.store.audit().unwrap();
    }

    pub fn step(&mut self, events: Vec<Event>) {
        let now = self.now();
        self.pool.store.set_time(self.time());
        let mut moment = Moment { store: &mut self.pool.store, now, is_growing_for: &|_, _, _| false };
        events.into_iter().for_each(|event| self.tiering.handle(&mut moment, event));
        for Ready { asker, queries, provenances } in self.tiering.advance(&mut moment) {
            self.answer(asker, &queries, &provenances);
        }
        for command in self.tiering.take_commands() {
            match command {
                Command::Start { flight, tier, mut work } => {
                    if let Work::Write { chunks, touch } = &mut work
                        && Flaw::EachWriteTouchesItsChain.is_planted()
                    {
                        let keys: Vec<Key> = chunks.iter().map(|(header, _)| header.key).collect();
                        *touch = self.pool.store.with_ancestors(&keys, usize::MAX);
                    }
                    self.tiers[tier].start(flight, work, &mut self.rng);
                }
                Command::Cancel { flight, tier, .. } => {
                    self.straggling.extend(self.tiers[tier].cancel(flight))
                }
            }
        }
        assert!(!self.erased.iter().any(|key| self.pool.store.has(key)), "an erased chunk is back");
    }

    fn answer(&mut self, number: usize, queries: &[Query], provenances: &[Provenance]) {
        let hits_of = |query: &Query| query.longest(|key| self.pool.store.has(key));
        let (query, provenance) =
            queries.iter().zip(provenances).max_by_key(|(query, _)| hits_of(query)).unwrap();
        let (hits, shortfall) = (hits_of(query), provenance.shortfall);
        for (key, _) in query.anchored(hits) {
            self.contents.check(&self.pool.find(key).unwrap(), key);
        }
        let asked = &mut self.asked[number];
        let earlier = asked.outcome.replace(Outcome { hits, waited: self.clock - asked.at, shortfall });
        assert!(earlier.is_none(), "a lookup was answered twice");
    }

    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.clock)
    }

    fn time(&self) -> Timestamp {
        Timestamp(1000 + self.clock * 1_000_000)
    }
}
