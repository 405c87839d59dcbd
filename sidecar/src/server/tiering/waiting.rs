//! The lookups that wait for tiers, and the jobs that they wait for. A chunk is fetched by one job, however many
//! ask for it. What a lookup has so far is guarded, so its answer only grows.

use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::Key;

use super::events::{JobId, Wanted};
use super::{Provenance, Shortfall};
use crate::pool::Segment;
use crate::store::{Guarded, Place, Query, Store};

/// Past any of these, a lookup is answered from the pool alone.
const WAITERS: usize = 1024;
const WAITING_KEYS: usize = 1 << 20;
const JOBS: usize = 256;

pub enum Task {
    /// With those of the query's keys that the pool has.
    Search(Query, HashSet<Key>),
    Fetch(Vec<Wanted>),
}

struct Waiter<T> {
    asker: T,
    query: Query,
    /// A query with groups must be searched for before it is known what to fetch.
    needs_search: bool,
    /// What the pool could serve when it came.
    fallback: Guarded,
    /// What is to be in the pool, in the order in which it is fetched.
    keys: Vec<Key>,
    places: Vec<Place>,
    guarded: Guarded,
    deadline: Instant,
    /// `None` while it needs one.
    job: Option<JobId>,
    /// Where its own last job began. It never starts two from the same place.
    started_at: Option<usize>,
    provenance: Provenance,
}

impl<T> Waiter<T> {
    fn next_key(&self) -> Option<&Key> {
        self.keys.get(self.guarded.count())
    }
}

pub struct Waiting<T> {
    waiters: Vec<Waiter<T>>,
    jobs: HashMap<JobId, Vec<Key>>,
    in_flight: HashMap<Key, JobId>,
    next_job: u64,
}

impl<T> Waiting<T> {
    pub fn new() -> Self {
        Self { waiters: Vec::new(), jobs: HashMap::new(), in_flight: HashMap::new(), next_job: 0 }
    }

    pub fn count(&self) -> usize {
        self.waiters.len()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiters.iter().map(|waiter| waiter.deadline).min()
    }

    pub fn askers(&mut self) -> impl Iterator<Item = &mut T> {
        self.waiters.iter_mut().map(|waiter| &mut waiter.asker)
    }

    pub fn has_room(&self, keys: usize) -> bool {
        let waiting: usize = self.waiters.iter().map(|waiter| waiter.query.key_count()).sum();
        self.waiters.len() < WAITERS && waiting + keys <= WAITING_KEYS
    }

    pub fn add(&mut self, store: &mut Store<Segment>, asker: T, query: Query, deadline: Instant) {
        let (mut fallback, guarded, provenance) = Default::default();
        let in_pool: Vec<Key> =
            query.needs(query.longest(|key| store.has(key))).map(|(key, _)| key).collect();
        store.guard_more(&mut fallback, &in_pool);
        let (keys, places) = query.needs(query.keys.len()).unzip();
        self.waiters.push(Waiter {
            asker,
            needs_search: !query.groups.is_empty(),
            query,
            fallback,
            keys,
            places,
            guarded,
            deadline,
            job: None,
            started_at: None,
            provenance,
        });
    }

    pub fn searched(&mut self, job: JobId, leading: usize, longest: usize) {
        self.jobs.remove(&job);
        for waiter in self.waiters.iter_mut().filter(|waiter| waiter.job == Some(job)) {
            (waiter.job, waiter.needs_search, waiter.provenance.leading) = (None, false, leading);
            (waiter.keys, waiter.places) = waiter.query.needs(longest).unzip();
        }
    }

    pub fn arrived(&mut self, store: &mut Store<Segment>, job: JobId, tier: usize, keys: &HashSet<Key>) {
        for waiter in self.waiters.iter_mut().filter(|waiter| waiter.job == Some(job)) {
            let before = waiter.guarded.count();
            store.guard_more(&mut waiter.guarded, &waiter.keys);
            let gained = &waiter.keys[before..waiter.guarded.count()];
            waiter.provenance.from_tiers[tier] +=
                gained.iter().filter(|&key| keys.contains(key)).count() as u32;
        }
    }

    pub fn fetched(&mut self, job: JobId, stopped_at: Option<(Key, Shortfall)>) {
        self.jobs.remove(&job).iter().flatten().for_each(|key| _ = self.in_flight.remove(key));
        for waiter in self.waiters.iter_mut().filter(|waiter| waiter.job == Some(job)) {
            waiter.job = None;
            let own_end = stopped_at.filter(|(key, _)| waiter.next_key() == Some(key));
            waiter.provenance.shortfall = own_end.map(|(_, shortfall)| shortfall);
        }
    }

    /// Returns the lookups to answer now, before anything can evict their hits. `start` runs a new job.
    pub fn advance(
        &mut self,
        store: &mut Store<Segment>,
        now: Instant,
        mut start: impl FnMut(JobId, Task),
    ) -> Vec<(T, Query, Provenance)> {
        let mut finished = Vec::new();
        for mut waiter in std::mem::take(&mut self.waiters) {
            if waiter.job.is_none() && !waiter.needs_search {
                store.guard_more(&mut waiter.guarded, &waiter.keys);
            }
            if waiter.next_key().is_none() {
                waiter.provenance.shortfall = None;
            } else if waiter.provenance.shortfall.is_none() {
                if waiter.job.is_none() {
                    waiter.job = self.job_for(store, &mut waiter, &mut start);
                }
                if waiter.job.is_some() && now < waiter.deadline {
                    self.waiters.push(waiter);
                    continue;
                }
                waiter.provenance.shortfall.get_or_insert(Shortfall::TooSlow);
            }
            store.unguard(waiter.guarded);
            store.unguard(waiter.fallback);
            finished.push((waiter.asker, waiter.query, waiter.provenance));
        }
        finished
    }

    fn job_for(
        &mut self,
        store: &Store<Segment>,
        waiter: &mut Waiter<T>,
        start: &mut impl FnMut(JobId, Task),
    ) -> Option<JobId> {
        if waiter.needs_search {
            let job = self.new_job()?;
            let groups = waiter.query.groups.iter().flat_map(|group| &group.keys);
            let in_pool =
                waiter.query.keys.iter().chain(groups).filter(|key| store.has(key)).copied().collect();
            start(job, Task::Search(waiter.query.clone(), in_pool));
            return Some(job);
        }
        let position = waiter.guarded.count();
        if let Some(&job) = self.in_flight.get(waiter.next_key()?) {
            return Some(job);
        }
        if waiter.started_at.replace(position) == Some(position) {
            waiter.provenance.shortfall = Some(Shortfall::Absent);
            return None;
        }
        let (job, mut wanted) = (self.new_job()?, Vec::new());
        for (index, key) in waiter.keys.iter().enumerate().skip(position).filter(|(_, key)| !store.has(key)) {
            if self.in_flight.try_insert(*key, job).is_err() {
                break;
            }
            wanted.push((*key, waiter.places[index]));
        }
        self.jobs.insert(job, wanted.iter().map(|&(key, _)| key).collect());
        start(job, Task::Fetch(wanted));
        Some(job)
    }

    fn new_job(&mut self) -> Option<JobId> {
        if self.jobs.len() >= JOBS {
            return None;
        }
        self.next_job += 1;
        self.jobs.insert(JobId(self.next_job), Vec::new());
        Some(JobId(self.next_job))
    }
}
