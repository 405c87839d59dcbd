//! The learned policy: it keeps each chunk's rank, in memory and in its record, and asks the learner for victims.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::Hint;
use slotmap::SecondaryMap;

use super::class::Label;
use super::history::Fingerprint;
use super::interface::{Event, Policy, Use, forget_counts};
use super::learner::Learner;
use super::leaves::{Leaves, Rank};
use super::requests::{Link, Pool};
use super::snapshot::Snapshot;
use super::usage::{Call, Flag, Usage};
use crate::core::host::Control;
use crate::core::ids::{ChunkId, TenantId};
use crate::core::index::Index;

// A chunk rests until the pool's size, divided by one of these, has been written.
/// After any call, while puts may be declined.
const REST: u32 = 256;
/// If its request has more calls to make.
const REST_UNFINISHED: u32 = 8;
/// Each time that it would be evicted while a tier has yet to get it, up to `DEFERRALS` times.
const REST_OWED: u32 = 16;
const DEFERRALS: u8 = 8;

/// Of the usages and the rows in the control segment.
const VERSION: u64 = 1;

/// The most chunks that one eviction wakes, or passes over.
const EFFORT: usize = 32;

#[derive(Clone, Copy, Default)]
struct State {
    rank: Rank,
    is_leaf: bool,
    deferrals: u8,
}

pub(crate) struct Learned {
    control: Control,
    learner: Learner,
    states: SecondaryMap<ChunkId, State>,
    leaves: Leaves,
    pages: u32,
    /// Whether puts may be declined. If not, every request passes through the pool, and is judged afterwards.
    may_decline: bool,
}

impl Learned {
    /// Goes on from what the control segment has, for a pool of this many pages.
    pub(crate) fn load(control: Control, index: &Index, pages: u32) -> Self {
        let now = control.get(Header::Requests) as u32;
        // Of another version's words, only the time of each chunk's last use is kept. A crash just has it done again.
        if control.get(Header::Policy) != VERSION {
            for (_, chunk) in index.iter() {
                let request = Usage::from_word(control.usage(chunk.home), now).request;
                control.set_usage(chunk.home, Usage::first(request, Call::Put, 0).to_word());
            }
            forget_counts(&control);
            control.set(Header::Policy, VERSION);
        }
        let mut states = SecondaryMap::with_capacity(index.slots());
        let mut leaves = Leaves::new();
        for (id, chunk) in index.iter() {
            let rank = Rank { usage: Usage::from_word(control.usage(chunk.home), now), rests_until: 0 };
            states.insert(id, State { rank, is_leaf: chunk.is_leaf(), deferrals: 0 });
            if chunk.is_leaf() {
                leaves.insert(id, chunk.tenant, rank);
            }
        }
        Self { learner: Learner::load(&control), control, states, leaves, pages, may_decline: false }
    }

    fn store(&mut self, index: &Index, id: ChunkId, pages: u32, is_fetched: bool) {
        self.leaves.count_written(pages);
        if !self.states.contains_key(id) {
            self.states.insert(id, State::default());
            let usage = self.learner.hand_over(Fingerprint::of(&index[id].key));
            // A request that has asked for it has been scored already.
            let is_unscored = is_fetched && !usage.is(Flag::Open);
            let usage = usage.with(Flag::Fetched, is_unscored).with(Flag::Declined, false);
            self.set_rank(index, id, usage, self.rest(REST_UNFINISHED));
        }
    }

    fn observe(&mut self, index: &Index, Use { call, holds_pin, parent, keys, found }: Use<'_>) {
        if self.learner.now() == u32::MAX {
            self.restart_time(index);
        }
        let pool = self.pool(index);
        let link =
            |(at, key)| self.link(index, key, found.get(at).copied().unwrap_or_else(|| index.find(key)));
        let mut chain: Vec<Link> = (0..).zip(keys).map(link).collect();
        let mut parent = parent.map(|key| self.find(index, &key));
        let left = self.learner.observe(call, holds_pin, parent.as_mut(), &mut chain, pool);
        self.learner.save(&self.control);

        let deepest = chain.iter().take_while(|link| link.chunk.is_some()).count().checked_sub(1);
        let (short, long) = (self.short_rest(), self.rest(REST_UNFINISHED));
        // A hit that only passes through waits for its read under a pin, or not at all.
        let may_be_last = call != Call::Lookup || !self.may_decline;
        for (at, link) in chain.iter().enumerate() {
            let is_done = may_be_last && link.is_whole && link.usage.is(Flag::End);
            self.record(index, link, if Some(at) == deepest && !is_done { long } else { short }, pool);
        }
        if let Some(parent) = parent {
            self.record(index, &parent, if deepest.is_some() { short } else { long }, pool);
        }
        if let Some(request) = left {
            self.label(index, request, Label::LEFT, None);
        }
        self.wake(index);
    }

