//! Real cores and simulated tiers on a simulated clock. It does for each core what the server does.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvsidecar_protocol::codec;
use kvsidecar_protocol::control::Geometry;
use kvsidecar_protocol::messages::{Attach, Call, Reserve};
use kvsidecar_protocol::{ClientId, Extent, HoldId, Key, Timestamp};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Serialize;

use super::attach;
use super::fixture::commit_of;
use super::tier::{Behaviour, Data, Sender, Tier, held_by};
use crate::config::Eviction;
use crate::core::books::Heap;
use crate::core::{Caller, Command, Core, Event, Held, Host, Input, KeptRecord, Now, Output, Settings, Work};

/// When each simulation begins, in nanoseconds since 1970.
const EPOCH: u64 = 1_800_000_000_000_000_000;
pub(crate) const PIN_TTL: u64 = 2000;

/// A client is alive while its lock is listed here, and somebody has it.
pub(crate) type Locks = Arc<Mutex<BTreeMap<ClientId, Weak<()>>>>;

#[derive(Clone)]
pub(crate) struct Config {
    pub geometry: Geometry,
    pub eviction: Eviction,
    pub quotas: BTreeMap<String, u64>,
    pub max_age: Option<Duration>,
    pub tier_deadline: Duration,
    /// The places of its tiers among all.
    pub tiers: Vec<usize>,
}

impl Config {
    pub(crate) fn new(page_bytes: u64, pages: u64, tiers: Vec<usize>) -> Self {
        let geometry = Geometry::new(page_bytes, pages).unwrap();
        let (eviction, tier_deadline) = (Eviction::Learned, Duration::from_secs(3600));
        Self { geometry, eviction, quotas: BTreeMap::new(), max_age: None, tier_deadline, tiers }
    }
}

/// What outlives a sidecar.
#[derive(Clone)]
pub(crate) struct Pool {
    pub heap: Heap,
    pub data: Data,
    pub locks: Locks,
    kept: Arc<Mutex<KeptRecord>>,
}

