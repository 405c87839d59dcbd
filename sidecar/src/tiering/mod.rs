//! What to fetch from the tiers and what to write to them: a state machine with no I/O, which is told the time.
//!
//! It gives commands, each of which starts or cancels a *flight*: one call on one tier. Whoever carries them out
//! reports events. Pages that a flight is lent stay held until an event says that nothing touches them any more.

mod backlog;
mod erasures;
mod fetch;
mod flights;
mod freshness;
mod link;
mod pace;
mod port;
mod reads;
mod search;
#[cfg(test)]
mod tests;
mod waiters;
mod wants;
mod warming;
mod worth;

use std::time::{Duration, Instant};

use kvsidecar_protocol::control::{Header, Memory};
use kvsidecar_protocol::messages::{Reserve, Selection, TierStatistics};
use kvsidecar_protocol::{ClientId, Key, Namespace, limits};

use self::backlog::{Backlog, Cause};
use self::erasures::Erasures;
pub use self::erasures::{Erasure, Removal};
use self::link::Link;
use self::port::Port;
pub use self::port::{Answer, Command, Event, FlightId, Loan, Received, Work};
use self::reads::Reads;
pub use self::waiters::Ready;
use crate::cutoffs::Cutoff;
use crate::store::{Outline, Query, Store, TierSet};
use crate::tiers::Traits;

/// Why the tiers did not supply a lookup's next chunk. When they differ, the greatest is reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall {
    #[default]
    Absent,
    Unreachable,
    /// Computing it is quicker.
    Declined,
    Expired,
    Cleared,
    Corrupt,
    NoRoom,
    TooSlow,
}

/// What the tiers did for one chain of a lookup.
#[derive(Clone, Copy, Debug, Default)]
pub struct Provenance {
    /// How many of its hits came from each.
    pub from_tiers: [u32; limits::TIERS],
    pub shortfall: Option<Shortfall>,
    /// For a query with groups: how many leading chunks of its chain were in the pool or a tier.
    pub leading: usize,
}

impl Provenance {
    /// Takes in what the tiers did for the same chunks under other keys.
    pub fn add(&mut self, other: &Self) {
        self.from_tiers.iter_mut().zip(other.from_tiers).for_each(|(own, other)| *own += other);
        self.shortfall = self.shortfall.max(other.shortfall);
    }
}

/// A lookup that the pool cannot answer whole.
pub struct Request {
    /// The first is the asker's own, and the others are the same prompt under other keys.
    pub queries: Vec<Query>,
    /// Its chunks are taken to be as large as this model's last, and a tenant that it names makes room for them.
    pub namespace: Namespace,
    /// Whether a chain ends at a chunk of any other tenant.
    pub is_scoped: bool,
    pub deadline: Option<Instant>,
    /// What computing the whole prompt would take. The lookup then waits only while loading is quicker.
    pub recompute: Option<Duration>,
}

/// A point in each tier's work, for `has_reached`.
pub enum Mark {
    Written(Vec<u64>),
    Erased(Vec<u64>),
}

/// What the machine knows of the world at one moment.
pub struct Moment<'a, M> {
    pub store: &'a mut Store<M>,
    pub now: Instant,
    /// Whether a reservation that has waited so long should wait on for the pool to grow.
    pub is_growing_for: &'a dyn Fn(&mut Store<M>, &Reserve, Duration) -> bool,
}

/// What is kept for one tier.
struct TierState {
    traits: Traits,
    is_down: bool,
    link: Link,
    backlog: Backlog,
    erasures: Erasures,
    counts: TierStatistics,
}

/// `T` is whoever waits for a lookup's answer.
pub struct Tiering<T> {
    states: Vec<TierState>,
    reads: Reads<T>,
    port: Port,
}

