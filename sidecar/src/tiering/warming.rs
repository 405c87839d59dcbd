//! Fills a new pool with the chunks in other pools' outlines, a batch at a time. It takes only room that nothing
//! uses, and ends at the first eviction for lack of room, or at a clear.

use std::collections::VecDeque;

use hashbrown::HashSet;
use kvsidecar_protocol::control::Memory;

use super::fetch::Fetch;
use super::flights::Dispatcher;
use super::wants::Wants;
use super::{Moment, Shortfall};
use crate::store::{Inheritance, Outline, Store};

/// A batch cannot be evicted while it is fetched, so it takes at most this fraction of the pool, or else one chunk.
const POOL_SHARE: u64 = 8;
const BATCH_CHUNKS: usize = 2048;
/// How often failed reads are sent again with no chunk arriving in between. None is sent while the tier is down.
const RETRIES: u32 = 8;

struct Batch {
    tier: usize,
    fetch: Fetch,
    /// One for each of the fetch's items.
    inheritances: Vec<Inheritance>,
    retries: u32,
}

#[derive(Default)]
pub struct Warming {
    /// Each with the tier that it came from.
    outlines: VecDeque<(usize, Outline)>,
    /// How many chunks of the first have been dealt with.
    taken: usize,
    batch: Option<Batch>,
    has_ended: bool,
    pub fetched: u64,
}

impl Warming {
    pub fn add(&mut self, store: &mut Store<impl Memory>, tier: usize, outline: Outline) {
        if !self.has_ended {
            store.adopt(&outline);
            self.outlines.push_back((tier, outline));
        }
    }

    /// How many chunks are still to be tried.
    pub fn left(&self) -> usize {
        let listed: usize = self.outlines.iter().map(|(_, outline)| outline.count()).sum();
        listed - self.taken + self.batch.as_ref().map_or(0, |batch| batch.fetch.left().len())
    }

    pub fn is_waiting_for_growth(&self) -> bool {
        self.batch.as_ref().is_some_and(|batch| batch.fetch.growing_since.is_some())
    }

    /// The next `advance` lets go of the batch.
    pub fn end(&mut self) {
        self.has_ended = true;
        self.outlines.clear();
        self.taken = 0;
    }

    /// Unless it `may_send`, it only takes in what has arrived.
    pub fn advance<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        dispatcher: &mut Dispatcher<'_>,
        may_send: bool,
    ) {
        if moment.store.has_been_full() {
            self.end();
        }
        while let Some(mut batch) = self.batch.take().or_else(|| self.next_batch(moment.store, dispatcher)) {
            loop {
                self.fetched += batch.catch_up(moment.store, dispatcher.wants);
                if self.has_ended || batch.fetch.left().is_empty() {
                    break;
                }
                if !may_send
                    || dispatcher.states[batch.tier].is_down
                    || batch.fetch.send(moment, dispatcher).is_ok()
                {
                    self.batch = Some(batch);
                    return;
                }
                if !batch.retry(dispatcher.wants) {
                    batch.fetch.done += 1;
                }
            }
            batch.fetch.items.into_iter().for_each(|(key, _)| dispatcher.wants.drop_one(moment.store, key));
        }
    }

    fn next_batch(&mut self, store: &Store<impl Memory>, dispatcher: &mut Dispatcher<'_>) -> Option<Batch> {
        let &(tier, ref outline) = self.outlines.front()?;
        let geometry = store.control().geometry();
        let share = u64::from(geometry.pages()) / POOL_SHARE;
        let mut pages = 0;
        let mut is_full = false;
        let mut chosen = HashSet::new();
        let mut items = Vec::new();
        let mut shapes = Vec::new();
        let mut inheritances = Vec::new();
        let end = outline.count().min(self.taken + BATCH_CHUNKS);
        while self.taken < end && pages <= share {
            self.taken += 1;
            let Some((key, place, lengths, inheritance)) = outline.chunk(self.taken - 1) else { continue };
            let has_parent =
                place.parent().is_none_or(|parent| chosen.contains(&parent) || store.has(&parent));
            if !has_parent || store.has(&key) || !chosen.insert(key) {
                continue;
            }
            pages += lengths.iter().map(|&length| geometry.pages_for(length)).sum::<u64>();
            is_full = pages > store.unused_pages();
            if is_full {
                break;
            }
            items.push(((key, shapes.len()), place));
            shapes.push(Some(lengths.to_vec()));
            inheritances.push(inheritance);
        }
        if is_full || self.taken == outline.count() {
            self.outlines.pop_front();
            self.taken = 0;
        }
        let mut fetch =
            Fetch::new(dispatcher.wants.add_optional(items), shapes, (0..dispatcher.states.len()).collect());
        fetch.source = Some(tier);
        // A batch has the chunks of many tenants, and each is charged to its own when it arrives.
        fetch.owner = Some(String::new());
        Some(Batch { tier, fetch, inheritances, retries: 0 })
    }
}

impl Batch {
    /// Returns whether the next chunk is lacking only because a read failed, and is to be sent for again. Were it
    /// passed over, the rest of its chain would be of no use.
    fn retry(&mut self, wants: &mut Wants) -> bool {
        let (next, _) = self.fetch.left()[0];
        if wants.of(&next).why != Shortfall::Unreachable || self.retries == RETRIES {
            return false;
        }
        self.retries += 1;
        for (key, _) in self.fetch.left() {
            wants.of(key).forget_failures();
        }
        true
    }

    /// Returns how many chunks have come for its sake alone. One that a request has wanted too keeps that use.
    fn catch_up(&mut self, store: &mut Store<impl Memory>, wants: &mut Wants) -> u64 {
        let mut fetched = 0;
        while let Some(&(key, _)) = self.fetch.left().first()
            && let want = wants.of(&key)
            && want.keep(store, &key)
        {
            if want.from.is_some() && want.users == 1 {
                // It may have arrived before its parent.
                store.follow(&key, want.place);
                store.inherit(&key, self.inheritances[self.fetch.done]);
                fetched += 1;
            }
            self.retries = 0;
            self.fetch.done += 1;
        }
        fetched
    }
}
