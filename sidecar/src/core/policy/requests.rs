//! Tells which calls make up one request, and gives each key of a new request its class.
//!
//! Calls carry no request id, and the calls of one request come from different clients: a scheduler looks up,
//! and each rank gets and puts. So a call is matched to its request by what its keys remember.

use super::census::Census;
use super::history::Fingerprint;
use super::lead::Lead;
use super::usage::{Call, Flag, Kind, Usage};
use crate::core::ids::ChunkId;

// How many other requests can begin between two calls of one request.
/// If the first call left something to do.
const WHILE_OPEN: u32 = 2048;
/// If the second is of a later kind, and finds nothing left to do.
const LATER_CALL: u32 = 256;
/// If the second is the same again.
const SAME_CALL: u32 = 16;

/// A prefix with fewer uses than this belongs to a few requests, not to an application.
const FEW_USES: u8 = 8;
const LEAST_COHORTS: usize = 1 << 15;

/// The pool's size, in chunks.
#[derive(Clone, Copy)]
pub(crate) struct Pool {
    pub chunks: usize,
    /// How many of the same mean size it has room for.
    pub room: u64,
}

impl Pool {
    /// How many keys to remember. A small pool has the most to gain from knowing what it could not keep, and
    /// can afford to know more for each chunk.
    pub(crate) fn history(self) -> usize {
        (32 * self.chunks).clamp(1 << 15, 1 << 18).max(2 * self.chunks)
    }
}

/// One key of a call.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub key: Fingerprint,
    pub chunk: Option<ChunkId>,
    pub is_whole: bool,
    pub usage: Usage,
}

pub(crate) struct Requests<'a> {
    census: &'a mut Census,
    lead: &'a mut Lead,
}

impl<'a> Requests<'a> {
    pub(crate) fn new(census: &'a mut Census, lead: &'a mut Lead) -> Self {
        Self { census, lead }
    }

    /// Updates the usage of each key in `chain`, and of the `parent` that a put goes on from. `holds_pin` is
    /// for a lookup under a pin that its client already has. Returns an earlier request whose other keys this one
    /// has left behind.
    pub(crate) fn observe(
        &mut self,
        call: Call,
        holds_pin: bool,
        parent: Option<&mut Link>,
        chain: &mut [Link],
        pool: Pool,
    ) -> Option<u32> {
        let mut left = None;
        if !chain.is_empty() && !self.belongs_to_last_use(call, holds_pin, chain) {
            let known = chain.iter().rposition(|link| link.usage.is_known()).map_or(0, |last| last + 1);
            let (old, new) = chain.split_at_mut(known);
            let before = parent.as_ref().map(|parent| parent.usage).unwrap_or_default();
            match old.last_mut().or(parent) {
                Some(end) if call == Call::Put && self.goes_on(end.usage, known == 0) && !new.is_empty() => {
                    self.extend(end, new)
                }
                _ => left = self.begin(call, before, chain, known, pool),
            }
        }
        if call != Call::Lookup {
            for link in chain.iter_mut().filter(|link| link.is_whole) {
                link.usage = link.usage.with(Flag::Open, false);
            }
        }
        left
    }

    fn belongs_to_last_use(&self, call: Call, holds_pin: bool, chain: &[Link]) -> bool {
        let Some(&Link { usage, is_whole, .. }) = chain.last().filter(|link| link.usage.is_known()) else {
            return false;
        };
        let (age, is_open) = (self.age(usage), usage.is(Flag::Open));
        if call == Call::Lookup {
            let mut own = chain.iter().filter(|link| link.usage.request == usage.request);
            let still_waits = usage.first_call() == call && own.all(|link| link.usage.is(Flag::Open));
            return still_waits && age <= if holds_pin || !is_whole { WHILE_OPEN } else { SAME_CALL };
        }
        match usage.first_call().cmp(&call) {
            std::cmp::Ordering::Greater => false,
            _ if is_open => age <= WHILE_OPEN,
            std::cmp::Ordering::Less => age <= LATER_CALL,
            std::cmp::Ordering::Equal => age <= SAME_CALL,
        }
    }

    /// Whether a put of new keys after this one is more of the same request. Without a lookup or a get to tell
    /// turns apart, a put that repeats the chain is taken for the next turn.
    fn goes_on(&self, end: Usage, named_as_parent: bool) -> bool {
        let is_own_end = end.is(Flag::End) && !end.is(Flag::Fork);
        is_own_end && self.age(end) <= WHILE_OPEN && (named_as_parent || end.first_call() != Call::Put)
    }