impl<T> Tiering<T> {
    /// `client` must be attached to the store. Each tier is taken to be up until an event says otherwise.
    pub fn new(tiers: &[Traits], client: ClientId, store: &mut Store<impl Memory>) -> Self {
        let state = |(index, &traits): (usize, &Traits)| TierState {
            traits,
            is_down: false,
            link: Link::default(),
            backlog: Backlog::new(index),
            erasures: Erasures::default(),
            counts: TierStatistics::default(),
        };
        let states = tiers.iter().enumerate().map(state).collect();
        let mut tiering = Self { states, reads: Reads::new(), port: Port::new(client) };
        let written: TierSet = (0..tiers.len()).filter(|&tier| !tiers[tier].is_read_only).collect();
        let owed = store.set_tiers(written);
        tiering.write_behind(store, &owed);
        if store.control().get(Header::Sweeping) != 0 {
            tiering.erase(store, &Erasure::Clear(store.cutoffs()));
        }
        tiering
    }

    pub fn waiting_lookups(&self) -> usize {
        self.reads.waiters.len()
    }

    pub fn askers(&mut self) -> impl Iterator<Item = &mut T> {
        self.reads.waiters.askers()
    }

    /// When `advance` has something to do even if nothing happens.
    pub fn next_deadline(&self) -> Option<Instant> {
        let writes = self.states.iter().filter_map(|state| state.backlog.next_deadline());
        writes.chain(self.reads.next_deadline()).min()
    }

    /// Without the names and the health, which are the carrier's.
    pub fn statistics(&self) -> Vec<TierStatistics> {
        let of = |state: &TierState| TierStatistics {
            shared: state.traits.is_shared || state.traits.is_read_only,
            queued_chunks: state.backlog.count() as u64,
            pending_erasures: state.erasures.count() as u64,
            latency_seconds: state.link.latency().map(|latency| latency.as_secs_f64()),
            bytes_per_second: state.link.bandwidth().map(|bandwidth| bandwidth as u64),
            ..state.counts.clone()
        };
        self.states.iter().map(of).collect()
    }

    /// What to answer with at once, unless this lookup should go to `fetch`.
    pub fn answer_now(&mut self, store: &Store<impl Memory>, queries: &[Query]) -> Option<Provenance> {
        for query in queries {
            self.states.iter_mut().for_each(|state| state.backlog.raise(store, &query.keys));
        }
        let shortfall = if reads::worth_fetching(store, queries).next().is_none() {
            None
        } else if self.states.iter().all(|state| state.is_down) {
            Some(Shortfall::Unreachable)
        } else if !self.reads.has_room(queries.iter().map(Query::key_count).sum()) {
            Some(Shortfall::TooSlow)
        } else {
            return None;
        };
        Some(Provenance { shortfall, ..Provenance::default() })
    }

    /// `advance` gives the asker back.
    pub fn fetch(&mut self, store: &mut Store<impl Memory>, asker: T, request: Request, now: Instant) {
        self.reads.add(store, asker, request, now);
    }

    /// Fetches the chunks of an outline from this tier, while no lookup waits and the pool has room to spare.
    pub fn warm(&mut self, store: &mut Store<impl Memory>, tier: usize, outline: Outline) {
        self.reads.warming.add(store, tier, outline);
        self.reads.mark_dirty();
    }

    /// How many chunks that has fetched, and how many are still to be tried.
    pub fn warming(&self) -> (u64, u64) {
        (self.reads.warming.fetched, self.reads.warming.left() as u64)
    }

    /// Queues each of these chunks for the tiers that it has yet to reach.
    pub fn write_behind(&mut self, store: &Store<impl Memory>, keys: &[Key]) {
        for key in keys {
            let owed = store.owed(key);
            for (_, state) in self.states.iter_mut().enumerate().filter(|&(tier, _)| owed.has(tier)) {
                state.backlog.push(store, *key, Cause::Put, &mut state.counts);
            }
        }
        // A client has stored what a fetch may be waiting for.
        self.reads.mark_dirty();
    }

    /// For chunks that the store has moved from one key to another.
    pub fn note_rekeyed(&mut self, store: &Store<impl Memory>, moved: Vec<(Key, Key)>) {
        let (old, new): (_, Vec<Key>) = moved.into_iter().unzip();
        let old = Erasure::Remove(Removal::of(old));
        self.states.iter_mut().for_each(|state| state.backlog.forget(&old, |_| true));
        self.write_behind(store, &new);
    }

