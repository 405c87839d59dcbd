//! The lookups that wait for the tiers: in which order they are served, and when each is answered.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::{Key, limits};

use super::fetch::{Fetch, Item};
use super::flights::{Dispatcher, Flights};
use super::port::{Answer, FlightId, Port};
use super::wants::Wants;
use super::warming::Warming;
use super::worth::Load;
use super::{Moment, Provenance, Request, Shortfall, TierState, search};
use crate::pool::GROWTH_POLL;
use crate::store::{Guarded, Place, Query, Store, TierSet};
use crate::tiers::Fault;

/// Past either of these, a lookup is answered from the pool alone.
const LOOKUPS: usize = 1024;
const WANTED_KEYS: usize = 1 << 20;
/// A fetch that nobody waits for ends once nothing has arrived for this long.
const ABANDON_AFTER: Duration = Duration::from_secs(60);
/// How many chunks of a declined lookup are fetched now and then, to measure the tier again.
const RETRIAL_CHUNKS: usize = 16;
const RETRIAL_BYTES: u64 = 16 << 20;
/// No chunk has this key, so asking for it measures the latency alone.
const PROBE_KEY: Key = Key([0; 32]);

struct Lookup<T> {
    /// `None` once it has been answered. It may then go on, for the next lookup's sake.
    asker: Option<T>,
    request: Request,
    fetch: Fetch,
    is_searching: bool,
    /// What the pool had of it when it came.
    guarded: Guarded,
    in_pool: usize,
    /// For a query with groups, the prefix that is being fetched and how far the chain goes.
    prefix: usize,
    leading: usize,
    deadline: Instant,
}

pub struct Reads<T> {
    lookups: Vec<Lookup<T>>,
    pub warming: Warming,
    wants: Wants,
    flights: Flights,
    /// The lengths of the parts of each model's last chunks: the chain's, and each group's.
    shapes: HashMap<String, Vec<Option<Vec<u64>>>>,
    /// Whether anything has happened since the last `advance`.
    is_dirty: bool,
    next_deadline: Option<Instant>,
}

impl<T> Reads<T> {
    pub fn new() -> Self {
        let (warming, wants, flights, shapes) = Default::default();
        Self { lookups: Vec::new(), warming, wants, flights, shapes, is_dirty: false, next_deadline: None }
    }

    pub fn askers(&self) -> usize {
        self.lookups.iter().filter(|lookup| lookup.asker.is_some()).count()
    }

    pub fn askers_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.lookups.iter_mut().filter_map(|lookup| lookup.asker.as_mut())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    pub fn has_room(&self, keys: usize) -> bool {
        self.lookups.len() < LOOKUPS && self.wants.len() + keys <= WANTED_KEYS
    }

    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    pub fn add(&mut self, store: &mut Store<impl Memory>, asker: T, request: Request, now: Instant) {
        let query = &request.query;
        let in_pool = query.longest(|key| store.has(key));
        let mut guarded = Guarded::default();
        query.anchored(in_pool).for_each(|(key, _)| _ = store.guard(&mut guarded, &key));
        let mut items = search::possible(query, in_pool);
        items.retain(|((key, _), _)| !store.guard(&mut guarded, key));

        let mut shapes = self.shapes.get(&request.namespace.model).cloned().unwrap_or_default();
        shapes.resize(1 + query.groups.len(), None);
        let last_in_pool = query.keys[..query.leading(|key| store.has(key))].last();
        shapes[0] = last_in_pool.and_then(|key| store.lengths(key)).or(shapes[0].take());

        // However it goes, waiting for longer than computing takes cannot pay.
        let missing = (query.keys.len() - in_pool) as f64 / query.keys.len() as f64;
        let pays_until = request.recompute.map(|whole| now + whole.mul_f64(missing));
        let mut fetch = Fetch::new(self.wants.add_all(items), shapes, TierSet::default());
        fetch.tenant = request.namespace.tenant.clone();
        self.lookups.push(Lookup {
            asker: Some(asker),
            fetch,
            is_searching: query.is_scattered || !query.groups.is_empty(),
            guarded,
            in_pool,
            prefix: query.keys.len(),
            leading: 0,
            deadline: request.deadline.into_iter().chain(pays_until).min().unwrap_or(now),
            request,
        });
        self.mark_dirty();
    }

