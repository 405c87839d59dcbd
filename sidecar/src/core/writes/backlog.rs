//! The chunks that one tier has yet to get. The queue holds only keys: pages are held just before they are
//! written, and few at a time, so a slow tier never keeps a put from finding room.
//!
//! A tier may also lack what it was never owed, or has lost since. So it is asked for the chains that are in use.

use std::collections::BTreeMap;
use std::time::Instant;

use kvsidecar_protocol::messages::TierStatistics;
use kvsidecar_protocol::{Generation, Key};

use super::budget::{Budget, Meter};
use super::freshness::Freshness;
use super::queue::{Queue, Ticket, Tickets};
use crate::core::context::Context;
use crate::core::scopes::Origin;
use crate::core::store::Cached;
use crate::core::tiers::{Answer, Fault, Pace, TaskId, Work};

const QUEUED_CHUNKS: usize = 1 << 18;
const ATTEMPTS: u8 = 3;
/// All tiers together hold at most this fraction of the pool for writes, or else a chunk each.
const POOL_SHARE: u64 = 4;
/// How many used chains may wait to be asked for. A further one is asked for at its next use.
const USED_CHAINS: usize = 4096;

struct Batch {
    /// A task with none only asks for a used chain.
    chunks: Vec<(Key, Generation, Origin)>,
    bytes: u64,
    sent: Instant,
    ticket: Ticket,
}

pub(super) struct Backlog {
    tier: usize,
    queue: Queue,
    /// The last chunks of the chains to ask for.
    used: BTreeMap<Ticket, Key>,
    tickets: Tickets,
    tasks: BTreeMap<TaskId, Batch>,
    pace: Pace,
    budget: Budget,
    meter: Meter,
    freshness: Freshness,
    /// When a pause ends that has kept the queue from being written.
    resumes_at: Option<Instant>,
}

impl Backlog {
    pub(super) fn new(cx: &Context, tier: usize) -> Self {
        let (queue, used, tickets, tasks, pace, freshness) = Default::default();
        let (budget, meter) = (Budget::new(cx.tiers[tier].traits.write_rate, cx.now), Meter::new(cx.now));
        Self { tier, queue, used, tickets, tasks, pace, budget, meter, freshness, resumes_at: None }
    }

    pub(super) fn add_counts(&self, counts: &mut TierStatistics, now: Instant) {
        counts.queued_chunks = self.queue.len() as u64;
        counts.stored_bytes = self.meter.total();
        counts.daily_bytes = self.meter.daily(now);
    }

    /// The oldest first.
    pub(super) fn tasks(&self) -> impl DoubleEndedIterator<Item = TaskId> {
        self.tasks.keys().copied()
    }

    pub(super) fn is_running(&self, task: TaskId) -> bool {
        self.tasks.contains_key(&task)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.resumes_at
    }

    /// Marks the end of the queue, for `has_passed`.
    pub(super) fn mark(&self) -> u64 {
        self.tickets.last()
    }

    pub(super) fn has_passed(&self, mark: u64) -> bool {
        self.tickets.has_passed(mark)
    }

    /// Whether chunks are waiting for the budget.
    pub(super) fn is_rationed(&self) -> bool {
        self.queue.has_waiting() && self.budget.resumes_at().is_some()
    }

    pub(super) fn push(&mut self, cx: &mut Context, key: Key) {
        self.enqueue(cx, key, None);
    }

    /// For the last chunk of a hit.
    pub(super) fn note_use(&mut self, cx: &Context, key: Key) {
        if self.queue.has(&key) {
            self.queue.note_use(&cx.store, &key);
        } else if self.used.len() < USED_CHAINS && self.freshness.take_doubt(key, cx.now) {
            self.used.insert(self.tickets.open(None), key);
        }
    }

    /// For a chunk that has come from this tier.
    pub(super) fn note_fetched(&mut self, key: Key, now: Instant) {
        self.freshness.note_seen(key, now);
    }

