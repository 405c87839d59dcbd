//! Decides who runs next and what goes wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, HoldId, Key, codec};

use super::checks::{Promises, QUOTA, check_pool};
use super::chunks::*;
use super::erasures::{Clear, GRACE, SHARED, Target, is_purged};
use super::process::{Process, description};
use super::program::SharedRecord;
use super::wire::{Mail, Request, Wire};
use crate::config::Eviction;
use crate::core::store::Cached;
use crate::core::tests::PAGE;
use crate::core::tests::network::{Config, Network, number_of};
use crate::core::tests::tier::{Behaviour, Tier};
use crate::core::{Input, ListDraft, Output, Traits, Work};

const NODES: usize = 3;
const STEPS: u32 = 4000;
/// Pages for all the chunks and all that clients can hold, for a part of the chunks, and for a crowd of tenants.
const ROOMY: u64 = 1500;
const TIGHT: u64 = 96;
const CROWDED: u64 = 6000;
const CROWD: std::ops::Range<u16> = 10..2010;
/// A chain of the tenant `a`, which only the world asks for.
const DOCUMENT: u8 = 64;
const DAY: i64 = 86_400_000_000_000;
/// The world's own client on each node, whose model is the first.
const DIRECT: ClientId = ClientId(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    pub seeds: u64,
    pub reads: u64,
    pub grouped_hits: u64,
    pub fetched: u64,
    pub restarts: u64,
    pub erasures: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.seeds += other.seeds;
        self.reads += other.reads;
        self.grouped_hits += other.grouped_hits;
        self.fetched += other.fetched;
        self.restarts += other.restarts;
        self.erasures += other.erasures;
    }
}

