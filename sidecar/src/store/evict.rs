//! Connects the store to its eviction policy: tells it of each call, records what it says, and asks for victims.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Header, Memory, POLICY_ROWS};

use super::eviction::{Call, Fingerprint, Flag, Label, Learner, Link, Pool, Standing, Usage};
use super::index::ChunkId;
use super::tenants::TenantId;
use super::{Departure, Store};
use crate::config::Eviction;

// A chunk rests until the pool's size, divided by one of these, has been written.
/// After any call.
pub(super) const REST: u32 = 256;
/// If its request has more calls to make.
const REST_UNFINISHED: u32 = 8;
/// Each time that it would be evicted while a tier has yet to get it, up to `REPRIEVES` times.
const REST_OWED: u32 = 16;
const REPRIEVES: u8 = 8;

/// Of the usages and the rows in the control segment.
const POLICY_VERSION: u64 = 1;

/// The most chunks that one eviction wakes, or passes over.
const EFFORT: usize = 32;

impl<M: Memory> Store<M> {
    /// A restored store starts with the learned policy.
    pub fn set_eviction(&mut self, eviction: Eviction) {
        match eviction {
            Eviction::Learned if self.learner.is_some() => {}
            Eviction::Learned => {
                self.learner = Some(Learner::load(&self.control));
                self.index.sort_leaves();
            }
            // What was learned would be out of date by the time that it is wanted again.
            Eviction::Lru => {
                self.learner = None;
                self.index.forget_leaves();
                self.forget_counts();
            }
        }
    }

    /// Of another version's words, only the time of each chunk's last use is kept. A crash just has it done again.
    pub(super) fn migrate_policy(&mut self) {
        if self.control.get(Header::Policy) == POLICY_VERSION {
            return;
        }
        self.replace_usages(|old| Usage::first(old.request, Call::Put, 0));
        self.forget_counts();
        self.control.set(Header::Policy, POLICY_VERSION);
    }