    /// For a chunk that has left the pool on purpose. One that is being written stays until that has ended.
    pub(super) fn forget(&mut self, key: &Key) {
        if self.queue.is_waiting(key) {
            self.remove(key);
        }
    }

    /// The same, for one that the tier should have got.
    pub(super) fn note_lost(&mut self, cx: &mut Context, key: &Key) {
        if self.queue.is_waiting(key) {
            self.give_up(cx, key);
        }
    }

    /// If it `may_send`, it starts as many tasks as the tier may have.
    pub(super) fn pump(&mut self, cx: &mut Context, may_send: bool) {
        let traits = cx.tiers[self.tier].traits;
        let share = cx.store.geometry().bytes(cx.store.pages.usable()) / POOL_SHARE / cx.tiers.len() as u64;
        self.meter.sample(cx.now);
        while may_send && self.tasks.len() < traits.parallel && self.pace.allows(self.tasks.len(), cx.now) {
            let room = share.checked_sub(self.tasks.values().map(|batch| batch.bytes).sum());
            let available = self.budget.available(cx.now);
            let is_asking = self.tasks.values().any(|batch| batch.chunks.is_empty());
            if !is_asking && let Some((ticket, key)) = self.used.pop_first() {
                self.ask(cx, key, ticket);
            } else if let Some(room) = room.filter(|_| self.queue.has_waiting() && available > 0) {
                self.send(cx, traits.chunks, traits.bytes.min(room).min(available));
            } else {
                break;
            }
        }
        let pauses =
            [self.pace.paused_until(), self.budget.resumes_at().filter(|_| self.queue.has_waiting())];
        self.resumes_at = pauses.into_iter().flatten().filter(|&until| until > cx.now).min();
    }

    /// Returns what the tier may have got.
    pub(super) fn end(
        &mut self,
        cx: &mut Context,
        task: TaskId,
        outcome: Result<Answer, Fault>,
    ) -> Vec<(Key, Origin)> {
        let Some(batch) = self.tasks.remove(&task) else { return Vec::new() };
        let attempts = self.count(cx, &batch, &outcome);
        let Batch { chunks, ticket, sent, .. } = batch;
        // Otherwise a chain that is longer than the tier would be written for ever.
        let may_repair = chunks.is_empty() || chunks.iter().any(|(key, ..)| !self.queue.entry(key).is_repair);
        for (key, generation, _) in &chunks {
            // It may have been removed and put again meanwhile.
            let chunk = Cached::find(&cx.store, key);
            if let Some(chunk) = chunk.filter(|chunk| outcome.is_ok() && chunk.generation() == *generation) {
                chunk.settle(self.tier);
                self.freshness.note_seen(*key, cx.now);
            }
            let is_owed = chunk.is_some_and(|chunk| chunk.owed().has(self.tier));
            let entry = self.queue.entry(key);
            entry.attempts = entry.attempts.saturating_add(attempts);
            if outcome.is_ok() && !is_owed {
                self.remove(key);
            } else if entry.attempts >= ATTEMPTS {
                self.give_up(cx, key);
            } else {
                self.queue.put_back(*key);
            }
        }
        if let (Ok(Answer::Written { lacking, .. }), true) = (outcome, may_repair) {
            for key in lacking.into_iter().rev() {
                // Another task may have found it lacking too, and has had it written since.
                let is_written =
                    chunks.iter().any(|(own, ..)| *own == key) || self.freshness.is_seen_after(&key, sent);
                if cx.store.has(&key) && !is_written {
                    self.enqueue(cx, key, Some(ticket));
                }
            }
        }
        self.tickets.close(ticket);
        chunks.into_iter().map(|(key, _, origin)| (key, origin)).collect()
    }