    fn remove(&mut self, index: &Index, id: ChunkId, is_evicted: bool) {
        let State { rank, is_leaf, .. } = self.states.remove(id).expect("each chunk has a state");
        if is_leaf {
            self.leaves.remove(id, index[id].tenant, rank);
        }
        if is_evicted {
            let usage = rank.usage.with(Flag::Open, false);
            self.learner.remember(Fingerprint::of(&index[id].key), usage, self.pool(index));
        }
    }

    fn flip(&mut self, index: &Index, id: ChunkId) {
        let Some((chunk, state)) = index.get(id).zip(self.states.get_mut(id)) else { return };
        match (std::mem::replace(&mut state.is_leaf, chunk.is_leaf()), chunk.is_leaf()) {
            (false, true) => self.leaves.insert(id, chunk.tenant, state.rank),
            (true, false) => self.leaves.remove(id, chunk.tenant, state.rank),
            _ => {}
        }
    }

    /// What becomes known of a request after it has begun moves its chunks to the classes with that label.
    fn hint(&mut self, index: &Index, hint: &Hint) {
        let Link { usage, chunk, .. } = self.find(index, &hint.key);
        // Another request has gone on from there already.
        if !usage.is_known() || usage.label() == Label::LEFT {
            return;
        }
        if let Some(outlook) = hint.outlook {
            self.label(index, usage.request, Label::of(outlook), chunk);
        }
        if let Some(earlier) = hint.session.and_then(|id| self.learner.follow_session(id, usage.request)) {
            self.label(index, earlier, Label::LEFT, None);
        }
    }

    /// The request's chunks are found from its leaves, and from `end`, which a pin may keep from being one.
    fn label(&mut self, index: &Index, request: u32, label: Label, end: Option<ChunkId>) {
        if !self.learner.label(request, label) {
            return;
        }
        for leaf in self.leaves.of_request(request).chain(end).collect::<Vec<_>>() {
            for id in index.lineage(Some(leaf)) {
                let Rank { usage, rests_until } = self.states[id].rank;
                if usage.request != request || usage.label() == label {
                    break;
                }
                self.set_rank(index, id, usage.labelled(label), rests_until);
            }
        }
    }

    /// The keys remember it, so that the other ranks and the later pieces of the request are declined too.
    fn decline(&mut self, index: &Index, keys: &[Key], last: Option<ChunkId>) {
        let pool = self.pool(index);
        for key in keys {
            let mut link = self.find(index, key);
            link.usage = link.usage.with(Flag::Declined, true).with(Flag::Open, false);
            self.record(index, &link, 0, pool);
        }
        if let Some(id) = last {
            self.set_rank(index, id, self.usage(id), self.rest(REST));
        }
    }

    /// Once in 2^32 requests, every chunk's usage is forgotten. What was learned from them is kept.
    fn restart_time(&mut self, index: &Index) {
        index.iter().for_each(|(_, chunk)| self.control.set_usage(chunk.home, 0));
        self.control.set(Header::Requests, 0);
        *self = Self { may_decline: self.may_decline, ..Self::load(self.control.clone(), index, self.pages) };
    }

    /// What is known of a key, whether or not the pool has it.
    fn find(&self, index: &Index, key: &Key) -> Link {
        self.link(index, key, index.find(key))
    }

    fn link(&self, index: &Index, key: &Key, chunk: Option<ChunkId>) -> Link {
        let key = Fingerprint::of(key);
        let usage = chunk.map_or_else(|| self.learner.recall(key), |id| self.usage(id));
        Link { key, chunk, is_whole: chunk.is_some_and(|id| index[id].is_whole()), usage }
    }

    fn record(&mut self, index: &Index, link: &Link, rests_until: u64, pool: Pool) {
        match link.chunk {
            Some(id) => self.set_rank(index, id, link.usage, rests_until),
            None => self.learner.remember(link.key, link.usage, pool),
        }
    }

    fn set_rank(&mut self, index: &Index, id: ChunkId, usage: Usage, rests_until: u64) {
        let (chunk, state) = (&index[id], &mut self.states[id]);
        let rank = Rank { usage, rests_until };
        if state.is_leaf && state.rank != rank {
            self.leaves.remove(id, chunk.tenant, state.rank);
            self.leaves.insert(id, chunk.tenant, rank);
        }
        state.rank = rank;
        self.control.set_usage(chunk.home, usage.to_word());
    }

