//! One lookup's missing chunks, and which of them to send for next.
//!
//! Pages are reserved on the guess that a chunk is as large as its neighbours, so bytes flow without a round trip
//! for headers. One flight opens the way. Once a tier has shown that it has the chain, the rest follows in order,
//! as far as the link has room.

use std::time::Instant;

use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::messages::Reserve;
use kvsidecar_protocol::{HoldId, Key};

use super::flights::{Dispatcher, Reading};
use super::wants::{Shape, Want, Wants};
use super::{Moment, Shortfall, TierState};
use crate::store::{Store, TierSet};

/// After this many chunks of an unexpected size, each header is read before its chunk.
const SURPRISES: u8 = 4;
const PEEKED_KEYS: usize = 64;

/// A key, and whose it is: 0 for the chain's, and then each group's number from 1.
pub type Item = (Key, usize);

pub struct Fetch {
    /// What the pool lacked, in the order in which it is fetched.
    pub items: Vec<Item>,
    /// How many leading ones are in the pool now.
    pub done: usize,
    /// The tiers that are worth waiting for.
    pub tiers: TierSet,
    /// The tier that the last chunk came from.
    pub source: Option<usize>,
    /// The lengths to expect, for the chain and for each group.
    pub shapes: Vec<Option<Vec<u64>>>,
    /// The tenant that makes room for the chunks. If it is not given, it is that of the first to be seen.
    pub owner: Option<String>,
    surprises: u8,
    /// Since when it has been waiting for the pool to grow.
    pub growing_since: Option<Instant>,
}

/// Where a walk along the items has got to.
struct Walk {
    at: usize,
    /// The tier that is known to have the chunk before.
    source: Option<usize>,
    has_flights: bool,
}

impl Fetch {
    pub fn new(items: Vec<Item>, shapes: Vec<Option<Vec<u64>>>, tiers: TierSet) -> Self {
        Self { items, done: 0, tiers, source: None, shapes, owner: None, surprises: 0, growing_since: None }
    }

    pub fn left(&self) -> &[Item] {
        &self.items[self.done..]
    }

    /// Passes over what has arrived, and returns whether there was any.
    pub fn catch_up(&mut self, store: &mut Store<impl Memory>, wants: &mut Wants) -> bool {
        let before = self.done;
        while let Some(&(key, role)) = self.items.get(self.done) {
            let want = wants.of(&key);
            if !want.keep(store, &key) {
                break;
            }
            // It may have arrived before its parent.
            store.follow(&key, want.place);
            self.source = want.from.or(self.source);
            if self.shapes[role].is_none() {
                self.shapes[role] = store.lengths(&key);
            }
            if self.owner.is_none() {
                self.owner = store.tenant_of(&key).map(str::to_owned);
            }
            self.done += 1;
        }
        self.done > before
    }