    /// Returns how many attempts the task has cost its chunks.
    fn count(&mut self, cx: &mut Context, batch: &Batch, outcome: &Result<Answer, Fault>) -> u8 {
        let counts = &mut cx.tiers[self.tier].counts;
        if let Ok(Answer::Written { stored_bytes, .. }) = *outcome {
            self.budget.refund(batch.bytes);
            self.budget.spend(stored_bytes);
            self.meter.add(stored_bytes);
        }
        match outcome {
            Ok(_) => {
                self.pace.succeed();
                counts.written_chunks += batch.chunks.len() as u64;
                counts.written_bytes += batch.bytes;
                1
            }
            Err(Fault::Throttled(_)) => {
                counts.throttled_requests += 1;
                self.pace.slow_down(self.tasks.len() + 1, batch.sent, cx.now);
                0
            }
            Err(Fault::Down) => 0,
            Err(Fault::Unreachable(_)) => 1,
            Err(Fault::Refused(_)) => ATTEMPTS,
        }
    }

    /// A repair has the ticket of the task that found it lacking.
    fn enqueue(&mut self, cx: &mut Context, key: Key, repair: Option<Ticket>) {
        if self.queue.has(&key) {
            return;
        }
        self.queue.push(&cx.store, key, self.tickets.open(repair), repair.is_some());
        if let Some(last) = self.queue.last().filter(|_| self.queue.len() > QUEUED_CHUNKS) {
            self.give_up(cx, &last);
        }
    }

    fn ask(&mut self, cx: &mut Context, key: Key, ticket: Ticket) {
        let touch = self.freshness.sweep(&cx.store, &[key], |key| self.queue.has(key), cx.now);
        if touch.is_empty() {
            return self.tickets.close(ticket);
        }
        let batch = Batch { chunks: Vec::new(), bytes: 0, sent: cx.now, ticket };
        self.tasks.insert(cx.tiers.start(self.tier, Work::Write { chunks: Vec::new(), touch }), batch);
    }

    fn send(&mut self, cx: &mut Context, most_chunks: usize, most_bytes: u64) {
        let (mut chunks, mut written, mut bytes) = (Vec::new(), Vec::new(), 0);
        while chunks.len() < most_chunks
            && (chunks.is_empty() || bytes < most_bytes)
            && let Some(key) = self.queue.take_first()
        {
            let generation = Cached::find(&cx.store, &key).map(Cached::generation);
            let Some((generation, (header, held))) = generation.zip(cx.tiers.view(&mut cx.store, &key))
            else {
                self.give_up(cx, &key);
                continue;
            };
            bytes += header.payload_bytes();
            written.push((key, generation, header.origin.clone()));
            chunks.push((header, held));
        }
        let keys: Vec<Key> = written.iter().map(|&(key, ..)| key).collect();
        let Some(first) = keys.iter().map(|key| self.queue.entry(key).ticket).min() else { return };
        // An ancestor that is still on its way would be taken for lacking, and written twice.
        let is_coming = |key: &Key| self.queue.has(key) && !keys.contains(key);
        let touch = self.freshness.write(&cx.store, &keys, is_coming, cx.now);
        self.budget.spend(bytes);
        let batch = Batch { chunks: written, bytes, sent: cx.now, ticket: self.tickets.open(Some(first)) };
        self.tasks.insert(cx.tiers.start(self.tier, Work::Write { chunks, touch }), batch);
    }

    fn give_up(&mut self, cx: &mut Context, key: &Key) {
        self.remove(key);
        let is_erased = cx.store.index().find(key).is_some_and(|id| cx.store.why_stale(id).is_some());
        cx.tiers[self.tier].counts.dropped_chunks += u64::from(!is_erased);
        // The store has counted it already if it was evicted.
        if Cached::find(&cx.store, key).is_some_and(|chunk| chunk.owed().has(self.tier)) {
            cx.store.count_loss();
        }
    }

    fn remove(&mut self, key: &Key) {
        if let Some(ticket) = self.queue.remove(key) {
            self.tickets.close(ticket);
        }
    }
}
