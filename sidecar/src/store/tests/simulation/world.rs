//! Decides who runs next and what goes wrong, and stands between the clients' messages and the store.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvsidecar_protocol::codec::{self, Request};
use kvsidecar_protocol::control::{Control, Header, HoldSlot};
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, Generation, HoldId, Key, Timestamp};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::process::Process;
use super::program::{SharedRecord, parts_of, some_chain};
use super::wire::{Network, Wire};
use super::{Flaw, Outcome, ROOMY, Violation, require};
use crate::config::Eviction;
use crate::store::tests::{Heap, LAYOUT, PAGE, attach, empty_pool, open};
use crate::store::{Pin, PinOwner, Query, Store};

const STEPS: u32 = 3000;
/// Enough for each client to end its call, and for its keeper to settle what is left.
const LAST_ROUNDS: u32 = 40;
/// More than a client ever numbers.
const HOLD_NUMBERS: u64 = 1000;

pub struct World {
    rng: Rng,
    flaw: Option<Flaw>,
    eviction: Eviction,
    heap: Heap,
    control: Control<Heap>,
    store: Store<Heap>,
    data: Arc<File>,
    network: Arc<Mutex<Network>>,
    record: SharedRecord,
    living: Vec<Process>,
    dead: Vec<Process>,
    /// Requests that their senders have given up on, which may still arrive.
    stragglers: Vec<Vec<u8>>,
    pinned: BTreeMap<ClientId, Vec<Key>>,
    now: Instant,
    pub restarts: u64,
}

impl World {
    pub fn new(seed: u64, pages: u64, flaw: Option<Flaw>) -> Self {
        let (heap, control) = empty_pool(PAGE, pages);
        let data = File::from(memfd_create("pool", MFdFlags::MFD_CLOEXEC).unwrap());
        data.set_len(pages * PAGE).unwrap();
        let mut world = Self {
            rng: Rng::with_seed(seed),
            flaw,
            eviction: [Eviction::Learned, Eviction::Lru][seed as usize % 2],
            store: open(&control, |_| false).0,
            heap,
            control,
            data: Arc::new(data),
            network: Arc::default(),
            record: Arc::default(),
            living: Vec::new(),
            dead: Vec::new(),
            stragglers: Vec::new(),
            pinned: BTreeMap::new(),
            now: Instant::now(),
            restarts: 0,
        };
        world.store.set_eviction(world.eviction);
        (0..4).for_each(|_| world.spawn());
        world
    }

    pub fn run(&mut self) -> Outcome {
        (0..STEPS).try_for_each(|_| self.step())?;
        self.check_nothing_leaked()
    }

    pub fn right_reads(&self) -> u64 {
        self.record.lock().unwrap().right_reads
    }

