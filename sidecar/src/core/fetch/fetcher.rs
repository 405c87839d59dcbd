//! All the jobs, and the order in which they are served.

use std::collections::VecDeque;
use std::time::Instant;

use kvsidecar_protocol::Key;

use super::inventory::Inventory;
use super::job::{ChainEnd, Job, KeptRun, Provenance, Round, Terms, missing_share, pin_hit};
use super::route::Sizes;
use super::tasks::{Finding, Reads};
use super::warming::Lists;
use crate::core::context::{Context, GROWTH_POLL};
use crate::core::query::Query;
use crate::core::store::{ChunkList, Store};
use crate::core::tiers::{Answer, Fault, TaskId};
use crate::recent::Recent;

/// With this many lookups waiting or left over, or this many keys missing, a lookup is answered from the pool alone.
const LOOKUPS: usize = 1024;
const MISSING_KEYS: usize = 1 << 20;
/// No chunk has this key, so asking for it measures the latency alone.
const PROBE_KEY: Key = Key([0; 32]);

#[derive(Default)]
pub(crate) struct Fetcher {
    jobs: Vec<Job>,
    inventories: Vec<Inventory>,
    reads: Reads,
    lists: Lists,
    kept: VecDeque<KeptRun>,
    warmed: u64,
    /// Those of the last chunks, by model and by the chain's place in its lookup.
    sizes: Recent<(String, usize), Sizes, 1024>,
    /// Whether anything has happened since the last `advance`.
    is_dirty: bool,
    next_deadline: Option<Instant>,
}

impl Fetcher {
    /// When `advance` has something to do even if nothing happens.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// How many chunks warming has fetched, and how many are still to be tried.
    pub(crate) fn warming(&self) -> (u64, u64) {
        let in_batch: usize =
            self.jobs.iter().filter(|job| job.is_warming()).map(|job| job.route().left().len()).sum();
        (self.warmed, (self.lists.left() + in_batch) as u64)
    }

    /// For a lookup of these, while so many others wait.
    pub(crate) fn has_room(&self, waiting: usize, queries: &[Query]) -> bool {
        let unawaited = self.jobs.iter().filter(|job| !job.is_awaited()).count();
        let keys: usize = queries.iter().map(Query::key_count).sum();
        waiting + unawaited < LOOKUPS && self.reads.keys.len() + keys <= MISSING_KEYS
    }

    /// Each chain is fetched by itself, and all at once. Returns the ends of those that are not worth it.
    pub(crate) fn look_up(&mut self, cx: &mut Context, terms: &Terms, queries: &[Query]) -> Vec<ChainEnd> {
        let fetched: Vec<usize> = worth_fetching(&cx.store, queries).collect();
        let mut ends = Vec::new();
        for (chain, query) in queries.iter().enumerate() {
            if fetched.contains(&chain) {
                let sizes = [chain, 0]
                    .into_iter()
                    .find_map(|chain| self.sizes.get(&(terms.scope.model().to_owned(), chain)));
                let sizes = sizes.cloned().unwrap_or_default();
                self.jobs.push(Job::for_lookup(cx, &mut self.reads.keys, terms, (queries, chain), sizes));
            } else {
                let pinned = pin_hit(&mut cx.store, query);
                ends.push(ChainEnd {
                    lookup: terms.lookup,
                    chain,
                    provenance: Provenance::default(),
                    pinned,
                });
            }
        }
        // A relay's next round begins after `advance`.
        (self.is_dirty, self.next_deadline) = (true, Some(cx.now));
        ends
    }

    /// Asks the tiers how much of this query they have. It ends as one more chain of the lookup.
    pub(crate) fn take_stock(&mut self, cx: &Context, terms: &Terms, query: Query) {
        self.inventories.push(Inventory::new(cx, &mut self.reads.keys, terms, query));
    }

    /// Fetches the chunks of a list from this tier, while no lookup waits and the pool has room to spare.
    pub(crate) fn warm(&mut self, store: &mut Store, tier: usize, list: ChunkList) {
        self.lists.add(store, tier, list);
        self.is_dirty = true;
    }

    /// Takes back what the lists from this pool have brought, and has not been used.
    pub(crate) fn unwarm(&mut self, pool: u64) {
        self.lists.withdraw(pool);
        self.is_dirty = true;
    }

    /// Fetches these one after the other, in the place of any that have yet to begin.
    pub(crate) fn bring_back(&mut self, runs: Vec<KeptRun>) {
        self.kept = runs.into();
        self.is_dirty = true;
    }

    pub(crate) fn stop_warming(&mut self) {
        self.lists.end();
        self.is_dirty = true;
    }

    /// For a change in the pool or a tier that a job may be waiting for.
    pub(crate) fn wake(&mut self) {
        self.is_dirty = true;
    }

    pub(crate) fn note_removed(&mut self, keys: &[Key]) {
        self.reads.note_removed(keys);
        self.is_dirty = true;
    }

