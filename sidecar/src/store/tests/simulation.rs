//! Several clients and a sidecar that can die between any two stores, in a seeded random order.
//!
//! Clients copy a page a step, pause, die, and lose requests and replies. The model is what they were told:
//! the pages that each was given, the chunks that were acknowledged, and the hits that were pinned.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvsidecar_protocol::control::{Control, HoldSlot, Memory};
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, Extent, HoldId, Key};

use super::{Heap, PAGE, attach, empty_pool, key, open};
use crate::config::Eviction;
use crate::store::{Pin, PinOwner, Store};

const CHAINS: u64 = 6;
const DEPTH: u64 = 4;
/// Room for all the chunks and all that clients can hold, and room for a third of the chunks.
const ROOMY: u64 = 1000;
const TIGHT: u64 = 24;

/// A safety rule taken away, in the way that a tempting shortcut would.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    TimerEndsHolds,
    NoDeclaration,
    SilenceIsDeath,
    DeathFreesNothing,
    HoldsAreNotRecorded,
    NoGenerationCheck,
    NoViewForZeroCopy,
}

#[derive(Debug, PartialEq)]
enum Violation {
    WrongBytes,
    TwoOwners,
    Leak,
    Lost,
    Books(String),
}

type Outcome = Result<(), Violation>;

fn require(holds: bool, otherwise: Violation) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// What a page holds: its key, its part, and its place in that part.
type Content = Option<(Key, u16, usize)>;

fn parts_of(key: Key) -> u16 {
    1 + u16::from(key.0[0].is_multiple_of(3))
}

fn size_of(key: Key) -> u64 {
    (u64::from(key.0[0] + key.0[8]) % 3 + 1) * PAGE - 100
}

fn pages_of(extents: &[Extent]) -> Vec<usize> {
    let pages = |extent: &Extent| extent.offset / PAGE..(extent.offset + extent.length).div_ceil(PAGE);
    extents.iter().flat_map(pages).map(|page| page as usize).collect()
}

/// The pages to copy, each with what belongs there.
fn plan(key: Key, part: u16, extents: &[Extent]) -> Vec<(usize, Content)> {
    pages_of(extents).into_iter().enumerate().map(|(place, page)| (page, Some((key, part, place)))).collect()
}

enum Job {
    Write {
        commit: Commit,
        to_write: Vec<(usize, Content)>,
    },
    Read {
        found: Found,
        to_read: Vec<(usize, Content)>,
        right_so_far: bool,
    },
    /// Uses the bytes where they are, so it has no chance to check them afterwards.
    ZeroCopy {
        to_read: Vec<(usize, Content)>,
    },
}

struct Actor {
    id: ClientId,
    next_hold: u64,
    holds: Vec<HoldId>,
    pages: Vec<usize>,
    job: Option<Job>,
    in_doubt: bool,
    paused_for: u32,
    pinned: Vec<Key>,
}

struct World {
    rng: Rng,
    flaw: Option<Flaw>,
    eviction: Eviction,
    heap: Heap,
    control: Control<Heap>,
    store: Store<Heap>,
    data: Vec<Content>,
    actors: Vec<Actor>,
    last_id: u64,
    /// Requests that their senders have given up on, which may still arrive.
    stragglers: Vec<Reserve>,
    acknowledged: BTreeSet<(Key, u16)>,
    now: Instant,
    right_reads: u64,
    restarts: u64,
}