    /// Starts the flights that there is room for. It fails if its next chunk cannot be had.
    pub fn send<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        dispatcher: &mut Dispatcher<'_>,
    ) -> Result<(), Shortfall> {
        let mut walk = Walk { at: self.done, source: self.source, has_flights: false };
        while let Some(&(key, role)) = self.items.get(walk.at) {
            let want = dispatcher.wants.of(&key);
            self.learn_shape(role, want);
            if self.owner.is_none() {
                self.owner = want.owner.clone();
            }
            if moment.store.has(&key) {
                walk.source = want.from.or(walk.source);
                walk.at += 1;
            } else if let Some(tier) = want.flying {
                if !want.has.has(tier) && walk.source != Some(tier) {
                    break;
                }
                (walk.at, walk.source, walk.has_flights) = (walk.at + 1, Some(tier), true);
            } else {
                let is_next = walk.at == self.done;
                match self.send_from(moment, dispatcher, &mut walk) {
                    Ok(true) => {}
                    Err(shortfall) if is_next => return Err(shortfall),
                    Ok(false) | Err(_) => break,
                }
            }
        }
        Ok(())
    }

    /// The tiers that may still have a key.
    pub fn candidates(&self, states: &[TierState], key: &Key, want: &Want) -> TierSet {
        let may_have = |&tier: &usize| {
            let state = &states[tier];
            !want.lacks.has(tier) && !state.is_down && !state.erasures.hides(key)
        };
        self.tiers.iter().filter(may_have).collect()
    }

    pub fn why_not(&self, states: &[TierState], key: &Key, want: &Want) -> Shortfall {
        let unasked = (0..states.len()).filter(|&tier| !want.lacks.has(tier));
        let reason = |tier: usize| match () {
            () if states[tier].erasures.hides(key) => Shortfall::Cleared,
            () if states[tier].is_down => Shortfall::Unreachable,
            () if !self.tiers.has(tier) => Shortfall::Declined,
            () => Shortfall::Absent,
        };
        unasked.map(reason).fold(want.why, Shortfall::max)
    }

    /// Sends for the chunk that the walk is at, with those after it. Returns whether the walk can go on.
    fn send_from<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        dispatcher: &mut Dispatcher<'_>,
        walk: &mut Walk,
    ) -> Result<bool, Shortfall> {
        let (key, _) = self.items[walk.at];
        let want = &*dispatcher.wants.of(&key);
        let candidates = self.candidates(dispatcher.states, &key, want);
        let first = candidates.iter().next().ok_or_else(|| self.why_not(dispatcher.states, &key, want))?;
        let (asking, confirmed) = (want.asking, confirmed(candidates, want, walk.source));
        let tier = confirmed.unwrap_or(first);
        if confirmed.is_none() {
            // A miss then costs the slowest tier's round trip, and not the sum of all.
            for other in candidates.iter().filter(|&other| other != tier && !asking.has(other)) {
                if dispatcher.has_room(other, true) {
                    dispatcher.ask(other, vec![key]);
                }
            }
        }
        if confirmed.is_none() && asking.has(tier) || !dispatcher.has_room(tier, !walk.has_flights) {
            return Ok(false);
        }
        walk.has_flights = true;
        let run = self.run(moment.store, dispatcher, walk.at, tier);
        let is_guessable = self.shapes[run[0].1].is_some();
        if self.lengths(dispatcher.wants.of(&key), run[0].1, tier).is_some() {
            self.read(moment, dispatcher, tier, &run)
        } else {
            // With no size to go by, one header is enough to give it.
            let count = if is_guessable && confirmed.is_some() { run.len() } else { 1 };
            dispatcher.peek(tier, run[..count].iter().map(|&(key, _)| key).collect());
            Ok(is_guessable)
        }
    }

    /// The items from `start` on that can share its flight: all to be read, or all to have their headers read.
    fn run(
        &self,
        store: &Store<impl Memory>,
        dispatcher: &mut Dispatcher<'_>,
        start: usize,
        tier: usize,
    ) -> Vec<Item> {
        let traits = dispatcher.states[tier].traits;
        let (mut run, mut bytes, mut is_read) = (Vec::<Item>::new(), 0, None);
        for &(key, role) in &self.items[start..] {
            let want = &*dispatcher.wants.of(&key);
            let lengths = self.lengths(want, role, tier);
            bytes += lengths.iter().copied().flatten().sum::<u64>();
            let most = if lengths.is_some() { traits.chunks } else { traits.asked_keys.min(PEEKED_KEYS) };
            let is_alike = *is_read.get_or_insert(lengths.is_some()) == lengths.is_some();
            let candidates = self.candidates(dispatcher.states, &key, want);
            let is_free = want.flying.is_none() && !store.has(&key) && run.iter().all(|item| item.0 != key);
            let fits = is_alike && is_free && run.len() < most && bytes <= traits.bytes;
            let can_join = fits && confirmed(candidates, want, Some(tier)) == Some(tier);
            if !run.is_empty() && !can_join {
                break;
            }
            run.push((key, role));
        }
        run
    }

    fn read<M: Memory>(
        &mut self,
        moment: &mut Moment<'_, M>,
        dispatcher: &mut Dispatcher<'_>,
        tier: usize,
        run: &[Item],
    ) -> Result<bool, Shortfall> {
        let lengths =
            |&(key, role): &Item| Some(self.lengths(dispatcher.wants.get(&key)?, role, tier)?.to_vec());
        let shapes: Vec<Vec<u64>> = run.iter().map_while(lengths).collect();
        let waited = moment.now - *self.growing_since.get_or_insert(moment.now);
        let all = Reserve::new(dispatcher.port.client, HoldId(0), shapes.concat());
        if (moment.is_growing_for)(moment.store, &all, waited) {
            return Ok(false);
        }
        self.growing_since = None;
        // No eviction can be taken back, so the header must first say on whose behalf it is.
        if self.owner.is_none() && moment.store.is_contested(&all) {
            dispatcher.wants.of(&run[0].0).shape = Shape::Doubtful;
            return Ok(true);
        }

        let owner = self.owner.as_deref().unwrap_or_default();
        let reserve = |(&(key, _), lengths): (&Item, Vec<u64>)| {
            Some(Reading { key, loan: dispatcher.port.reserve(moment.store, owner, &lengths)?, lengths })
        };
        let chunks: Vec<Reading> = run.iter().zip(shapes).map_while(reserve).collect();
        if !chunks.is_empty() {
            let is_whole = chunks.len() == run.len();
            dispatcher.read(tier, chunks);
            return Ok(is_whole);
        }
        // The room may be with flights for chunks that turn out to be absent.
        if dispatcher.port.has_reservations() {
            return Ok(false);
        }
        let want = dispatcher.wants.of(&run[0].0);
        if matches!(want.shape, Shape::Known(known, _) if known == tier) {
            return Err(Shortfall::NoRoom);
        }
        // It may be smaller than the guess, or not there at all.
        want.shape = Shape::Doubtful;
        Ok(true)
    }

    /// What to reserve for a chunk. `None` if its header must be read first.
    fn lengths<'a>(&'a self, want: &'a Want, role: usize, tier: usize) -> Option<&'a [u64]> {
        match &want.shape {
            Shape::Known(known, lengths) if *known == tier => Some(lengths),
            Shape::Usual if self.surprises < SURPRISES => self.shapes[role].as_deref(),
            _ => None,
        }
    }

    fn learn_shape(&mut self, role: usize, want: &Want) {
        if let Shape::Known(_, lengths) = &want.shape
            && want.flying.is_none()
            && self.shapes[role].as_ref() != Some(lengths)
        {
            self.surprises = self.surprises.saturating_add(1);
            self.shapes[role] = Some(lengths.clone());
        }
    }
}

/// The first tier that is known to have the chunk, or else the one that had the chunk before it.
fn confirmed(candidates: TierSet, want: &Want, source: Option<usize>) -> Option<usize> {
    let known = candidates.iter().find(|&tier| want.has.has(tier));
    known.or(source.filter(|&tier| candidates.has(tier)))
}
