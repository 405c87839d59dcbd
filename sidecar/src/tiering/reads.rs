//! The lookups that wait for the tiers: in which order they are served, and when each is answered.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::{Key, limits};

use super::fetch::{Fetch, Item};
use super::flights::{Dispatcher, Flights};
use super::port::{Answer, FlightId, Port};
use super::waiters::{Ready, WaiterId, Waiters};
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

/// The lengths of the parts of the last chunks, by model and by the chain's place in its request: the chain's own,
/// and each group's.
type Shapes = HashMap<(String, usize), Vec<Option<Vec<u64>>>>;

/// The fetch of one chain.
struct Lookup {
    /// `None` once it has been answered. It may then go on for the next lookup's sake, but keeps nothing from eviction.
    asker: Option<WaiterId>,
    /// Its place among the asker's chains.
    chain: usize,
    query: Query,
    model: String,
    /// If given, the chain ends at a chunk of any other tenant.
    scope: Option<String>,
    /// What the whole chain would spare in computing.
    recompute: Option<Duration>,
    fetch: Fetch,
    is_searching: bool,
    /// What the pool had of it when it came.
    guarded: Guarded,
    /// How many leading items of the fetch it no longer wants.
    released: usize,
    in_pool: usize,
    /// For a query with groups, the prefix that is being fetched and how far the chain goes.
    prefix: usize,
    leading: usize,
    deadline: Instant,
}

pub struct Reads<T> {
    pub waiters: Waiters<T>,
    lookups: Vec<Lookup>,
    pub warming: Warming,
    wants: Wants,
    flights: Flights,
    shapes: Shapes,
    /// Whether anything has happened since the last `advance`.
    is_dirty: bool,
    next_deadline: Option<Instant>,
}

