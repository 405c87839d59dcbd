//! The chunks that one tier has yet to get. The queue holds only keys: pages are held just before they are
//! written, and few at a time, so a slow tier never keeps a put from finding room.
//!
//! Chunks that have proved their worth go first, and no chunk goes before its parent. So when writes outrun the
//! tier, what eviction or the queue's limit drops is the tail of the least valuable chain.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use hashbrown::HashMap;
use kvsidecar_protocol::{Generation, Key};

use super::freshness::{Freshness, parent_of};
use crate::core::context::Context;
use crate::core::scopes::Origin;
use crate::core::store::{Cached, Store};
use crate::core::tiers::{Answer, Fault, Pace, TaskId, Work};

const QUEUED_CHUNKS: usize = 1 << 18;
const ATTEMPTS: u8 = 3;
/// All tiers together hold at most this fraction of the pool for writes, or else a chunk each.
const POOL_SHARE: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    /// A client has put it, and `flush` waits for it.
    Put,
    /// It came from a slower tier.
    Promoted,
    /// The tier has chunks that are useless without it.
    Repair,
}

struct Entry {
    cause: Cause,
    worth: u8,
    /// Rises with each push.
    turn: u64,
    attempts: u8,
}

impl Entry {
    fn order(&self) -> (Reverse<u8>, u64) {
        (Reverse(self.worth), self.turn)
    }
}

struct Batch {
    chunks: Vec<(Key, Generation, Origin)>,
    bytes: u64,
    sent: Instant,
}

#[derive(Default)]
pub(super) struct Backlog {
    tier: usize,
    /// Those in the queue and those in tasks.
    entries: HashMap<Key, Entry>,
    turns: BTreeSet<u64>,
    queue: BTreeMap<(Reverse<u8>, u64), Key>,
    tasks: BTreeMap<TaskId, Batch>,
    last_turn: u64,
    pace: Pace,
    freshness: Freshness,
    /// When a pause ends that has kept the queue from being written.
    resumes_at: Option<Instant>,
}

impl Backlog {
    pub(super) fn new(tier: usize) -> Self {
        Self { tier, ..Self::default() }
    }

    pub(super) fn count(&self) -> usize {
        self.entries.len()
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
        self.last_turn
    }

    pub(super) fn has_passed(&self, mark: u64) -> bool {
        self.turns.first().is_none_or(|&turn| turn > mark)
    }

    pub(super) fn push(&mut self, cx: &mut Context, key: Key, cause: Cause) {
        if self.entries.contains_key(&key) {
            return;
        }
        self.last_turn += 1;
        let worth = self.below_parent(&cx.store, &key, reuses(&cx.store, &key));
        let entry = Entry { cause, worth, turn: self.last_turn, attempts: 0 };
        self.turns.insert(entry.turn);
        self.queue.insert(entry.order(), key);
        self.entries.insert(key, entry);
        if self.entries.len() > QUEUED_CHUNKS
            && let Some((_, last)) = self.queue.pop_last()
        {
            self.give_up(cx, &last);
        }
    }

    pub(super) fn raise(&mut self, store: &Store, keys: &[Key]) {
        if self.queue.is_empty() {
            return;
        }
        for key in keys {
            let Some(order) = self.entries.get(key).map(Entry::order) else { continue };
            let worth = self.below_parent(store, key, order.0.0.max(reuses(store, key)).max(1));
            if worth > order.0.0 && self.queue.remove(&order).is_some() {
                self.queue.insert((Reverse(worth), order.1), *key);
                self.entries.entry(*key).and_modify(|entry| entry.worth = worth);
            }
        }
    }

    /// Unless it is being written.
    pub(super) fn forget(&mut self, key: &Key) {
        if self.entries.get(key).is_some_and(|entry| self.queue.remove(&entry.order()).is_some()) {
            self.remove(key);
        }
    }

    /// If it `may_send`, it starts as many tasks as the tier may have.
    pub(super) fn pump(&mut self, cx: &mut Context, may_send: bool) {
        let traits = cx.tiers[self.tier].traits;
        let share = cx.store.geometry().bytes(cx.store.pages.usable()) / POOL_SHARE / cx.tiers.len() as u64;
        while may_send
            && !self.queue.is_empty()
            && self.tasks.len() < traits.parallel
            && self.pace.allows(self.tasks.len(), cx.now)
            && let Some(room) = share.checked_sub(self.tasks.values().map(|batch| batch.bytes).sum())
        {
            self.send(cx, traits.chunks, traits.bytes.min(room));
        }
        self.resumes_at = self.pace.paused_until().filter(|&until| until > cx.now);
    }