    pub(crate) fn note_progress(&mut self, cx: &mut Context, task: TaskId, bytes: u64) {
        self.reads.note_progress(cx, task, bytes);
    }

    pub(crate) fn end_task(
        &mut self,
        cx: &mut Context,
        task: TaskId,
        outcome: Result<Answer, Fault>,
    ) -> Vec<Finding> {
        self.reads.end(cx, task, outcome)
    }

    /// Starts what is to be done next, and returns the chains that have ended.
    pub(crate) fn advance(&mut self, cx: &mut Context) -> Vec<ChainEnd> {
        if !std::mem::take(&mut self.is_dirty) && self.next_deadline.is_none_or(|deadline| cx.now < deadline)
        {
            return Vec::new();
        }
        self.reads.cancel_hopeless(cx);
        if cx.store.pages.has_been_full() {
            self.lists.end();
        }
        self.begin_kept(cx);
        // The shortest goes first, which gives the least waiting in all.
        self.jobs.sort_by_key(|job| (!job.is_awaited(), job.is_warming(), job.route().left().len()));
        let has_urgent = self.jobs.iter().any(|job| job.is_awaited() || job.is_kept());
        let mut round = Round { has_urgent, ..Round::default() };
        self.inventories.retain(|inventory| {
            let end = inventory.advance(cx, &mut self.reads);
            end.map(|end| round.ends.push(end)).is_none()
        });
        let mut has_kept_ended = false;
        for mut job in std::mem::take(&mut self.jobs) {
            let is_stopped = job.is_warming() && self.lists.has_ended();
            if !is_stopped && job.advance(cx, &mut self.reads, &mut round) {
                self.jobs.push(job);
                continue;
            }
            // Warming, or the next kept prefix, has been waiting for it.
            has_kept_ended |= job.is_kept();
            let subject = job.subject();
            if let Some(sizes) = job.end(&mut cx.store, &mut self.reads.keys) {
                self.sizes.insert(subject, sizes);
            }
        }
        let is_awaited = self.jobs.iter().any(Job::is_awaited);
        for job in self.jobs.iter_mut().filter(|job| !job.is_awaited()) {
            job.give_way(&mut cx.store, &mut self.reads.keys, is_awaited);
        }
        self.warmed += round.warmed;
        self.probe_latency(cx);

        // A retrial has yet to be sent, and a job may have been waiting for room that another held.
        self.is_dirty = has_kept_ended || !round.ends.is_empty() && !self.jobs.is_empty();
        if !has_kept_ended && !self.jobs.iter().any(|job| job.is_warming() || job.is_kept()) {
            self.is_dirty |= self.warm_on(&mut cx.store);
        }
        let stall = self.reads.cancel_hopeless(cx);
        let pauses =
            cx.tiers.iter().filter_map(|tier| tier.link.pace.paused_until()).filter(|&at| at > cx.now);
        let growth =
            self.jobs.iter().any(|job| job.route().is_waiting_for_growth()).then(|| cx.now + GROWTH_POLL);
        let deadlines = self
            .jobs
            .iter()
            .filter_map(Job::deadline)
            .chain(self.inventories.iter().map(Inventory::deadline));
        let again = self.is_dirty.then_some(cx.now);
        self.next_deadline = deadlines.chain(again).chain(pauses).chain(growth).chain(stall).min();
        round.ends
    }

    fn begin_kept(&mut self, cx: &Context) {
        if self.jobs.iter().any(Job::is_kept) {
            return;
        }
        // What would not be held must not push others out.
        if let Some(run) = self.kept.pop_front().filter(|_| cx.store.kept.has_room()) {
            self.jobs.push(Job::for_kept(&mut self.reads.keys, run, cx.now));
        }
    }

    /// Between two batches. Returns whether it has done anything.
    fn warm_on(&mut self, store: &mut Store) -> bool {
        if self.lists.take_back(store) {
            return true;
        }
        let Some(batch) = self.lists.next_batch(store) else { return false };
        self.jobs.push(Job::for_warming(&mut self.reads.keys, batch));
        true
    }

    fn probe_latency(&mut self, cx: &mut Context) {
        for tier in 0..cx.tiers.len() {
            if cx.tiers[tier].is_ready() && cx.tiers[tier].link.take_probe() {
                self.reads.ask(cx, tier, vec![PROBE_KEY]);
            }
        }
    }
}

/// The chains that the pool lacks a part of. If it has all of the asker's own, only a longer one can add to that.
pub(crate) fn worth_fetching(store: &Store, queries: &[Query]) -> impl Iterator<Item = usize> {
    let own_is_whole = missing_share(store, &queries[0]) == 0.0;
    let served = if own_is_whole { queries[0].keys.len() } else { 0 };
    (0..queries.len()).filter(move |&chain| {
        queries[chain].keys.len() > served && missing_share(store, &queries[chain]) > 0.0
    })
}