    fn replace_usages(&mut self, replace: impl Fn(Usage) -> Usage) {
        for id in self.index.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let usage = replace(self.index[id].standing().usage);
            let heads = self.index[id].parts.iter().flatten().map(|&part| self.parts[part].head());
            heads.for_each(|head| self.control.set_usage(head, usage.to_word()));
            self.set_standing(id, Standing { usage, rests_until: 0 });
        }
    }

    fn forget_counts(&self) {
        (0..POLICY_ROWS).for_each(|row| self.control.set_policy_row(row, None));
        self.control.set(Header::Lead, 0);
    }

    /// `found` has the chunks of as many leading keys as the caller has looked for.
    pub(super) fn observe(
        &mut self,
        (call, holds_pin): (Call, bool),
        parent: Option<Key>,
        keys: &[Key],
        found: impl Iterator<Item = Option<ChunkId>>,
    ) {
        if self.learner.as_ref().is_some_and(|learner| learner.now() == u32::MAX) {
            self.restart_time();
        }
        if self.learner.is_none() {
            return;
        }
        let pool = self.pool();
        let mut found = found.fuse();
        let link = |key| found.next().map_or_else(|| self.link(key), |chunk| self.link_of(key, chunk));
        let mut chain: Vec<Link> = keys.iter().map(link).collect();
        let mut parent = parent.map(|key| self.link(&key));
        let Some(learner) = &mut self.learner else { return };
        let left = learner.observe(call, holds_pin, parent.as_mut(), &mut chain, pool);
        learner.save(&self.control);

        let deepest = chain.iter().take_while(|link| link.chunk.is_some()).count().checked_sub(1);
        let (short, long) = (self.rest(REST), self.rest(REST_UNFINISHED));
        for (at, link) in chain.iter().enumerate() {
            let is_done = call != Call::Lookup && link.is_whole && link.usage.is(Flag::End);
            self.record(link, if Some(at) == deepest && !is_done { long } else { short }, pool);
        }
        if let Some(parent) = parent {
            self.record(&parent, if deepest.is_some() { short } else { long }, pool);
        }
        if let Some(request) = left {
            self.label(request, Label::LEFT, None);
        }
        self.index.wake(EFFORT);
    }

    /// For a chunk that has just entered the pool. `fetched` is for one from a tier.
    pub(super) fn on_insert(&mut self, id: ChunkId, fetched: bool) {
        let Some(learner) = &mut self.learner else { return };
        let usage = learner
            .hand_over(Fingerprint::of(&self.index[id].key))
            .with(Flag::Fetched, fetched)
            .with(Flag::Declined, false);
        self.set_standing(id, Standing { usage, rests_until: self.rest(REST_UNFINISHED) });
    }

    /// Records a use of a group's chunk, which from then on is worth what its anchor is now.
    pub(super) fn visit_anchored(&mut self, id: ChunkId) {
        self.visit(id, None);
        if let Some(anchor) = self.index.parent(id).filter(|_| self.learner.is_some()) {
            let rests_until = self.rest(if self.index[id].is_whole() { REST } else { REST_UNFINISHED });
            self.set_standing(id, Standing { usage: self.index[anchor].standing().usage, rests_until });
        }
    }

    pub(super) fn next_victim(&mut self, tenant: TenantId) -> Option<ChunkId> {
        let oldest = self.index.oldest_leaf(tenant)?;
        self.index.wake(EFFORT);
        for _ in 0..EFFORT {
            let Some((learner, leaves)) = self.learner.as_mut().zip(self.index.leaves()) else { break };
            let victim = learner.choose(leaves, tenant, (oldest, self.index[oldest].standing()));
            if victim == oldest
                || self.owed_of(victim).is_empty()
                || !self.index.reprieve(victim, self.rest(REST_OWED), REPRIEVES)
            {
                return Some(victim);
            }
        }
        Some(oldest)
    }

    pub(super) fn evict_from(&mut self, tenant: TenantId) -> bool {
        let Some(victim) = self.next_victim(tenant) else { return false };
        if !self.owed_of(victim).is_empty() {
            self.count_loss();
        }
        let (pool, chunk) = (self.pool(), &self.index[victim]);
        if let Some(learner) = &mut self.learner {
            learner.remember(
                Fingerprint::of(&chunk.key),
                chunk.standing().usage.with(Flag::Open, false),
                pool,
            );
        }
        self.remove_chunk(victim, Departure::Evicted);
        self.counters.evictions += 1;
        true
    }

    /// What the policy knows of a key, whether or not the pool has it.
    pub(super) fn link(&self, key: &Key) -> Link {
        self.link_of(key, self.index.find(key))
    }

    fn link_of(&self, key: &Key, chunk: Option<ChunkId>) -> Link {
        let key = Fingerprint::of(key);
        let recalled = || self.learner.as_ref().map(|learner| learner.recall(key)).unwrap_or_default();
        let usage = chunk.map_or_else(recalled, |id| self.index[id].standing().usage);
        Link { key, chunk, is_whole: chunk.is_some_and(|id| self.index[id].is_whole()), usage }
    }

    pub(super) fn record(&mut self, link: &Link, rests_until: u64, pool: Pool) {
        match (link.chunk, &mut self.learner) {
            (Some(id), _) => self.set_standing(id, Standing { usage: link.usage, rests_until }),
            (None, Some(learner)) => learner.remember(link.key, link.usage, pool),
            (None, None) => {}
        }
    }

    pub(super) fn set_standing(&mut self, id: ChunkId, standing: Standing) {
        self.index.set_standing(id, standing);
        self.control.set_usage(self.index[id].home, standing.usage.to_word());
    }

    pub(super) fn rest(&self, divisor: u32) -> u64 {
        self.index.leaves().map_or(0, |leaves| leaves.written()) + u64::from(self.usable_pages / divisor)
    }

    pub(super) fn pool(&self) -> Pool {
        let (chunks, pages) = (self.index.len(), self.index.totals().pages);
        let room = (chunks as u64 * u64::from(self.usable_pages)).checked_div(pages.into());
        Pool { chunks, room: room.unwrap_or(self.usable_pages.into()) }
    }

    /// Once in 2^32 requests, every chunk's usage is forgotten. What was learned from them is kept.
    fn restart_time(&mut self) {
        self.index.forget_leaves();
        self.replace_usages(|_| Usage::default());
        self.control.set(Header::Requests, 0);
        self.learner = None;
        self.set_eviction(Eviction::Learned);
    }
}
