//! The lookups that wait for tiers, and the jobs that they wait for. A chunk is fetched by one job, however many
//! ask for it. What a lookup has so far is guarded, so its answer only grows.

use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::Key;

use super::events::{JobId, Wanted};
use super::{Provenance, Shortfall};
use crate::pool::Segment;
use crate::store::{Guarded, Store};

/// Past any of these, a lookup is answered from the pool alone.
const WAITERS: usize = 1024;
const WAITING_KEYS: usize = 1 << 20;
const JOBS: usize = 256;

struct Waiter<T> {
    asker: T,
    keys: Vec<Key>,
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
        let waiting: usize = self.waiters.iter().map(|waiter| waiter.keys.len()).sum();
        self.waiters.len() < WAITERS && waiting + keys <= WAITING_KEYS
    }

    pub fn add(&mut self, store: &mut Store<Segment>, asker: T, keys: Vec<Key>, deadline: Instant) {
        let (mut guarded, provenance) = Default::default();
        store.guard_more(&mut guarded, &keys);
        self.waiters.push(Waiter { asker, keys, guarded, deadline, job: None, started_at: None, provenance });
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
        mut start: impl FnMut(JobId, Vec<Wanted>),
    ) -> Vec<(T, Vec<Key>, Provenance)> {
        let mut finished = Vec::new();
        for mut waiter in std::mem::take(&mut self.waiters) {
            if waiter.job.is_none() {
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
            finished.push((waiter.asker, waiter.keys, waiter.provenance));
        }
        finished
    }

    fn job_for(
        &mut self,
        store: &Store<Segment>,
        waiter: &mut Waiter<T>,
        start: &mut impl FnMut(JobId, Vec<Wanted>),
    ) -> Option<JobId> {
        let position = waiter.guarded.count();
        if let Some(&job) = self.in_flight.get(waiter.next_key()?) {
            return Some(job);
        }
        if waiter.started_at.replace(position) == Some(position) {
            waiter.provenance.shortfall = Some(Shortfall::Absent);
            return None;
        }
        if self.jobs.len() >= JOBS {
            return None;
        }
        let (job, mut wanted) = (JobId(self.next_job), Vec::new());
        self.next_job += 1;
        for (index, key) in waiter.keys.iter().enumerate().skip(position).filter(|(_, key)| !store.has(key)) {
            if self.in_flight.try_insert(*key, job).is_err() {
                break;
            }
            wanted.push((*key, index.checked_sub(1).map(|before| waiter.keys[before])));
        }
        self.jobs.insert(job, wanted.iter().map(|&(key, _)| key).collect());
        start(job, wanted);
        Some(job)
    }
}