    /// These chunks must not come back from any flight that is in the air.
    pub fn void(&mut self, removed: &[Key]) {
        self.flights.void(removed);
        self.mark_dirty();
    }

    pub fn hear(&mut self, states: &mut [TierState], flight: FlightId, bytes: u64, now: Instant) {
        self.flights.hear(states, &mut self.wants, flight, bytes, now);
    }

    pub fn land<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        states: &mut [TierState],
        port: &mut Port,
        flight: FlightId,
        outcome: Result<Answer, Fault>,
    ) {
        self.flights.land(moment, states, &mut self.wants, port, (flight, outcome));
    }

    pub fn advance<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        states: &mut [TierState],
        port: &mut Port,
    ) -> Vec<(T, Query, Provenance)> {
        let now = moment.now;
        if !std::mem::take(&mut self.is_dirty) && self.next_deadline.is_none_or(|deadline| now < deadline) {
            return Vec::new();
        }
        let Self { lookups, warming, wants, flights, shapes, .. } = self;
        let mut dispatcher = Dispatcher { flights, wants, states, port, now };
        dispatcher.cancel_hopeless();

        // The shortest goes first, which gives the least waiting in all.
        lookups.sort_by_key(|lookup| (lookup.asker.is_none(), lookup.fetch.left().len()));
        let (mut answers, mut ahead) = (Vec::new(), 0);
        lookups.retain_mut(|lookup| {
            let end = lookup.advance(moment, &mut dispatcher, &mut ahead);
            let is_late = now >= lookup.deadline;
            let shortfall = end.unwrap_or(Some(Shortfall::TooSlow));
            if end.is_none() && !is_late {
                return true;
            }
            let was_awaited = lookup.asker.is_some();
            answers.extend(lookup.answer(dispatcher.wants, shortfall));
            if was_awaited && lookup.goes_on(moment.store, &mut dispatcher, shortfall) {
                return true;
            }
            lookup.end(moment.store, dispatcher.wants, shapes);
            false
        });
        probe_latency(&mut dispatcher);
        warming.advance(moment, &mut dispatcher, lookups.iter().all(|lookup| lookup.asker.is_none()));
        // A retrial has yet to be sent, and a lookup may have been waiting for room that another held.
        self.is_dirty = !answers.is_empty() && !lookups.is_empty();

        let stall = dispatcher.cancel_hopeless();
        let pauses = states.iter().filter_map(|state| state.link.pace.paused_until()).filter(|&at| at > now);
        let is_growing = lookups.iter().any(|lookup| lookup.fetch.growing_since.is_some());
        let growth = (is_growing || warming.is_waiting_for_growth()).then(|| now + GROWTH_POLL);
        let deadlines = lookups.iter().map(|lookup| lookup.deadline);
        let again = self.is_dirty.then_some(now);
        self.next_deadline = deadlines.chain(again).chain(pauses).chain(growth).chain(stall).min();
        answers
    }
}

