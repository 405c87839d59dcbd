//! One job's missing chunks, and which of them to send for next.
//!
//! Pages are reserved on the guess that a chunk is as large as its neighbours, so bytes flow without a round trip
//! for headers. One task opens the way. Once a tier has shown that it has the chain, the rest follows in order,
//! as far as the link has room.

use std::sync::Arc;
use std::time::Instant;

use kvsidecar_protocol::HoldId;
use kvsidecar_protocol::messages::Reserve;

use super::missing::{Item, Missing, MissingKeys, Size};
use super::tasks::Reads;
use crate::core::context::Context;
use crate::core::ids::TierSet;
use crate::core::miss::Miss;
use crate::core::scopes::ScopeName;
use crate::core::store::{Cached, Store, put, room};

/// After this many chunks of an unexpected size, each header is read before its chunk.
const SURPRISES: u8 = 4;
const PEEKED_KEYS: usize = 64;

/// The lengths of the parts to expect, by an item's number.
pub(super) type Sizes = Vec<Option<Vec<u64>>>;

pub(super) struct Route {
    /// What the pool lacked, in the order in which it is fetched.
    items: Vec<Item>,
    /// How many leading ones are dealt with, and how many of those the job has let go of.
    done: usize,
    released: usize,
    /// The tier that the last chunk came from.
    source: Option<usize>,
    sizes: Sizes,
    surprises: u8,
    /// Who makes room for the chunks. Unless that is certain, it is a guess, and the first chunk to be seen decides.
    owner: Arc<ScopeName>,
    is_owner_certain: bool,
    /// Since when it has been waiting for the pool to grow.
    growing_since: Option<Instant>,
}

/// Where a walk along the items has got to.
struct Walk {
    at: usize,
    /// The tiers that are worth waiting for.
    allowed: TierSet,
    /// The tier that is known to have the chunk before.
    source: Option<usize>,
    has_tasks: bool,
}

impl Route {
    pub(super) fn new(
        items: Vec<Item>,
        sizes: Sizes,
        source: Option<usize>,
        owner: (Arc<ScopeName>, bool),
    ) -> Self {
        let (owner, is_owner_certain) = owner;
        Self {
            items,
            done: 0,
            released: 0,
            source,
            sizes,
            surprises: 0,
            owner,
            is_owner_certain,
            growing_since: None,
        }
    }

    pub(super) fn done(&self) -> &[Item] {
        &self.items[..self.done]
    }

    pub(super) fn left(&self) -> &[Item] {
        &self.items[self.done..]
    }

    pub(super) fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    pub(super) fn has_source(&self) -> bool {
        self.source.is_some()
    }

    pub(super) fn is_waiting_for_growth(&self) -> bool {
        self.growing_since.is_some()
    }

    /// Takes this many items as dealt with, whether or not they have come.
    pub(super) fn set_done(&mut self, done: usize) {
        self.done = done;
    }

    /// Lets eviction have the items that are dealt with.
    pub(super) fn release_done(&mut self, store: &mut Store, keys: &mut MissingKeys) {
        keys.release(store, &self.items[self.released..self.done]);
        self.released = self.done;
    }

    /// Lets go of all its items, and takes others that have been added to the missing keys.
    pub(super) fn replace(&mut self, store: &mut Store, keys: &mut MissingKeys, items: Vec<Item>) {
        keys.release(store, &self.items[self.released..]);
        (self.items, self.done, self.released) = (items, 0, 0);
    }

    /// Passes over what has arrived.
    pub(super) fn catch_up(&mut self, store: &mut Store, keys: &mut MissingKeys) {
        while let Some(&(key, role)) = self.items.get(self.done) {
            let missing = keys.of(&key);
            if !missing.pin(store, &key) {
                break;
            }
            // It may have arrived before its parent.
            put::follow(store, &key, missing.place());
            self.source = missing.source().or(self.source);
            let chunk = Cached::find(store, &key).expect("it is pinned");
            self.sizes[role].get_or_insert_with(|| chunk.lengths());
            self.learn_owner(Some(chunk.scope()));
            self.done += 1;
        }
    }

    /// Starts the tasks that there is room for. It fails if its next chunk cannot be had.
    pub(super) fn send(&mut self, cx: &mut Context, reads: &mut Reads, allowed: TierSet) -> Result<(), Miss> {
        let mut walk = Walk { at: self.done, allowed, source: self.source, has_tasks: false };
        while let Some(&(key, role)) = self.items.get(walk.at) {
            let missing = reads.keys.of(&key);
            self.learn_size(role, missing);
            self.learn_owner(missing.owner());
            if cx.store.has(&key) {
                walk.source = missing.source().or(walk.source);
                walk.at += 1;
            } else if let Some(tier) = missing.reading() {
                if !missing.offered_by().has(tier) && walk.source != Some(tier) {
                    break;
                }
                (walk.at, walk.source, walk.has_tasks) = (walk.at + 1, Some(tier), true);
            } else {
                let is_next = walk.at == self.done;
                match self.send_from(cx, reads, &mut walk) {
                    Ok(true) => {}
                    Err(why) if is_next => return Err(why),
                    Ok(false) | Err(_) => break,
                }
            }
        }
        Ok(())
    }