    /// Call it after the store has done the same.
    pub fn erase(&mut self, store: &Store<impl Memory>, erasure: &Erasure) -> Mark {
        match erasure {
            Erasure::Remove(removal) => self.reads.void(&removal.keys),
            Erasure::Clear(_) => store.control().set(Header::Sweeping, 1),
        }
        let erase = |state: &mut TierState| {
            state.backlog.forget(erasure, |key| !store.has(key));
            state.erase(erasure)
        };
        Mark::Erased(self.states.iter_mut().map(erase).collect())
    }

    pub fn stop_warming(&mut self) {
        self.reads.warming.end();
        self.reads.mark_dirty();
    }

    /// Has each tier of our own delete what is past the store's age limit, unless it is busy deleting.
    pub fn sweep(&mut self, store: &Store<impl Memory>) {
        let expired = Erasure::Clear(vec![Cutoff { selection: Selection::All, time: store.expired_at() }]);
        for state in self.states.iter_mut().filter(|state| state.erasures.is_empty()) {
            state.erase(&expired);
        }
    }

    /// The end of the writes that are queued now.
    pub fn mark(&self) -> Mark {
        Mark::Written(self.states.iter().map(|state| state.backlog.mark()).collect())
    }

    /// An erasure is not waited for on a tier that is down.
    pub fn has_reached(&self, mark: &Mark) -> bool {
        let states = self.states.iter();
        match mark {
            Mark::Written(marks) => states.zip(marks).all(|(state, &mark)| state.backlog.has_passed(mark)),
            Mark::Erased(marks) => {
                states.zip(marks).all(|(state, &mark)| state.is_down || state.erasures.has_passed(mark))
            }
        }
    }

    pub fn handle<M: Memory>(&mut self, moment: &mut Moment<'_, M>, event: Event) {
        let Self { states, reads, port } = self;
        reads.mark_dirty();
        match event {
            Event::Health { tier, is_up } => {
                states[tier].is_down = !is_up;
                if is_up {
                    states[tier].link.measure_anew();
                }
            }
            Event::Progress { flight, bytes } => reads.hear(states, flight, bytes, moment.now),
            Event::Released(holds) => port.release(moment.store, holds),
            Event::Ended { flight, tier, outcome } => {
                let state = &mut states[tier];
                if state.backlog.is_flying(flight) {
                    state.backlog.land(moment, flight, outcome, &mut state.counts);
                } else if state.erasures.is_flying(flight) {
                    if let Ok(Answer::Cleared(count)) = outcome {
                        state.counts.cleared_chunks += count;
                    }
                    state.counts.failed_erasures += u64::from(state.erasures.land(flight, &outcome));
                    if states.iter().all(|state| state.erasures.is_empty()) {
                        moment.store.control().set(Header::Sweeping, 0);
                    }
                } else {
                    reads.land(moment, states, port, flight, outcome);
                }
            }
        }
    }

    /// Decides what to do next, and returns the lookups to answer now, before anything can evict their hits.
    pub fn advance<M: Memory>(&mut self, moment: &mut Moment<'_, M>) -> Vec<Ready<T>> {
        let Self { states, reads, port } = self;
        let tiers = states.len();
        for (tier, state) in states.iter_mut().enumerate().filter(|(_, state)| !state.is_down) {
            if !state.backlog.has_flights() {
                state.erasures.pump(port, tier);
            }
            if !state.erasures.holds_back_writes() {
                state.backlog.pump(moment, port, state.traits, tiers, &mut state.counts);
            }
        }
        states.iter_mut().for_each(|state| state.backlog.note_time(moment.now));
        reads.advance(moment, states, port)
    }

    /// Carry these out after each `advance`.
    pub fn take_commands(&mut self) -> Vec<Command> {
        self.port.take_commands()
    }
}

impl TierState {
    /// Returns a mark for `Erasures::has_passed`.
    fn erase(&mut self, erasure: &Erasure) -> u64 {
        if self.traits.is_read_only || self.traits.is_shared && matches!(erasure, Erasure::Clear(_)) {
            return 0;
        }
        let mark = self.erasures.push(erasure);
        self.counts.errors += u64::from(mark.is_none());
        self.counts.failed_erasures += u64::from(mark.is_none());
        mark.unwrap_or(0)
    }
}