impl<T> Lookup<T> {
    /// Returns its end once it has one: why it fell short, if it did.
    fn advance<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        dispatcher: &mut Dispatcher<'_>,
        ahead: &mut u64,
    ) -> Option<Option<Shortfall>> {
        if self.is_searching {
            self.choose_tiers(dispatcher.states, &Load::of_search());
            let plan =
                search::advance(moment.store, dispatcher, &self.fetch, &self.request.query, self.in_pool)?;
            let end = self
                .fetch
                .items
                .first()
                .filter(|_| plan.prefix == self.in_pool && !self.request.query.is_scattered);
            let shortfall =
                end.map(|(key, _)| self.fetch.why_not(dispatcher.states, key, dispatcher.wants.of(key)));
            (self.is_searching, self.prefix, self.leading) = (false, plan.prefix, plan.leading);
            self.fetch_only(moment.store, dispatcher.wants, plan.items);
            if shortfall.is_some() {
                return Some(shortfall);
            }
        }
        if self.fetch.catch_up(moment.store, dispatcher.wants) && self.asker.is_none() {
            self.deadline = moment.now + ABANDON_AFTER;
        }
        if self.fetch.left().is_empty() {
            return Some(None);
        }
        let load = Load::of(&self.fetch, dispatcher.wants, *ahead);
        self.choose_tiers(dispatcher.states, &load);
        if self.fetch.tiers.is_empty() {
            return Some(Some(Shortfall::Declined));
        }
        let outcome = self.fetch.send(moment, dispatcher);
        // One that has yet to find anything is most likely a miss.
        *ahead += if self.fetch.source.is_some() { load.bytes } else { 0 };
        outcome.err().map(Some)
    }

    fn choose_tiers(&mut self, states: &[TierState], load: &Load) {
        let query = &self.request.query;
        // A prefix with groups is of no use until all of it is there.
        let chunks = if query.groups.is_empty() {
            self.fetch.left().len()
        } else {
            self.prefix.saturating_sub(self.in_pool)
        };
        let share = chunks as f64 / query.keys.len() as f64;
        let whole = self.request.recompute.filter(|_| self.asker.is_some());
        self.fetch.tiers =
            load.quicker_tiers(states, whole.map_or(f64::INFINITY, |it| it.as_secs_f64() * share));
    }

    fn answer(&mut self, wants: &Wants, shortfall: Option<Shortfall>) -> Option<(T, Query, Provenance)> {
        let asker = self.asker.take()?;
        let mut from_tiers = [0; limits::TIERS];
        let of_chain = self.fetch.items[..self.fetch.done].iter().filter(|&&(_, role)| role == 0);
        of_chain.filter_map(|(key, _)| wants.get(key)?.from).for_each(|tier| from_tiers[tier] += 1);
        Some((asker, self.request.query.clone(), Provenance { from_tiers, shortfall, leading: self.leading }))
    }

    /// An asker that has said what computing costs will compute the rest, so only a retrial goes on for it.
    fn goes_on(
        &mut self,
        store: &mut Store<impl Memory>,
        dispatcher: &mut Dispatcher<'_>,
        why: Option<Shortfall>,
    ) -> bool {
        self.deadline = dispatcher.now;
        if self.request.recompute.is_none() {
            self.deadline += ABANDON_AFTER;
            return why == Some(Shortfall::TooSlow);
        }
        let now = dispatcher.now;
        if why != Some(Shortfall::Declined)
            || !dispatcher.states.iter_mut().any(|it| it.link.take_retrial(now))
        {
            return false;
        }
        let each = self.fetch.shapes[0].iter().flatten().sum::<u64>().max(1);
        let count = RETRIAL_CHUNKS.min(RETRIAL_BYTES.div_ceil(each) as usize);
        let trial = self
            .fetch
            .left()
            .iter()
            .take(count)
            .map(|&item| (item, dispatcher.wants.of(&item.0).place))
            .collect();
        self.fetch_only(store, dispatcher.wants, trial);
        self.deadline += ABANDON_AFTER;
        self.choose_tiers(dispatcher.states, &Load::of_search());
        true
    }

    fn fetch_only(
        &mut self,
        store: &mut Store<impl Memory>,
        wants: &mut Wants,
        mut items: Vec<(Item, Place)>,
    ) {
        items.retain(|((key, _), _)| !store.guard(&mut self.guarded, key));
        let earlier = std::mem::replace(&mut self.fetch.items, wants.add_all(items));
        earlier.into_iter().for_each(|(key, _)| wants.drop_one(store, key));
        self.fetch.done = 0;
    }

    fn end(
        &mut self,
        store: &mut Store<impl Memory>,
        wants: &mut Wants,
        shapes: &mut HashMap<String, Vec<Option<Vec<u64>>>>,
    ) {
        // The first of each kind, since the last chunk of a chain may be short.
        for &(key, role) in self.fetch.items[..self.fetch.done].iter().rev() {
            self.fetch.shapes[role] = store.lengths(&key);
        }
        if self.fetch.done > 0 {
            if shapes.len() >= limits::NAMESPACES {
                shapes.clear();
            }
            shapes.insert(self.request.namespace.model.clone(), self.fetch.shapes.clone());
        }
        self.fetch.items.drain(..).for_each(|(key, _)| wants.drop_one(store, key));
        store.unguard(std::mem::take(&mut self.guarded));
    }
}

fn probe_latency(dispatcher: &mut Dispatcher<'_>) {
    for tier in 0..dispatcher.states.len() {
        let TierState { link, is_down, .. } = &mut dispatcher.states[tier];
        if link.latency_probes > 0 && link.flights == 0 && !*is_down {
            link.latency_probes -= 1;
            dispatcher.ask(tier, vec![PROBE_KEY]);
        }
    }
}