    /// Sends for the chunk that the walk is at, with those after it. Returns whether the walk can go on.
    fn send_from(&mut self, cx: &mut Context, reads: &mut Reads, walk: &mut Walk) -> Result<bool, Miss> {
        let (key, role) = self.items[walk.at];
        let missing = reads.keys.of(&key);
        let candidates = missing.candidates(&key, walk.allowed, &cx.tiers);
        let first = candidates.iter().next().ok_or_else(|| missing.why_not(&key, walk.allowed, &cx.tiers))?;
        let confirmed = confirmed(candidates, missing, walk.source);
        let tier = confirmed.unwrap_or(first);
        if confirmed.is_none() {
            // A miss then costs the slowest tier's round trip, and not the sum of all.
            for other in candidates.iter().filter(|&other| other != tier) {
                if !reads.keys.of(&key).is_asked(other) && cx.tiers[other].has_room(true, cx.now) {
                    reads.ask(cx, other, vec![key]);
                }
            }
        }
        let is_asked = confirmed.is_none() && reads.keys.of(&key).is_asked(tier);
        if is_asked || !cx.tiers[tier].has_room(!walk.has_tasks, cx.now) {
            return Ok(false);
        }
        walk.has_tasks = true;
        let run = self.run(cx, &mut reads.keys, walk, tier);
        if self.lengths(reads.keys.of(&key), role, tier).is_some() {
            return self.read(cx, reads, tier, &run);
        }
        // With no size to go by, one header is enough to give it.
        let is_guessable = self.sizes[role].is_some();
        let count = if is_guessable && confirmed.is_some() { run.len() } else { 1 };
        reads.peek(cx, tier, run[..count].iter().map(|&(key, _)| key).collect());
        Ok(is_guessable)
    }

    /// The items from the walk's on that can share its task: all to be read, or all to have their headers read.
    fn run(&self, cx: &Context, keys: &mut MissingKeys, walk: &Walk, tier: usize) -> Vec<Item> {
        let traits = cx.tiers[tier].traits;
        let (mut run, mut bytes, mut is_read) = (Vec::<Item>::new(), 0, None);
        for &(key, role) in &self.items[walk.at..] {
            let missing = &*keys.of(&key);
            let lengths = self.lengths(missing, role, tier);
            bytes += lengths.iter().copied().flatten().sum::<u64>();
            let most = if lengths.is_some() { traits.chunks } else { traits.asked_keys.min(PEEKED_KEYS) };
            let is_alike = *is_read.get_or_insert(lengths.is_some()) == lengths.is_some();
            let candidates = missing.candidates(&key, walk.allowed, &cx.tiers);
            let is_free =
                missing.reading().is_none() && !cx.store.has(&key) && run.iter().all(|item| item.0 != key);
            let fits = is_alike && is_free && run.len() < most && bytes <= traits.bytes;
            let can_join = fits && confirmed(candidates, missing, Some(tier)) == Some(tier);
            if !run.is_empty() && !can_join {
                break;
            }
            run.push((key, role));
        }
        run
    }

    fn read(&mut self, cx: &mut Context, reads: &mut Reads, tier: usize, run: &[Item]) -> Result<bool, Miss> {
        let lengths = |&(key, role): &Item| Some(self.lengths(reads.keys.get(&key)?, role, tier)?.to_vec());
        let sizes: Vec<Vec<u64>> = run.iter().map_while(lengths).collect();
        let waited = cx.now - *self.growing_since.get_or_insert(cx.now);
        let all = Reserve::new(cx.tiers.client(), HoldId(0), sizes.concat());
        if cx.is_growing_for(&all, waited) {
            return Ok(false);
        }
        self.growing_since = None;
        // No eviction can be taken back, so among tenants the header must first say on whose behalf it is.
        let store = &mut cx.store;
        if !self.is_owner_certain
            && store.scopes.tenants().has_named_one()
            && room::shortfall(store, &all) > 0
        {
            reads.keys.of(&run[0].0).doubt_size();
            return Ok(true);
        }

        let reserve = |(&(key, _), lengths): (&Item, Vec<u64>)| {
            cx.tiers.reserve(store, &self.owner, &lengths).map(|held| (key, lengths, held))
        };
        let chunks: Vec<_> = run.iter().zip(sizes).map_while(reserve).collect();
        if !chunks.is_empty() {
            let is_whole = chunks.len() == run.len();
            reads.read(cx, tier, chunks);
            return Ok(is_whole);
        }
        // The room may be with tasks for chunks that turn out to be absent.
        if cx.tiers.has_reservations() {
            return Ok(false);
        }
        let missing = reads.keys.of(&run[0].0);
        if matches!(missing.size(), Size::Known(known, _) if *known == tier) {
            return Err(Miss::NoRoom);
        }
        // It may be smaller than the guess, or not there at all.
        missing.doubt_size();
        Ok(true)
    }

    /// What to reserve for a chunk. `None` if its header must be read first.
    fn lengths<'a>(&'a self, missing: &'a Missing, role: usize, tier: usize) -> Option<&'a [u64]> {
        match missing.size() {
            Size::Known(known, lengths) if *known == tier => Some(lengths),
            Size::Usual if self.surprises < SURPRISES => self.sizes[role].as_deref(),
            _ => None,
        }
    }

    fn learn_size(&mut self, role: usize, missing: &Missing) {
        if let Size::Known(_, lengths) = missing.size()
            && missing.reading().is_none()
            && self.sizes[role].as_ref() != Some(lengths)
        {
            self.surprises = self.surprises.saturating_add(1);
            self.sizes[role] = Some(lengths.clone());
        }
    }

    fn learn_owner(&mut self, owner: Option<&Arc<ScopeName>>) {
        if let Some(owner) = owner.filter(|_| !self.is_owner_certain) {
            self.owner = owner.clone();
            self.is_owner_certain = true;
        }
    }
}

/// The first tier that is known to have the chunk, or else the one that had the chunk before it.
fn confirmed(candidates: TierSet, missing: &Missing, source: Option<usize>) -> Option<usize> {
    let known = candidates.iter().find(|&tier| missing.offered_by().has(tier));
    known.or(source.filter(|&tier| candidates.has(tier)))
}