pub(crate) struct World {
    network: Network,
    pages: u64,
    mail: Arc<Mutex<Mail>>,
    record: SharedRecord,
    living: Vec<Process>,
    dead: Vec<Process>,
    /// Requests that their senders have given up on, which may still arrive.
    stragglers: Vec<Request>,
    /// The requests that have been carried and not yet answered, each with its node.
    unanswered: BTreeMap<u64, usize>,
    promises: Vec<Promises>,
    clears: Vec<Clear>,
    removed: BTreeSet<Key>,
    /// Since when each node has been running and has reached the shared tier.
    well_since: Vec<u64>,
    /// When the tier's note last lost an erasure.
    note_lost_at: Option<u64>,
    tally: Tally,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut shared = Tier::like_valkey(5, 200);
        let (has_notes, can_list) = (true, seed % 4 != 1);
        shared.traits =
            Traits { has_notes, can_list, chunks: 4, parallel: 2, most_parallel: 2, ..shared.traits };
        let mut tiers = vec![shared];
        tiers.extend((0..NODES).map(|_| Tier::like_a_disk()));
        let mut network = Network::new(seed, tiers);
        network.tiers.iter_mut().for_each(|tier| tier.purge_time = network.rng.u64(..2500));
        let pages = if seed % 100 == 7 { CROWDED } else { [ROOMY, TIGHT, TIGHT][seed as usize % 3] };
        let (mail, record, living, dead, stragglers, unanswered, clears, removed, tally) = Default::default();
        let promises = (0..NODES).map(|_| Promises::default()).collect();
        let well_since = vec![0; NODES];
        let mut world = Self {
            network,
            pages,
            mail,
            record,
            living,
            dead,
            stragglers,
            unanswered,
            promises,
            clears,
            removed,
            well_since,
            note_lost_at: None,
            tally,
        };
        for node in 0..NODES {
            // Not every node has a disk.
            let tiers = if node == 0 { vec![SHARED] } else { vec![SHARED + 1 + node, SHARED] };
            let config = Config {
                eviction: [Eviction::Learned, Eviction::Lru][seed as usize % 2],
                quotas: BTreeMap::from([(tenant_name(CAPPED), QUOTA)]),
                max_age: (seed % 5 == 4).then_some(Duration::from_secs(8)),
                tier_deadline: Duration::from_millis(150),
                ..Config::new(PAGE, pages, tiers)
            };
            world.start_pod(node, config);
        }
        world.fill();
        world
    }

    pub(crate) fn run(&mut self) -> Tally {
        (0..STEPS).for_each(|_| self.step());
        self.calm_down();
        self.check_erasures_are_complete();
        self.check_the_rest_is_served();
        (0..NODES).for_each(|node| self.check_nothing_leaked(node));
        let record = self.record.borrow();
        let erasures = self.clears.iter().filter(|clear| clear.succeeded.is_some()).count() as u64;
        Tally { seeds: 1, reads: record.reads, grouped_hits: record.grouped_hits, erasures, ..self.tally }
    }

    /// The quiet tenant fills each tight pool, and a crowd the first.
    fn fill(&mut self) {
        self.pass(50);
        self.pass(50);
        self.put_directly(0, &chain(0, 1, PLAIN, DOCUMENT));
        let is_tight = self.pages == TIGHT;
        for node in (1..NODES).filter(|_| is_tight) {
            let mut chains: Vec<u8> = (PLAIN..PLAIN + TIGHT as u8).collect();
            chains.iter().for_each(|&name| self.put_directly(node, &chain(0, QUIET, name, 1)));
            // The order of eviction then has nothing to do with the order of the pages.
            self.network.rng.shuffle(&mut chains);
            chains.into_iter().for_each(|name| self.look_up_directly(node, chain(0, QUIET, name, 1), 0));
            self.promises[node].quiet_floor = TIGHT / TENANTS.len() as u64 / 2;
        }
        if self.pages == CROWDED {
            self.network.tiers[SHARED].bandwidth = 100_000;
            CROWD.for_each(|tenant| self.put_directly(0, &chain(0, tenant, PLAIN, 2)));
        }
    }

    fn step(&mut self) {
        let who = self.network.rng.usize(..self.living.len());
        match self.network.rng.u32(..1000) {
            0..12 => self.disturb(),
            12..14 => self.living[who].paused_for = self.network.rng.u32(20..80),
            14..20 => _ = self.stragglers.pop().map(|request| self.deliver(request)),
            20..140 => {
                let span = self.network.rng.u64(1..150);
                self.pass(span);
            }
            140..420 => self.carry_a_request(),
            _ if self.living[who].paused_for > 0 => self.living[who].paused_for -= 1,
            420..560 => self.living[who].keeper.take_turn(),
            _ => self.living[who].caller.take_turn(),
        }
        assert!(!self.record.borrow().saw_wrong_bytes, "a client was given wrong bytes");
    }

    fn disturb(&mut self) {
        let (node, now) = (self.network.rng.usize(..NODES), self.network.clock);
        let is_running = now >= self.network.nodes[node].paused_until;
        let rng = &mut self.network.rng;
        match rng.u8(..32) {
            0..2 => {
                let who = rng.usize(..self.living.len());
                let node = self.kill(who);
                self.spawn(node);
            }
            2..4 => self.network.nodes[node].paused_until = now + rng.u64(..10_000),
            4..6 => self.network.nodes[node].skew = rng.i64(-2..=2) * DAY,
            6..9 => self.network.nodes[node].upload_delay = rng.u64(..2) * rng.u64(..9000),
            9..16 => {
                let odd = [
                    Behaviour::Dead,
                    Behaviour::Stalling(4),
                    Behaviour::Resharding,
                    Behaviour::RefusingToDelete,
                ];
                let behaviour = odd.get(rng.usize(..12)).copied().unwrap_or(Behaviour::Well);
                self.network.set_behaviour(SHARED, behaviour);
            }
            16 => {
                self.network.tiers[SHARED + 1 + node].behaviour =
                    [Behaviour::Well, Behaviour::RefusingToDelete][rng.usize(..2)]
            }
            17..19 => self.lose_data(),
            19 => self.replace_pod(node),
            20..22 => self.restart(node),
            22..26 if is_running => {
                let crowd = if self.pages == CROWDED { rng.u16(CROWD) } else { CAPPED };
                let targets = [
                    Target::All,
                    Target::Model(0),
                    Target::Model(1),
                    Target::Tenant(1),
                    Target::Tenant(1),
                    Target::Tenant(crowd),
                ];
                let target = rng.choice(targets).unwrap();
                let clear = Clear::start(&mut self.network, node, target, &self.promises[node].engines);
                self.clears.push(clear);
                self.check(node);
            }
            26 if is_running => {
                let keys = some_chain(rng, 0);
                self.removed.extend(
                    keys.iter().copied().chain(groups_of(&keys).into_iter().flat_map(|group| group.keys)),
                );
                let remove = Remove { client: Some(DIRECT), keys, wait_ms: Some(0), tenant: String::new() };
                self.unless_it_dies(node, |network| network.send_message(node, 0, &remove));
            }
            27.. if is_running => self.look_up_directly(node, chain(0, 1, PLAIN, DOCUMENT), 50),
            _ => {}
        }
    }

    fn pass(&mut self, span: u64) {
        let note = self.network.tiers[SHARED].note.clone();
        self.network.pass(span);
        let now = self.network.clock;
        self.record.borrow_mut().clock = now;
        if note.iter().any(|erasure| !self.network.tiers[SHARED].note.contains(erasure)) {
            self.note_lost_at = Some(now);
        }
        for node in 0..NODES {
            if now < self.network.nodes[node].paused_until
                || self.network.tiers[SHARED].behaviour != Behaviour::Well
            {
                self.well_since[node] = now;
            }
            self.unless_it_dies(node, |network| network.turn(node));
            self.promises[node].check_progress(&self.network, node);
        }
        for clear in &mut self.clears {
            clear.poll(&self.network, &self.record.borrow());
            // After a loss, only a sidecar that knows of the erasure and is well can put it back into the note.
            let all_well_since = self
                .note_lost_at
                .map(|lost_at| self.well_since.iter().fold(lost_at, |a, &b| a.max(b)) + GRACE);
            for (binds, &since) in clear.binds.iter_mut().zip(&self.well_since) {
                *binds |=
                    clear.succeeded.is_some_and(|at| now >= all_well_since.unwrap_or(since).max(at) + GRACE);
            }
        }
    }

    fn carry_a_request(&mut self) {
        let mut mail = self.mail.lock().unwrap();
        let which = self.network.rng.usize(..mail.requests.len().max(1));
        let is_running =
            |request: &Request| self.network.clock >= self.network.nodes[request.node].paused_until;
        if !mail.requests.get(which).is_some_and(is_running) {
            return;
        }
        let request = mail.requests.remove(which).unwrap();
        if self.network.rng.u32(..60) == 0 {
            mail.replies.insert(request.number, None);
            self.stragglers.push(request);
            return;
        }
        drop(mail);
        self.unanswered.insert(request.number, request.node);
        self.deliver(request);
    }

    fn deliver(&mut self, Request { node, number, bytes }: Request) {
        self.unless_it_dies(node, |network| network.send(node, number, &bytes));
    }

    /// A sidecar that dies partway through must keep each chunk that it had both before and afterwards.
    fn unless_it_dies(&mut self, node: usize, work: impl FnOnce(&mut Network)) {
        let knew = self.network.nodes[node].core.store().scopes.erasures().digest();
        if self.record.borrow().is_ending || self.network.rng.u32(..700) > 0 {
            let was_warming = self.network.nodes[node].core.statistics().tiers.iter().all(|tier| tier.up)
                && self.is_warming(node);
            work(&mut self.network);
            let has_learned = self.network.nodes[node].core.store().scopes.erasures().digest() != knew;
            assert!(!(was_warming && has_learned && self.is_warming(node)), "warming goes on after a clear");
            return self.check(node);
        }
        let before = self.chains_in(node);
        self.network.nodes[node].pool.heap.crash_after(self.network.rng.u64(..30));
        work(&mut self.network);
        // What is too old by now is not kept.
        self.network.input(node, Input::Tick);
        let kept = &before & &self.chains_in(node);
        self.network.outputs.clear();
        self.restart(node);
        assert!(kept.is_subset(&self.chains_in(node)), "a crash has lost a chunk");
    }

    fn check(&mut self, node: usize) {
        let mut observations = Vec::new();
        for (_, output) in std::mem::take(&mut self.network.outputs) {
            match output {
                Output::Reply(to, reply) if self.unanswered.remove(&number_of(&to.caller)).is_some() => {
                    let is_lost = self.network.rng.u32(..60) == 0 && !self.record.borrow().is_ending;
                    self.mail
                        .lock()
                        .unwrap()
                        .replies
                        .insert(number_of(&to.caller), Some(reply).filter(|_| !is_lost));
                }
                Output::Observed(observation) => observations.push(observation),
                _ => {}
            }
        }
        let is_erased = |key: &Key| {
            self.removed.contains(key) || self.clears.iter().any(|clear| clear.target.covers(key))
        };
        let state = &self.network.nodes[node];
        self.promises[node].hear(state, self.network.clock, observations, is_erased);
        self.promises[node].check_shares(state);
        assert!(
            self.pages == TIGHT || !state.core.store().pages.has_been_full(),
            "a pool with room is taken for full"
        );
        // A crowd's books are too long to go through at each step.
        if self.pages != CROWDED || self.network.rng.u32(..100) == 0 {
            check_pool(&mut self.network, node, &self.clears, &self.record.borrow());
        }
    }

    fn is_warming(&self, node: usize) -> bool {
        self.network.nodes[node].core.statistics().warming_chunks > 0
    }

    /// The chunks that are no group's. A restart forgets an anchored chunk that has come before its anchor.
    fn chains_in(&self, node: usize) -> BTreeSet<Key> {
        let keys = Cached::all(self.network.nodes[node].core.store()).map(Cached::key);
        keys.filter(|key| Name::of(key).group == 0).collect()
    }

    fn start_pod(&mut self, node: usize, config: Config) {
        self.network.start_pod(node, config);
        self.network.attach(node, DIRECT, &path(node, 0));
        self.network.call(node, &description(DIRECT, node, 0));
        self.promises[node] = Promises::default();
        self.promises[node].engines.insert(path(node, 0));
        self.well_since[node] = self.network.clock;
        (0..2).for_each(|_| self.spawn(node));
    }

    /// The new pod keeps the disk, and warms itself from the old one's list.
    fn replace_pod(&mut self, node: usize) {
        // An erasure that only this pool knows would be forgotten, which no sidecar can prevent.
        if !self.is_in_note(node) {
            return;
        }
        let store = self.network.nodes[node].core.store_mut();
        let mut draft = ListDraft::begin(store);
        while !draft.extend(store) {}
        while let Some(who) = self.living.iter().position(|process| process.node == node) {
            self.kill(who);
        }
        self.forget_requests(node);
        self.clears.iter_mut().for_each(|clear| clear.binds[node] = false);
        let config = self.network.nodes[node].config.clone();
        let tier = config.tiers.len() - 1;
        self.start_pod(node, config);
        self.network.input(node, Input::List(tier, draft.finish()));
        self.network.input(node, Input::Tick);
    }

    fn restart(&mut self, node: usize) {
        if self.network.rng.u32(..4) == 0 {
            // The next sidecar dies too, while it takes the pool over.
            let pool = self.network.nodes[node].pool.clone();
            pool.heap.crash_after(self.network.rng.u64(..60));
            pool.heap.open(Eviction::Learned, |client| crate::core::Host::is_alive(&pool, client));
        }
        self.forget_requests(node);
        self.network.restart(node);
        self.network.call(node, &description(DIRECT, node, 0));
        self.promises[node].restart();
        self.well_since[node] = self.network.clock;
        self.tally.restarts += 1;
        self.check(node);
    }

    /// What was on its way to a sidecar that has died is lost, and its senders time out.
    fn forget_requests(&mut self, node: usize) {
        self.tally.fetched +=
            self.network.nodes[node].core.statistics().tiers.iter().map(|it| it.read_chunks).sum::<u64>();
        self.stragglers.retain(|request| request.node != node);
        let mut mail = self.mail.lock().unwrap();
        let mut lost: Vec<u64> =
            self.unanswered.extract_if(.., |_, other| *other == node).map(|(number, _)| number).collect();
        lost.extend(
            mail.requests.iter().filter(|request| request.node == node).map(|request| request.number),
        );
        mail.requests.retain(|request| request.node != node);
        mail.replies.extend(lost.into_iter().map(|number| (number, None)));
    }

    fn lose_data(&mut self) {
        // An erasure that no pool knows would be forgotten, which no sidecar can prevent.
        let tier = &self.network.tiers[SHARED];
        let is_known = |erasure| {
            self.network.nodes.iter().any(|node| node.core.store().scopes.erasures().knows(erasure))
        };
        if tier.note.iter().all(is_known) {
            self.network.tiers[SHARED].objects.clear();
            self.network.tiers[SHARED].note.clear();
            self.note_lost_at = Some(self.network.clock);
        }
    }

    /// Whether the note has every erasure that a node knows, and no write is under way that could drop one.
    fn is_in_note(&self, node: usize) -> bool {
        let tier = &self.network.tiers[SHARED];
        let known = self.network.nodes[node].core.store().scopes.erasures().set().shared();
        known.iter().all(|erasure| tier.note.contains(erasure))
            && !tier.tasks.iter().any(|task| matches!(task.work, Work::WriteErasures(_) | Work::ReadErasures))
    }

    fn spawn(&mut self, node: usize) {
        let pool = self.network.nodes[node].pool.clone();
        let wire = Wire { node, pool, mail: self.mail.clone(), clients: Arc::default() };
        let (model, seed) = (self.network.rng.u8(..5) / 4, self.network.rng.u64(..));
        self.living.push(Process::start(wire, model, seed, self.record.clone()));
    }

    /// Returns its node.
    fn kill(&mut self, who: usize) -> usize {
        let process = self.living.swap_remove(who);
        let node = process.node;
        let clients = process.clients.lock().unwrap().clone();
        self.network.nodes[node].pool.locks.lock().unwrap().retain(|client, _| !clients.contains(client));
        self.dead.push(process);
        node
    }

    fn put_directly(&mut self, node: usize, keys: &[Key]) {
        let (put, name) = (self.record.borrow_mut().begin_put(), Name::of(&keys[0]));
        let request = Reserve::new(DIRECT, HoldId(0), vec![name.bytes(); keys.len()]);
        let request = Reserve { keys: keys.to_vec(), tenant: tenant_name(name.tenant), ..request };
        assert_eq!(self.network.put(node, request, |key| content(key, 0, put)), keys.len() as u64);
        self.record.borrow_mut().end_put(put);
        self.network.outputs.clear();
    }

    /// It names no tenant, whoever the chunks belong to.
    fn look_up_directly(&mut self, node: usize, keys: Vec<Key>, wait_ms: u32) {
        let (client, tenant) = (Some(DIRECT), String::new());
        let lookup = Lookup {
            client,
            keys,
            pin: None,
            wait_ms: Some(wait_ms),
            recompute_seconds: None,
            peek: false,
            tenant,
        };
        self.network.send(node, 0, &codec::encode(&lookup, None));
        self.check(node);
    }

    /// All becomes well, each client ends its call, and each keeper settles what is left.
    fn calm_down(&mut self) {
        self.record.borrow_mut().is_ending = true;
        (0..self.network.tiers.len()).for_each(|tier| self.network.set_behaviour(tier, Behaviour::Well));
        self.network.tiers[SHARED].bandwidth = 100_000;
        self.network.nodes.iter_mut().for_each(|node| (node.paused_until, node.upload_delay) = (0, 0));
        for round in 0..120 {
            for process in &mut self.living {
                process.caller.take_turn();
                process.keeper.take_turn();
            }
            let requests = std::mem::take(&mut self.mail.lock().unwrap().requests);
            for request in requests {
                self.unanswered.insert(request.number, request.node);
                self.deliver(request);
            }
            if round == 60 {
                std::mem::take(&mut self.stragglers).into_iter().for_each(|request| self.deliver(request));
            }
            self.pass(250);
        }
    }

    /// Only an upload whose sidecar has died may be left in the shared tier. A disk may have refused.
    fn check_erasures_are_complete(&self) {
        let record = self.record.borrow();
        let is_dead = |run| self.network.nodes.iter().all(|node| node.run != run);
        for clear in self.clears.iter().filter(|clear| clear.succeeded.is_some()) {
            assert!(clear.binds.iter().all(|&binds| binds), "the fleet never calms down");
            if is_purged(&self.network.tiers[SHARED]) {
                clear.check_is_gone(&self.network.tiers[SHARED], &record, |object| is_dead(object.writer));
            }
        }
    }

    /// Each node is asked for objects of the shared tier. It serves those that nobody has erased.
    fn check_the_rest_is_served(&mut self) {
        let mut keys: Vec<Key> = self.network.tiers[SHARED].objects.keys().copied().collect();
        keys.retain(|key| Name::of(key).group == 0 && ![CAPPED, QUIET].contains(&Name::of(key).tenant));
        self.network.rng.shuffle(&mut keys);
        for (node, key) in (0..NODES).cycle().zip(keys).take(12) {
            self.look_up_directly(node, vec![key], 100);
            (0..8).for_each(|_| self.pass(10));
            let is_erased =
                self.removed.contains(&key) || self.clears.iter().any(|clear| clear.target.covers(&key));
            let state = &self.network.nodes[node];
            let may_miss = is_erased
                || self.pages == TIGHT
                || state.config.max_age.is_some()
                || Name::of(&key).parts() > 1;
            assert!(may_miss || state.core.store().has(&key), "node {node} does not serve {key:?}");
        }
    }

    fn check_nothing_leaked(&mut self, node: usize) {
        // A crowd's chunks take long to warm and to write.
        let patience = self.network.clock + 60_000;
        let is_busy = |stats: Statistics| {
            stats.warming_chunks > 0 || stats.tiers.iter().any(|tier| tier.queued_chunks > 0)
        };
        while is_busy(self.network.nodes[node].core.statistics()) && self.network.clock < patience {
            self.pass(10);
        }
        (0..4).for_each(|_| self.pass(100));
        let stats = self.network.nodes[node].core.statistics();
        assert_eq!(
            (stats.reservations, stats.views, stats.pins, stats.pinned_chunks),
            (0, 0, 0, 0),
            "a leak"
        );
        assert_eq!((stats.held_bytes, stats.waiting_lookups), (0, 0), "a leak");
    }
}