impl<T> Reads<T> {
    pub fn new() -> Self {
        let (warming, wants, flights, shapes) = Default::default();
        Self {
            waiters: Waiters::new(),
            lookups: Vec::new(),
            warming,
            wants,
            flights,
            shapes,
            is_dirty: false,
            next_deadline: None,
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    pub fn has_room(&self, keys: usize) -> bool {
        let unawaited = self.lookups.iter().filter(|lookup| lookup.asker.is_none()).count();
        self.waiters.len() + unawaited < LOOKUPS && self.wants.len() + keys <= WANTED_KEYS
    }

    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    pub fn add(&mut self, store: &mut Store<impl Memory>, asker: T, request: Request, now: Instant) {
        let waiter = self.waiters.add(asker, request.queries.clone());
        let fetched: Vec<usize> = worth_fetching(store, &request.queries).collect();
        for chain in 0..request.queries.len() {
            if fetched.contains(&chain) {
                self.start(store, waiter, &request, chain, now);
            } else {
                self.waiters.end_chain(store, waiter, chain, Provenance::default());
            }
        }
        self.mark_dirty();
    }

    fn start(
        &mut self,
        store: &mut Store<impl Memory>,
        waiter: WaiterId,
        request: &Request,
        chain: usize,
        now: Instant,
    ) {
        let query = request.queries[chain].clone();
        let in_pool = query.longest(|key| store.has(key));
        let mut guarded = Guarded::default();
        query.anchored(in_pool).for_each(|(key, _)| _ = store.guard(&mut guarded, &key));
        let mut items = search::possible(&query, in_pool);
        items.retain(|((key, _), _)| !store.guard(&mut guarded, key));

        let model = request.namespace.model.clone();
        let known = [chain, 0].into_iter().find_map(|chain| self.shapes.get(&(model.clone(), chain)));
        let mut shapes = known.cloned().unwrap_or_default();
        shapes.resize(1 + query.groups.len(), None);
        let last_in_pool = query.keys[..query.leading(|key| store.has(key))].last();
        shapes[0] = last_in_pool.and_then(|key| store.lengths(key)).or(shapes[0].take());

        // Another chain spares no more computing than the asker's own has left to do.
        let missing = missing_share(store, &query);
        let own_missing = missing_share(store, &request.queries[0]);
        let spared = if own_missing > 0.0 { missing.min(own_missing) } else { missing };
        // However it goes, waiting for longer than computing takes cannot pay.
        let pays_until = request.recompute.map(|whole| now + whole.mul_f64(spared));
        let mut fetch = Fetch::new(self.wants.add_all(items), shapes, TierSet::default());
        let tenant = request.namespace.tenant.as_str();
        // An asker that names no tenant may still give the keys of one.
        let owner =
            if tenant.is_empty() { last_in_pool.and_then(|key| store.tenant_of(key)) } else { Some(tenant) };
        fetch.owner = owner.map(str::to_owned);
        self.lookups.push(Lookup {
            asker: Some(waiter),
            chain,
            model,
            scope: request.is_scoped.then(|| tenant.to_owned()),
            recompute: request.recompute.map(|whole| whole.mul_f64(spared / missing)),
            fetch,
            is_searching: query.is_scattered || !query.groups.is_empty(),
            guarded,
            released: 0,
            in_pool,
            prefix: query.keys.len(),
            leading: 0,
            deadline: request.deadline.into_iter().chain(pays_until).min().unwrap_or(now),
            query,
        });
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
    ) -> Vec<Ready<T>> {
        let now = moment.now;
        if !std::mem::take(&mut self.is_dirty) && self.next_deadline.is_none_or(|deadline| now < deadline) {
            return Vec::new();
        }
        let Self { waiters, lookups, warming, wants, flights, shapes, .. } = self;
        let mut dispatcher = Dispatcher { flights, wants, states, port, now };
        dispatcher.cancel_hopeless();

        // The shortest goes first, which gives the least waiting in all.
        lookups.sort_by_key(|lookup| (lookup.asker.is_none(), lookup.fetch.left().len()));
        let (mut has_ended_one, mut ahead) = (false, 0);
        lookups.retain_mut(|lookup| {
            let end = lookup.advance(moment, &mut dispatcher, &mut ahead);
            let is_late = now >= lookup.deadline;
            let shortfall = end.unwrap_or(Some(Shortfall::TooSlow));
            if end.is_none() && !is_late {
                return true;
            }
            if let Some(waiter) = lookup.asker.take() {
                has_ended_one = true;
                let provenance = lookup.provenance(dispatcher.wants, shortfall);
                waiters.end_chain(moment.store, waiter, lookup.chain, provenance);
                if lookup.goes_on(moment.store, &mut dispatcher, shortfall) {
                    return true;
                }
            }
            lookup.end(moment.store, dispatcher.wants, shapes);
            false
        });
        for lookup in lookups.iter_mut().filter(|lookup| lookup.asker.is_none()) {
            lookup.release(moment.store, dispatcher.wants, lookup.fetch.done);
        }
        probe_latency(&mut dispatcher);
        warming.advance(moment, &mut dispatcher, lookups.iter().all(|lookup| lookup.asker.is_none()));
        // A retrial has yet to be sent, and a lookup may have been waiting for room that another held.
        self.is_dirty = has_ended_one && !lookups.is_empty();

        let stall = dispatcher.cancel_hopeless();
        let pauses = states.iter().filter_map(|state| state.link.pace.paused_until()).filter(|&at| at > now);
        let is_growing = lookups.iter().any(|lookup| lookup.fetch.growing_since.is_some());
        let growth = (is_growing || warming.is_waiting_for_growth()).then(|| now + GROWTH_POLL);
        let deadlines = lookups.iter().map(|lookup| lookup.deadline);
        let again = self.is_dirty.then_some(now);
        self.next_deadline = deadlines.chain(again).chain(pauses).chain(growth).chain(stall).min();
        waiters.take_ready(moment.store)
    }
}

impl Lookup {
    /// Returns its end once it has one: why it fell short, if it did.
    fn advance<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        dispatcher: &mut Dispatcher<'_>,
        ahead: &mut u64,
    ) -> Option<Option<Shortfall>> {
        if self.is_searching {
            self.choose_tiers(dispatcher.states, &Load::of_search());
            let plan = search::advance(moment.store, dispatcher, &self.fetch, &self.query, self.in_pool)?;
            let end =
                self.fetch.items.first().filter(|_| plan.prefix == self.in_pool && !self.query.is_scattered);
            let shortfall =
                end.map(|(key, _)| self.fetch.why_not(dispatcher.states, key, dispatcher.wants.of(key)));
            (self.is_searching, self.prefix, self.leading) = (false, plan.prefix, plan.leading);
            self.fetch_only(moment.store, dispatcher.wants, plan.items);
            if shortfall.is_some() {
                return Some(shortfall);
            }
        }
        if self.asker.is_none() && !self.guard_prefix(moment.store, dispatcher.wants) {
            return Some(Some(Shortfall::NoRoom));
        }
        let done = self.fetch.done;
        if self.fetch.catch_up(moment.store, dispatcher.wants) && self.asker.is_none() {
            self.deadline = moment.now + ABANDON_AFTER;
        }
        let is_foreign = |(key, _): &Item| moment.store.tenant_of(key) != self.scope.as_deref();
        if self.scope.is_some()
            && let Some(own) = self.fetch.items[done..self.fetch.done].iter().position(is_foreign)
        {
            (self.fetch.done, self.leading) = (done + own, 0);
            return Some(Some(Shortfall::Absent));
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

    /// Keeps the fetch from evicting what its next chunk follows. Returns false if that has left the pool, which
    /// makes the rest useless.
    fn guard_prefix(&mut self, store: &mut Store<impl Memory>, wants: &mut Wants) -> bool {
        let parent = self.fetch.left().first().and_then(|(key, _)| wants.of(key).place.parent());
        parent.is_none_or(|parent| store.guard(&mut self.guarded, &parent)) || self.query.is_scattered
    }

    /// Lets eviction have the items before `end`, and what the pool had already.
    fn release(&mut self, store: &mut Store<impl Memory>, wants: &mut Wants, end: usize) {
        self.fetch.items[self.released..end].iter().for_each(|&(key, _)| wants.drop_one(store, key));
        self.released = end;
        store.unguard(std::mem::take(&mut self.guarded));
    }

    fn choose_tiers(&mut self, states: &[TierState], load: &Load) {
        let query = &self.query;
        // A prefix with groups is of no use until all of it is there.
        let chunks = if query.groups.is_empty() {
            self.fetch.left().len()
        } else {
            self.prefix.saturating_sub(self.in_pool)
        };
        let share = chunks as f64 / query.keys.len() as f64;
        let whole = self.recompute.filter(|_| self.asker.is_some());
        self.fetch.tiers =
            load.quicker_tiers(states, whole.map_or(f64::INFINITY, |it| it.as_secs_f64() * share));
    }

    fn provenance(&self, wants: &Wants, shortfall: Option<Shortfall>) -> Provenance {
        let mut from_tiers = [0; limits::TIERS];
        let of_chain = self.fetch.items[..self.fetch.done].iter().filter(|&&(_, role)| role == 0);
        of_chain.filter_map(|(key, _)| wants.get(key)?.from).for_each(|tier| from_tiers[tier] += 1);
        Provenance { from_tiers, shortfall, leading: self.leading }
    }

    /// An asker that has said what computing costs will compute the rest, so only a retrial goes on for it.
    fn goes_on(
        &mut self,
        store: &mut Store<impl Memory>,
        dispatcher: &mut Dispatcher<'_>,
        why: Option<Shortfall>,
    ) -> bool {
        self.deadline = dispatcher.now;
        if self.recompute.is_none() {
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

    fn end(&mut self, store: &mut Store<impl Memory>, wants: &mut Wants, shapes: &mut Shapes) {
        // The first of each kind, since the last chunk of a chain may be short.
        for &(key, role) in self.fetch.items[..self.fetch.done].iter().rev() {
            self.fetch.shapes[role] = store.lengths(&key).or(self.fetch.shapes[role].take());
        }
        if self.fetch.done > 0 {
            if shapes.len() >= limits::NAMESPACES {
                shapes.clear();
            }
            shapes.insert((self.model.clone(), self.chain), self.fetch.shapes.clone());
        }
        self.release(store, wants, self.fetch.items.len());
    }
}

/// The chains that the pool lacks a part of. If it has all of the asker's own, only a longer one can add to that.
pub fn worth_fetching(store: &Store<impl Memory>, queries: &[Query]) -> impl Iterator<Item = usize> {
    let own_is_whole = missing_share(store, &queries[0]) == 0.0;
    let served = if own_is_whole { queries[0].keys.len() } else { 0 };
    (0..queries.len()).filter(move |&chain| {
        queries[chain].keys.len() > served && missing_share(store, &queries[chain]) > 0.0
    })
}

/// The share of a chain that the pool cannot serve.
fn missing_share(store: &Store<impl Memory>, query: &Query) -> f64 {
    (query.keys.len() - query.longest(|key| store.has(key))) as f64 / query.keys.len().max(1) as f64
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