    /// Returns what the tier may have got.
    pub(super) fn end(
        &mut self,
        cx: &mut Context,
        task: TaskId,
        outcome: Result<Answer, Fault>,
    ) -> Vec<(Key, Origin)> {
        let Some(Batch { chunks, bytes, sent }) = self.tasks.remove(&task) else { return Vec::new() };
        // Otherwise a chain that is longer than the tier would be written for ever.
        let may_repair = chunks.iter().any(|(key, ..)| self.entries[key].cause != Cause::Repair);
        let counts = &mut cx.tiers[self.tier].counts;
        let attempts = match outcome {
            Ok(_) => {
                self.pace.succeed();
                counts.written_chunks += chunks.len() as u64;
                counts.written_bytes += bytes;
                1
            }
            Err(Fault::Throttled(_)) => {
                counts.throttled_requests += 1;
                self.pace.slow_down(self.tasks.len() + 1, sent, cx.now);
                0
            }
            Err(Fault::Down) => 0,
            Err(Fault::Unreachable(_)) => 1,
            Err(Fault::Refused(_)) => ATTEMPTS,
        };
        for (key, generation, _) in &chunks {
            // It may have been removed and put again meanwhile.
            let chunk = Cached::find(&cx.store, key);
            if let Some(chunk) = chunk.filter(|chunk| outcome.is_ok() && chunk.generation() == *generation) {
                chunk.settle(self.tier);
            }
            let is_owed = chunk.is_some_and(|chunk| chunk.owed().has(self.tier));
            let entry = self.entries.get_mut(key).expect("a task's chunks have entries");
            entry.attempts = entry.attempts.saturating_add(attempts);
            if outcome.is_ok() && !is_owed {
                self.remove(key);
            } else if entry.attempts >= ATTEMPTS {
                self.give_up(cx, key);
            } else {
                self.queue.insert(entry.order(), *key);
            }
        }
        if let (Ok(Answer::Written { lacking }), true) = (outcome, may_repair) {
            let ancestors =
                lacking.iter().rev().filter(|&key| chunks.iter().all(|(written, ..)| written != key));
            ancestors.for_each(|&key| self.push(cx, key, Cause::Repair));
        }
        chunks.into_iter().map(|(key, _, origin)| (key, origin)).collect()
    }

    fn send(&mut self, cx: &mut Context, most_chunks: usize, most_bytes: u64) {
        let (mut chunks, mut batch) = (Vec::new(), Batch { chunks: Vec::new(), bytes: 0, sent: cx.now });
        while chunks.len() < most_chunks
            && (chunks.is_empty() || batch.bytes < most_bytes)
            && let Some((_, key)) = self.queue.pop_first()
        {
            let generation = Cached::find(&cx.store, &key).map(Cached::generation);
            let Some((generation, (header, held))) = generation.zip(cx.tiers.view(&mut cx.store, &key))
            else {
                self.give_up(cx, &key);
                continue;
            };
            batch.bytes += header.payload_bytes();
            batch.chunks.push((key, generation, header.origin.clone()));
            chunks.push((header, held));
        }
        if chunks.is_empty() {
            return;
        }
        let keys: Vec<Key> = batch.chunks.iter().map(|&(key, ..)| key).collect();
        let mut touch = self.freshness.write(&cx.store, &keys, cx.now);
        // An ancestor that is still on its way would be taken for lacking, and written twice.
        touch.retain(|key| !self.entries.contains_key(key) || keys.contains(key));
        self.tasks.insert(cx.tiers.start(self.tier, Work::Write { chunks, touch }), batch);
    }

    fn below_parent(&self, store: &Store, key: &Key, worth: u8) -> u8 {
        let parent = parent_of(store, key).and_then(|parent| self.entries.get(&parent));
        parent.map_or(worth, |parent| worth.min(parent.worth))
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
        self.entries.remove(key).inspect(|entry| _ = self.turns.remove(&entry.turn));
    }
}

fn reuses(store: &Store, key: &Key) -> u8 {
    Cached::find(store, key).map_or(0, Cached::reuses)
}
