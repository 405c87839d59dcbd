//! Tells which calls make up one request, and gives each key of a new request its class.
//!
//! Calls carry no request id, and the calls of one request come from different clients: a scheduler looks up,
//! and each rank gets and puts. So a call is matched to its request by what its keys remember.

use super::class::Class;
use super::history::Fingerprint;
use super::usage::{Call, Flag, Usage};
use super::{Learner, Pool};
use crate::store::index::ChunkId;

// How many other requests can begin between two calls of one request.
/// If the first call left something to do.
const WHILE_OPEN: u32 = 2048;
/// If the second is of a later kind, and finds nothing left to do.
const LATER_CALL: u32 = 256;
/// If the second is the same again.
const SAME_CALL: u32 = 16;

/// A prefix with fewer uses than this belongs to a few requests, not to an application.
const FEW_USES: u8 = 8;

/// One key of a call.
#[derive(Clone, Copy)]
pub struct Link {
    pub key: Fingerprint,
    pub chunk: Option<ChunkId>,
    pub is_whole: bool,
    pub usage: Usage,
}

impl Learner {
    /// Updates the usage of each key in `chain`, and of the `parent` that a put goes on from. `holds_pin` is
    /// for a lookup under a pin that its client already has.
    pub fn observe(
        &mut self,
        call: Call,
        holds_pin: bool,
        parent: Option<&mut Link>,
        chain: &mut [Link],
        pool: Pool,
    ) {
        if chain.is_empty() {
            return;
        }
        if !self.belongs_to_last_use(call, holds_pin, chain) {
            let known = chain.iter().rposition(|link| link.usage.is_known()).map_or(0, |last| last + 1);
            let (old, new) = chain.split_at_mut(known);
            let before = parent.as_ref().map(|parent| parent.usage).unwrap_or_default();
            match old.last_mut().or(parent) {
                Some(end) if call == Call::Put && self.goes_on(end.usage, known == 0) && !new.is_empty() => {
                    self.extend(end, new)
                }
                _ => self.begin(call, before, chain, known, pool),
            }
        }
        if call != Call::Lookup {
            for link in chain.iter_mut().filter(|link| link.is_whole) {
                link.usage = link.usage.with(Flag::Open, false);
            }
        }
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
        let Usage { request, body, turn, .. } = end.usage;
        if end.usage.class() != body {
            self.census.reuse(request, end.usage.class(), 1);
            self.census.join(request, body, 1);
        }
        end.usage = end.usage.with(Flag::End, false);
        let (usage, count) = (Usage::first(request, body, turn, end.usage.first_call()), new.len());
        for (at, link) in new.iter_mut().enumerate() {
            link.usage = placed(usage, count - at);
        }
        self.join_cohorts(new);
    }

    fn begin(&mut self, call: Call, parent: Usage, chain: &mut [Link], known: usize, pool: Pool) {
        self.advance(pool);
        if call != Call::Put {
            self.score(chain, pool);
        }
        for group in cohorts(chain).filter(|group| group[0].usage.is_known()) {
            self.census.reuse(group[0].usage.request, group[0].usage.class(), group.len() as u32);
        }

        let added = (chain.len() - known) as u32;
        let mut last = chain[..known].last().map_or(parent, |link| link.usage);
        if known > 0 && added > 0 && !last.is(Flag::Tip) {
            last = last.with(Flag::Fork, true);
            chain[known - 1].usage = last;
        }
        let (turn, body) = if last.is_known() && !last.is(Flag::Fork) {
            let turn = last.turn.saturating_add(1);
            (turn, Class::continuing(added, turn, self.age(last)))
        } else {
            (0, Class::opening(added, (1..FEW_USES).contains(&last.uses)))
        };

        let shared = chain.iter().rposition(|link| link.usage.is(Flag::Fork)).map_or(0, |fork| fork + 1);
        let count = chain.len();
        for (at, link) in chain.iter_mut().enumerate() {
            let mut usage =
                Usage::first(self.now(), body, turn, call).with(Flag::Fork, link.usage.is(Flag::Fork));
            usage.uses = link.usage.uses.saturating_add(1);
            if at < shared {
                usage.body = Class::shared(usage.uses);
            }
            link.usage = placed(usage, count - at);
        }
        // Later puts of this request may need these two, though no key is in them yet.
        [body, Class::end(turn > 0)].into_iter().for_each(|class| self.census.open(class));
        cohorts(chain).for_each(|group| self.census.open(group[0].usage.class()));
        self.join_cohorts(chain);
    }

    fn score(&mut self, chain: &[Link], pool: Pool) {
        let Some(horizon) = self.census.lru_horizon(pool.room) else { return };
        let was_stored = |link: &Link| link.usage.is_known() && (link.is_whole || !link.usage.is(Flag::Open));
        let under_lru = chain.iter().take_while(|link| was_stored(link) && link.usage.request >= horizon);
        let hits = chain.iter().take_while(|link| link.is_whole && !link.usage.is(Flag::Fetched));
        self.lead.score(hits.count() as f32 - under_lru.count() as f32, self.now() - horizon);
    }

    fn join_cohorts(&mut self, links: &[Link]) {
        for group in cohorts(links) {
            self.census.join(group[0].usage.request, group[0].usage.class(), group.len() as u32);
        }
    }
}

fn cohorts(links: &[Link]) -> impl Iterator<Item = &[Link]> {
    links.chunk_by(|a, b| (a.usage.request, a.usage.class()) == (b.usage.request, b.usage.class()))
}

/// `from_end` is 1 for a request's last key.
fn placed(usage: Usage, from_end: usize) -> Usage {
    usage.with(Flag::Open, true).with(Flag::End, from_end == 1).with(Flag::Tip, from_end <= 2)
}