    /// Returns some leaves whose rest is over to their classes.
    fn wake(&mut self, index: &Index) {
        for _ in 0..EFFORT {
            let Some(id) = self.leaves.take_rested() else { return };
            self.leaves.insert(id, index[id].tenant, self.states[id].rank);
        }
    }

    fn rest(&self, divisor: u32) -> u64 {
        self.leaves.written() + u64::from(self.pages / divisor)
    }

    /// What has passed through must be free to make room for the very next request. Otherwise that displaces chunks
    /// that are worth more.
    fn short_rest(&self) -> u64 {
        if self.may_decline { self.rest(REST) } else { 0 }
    }

    fn pool(&self, index: &Index) -> Pool {
        let room = (index.len() as u64 * u64::from(self.pages)).checked_div(index.totals().pages.into());
        Pool { chunks: index.len(), room: room.unwrap_or(self.pages.into()) }
    }
}

impl Policy for Learned {
    fn note(&mut self, index: &Index, event: Event<'_>) {
        match event {
            Event::Stored { id, pages, is_fetched } => self.store(index, id, pages, is_fetched),
            Event::Used(call) => self.observe(index, call),
            // From then on it is worth what its anchor is now.
            Event::UsedWithAnchor(id) => {
                let Some(anchor) = index.parent(id) else { return };
                let rest = if index[id].is_whole() { self.short_rest() } else { self.rest(REST_UNFINISHED) };
                self.set_rank(index, id, self.usage(anchor), rest);
            }
            Event::Removed { id, is_evicted } => self.remove(index, id, is_evicted),
            Event::Flipped(id) => self.flip(index, id),
            Event::Hinted(hint) => self.hint(index, hint),
            Event::Declined { keys, last } => self.decline(index, keys, last),
            // A policy that has seen requests keeps what it has learned.
            Event::Adopted(_) if self.learner.now() > 0 => {}
            Event::Adopted(snapshot) => {
                snapshot.record(&self.control);
                self.learner = Learner::load(&self.control);
            }
            Event::Inherited { id, mut usage, age } => {
                usage.request = self.learner.now().saturating_sub(age);
                self.set_rank(index, id, usage.with(Flag::Open, false), 0);
            }
            Event::Puts { may_decline } => self.may_decline = may_decline,
            Event::Grown(pages) => self.pages = pages,
        }
    }

    fn victim(
        &mut self,
        index: &Index,
        tenant: TenantId,
        is_owed: &dyn Fn(ChunkId) -> bool,
    ) -> Option<ChunkId> {
        let oldest = index.leaves(tenant).next()?;
        self.wake(index);
        for _ in 0..EFFORT {
            let victim = self.learner.choose(
                &self.leaves,
                tenant,
                (oldest, self.states[oldest].rank),
                !self.may_decline,
            );
            if victim == oldest || !is_owed(victim) || self.states[victim].deferrals == DEFERRALS {
                return Some(victim);
            }
            self.states[victim].deferrals += 1;
            self.set_rank(index, victim, self.usage(victim), self.rest(REST_OWED));
        }
        Some(oldest)
    }

    fn was_declined(&self, index: &Index, key: &Key) -> bool {
        let link = self.find(index, key);
        link.chunk.is_none() && link.usage.is(Flag::Declined)
    }

    fn is_worth_less(&mut self, index: &Index, key: &Key, tenant: TenantId) -> bool {
        // A put in pieces ends many times, so a last chunk is judged as one that will be followed.
        let usage = self.find(index, key).usage.with(Flag::End, false);
        let victim = self.victim(index, tenant, &|_| false).map(|victim| self.usage(victim));
        victim.is_some_and(|victim| self.learner.is_worth_less(usage, victim))
    }

    fn usage(&self, id: ChunkId) -> Usage {
        self.states[id].rank.usage
    }

    fn worth(&mut self, id: ChunkId) -> Option<f32> {
        self.learner.worth(self.usage(id))
    }

    fn chance_of_reuse(&self, id: ChunkId) -> Option<f32> {
        self.learner.chance_of_reuse(self.usage(id))
    }

    fn snapshot(&self) -> Option<Snapshot> {
        Some(Snapshot::of(&self.control))
    }

    #[cfg(any(test, feature = "fuzz"))]
    fn count_leaves(&self) -> Option<usize> {
        Some(self.leaves.count())
    }
}