impl Pool {
    fn new(geometry: Geometry) -> Self {
        let file = File::from(memfd_create("pool", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(geometry.data_bytes()).unwrap();
        let data = Data { file: Arc::new(file), page_bytes: geometry.page_bytes() };
        Self {
            heap: Heap::new(geometry.page_bytes(), geometry.pages().into()),
            data,
            locks: Locks::default(),
            kept: Arc::default(),
        }
    }

    pub(crate) fn lock(&self, client: ClientId) -> Arc<()> {
        let lock = Arc::new(());
        self.locks.lock().unwrap().insert(client, Arc::downgrade(&lock));
        lock
    }
}

impl Host for Pool {
    fn is_alive(&self, client: ClientId) -> bool {
        self.locks.lock().unwrap().get(&client).is_some_and(|lock| lock.strong_count() > 0)
    }

    fn ready_bytes(&self) -> u64 {
        0
    }

    fn grows_past(&self, _: u64) -> bool {
        false
    }

    fn hurry_to(&self, _: u64) {}

    fn record_kept(&self, record: &[u8]) -> std::io::Result<()> {
        if !self.heap.has_crashed() {
            *self.kept.lock().unwrap() = KeptRecord::decode(record).unwrap();
        }
        Ok(())
    }

    fn zero(&self, Extent { offset, length }: Extent) {
        if !self.heap.has_crashed() {
            self.data.file.write_all_at(&vec![0; length.min(super::PAGE) as usize], offset).unwrap();
        }
    }
}

pub(crate) struct Node {
    pub config: Config,
    pub pool: Pool,
    pub core: Core,
    /// No two sidecars have the same.
    pub run: u64,
    /// How far its clock is wrong, in nanoseconds.
    pub skew: i64,
    /// What its link adds to each write.
    pub upload_delay: u64,
    /// It handles nothing before then.
    pub paused_until: u64,
    /// When it last had an input.
    pub heard_at: u64,
    events: VecDeque<Event>,
    /// Of cancelled reads, which go on writing for a moment.
    straggling: Vec<Held>,
    _own_lock: Arc<()>,
}

pub(crate) struct Network {
    pub nodes: Vec<Node>,
    pub tiers: Vec<Tier>,
    pub rng: Rng,
    /// In milliseconds.
    pub clock: u64,
    /// What the cores have said beside their commands, each with its node.
    pub outputs: Vec<(usize, Output)>,
    start: Instant,
    /// The wall clock also moves a little with each input.
    inputs: u64,
    runs: u64,
    /// The locks of the clients that send their messages directly.
    locks: Vec<Arc<()>>,
    next_hold: u64,
}

pub(crate) fn caller(number: u64) -> Caller {
    Caller { peer: number.to_le_bytes().into(), is_delimited: false }
}

pub(crate) fn number_of(caller: &Caller) -> u64 {
    u64::from_le_bytes(caller.peer[..].try_into().unwrap())
}

impl Network {
    pub(crate) fn new(seed: u64, tiers: Vec<Tier>) -> Self {
        let (nodes, outputs, locks) = Default::default();
        let (rng, start) = (Rng::with_seed(seed), Instant::now());
        Self { nodes, tiers, rng, clock: 0, outputs, start, inputs: 0, runs: 0, locks, next_hold: 0 }
    }

    /// Starts a sidecar with a new pool, as a further node or in the place of one.
    pub(crate) fn start_pod(&mut self, node: usize, config: Config) {
        self.start_sidecar(node, Pool::new(config.geometry), config);
    }

    /// Kills a sidecar and starts the next on its pool.
    pub(crate) fn restart(&mut self, node: usize) {
        self.start_sidecar(node, self.nodes[node].pool.clone(), self.nodes[node].config.clone());
    }

    pub(crate) fn set_behaviour(&mut self, tier: usize, behaviour: Behaviour) {
        let was_dead = std::mem::replace(&mut self.tiers[tier].behaviour, behaviour) == Behaviour::Dead;
        for node in self.nodes.iter_mut().filter(|_| was_dead != (behaviour == Behaviour::Dead)) {
            let number = node.config.tiers.iter().position(|&other| other == tier);
            node.events.extend(number.map(|tier| Event::Health { tier, is_up: was_dead }));
        }
    }

    /// Gives a core one input and nothing else.
    pub(crate) fn input(&mut self, node: usize, input: Input<'_>) {
        self.inputs += 1;
        self.nodes[node].heard_at = self.clock;
        let now = self.now(self.nodes[node].skew);
        let Node { config, pool, core, run, upload_delay, straggling, .. } = &mut self.nodes[node];
        let outputs = core.handle(input, now);
        for output in outputs.into_iter().filter(|_| !pool.heap.has_crashed()) {
            match output {
                Output::Command(Command::Start { task, tier, work }) => {
                    let sender = Sender { node, run: *run, tier, data: pool.data.clone() };
                    let is_upload =
                        matches!(work, Work::Write { .. }) && self.tiers[config.tiers[tier]].traits.is_shared;
                    let delay = if is_upload { *upload_delay } else { 0 };
                    self.tiers[config.tiers[tier]].start(sender, task, work, delay, &mut self.rng);
                }
                Output::Command(Command::Cancel { task, tier, .. }) => {
                    let mut tasks = self.tiers[config.tiers[tier]].tasks.iter_mut();
                    if let Some(task) = tasks.find(|it| it.sender.run == *run && it.id == task) {
                        task.is_orphan = true;
                        straggling.extend(held_by(&task.work));
                    }
                }
                output => self.outputs.push((node, output)),
            }
        }
    }

    /// One turn of a node's loop, unless it is paused or has nothing to do.
    pub(crate) fn turn(&mut self, node: usize) {
        let Node { paused_until, events, core, .. } = &self.nodes[node];
        if self.clock < *paused_until || events.is_empty() && core.next_deadline() > self.now(0).instant {
            return;
        }
        while let Some(event) = self.nodes[node].events.pop_front() {
            self.input(node, Input::Tier(event));
        }
        self.input(node, Input::Tick);
    }

    pub(crate) fn send(&mut self, node: usize, from: u64, message: &[u8]) {
        self.input(node, Input::Request(caller(from), message));
        self.input(node, Input::Tick);
    }

    pub(crate) fn send_message(&mut self, node: usize, from: u64, message: &impl Serialize) {
        self.send(node, from, &codec::encode(message, Some(0)));
    }

    /// For a request that is answered at once.
    pub(crate) fn call<C: Call>(&mut self, node: usize, request: &C) -> C::Reply {
        self.send_message(node, 0, request);
        let is_reply = |(_, output): &(usize, Output)| matches!(output, Output::Reply(to, _) if number_of(&to.caller) == 0);
        let reply = self.outputs.iter().rposition(is_reply).expect("it has no reply");
        let (_, Output::Reply(_, reply)) = self.outputs.remove(reply) else { unreachable!() };
        codec::decode_reply(&reply, 0).unwrap()
    }

    /// Attaches a client that never dies, and that sends its messages directly.
    pub(crate) fn attach(&mut self, node: usize, client: ClientId, model: &str) {
        self.locks.push(self.nodes[node].pool.lock(client));
        self.call(node, &Attach { model: model.into(), ..attach(client) });
    }

    pub(crate) fn new_holds(&mut self, count: usize) -> HoldId {
        self.next_hold += count as u64;
        HoldId(self.next_hold - count as u64)
    }

    /// The request's holds are numbered here. `bytes_of` gives each chunk's bytes.
    pub(crate) fn put<B: AsRef<[u8]>>(
        &mut self,
        node: usize,
        request: Reserve,
        bytes_of: impl Fn(Key) -> B,
    ) -> u64 {
        let request = Reserve { first_hold: self.new_holds(request.sizes.len()), ..request };
        let places = self.call(node, &request).extents;
        for (&key, extents) in request.keys.iter().zip(&places) {
            extents
                .iter()
                .for_each(|extents| self.nodes[node].pool.data.write(extents, bytes_of(key).as_ref()));
        }
        self.call(node, &commit_of(request, &places)).count
    }

    /// Time passes for the tiers. Their events wait for each node's next turn.
    pub(crate) fn pass(&mut self, span: u64) {
        self.clock += span;
        for Node { straggling, pool, events, .. } in &mut self.nodes {
            for held in straggling.drain(..) {
                pool.data.fill(&held.extents, 0xee);
                events.push_back(Event::Released(held.holds));
            }
        }
        let times: Vec<Timestamp> = self.nodes.iter().map(|node| self.now(node.skew).time).collect();
        for tier in &mut self.tiers {
            for (node, event) in tier.pass((self.clock, span), |node| times[node], &mut self.rng) {
                self.nodes[node].events.push_back(event);
            }
        }
    }

    pub(crate) fn now(&self, skew: i64) -> Now {
        let time = (EPOCH + self.clock * 1_000_000 + self.inputs * 256).saturating_add_signed(skew);
        Now { instant: self.start + Duration::from_millis(self.clock), time: Timestamp(time) }
    }

    fn start_sidecar(&mut self, node: usize, pool: Pool, config: Config) {
        let old = self.nodes.get_mut(node).map(|old| (old.run, std::mem::take(&mut old._own_lock), old.skew));
        let (old_run, _, skew) = old.unwrap_or_default();
        for tier in &mut self.tiers {
            // What a dead process had sent may still reach a remote store, but not its disk.
            tier.tasks.retain(|task| task.sender.run != old_run || tier.traits.is_shared);
            tier.tasks
                .iter_mut()
                .filter(|task| task.sender.run == old_run)
                .for_each(|task| task.is_orphan = true);
        }
        pool.locks.lock().unwrap().remove(&ClientId(u64::MAX - old_run));
        pool.heap.crash_after(u64::MAX);
        let (store, is_damaged) = pool.heap.open(config.eviction, |client| pool.is_alive(client));
        assert!(!is_damaged, "a crash looks like damage");
        self.runs += 1;
        let (run, own_client) = (self.runs, ClientId(u64::MAX - self.runs));
        let settings = Settings {
            pin_ttl: Duration::from_millis(PIN_TTL),
            tier_deadline: config.tier_deadline,
            max_age: config.max_age,
            quotas: config.quotas.clone(),
            tiers: config.tiers.iter().map(|&tier| self.tiers[tier].traits).collect(),
            kept: pool.kept.lock().unwrap().clone(),
            keep_bytes: config.geometry.data_bytes() / 2,
            earlier_places: None,
            own_client,
            random: self.rng.u64(..),
            starts_blank: true,
            data_offset: 0,
            locations: Vec::new(),
        };
        let _own_lock = pool.lock(own_client);
        let core = Core::new(store, Box::new(pool.clone()), settings, self.now(skew)).unwrap();
        let health = |(tier, &place): (usize, &usize)| Event::Health {
            tier,
            is_up: self.tiers[place].behaviour != Behaviour::Dead,
        };
        let events = config.tiers.iter().enumerate().map(health).collect();
        let straggling = Vec::new();
        let new = Node {
            config,
            pool,
            core,
            run,
            skew,
            upload_delay: 0,
            paused_until: 0,
            heard_at: self.clock,
            events,
            straggling,
            _own_lock,
        };
        self.nodes.splice(node..self.nodes.len().min(node + 1), [new]);
    }
}