    /// Going on from an end counts as a reuse of it, which teaches how long ends are worth keeping for that.
    fn extend(&mut self, end: &mut Link, new: &mut [Link]) {
        let before = end.usage;
        end.usage = before.with(Flag::End, false);
        if !before.is_like(end.usage) {
            self.census.reuse(before.request, before.unlabelled_class(), 1);
            self.census.join(before.request, end.usage.unlabelled_class(), 1);
        }
        let count = new.len();
        for (at, link) in new.iter_mut().enumerate() {
            link.usage = placed(before.sibling(), count - at);
        }
        self.join_cohorts(new);
    }

    fn begin(
        &mut self,
        call: Call,
        parent: Usage,
        chain: &mut [Link],
        known: usize,
        pool: Pool,
    ) -> Option<u32> {
        self.census.advance(LEAST_COHORTS.max(pool.chunks));
        if call != Call::Put {
            self.score(chain, pool);
        }
        for group in cohorts(chain).filter(|group| group[0].usage.is_known()) {
            self.census.reuse(group[0].usage.request, group[0].usage.unlabelled_class(), group.len() as u32);
        }

        let added = chain.len() - known;
        let last = chain[..known].last().map_or(parent, |link| link.usage);
        let parts_ways = known > 0 && added > 0 && !last.is(Flag::Tip);
        if parts_ways {
            chain[known - 1].usage = last.with(Flag::Fork, true);
        }
        let continues = last.is_known() && !last.is(Flag::Fork) && !parts_ways;
        let first = Usage::first(self.census.now(), call, added);
        let own = match last.uses() {
            _ if continues => first.after(last),
            1..FEW_USES => first.of_kind(Kind::Branching),
            _ => first.of_kind(Kind::Opening),
        };

        let shared = chain.iter().rposition(|link| link.usage.is(Flag::Fork)).map_or(0, |fork| fork + 1);
        let count = chain.len();
        // Most keys were last used together with the key before.
        let mut last_shared = (Usage::default(), first.of_kind(Kind::Shared));
        for (at, link) in chain.iter_mut().enumerate() {
            let earlier = link.usage;
            if at < shared && earlier != last_shared.0 {
                last_shared = (earlier, first.of_kind(Kind::Shared).paced_after(earlier));
            }
            let usage = if at < shared { last_shared.1 } else { own };
            let usage = usage.with_uses(earlier.uses() + 1).with(Flag::Fork, earlier.is(Flag::Fork));
            link.usage = placed(usage, count - at);
        }
        // Later puts of this request may need these two, though no key is in them yet.
        [own, own.with(Flag::End, true)]
            .into_iter()
            .for_each(|usage| self.census.open(usage.unlabelled_class()));
        cohorts(chain).for_each(|group| self.census.open(group[0].usage.unlabelled_class()));
        self.join_cohorts(chain);
        continues.then_some(last.request)
    }

    fn score(&mut self, chain: &[Link], pool: Pool) {
        let Some(horizon) = self.census.lru_horizon(pool.room) else { return };
        let was_stored = |link: &Link| link.usage.is_known() && (link.is_whole || !link.usage.is(Flag::Open));
        let under_lru = chain.iter().take_while(|link| was_stored(link) && link.usage.request >= horizon);
        let hits = chain.iter().take_while(|link| link.is_whole && !link.usage.is(Flag::Fetched));
        self.lead.score(hits.count() as f32 - under_lru.count() as f32, self.census.now() - horizon);
    }

    fn age(&self, usage: Usage) -> u32 {
        self.census.now() - usage.request
    }

    fn join_cohorts(&mut self, links: &[Link]) {
        for group in cohorts(links) {
            self.census.join(group[0].usage.request, group[0].usage.unlabelled_class(), group.len() as u32);
        }
    }
}

fn cohorts(links: &[Link]) -> impl Iterator<Item = &[Link]> {
    links.chunk_by(|a, b| a.usage.is_like(b.usage))
}

/// `from_end` is 1 for a request's last key.
fn placed(usage: Usage, from_end: usize) -> Usage {
    usage.with(Flag::Open, true).with(Flag::End, from_end == 1).with(Flag::Tip, from_end <= 2)
}