impl World {
    fn new(seed: u64, pages: u64, flaw: Option<Flaw>) -> Self {
        let (heap, control) = empty_pool(PAGE, pages);
        let mut world = Self {
            rng: Rng::with_seed(seed),
            flaw,
            eviction: [Eviction::Learned, Eviction::Lru][seed as usize % 2],
            store: open(&control, |_| false).0,
            heap,
            control,
            data: vec![None; pages as usize],
            actors: Vec::new(),
            last_id: 0,
            stragglers: Vec::new(),
            acknowledged: BTreeSet::new(),
            now: Instant::now(),
            right_reads: 0,
            restarts: 0,
        };
        world.store.set_eviction(world.eviction);
        (0..4).for_each(|_| world.spawn());
        world
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    fn spawn(&mut self) {
        self.last_id += 1;
        let id = ClientId(self.last_id);
        self.store.attach(&attach(id)).unwrap();
        let (holds, pages, pinned) = Default::default();
        self.actors.push(Actor {
            id,
            next_hold: 0,
            holds,
            pages,
            job: None,
            in_doubt: false,
            paused_for: 0,
            pinned,
        });
    }

    fn some_chain(&mut self) -> Vec<Key> {
        let (chain, length) = (self.rng.u64(..CHAINS), self.rng.u64(1..=DEPTH));
        (0..length).map(|index| key(chain, index)).collect()
    }

    /// `None` if no reply comes: it is lost, or the sidecar dies partway through.
    fn call<T>(
        &mut self,
        request: impl FnOnce(&mut Store<Heap>) -> Result<T, Refusal>,
    ) -> Result<Option<T>, Violation> {
        let dies = self.one_in(120);
        if dies {
            self.heap.crash_after(self.rng.u64(..30));
        }
        let reply = request(&mut self.store).ok();
        if dies {
            self.restart()?;
        }
        Ok(reply.filter(|_| !dies && !self.one_in(25)))
    }

    fn restart(&mut self) -> Outcome {
        let living: Vec<_> = self.actors.iter().map(|actor| actor.id).collect();
        if self.has(Flaw::HoldsAreNotRecorded) {
            self.heap.crash_after(u64::MAX);
            (0..256).for_each(|slot| self.control.set_hold(HoldSlot(slot), None));
        }
        let first_try = if self.one_in(4) { vec![self.rng.u64(..2100)] } else { vec![] };
        for stores in first_try.into_iter().chain([u64::MAX]) {
            self.heap.crash_after(stores);
            let damaged;
            (self.store, damaged) = open(&self.control, |client| living.contains(&client));
            self.store.set_eviction(self.eviction);
            require(!damaged, Violation::Books("a crash looks like damage".into()))?;
        }
        self.restarts += 1;
        self.stragglers.clear();
        self.actors.iter_mut().for_each(|actor| actor.pinned.clear());
        Ok(())
    }

    fn step(&mut self) -> Outcome {
        let who = self.rng.usize(..self.actors.len());
        match self.rng.u32(..200) {
            0 => {
                self.actors.swap_remove(who);
                self.spawn();
            }
            1..4 => self.actors[who].paused_for = self.rng.u32(20..80),
            4..10 => self.upkeep()?,
            10..16 => {
                if let Some(request) = self.stragglers.pop() {
                    self.call(|store| store.reserve(&request))?;
                }
            }
            16 => {
                let gone = self.some_chain();
                self.acknowledged.retain(|(key, _)| !gone.contains(key));
                self.actors.iter_mut().for_each(|actor| actor.pinned.clear());
                self.call(|store| Ok(store.remove(&gone)))?;
            }
            _ if self.actors[who].paused_for > 0 => self.actors[who].paused_for -= 1,
            _ => self.act(who)?,
        }
        self.store.audit().map_err(Violation::Books)
    }

    fn upkeep(&mut self) -> Outcome {
        let paused = self.actors.iter().filter(|actor| actor.paused_for > 0);
        for (client, holds) in paused.map(|actor| (actor.id, actor.holds.clone())).collect::<Vec<_>>() {
            if self.has(Flaw::TimerEndsHolds) {
                self.store.release(&Release { client, holds }).unwrap();
            } else if self.has(Flaw::SilenceIsDeath) {
                self.store.detach(client);
                self.store.attach(&attach(client)).unwrap();
            }
        }
        if self.one_in(5) || self.flaw.is_some() {
            self.store.expire_pins(self.now + Duration::from_secs(2));
            self.actors.iter_mut().for_each(|actor| actor.pinned.clear());
        }
        let mut dead: Vec<_> =
            self.store.clients().filter(|&id| self.actors.iter().all(|actor| actor.id != id)).collect();
        dead.sort();
        if !self.has(Flaw::DeathFreesNothing) {
            self.call(|store| Ok(dead.into_iter().map(|client| store.detach(client)).count()))?;
        }
        Ok(())
    }

    fn act(&mut self, who: usize) -> Outcome {
        let Some(mut job) = self.actors[who].job.take() else { return self.begin(who) };
        match &mut job {
            Job::Write { commit, to_write } => match to_write.pop() {
                Some((page, content)) => self.data[page] = content,
                None => return self.commit(who, commit),
            },
            Job::Read { found, to_read, right_so_far } => match to_read.pop() {
                Some((page, content)) => *right_so_far &= self.data[page] == content,
                None => {
                    let unchanged = self.heap.load(found.word as usize / 8) == found.generation.0;
                    let is_hit = unchanged || self.has(Flaw::NoGenerationCheck);
                    self.right_reads += u64::from(is_hit);
                    return require(*right_so_far || !is_hit, Violation::WrongBytes);
                }
            },
            Job::ZeroCopy { to_read } => match to_read.pop() {
                Some((page, content)) => require(self.data[page] == content, Violation::WrongBytes)?,
                None => {
                    let request = Release { client: self.actors[who].id, holds: self.let_go(who) };
                    self.actors[who].in_doubt |= self.call(|store| store.release(&request))?.is_none();
                    return Ok(());
                }
            },
        }
        self.actors[who].job = Some(job);
        Ok(())
    }

    fn begin(&mut self, who: usize) -> Outcome {
        if self.actors[who].in_doubt && self.one_in(2) {
            let request = self.declaration(who);
            self.actors[who].in_doubt =
                self.call(|store| request.map_or(Ok(()), |it| store.declare(&it)))?.is_none();
            return Ok(());
        }
        let keys = self.some_chain();
        let part = self.rng.u16(..parts_of(keys[0]));
        match self.rng.u32(..10) {
            0..5 => self.reserve(who, keys, part),
            5..9 => self.acquire(who, keys, part),
            _ => self.pin(who, keys),
        }
    }

    fn declaration(&self, who: usize) -> Option<Declare> {
        let Actor { id, next_hold, holds, .. } = &self.actors[who];
        (!self.has(Flaw::NoDeclaration)).then(|| Declare {
            client: *id,
            below: HoldId(*next_hold),
            holds: holds.clone(),
        })
    }

    fn number(&mut self, who: usize, count: usize) -> HoldId {
        self.actors[who].next_hold += count as u64;
        HoldId(self.actors[who].next_hold - count as u64)
    }

    fn let_go(&mut self, who: usize) -> Vec<HoldId> {
        self.actors[who].pages.clear();
        std::mem::take(&mut self.actors[who].holds)
    }

    fn reserve(&mut self, who: usize, keys: Vec<Key>, part: u16) -> Outcome {
        let (client, first_hold) = (self.actors[who].id, self.number(who, keys.len()));
        let (sizes, contiguous) = (keys.iter().copied().map(size_of).collect(), self.one_in(5));
        let parts = parts_of(keys[0]);
        let request = Reserve {
            keys: keys.clone(),
            part,
            parts,
            contiguous,
            ..Reserve::new(client, first_hold, sizes)
        };
        let reply = if self.one_in(30) {
            self.stragglers.push(request);
            None
        } else {
            self.call(|store| store.reserve(&request))?
        };
        let Some(Reserved { extents, .. }) = reply else {
            self.actors[who].in_doubt = true;
            return Ok(());
        };

        let (mut holds, mut to_write) = (Vec::new(), Vec::new());
        for ((hold, &key), extents) in (first_hold.0..).map(HoldId).zip(&keys).zip(&extents) {
            holds.push(extents.as_ref().map(|_| hold));
            to_write.extend(plan(key, part, extents.as_deref().unwrap_or_default()));
        }
        for &(page, _) in &to_write {
            require(self.actors.iter().all(|actor| !actor.pages.contains(&page)), Violation::TwoOwners)?;
            self.actors[who].pages.push(page);
        }
        self.actors[who].holds = holds.iter().flatten().copied().collect();
        let keep = self.one_in(4);
        let commit =
            Commit { client, keys: keys[..holds.len()].to_vec(), holds, parent: None, part, parts, keep };
        self.actors[who].job = Some(Job::Write { commit, to_write });
        Ok(())
    }

    /// A commit is sent again if its reply does not come, and after that given up.
    fn commit(&mut self, who: usize, commit: &Commit) -> Outcome {
        let mut stored = self.call(|store| store.commit(commit))?;
        if stored.is_none() {
            stored = self.call(|store| store.commit(commit))?;
        }
        self.actors[who].in_doubt |= stored.is_none();
        let stored = &commit.keys[..stored.unwrap_or(0) as usize];
        self.acknowledged.extend(stored.iter().map(|&key| (key, commit.part)));
        if commit.keep {
            let to_read = self.actors[who].pages.iter().map(|&page| (page, self.data[page])).collect();
            self.actors[who].job = Some(Job::ZeroCopy { to_read });
        } else {
            self.let_go(who);
        }
        Ok(())
    }

    fn acquire(&mut self, who: usize, keys: Vec<Key>, part: u16) -> Outcome {
        let zero_copy = self.one_in(2);
        let first_hold =
            (zero_copy && !self.has(Flaw::NoViewForZeroCopy)).then(|| self.number(who, keys.len()));
        let request =
            Acquire { client: self.actors[who].id, keys: keys.clone(), part, first_hold, wait_ms: None };
        let Some(Acquired { mut parts }) = self.call(|store| store.acquire(&request))? else {
            self.actors[who].in_doubt = true;
            return Ok(());
        };
        require(parts.len() >= self.promised(&keys), Violation::Lost)?;
        if zero_copy {
            let to_read: Vec<_> =
                keys.iter().zip(&parts).flat_map(|(&key, found)| plan(key, part, &found.extents)).collect();
            if let Some(first) = first_hold {
                self.actors[who].holds = (first.0..).take(parts.len()).map(HoldId).collect();
                self.actors[who].pages = to_read.iter().map(|&(page, _)| page).collect();
            }
            self.actors[who].job = Some(Job::ZeroCopy { to_read });
        } else if let Some(found) = parts.pop() {
            let to_read = plan(keys[parts.len()], part, &found.extents);
            self.actors[who].job = Some(Job::Read { found, to_read, right_so_far: true });
        }
        Ok(())
    }

    fn pin(&mut self, who: usize, mut keys: Vec<Key>) -> Outcome {
        let (owner, expires) = (PinOwner::Client(self.actors[who].id), self.now + Duration::from_secs(1));
        self.actors[who].pinned.clear();
        let pin = Pin { owner, id: "pin".into(), expires };
        if let Some(hits) = self.call(|store| store.lookup(&keys, Some(pin)))? {
            require(hits >= self.promised(&keys), Violation::Lost)?;
            keys.truncate(hits);
            self.actors[who].pinned = keys;
        }
        Ok(())
    }

    /// How many leading keys must hit: the pinned ones, and with room for all, every acknowledged one.
    fn promised(&self, keys: &[Key]) -> usize {
        let is_whole = |key: Key| (0..parts_of(key)).all(|part| self.acknowledged.contains(&(key, part)));
        let is_pinned = |key: &Key| self.actors.iter().any(|actor| actor.pinned.contains(key));
        keys.iter()
            .take_while(|key| is_pinned(key) || self.data.len() as u64 == ROOMY && is_whole(**key))
            .count()
    }

    /// Once the living have let go and said so, one chunk the size of the pool must fit.
    fn check_nothing_leaked(&mut self) -> Outcome {
        for who in 0..self.actors.len() {
            let request = Release { client: self.actors[who].id, holds: self.let_go(who) };
            self.store.release(&request).unwrap();
            if let Some(request) = self.declaration(who).filter(|_| self.actors[who].in_doubt) {
                self.store.declare(&request).unwrap();
            }
        }
        for request in std::mem::take(&mut self.stragglers) {
            let _ = self.store.reserve(&request);
        }
        for client in self.store.clients().collect::<Vec<_>>() {
            if self.actors.iter().all(|actor| actor.id != client) && !self.has(Flaw::DeathFreesNothing) {
                self.store.detach(client);
            }
        }
        self.store.expire_pins(self.now + Duration::from_secs(2));
        let (client, first_hold, sizes) =
            (self.actors[0].id, self.number(0, 1), vec![self.data.len() as u64 * PAGE]);
        let request = Reserve { contiguous: true, ..Reserve::new(client, first_hold, sizes) };
        require(self.store.reserve(&request).unwrap().extents.len() == 1, Violation::Leak)
    }

    fn run(&mut self) -> Outcome {
        (0..2000).try_for_each(|_| self.step())?;
        self.check_nothing_leaked()
    }
}

#[test]
fn no_interleaving_gives_wrong_bytes_two_owners_a_lost_chunk_or_a_leak() {
    let seeds = std::env::var("KVSIDECAR_DEV_SEEDS").map_or(150, |seeds| seeds.parse().unwrap());
    let (mut right_reads, mut restarts) = (0, 0);
    for seed in 0..seeds {
        let mut world = World::new(seed, if seed % 3 == 0 { ROOMY } else { TIGHT }, None);
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        right_reads += world.right_reads;
        restarts += world.restarts;
    }
    assert!(right_reads > 10 * seeds && restarts > 2 * seeds, "{right_reads} reads, {restarts} restarts");
}

fn assert_caught(flaw: Flaw, as_violation: Violation) {
    let expected = Err(as_violation);
    assert!(
        (0..100).any(|seed| World::new(seed, TIGHT, Some(flaw)).run() == expected),
        "{flaw:?} went unnoticed"
    );
}

#[test]
fn it_catches_a_timer_that_takes_pages_back() {
    assert_caught(Flaw::TimerEndsHolds, Violation::TwoOwners);
}

#[test]
fn it_catches_a_client_that_never_declares_its_holds() {
    assert_caught(Flaw::NoDeclaration, Violation::Leak);
}

#[test]
fn it_catches_a_paused_client_being_taken_for_dead() {
    assert_caught(Flaw::SilenceIsDeath, Violation::TwoOwners);
}

#[test]
fn it_catches_a_death_that_frees_nothing() {
    assert_caught(Flaw::DeathFreesNothing, Violation::Leak);
}

#[test]
fn it_catches_holds_that_a_restart_forgets() {
    assert_caught(Flaw::HoldsAreNotRecorded, Violation::TwoOwners);
}

#[test]
fn it_catches_a_read_that_skips_its_check() {
    assert_caught(Flaw::NoGenerationCheck, Violation::WrongBytes);
}

#[test]
fn it_catches_bytes_that_are_used_without_a_view() {
    assert_caught(Flaw::NoViewForZeroCopy, Violation::WrongBytes);
}
