//! The chunks that one tier has yet to get. The queue holds only keys: pages are lent just before they are
//! written, and few at a time, so a slow tier never keeps a put from finding room. A chunk that is evicted
//! before its turn is dropped.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use hashbrown::HashSet;
use kvsidecar_protocol::{Generation, Key, Timestamp};

use super::events::{Lender, now};
use super::writer::{Batch, Writer};
use crate::pool::Segment;
use crate::store::Store;
use crate::tiers::{Fault, Header, Monitored};

const QUEUED_CHUNKS: usize = 1 << 18;
const ATTEMPTS: u8 = 3;
/// All tiers together are lent at most this fraction of the pool for writes, or else a chunk each.
const POOL_SHARE: u64 = 4;
/// The most keys to mark as used after a write.
const TOUCHED_KEYS: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// A client has put it, and `flush` waits for it.
    Put,
    /// It came from a slower tier, and keeps its time so that a clear still covers it.
    Promoted(Timestamp),
    /// The tier has chunks that are useless without it.
    Repair,
}

struct Entry {
    key: Key,
    cause: Cause,
    /// Rises through the queue.
    turn: u64,
    attempts: u8,
}

pub struct Backlog {
    pub tier: Arc<Monitored>,
    pub writer: Writer,
    index: usize,
    queue: VecDeque<Entry>,
    /// By the turn of their first entry, with their bytes.
    batches: BTreeMap<u64, (Vec<Entry>, u64)>,
    /// In the queue or in a batch.
    keys: HashSet<Key>,
    turns: u64,
}

impl Backlog {
    pub fn new(index: usize, tier: Arc<Monitored>, writer: Writer) -> Self {
        Self {
            tier,
            writer,
            index,
            queue: VecDeque::new(),
            batches: BTreeMap::new(),
            keys: HashSet::new(),
            turns: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }

    pub fn has(&self, key: &Key) -> bool {
        self.keys.contains(key)
    }

    /// Marks the end of the queue, for `has_passed`.
    pub fn mark(&self) -> u64 {
        self.turns
    }

    pub fn has_passed(&self, mark: u64) -> bool {
        let queued = self.queue.front().map(|entry| entry.turn);
        queued.into_iter().chain(self.batches.keys().next().copied()).all(|turn| turn > mark)
    }

    pub fn push(&mut self, store: &Store<Segment>, key: Key, cause: Cause) {
        if self.keys.contains(&key) {
            return;
        }
        self.turns += 1;
        let entry = Entry { key, cause, turn: self.turns, attempts: 0 };
        if self.keys.len() >= QUEUED_CHUNKS {
            return self.give_up(store, &entry);
        }
        self.keys.insert(key);
        self.queue.push_back(entry);
    }

    /// Forgets the chunks that were removed on purpose.
    pub fn forget(&mut self, is_removed: impl Fn(&Key) -> bool) {
        self.queue.retain(|entry| !(is_removed(&entry.key) && self.keys.remove(&entry.key)));
    }

    /// Hands the writer as many batches as it may have. `tiers` is how many share the pool.
    pub fn pump(&mut self, store: &mut Store<Segment>, lender: &mut Lender, tiers: u64) {
        let batching = self.tier.tier.batching();
        let share = store.usable_bytes() / POOL_SHARE / tiers;
        while !self.queue.is_empty() && self.batches.len() < batching.parallel && !self.tier.is_down() {
            let lent: u64 = self.batches.values().map(|(_, bytes)| bytes).sum();
            let Some(room) = share.checked_sub(lent) else { return };
            let (mut entries, mut chunks, mut bytes) = (Vec::new(), Vec::new(), 0);
            while entries.len() < batching.chunks
                && bytes < batching.bytes.min(room + 1)
                && let Some(entry) = self.queue.pop_front()
            {
                let Ok(Some(chunk)) = store.lend(lender.access.client, lender.next_hold(), &entry.key) else {
                    self.give_up(store, &entry);
                    continue;
                };
                let (pages, _) = lender.pages(chunk.lengths.len(), chunk.extents, false);
                if chunk.lengths.len() > Header::MAX_PARTS {
                    self.give_up(store, &entry);
                    continue;
                }
                let time = match entry.cause {
                    Cause::Promoted(time) => time,
                    Cause::Put | Cause::Repair => store.timestamp(Some(&chunk.model), now()),
                };
                let header = Header { key: entry.key, time, model: chunk.model, lengths: chunk.lengths };
                bytes += header.payload_bytes();
                chunks.push((header, pages, chunk.generation));
                entries.push(entry);
            }
            let Some(id) = entries.iter().map(|entry| entry.turn).min() else { continue };
            let keys: Vec<Key> = entries.iter().map(|entry| entry.key).collect();
            let mut touch = store.with_ancestors(&keys, TOUCHED_KEYS);
            // An ancestor that is still on its way would be taken for lacking, and written twice.
            touch.retain(|key| keys.contains(key) || !self.keys.contains(key));
            self.writer.write(Batch { id, chunks, touch });
            self.batches.insert(id, (entries, bytes));
        }
    }

    pub fn written(
        &mut self,
        store: &mut Store<Segment>,
        batch: u64,
        chunks: &[(Key, Generation)],
        outcome: &Result<(), Fault>,
        lacking: &[Key],
    ) {
        let Some((entries, bytes)) = self.batches.remove(&batch) else { return };
        // Otherwise a chain that is longer than the tier would be written for ever.
        let may_repair = entries.iter().any(|entry| entry.cause != Cause::Repair);
        for (mut entry, (key, generation)) in entries.into_iter().zip(chunks) {
            entry.attempts += 1;
            let is_unfinished = match outcome {
                Ok(()) => {
                    store.settle(key, *generation, self.index);
                    // It may have been removed and put again meanwhile.
                    store.owed(key).has(self.index)
                }
                Err(_) => true,
            };
            if !is_unfinished {
                self.keys.remove(key);
            } else if entry.attempts >= ATTEMPTS || matches!(outcome, Err(Fault::Refused(_))) {
                self.give_up(store, &entry);
            } else {
                self.queue.insert(self.queue.partition_point(|other| other.turn < entry.turn), entry);
            }
        }
        if outcome.is_ok() {
            self.tier.count(|counts| {
                counts.written_chunks += chunks.len() as u64;
                counts.written_bytes += bytes;
            });
        }
        if may_repair {
            let ancestors =
                lacking.iter().rev().filter(|&key| chunks.iter().all(|(written, _)| written != key));
            ancestors.for_each(|&key| self.push(store, key, Cause::Repair));
        }
    }

    fn give_up(&mut self, store: &Store<Segment>, entry: &Entry) {
        self.keys.remove(&entry.key);
        self.tier.count(|counts| counts.dropped_chunks += 1);
        // The store has counted it already if it was evicted.
        if store.owed(&entry.key).has(self.index) {
            store.count_loss();
        }
    }
}