    pub fn grouped_hits(&self) -> u64 {
        self.record.lock().unwrap().grouped_hits
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    fn spawn(&mut self) {
        let wire = Wire {
            process: self.living.len() + self.dead.len(),
            network: self.network.clone(),
            heap: self.heap.clone(),
            data: self.data.clone(),
        };
        self.living.push(Process::start(wire, self.rng.u64(..), self.record.clone()));
    }

    /// The clients of the processes that `which` picks, as long as they have the pool mapped.
    fn clients(&self, which: impl Fn(&Process) -> bool) -> Vec<ClientId> {
        let is_picked = |number| self.living.iter().any(|process| process.number == number && which(process));
        let locks = &self.network.lock().unwrap().locks;
        let held = locks.iter().filter(|lock| lock.mapping.strong_count() > 0 && is_picked(lock.process));
        held.map(|lock| lock.client).collect()
    }

    fn step(&mut self) -> Outcome {
        let who = self.rng.usize(..self.living.len());
        match self.rng.u32(..600) {
            0 => {
                self.dead.push(self.living.swap_remove(who));
                self.spawn();
            }
            1..6 => self.living[who].paused_for = self.rng.u32(20..80),
            6..20 => self.upkeep()?,
            20..26 => {
                if let Some(request) = self.stragglers.pop() {
                    self.serve_or_die(&request)?;
                }
            }
            26 => self.remove()?,
            27..220 => self.carry_a_request()?,
            _ if self.living[who].paused_for > 0 => self.living[who].paused_for -= 1,
            220..320 => self.living[who].keeper.take_turn(),
            _ => self.living[who].caller.take_turn(),
        }
        require(!self.record.lock().unwrap().saw_wrong_bytes, Violation::WrongBytes)?;
        self.store.audit().map_err(Violation::Books)
    }

    fn carry_a_request(&mut self) -> Outcome {
        let mut network = self.network.lock().unwrap();
        let which = self.rng.usize(..network.requests.len().max(1));
        let Some((number, request)) = network.requests.remove(which) else { return Ok(()) };
        drop(network);
        let reply = if self.one_in(40) {
            self.stragglers.push(request);
            None
        } else {
            match self.serve_or_die(&request)? {
                Some(reply) => Some(reply).filter(|_| !self.one_in(40)),
                None if is_hello(&request) => None,
                None => return Ok(()),
            }
        };
        self.network.lock().unwrap().replies.insert(number, reply);
        Ok(())
    }

    fn serve_or_die(&mut self, request: &[u8]) -> Result<Option<Vec<u8>>, Violation> {
        self.unless_it_dies(|world| world.serve(request))?.transpose()
    }

    /// `None` if the sidecar dies partway through.
    fn unless_it_dies<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<Option<T>, Violation> {
        if !self.one_in(80) {
            return Ok(Some(work(self)));
        }
        self.heap.crash_after(self.rng.u64(..30));
        work(self);
        self.restart()?;
        Ok(None)
    }

    fn restart(&mut self) -> Outcome {
        let living = self.clients(|_| true);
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
        self.pinned.clear();
        // What was on its way is lost.
        let mut network = self.network.lock().unwrap();
        for (number, request) in std::mem::take(&mut network.requests) {
            if is_hello(&request) {
                network.replies.insert(number, None);
            }
        }
        Ok(())
    }

    fn serve(&mut self, message: &[u8]) -> Result<Vec<u8>, Violation> {
        let (envelope, request) = codec::decode_request(message);
        let seq = envelope.seq;
        let done = |()| codec::encode(&Done {}, seq);
        let count = |count| codec::encode(&Count { count }, seq);
        let reply = match request.expect("a client's request is well formed") {
            Request::Hello(Hello { version }) => {
                let size_bytes = self.control.geometry().data_bytes();
                let welcome =
                    Welcome { version, layout: LAYOUT, size_bytes, data_offset: 0, locations: vec![] };
                Ok(codec::encode(&welcome, seq))
            }
            Request::Attach(request) => self.store.attach(&request).map(|reply| codec::encode(&reply, seq)),
            Request::Reserve(request) => self.store.reserve(&request).map(|reply| codec::encode(&reply, seq)),
            Request::Commit(request) => self.store.commit(&request).map(count),
            Request::Acquire(request) => self.acquire(request)?.map(|reply| codec::encode(&reply, seq)),
            Request::Release(request) => self.store.release(&request).map(done),
            Request::Declare(_) if self.has(Flaw::NoDeclaration) => Ok(done(())),
            Request::Declare(request) => self.store.declare(&request).map(done),
            Request::Lookup(request) => self.pin(request)?.map(count),
            Request::Match(request) => self.pin_match(request)?.map(|reply| codec::encode(&reply, seq)),
            Request::Unpin(Unpin { client: Some(client), pin }) => {
                self.pinned.remove(&client);
                self.store.unpin(&PinOwner::Client(client), &pin);
                Ok(done(()))
            }
            other => panic!("no simulated client sends {other:?}"),
        };
        Ok(reply.unwrap_or_else(|refusal| codec::encode_refusal(&refusal, envelope)))
    }

    fn acquire(&mut self, mut request: Acquire) -> Result<Result<Acquired, Refusal>, Violation> {
        if self.has(Flaw::NoViewForZeroCopy) {
            request.first_hold = None;
        }
        let mut reply = self.store.acquire(&request);
        if let Ok(Acquired { parts, .. }) = &mut reply {
            require(parts.len() >= self.promised(&request.keys), Violation::Lost)?;
            for found in parts.iter_mut().filter(|_| self.has(Flaw::NoGenerationCheck)) {
                found.word = 8 * Header::Layout as u64;
                found.generation = Generation(LAYOUT.0);
            }
        }
        Ok(reply)
    }

    fn pin(&mut self, request: Lookup) -> Result<Result<u64, Refusal>, Violation> {
        let Lookup { client: Some(client), mut keys, pin: Some(id), .. } = request else { unreachable!() };
        let reply = self.store.lookup(&keys, Some(self.new_pin(client, id)));
        if let Ok(hits) = reply {
            require(hits >= self.promised(&keys), Violation::Lost)?;
            keys.truncate(hits);
            self.pinned.insert(client, keys);
        }
        Ok(reply.map(|hits| hits as u64))
    }

    fn pin_match(&mut self, request: Match) -> Result<Result<Matches, Refusal>, Violation> {
        let Match { client: Some(client), mut chains, pin: Some(id), .. } = request else { unreachable!() };
        let query = Query::from(chains.remove(0));
        let mut seen = query.clone();
        if self.has(Flaw::WindowIsTakenForState) {
            seen.groups.iter_mut().for_each(|group| group.last = Some(1));
        }
        let reply = self.store.match_chains(&[seen], Some(self.new_pin(client, id)));
        if let Ok(&[Matched { count, .. }]) = reply.as_deref() {
            let needed: Vec<Key> = query.needs(count as usize).map(|(key, _)| key).collect();
            require(needed.iter().all(|key| self.store.has(key)), Violation::PartialHit)?;
            require(count as usize >= query.longest(|&key| self.promised(&[key]) == 1), Violation::Lost)?;
            self.pinned.insert(client, needed);
        }
        Ok(reply.map(|chains| Matches { chains }))
    }

    fn new_pin(&self, client: ClientId, id: String) -> Pin {
        Pin { owner: PinOwner::Client(client), id, expires: self.now + Duration::from_secs(1) }
    }

    /// How many leading keys must hit: the pinned ones, and with room for all, every acknowledged one.
    fn promised(&self, keys: &[Key]) -> usize {
        let acknowledged = &self.record.lock().unwrap().acknowledged;
        let is_roomy = self.control.geometry().data_bytes() == ROOMY * PAGE;
        let is_whole = |key: Key| (0..parts_of(key)).all(|part| acknowledged.contains(&(key, part)));
        let is_pinned = |key: &Key| self.pinned.values().any(|pinned| pinned.contains(key));
        keys.iter().take_while(|key| is_pinned(key) || is_roomy && is_whole(**key)).count()
    }

    fn remove(&mut self) -> Outcome {
        let gone = some_chain(&mut self.rng);
        let mut record = self.record.lock().unwrap();
        // An anchored key differs from its anchor only after this.
        record.acknowledged.retain(|(key, _)| gone.iter().all(|gone| gone.0[..16] != key.0[..16]));
        record.removals += 1;
        drop(record);
        self.pinned.clear();
        self.unless_it_dies(|world| world.store.remove(&gone)).map(drop)
    }

    fn upkeep(&mut self) -> Outcome {
        for client in self.clients(|process| process.paused_for > 0) {
            if self.has(Flaw::TimerEndsHolds) {
                let _ =
                    self.store.release(&Release { client, holds: (0..HOLD_NUMBERS).map(HoldId).collect() });
            } else if self.has(Flaw::SilenceIsDeath) {
                self.store.detach(client);
                self.store.attach(&attach(client)).unwrap();
            }
        }
        if self.one_in(5) || self.flaw.is_some() {
            self.expire_pins();
        }
        self.unless_it_dies(Self::detach_the_dead).map(drop)
    }

    fn expire_pins(&mut self) {
        self.store.expire_pins(self.now + Duration::from_secs(2));
        self.pinned.clear();
    }

    fn detach_the_dead(&mut self) {
        if self.has(Flaw::DeathFreesNothing) {
            return;
        }
        let living = self.clients(|_| true);
        let mut dead: Vec<ClientId> = self.store.clients().filter(|id| !living.contains(id)).collect();
        dead.sort();
        for client in dead {
            self.store.detach(client);
            self.pinned.remove(&client);
        }
    }

    /// Once the living have let go and said so, one chunk the size of the pool must fit.
    fn check_nothing_leaked(&mut self) -> Outcome {
        self.record.lock().unwrap().is_ending = true;
        for _ in 0..LAST_ROUNDS {
            for process in &self.living {
                process.caller.take_turn();
                process.keeper.take_turn();
            }
            let requests = std::mem::take(&mut self.network.lock().unwrap().requests);
            for (number, request) in requests {
                let reply = self.serve(&request)?;
                self.network.lock().unwrap().replies.insert(number, Some(reply));
            }
        }
        for request in std::mem::take(&mut self.stragglers) {
            self.serve(&request)?;
        }
        self.detach_the_dead();
        self.expire_pins();

        // Only idle tenants give up the whole of their shares.
        self.store.set_time(Timestamp(1));
        self.store.set_time(Timestamp(u64::MAX / 2));
        let client = ClientId(u64::from(u32::MAX));
        self.store.attach(&attach(client)).unwrap();
        let sizes = vec![self.control.geometry().data_bytes()];
        let request = Reserve { contiguous: true, ..Reserve::new(client, HoldId(0), sizes) };
        require(self.store.reserve(&request).unwrap().extents.len() == 1, Violation::Leak)
    }
}

/// A client sees a restart in the pool. This request is sent before it has one, so it can only time out.
fn is_hello(request: &[u8]) -> bool {
    codec::decode_request(request).0.kind == Some("Hello")
}
