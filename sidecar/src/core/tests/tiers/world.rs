//! One client of one core, which checks what must always hold.

use hashbrown::HashSet;
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{Key, codec};

use crate::core::books;
use crate::core::store::Cached;
use crate::core::tests::fixture::{CLIENT, acquire};
use crate::core::tests::network::{Config, Network, number_of};
use crate::core::tests::tier::{Behaviour, Tier, bytes_of};
use crate::core::{Miss, Observation, Output, Query, Store};

pub(crate) const PAGE: u64 = 256 << 10;

#[derive(Debug)]
struct Asked {
    at: u64,
    most: u64,
    queries: Vec<Query>,
    outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Outcome {
    pub hits: usize,
    /// The first chain's `count` and `leading`, as the reply has them.
    pub stored: (u64, u64),
    pub waited: u64,
    pub shortfall: Option<Miss>,
}

/// How long a lookup may wait, in milliseconds.
#[derive(Clone, Copy)]
pub(crate) enum Terms {
    Deadline(u64),
    Recompute(u64),
}

pub(crate) struct World {
    pub network: Network,
    /// A lookup's caller is its place here, plus one.
    asked: Vec<Asked>,
    /// What must stay out of the pool until it is put again.
    erased: HashSet<Key>,
}

impl std::ops::Deref for World {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl std::ops::DerefMut for World {
    fn deref_mut(&mut self) -> &mut Network {
        &mut self.network
    }
}

impl World {
    pub(crate) fn new(seed: u64, pages: u64, tiers: Vec<Tier>) -> Self {
        Self::with(seed, pages, tiers, |_| {})
    }

    pub(crate) fn with(seed: u64, pages: u64, tiers: Vec<Tier>, set_up: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::new(PAGE, pages, (0..tiers.len()).collect());
        set_up(&mut config);
        let mut network = Network::new(seed, tiers);
        network.start_pod(0, config);
        network.turn(0);
        network.attach(0, CLIENT, "model");
        let mut world = Self { network, asked: Vec::new(), erased: HashSet::new() };
        world.settle();
        world
    }

    pub(crate) fn store(&self) -> &Store {
        self.nodes[0].core.store()
    }

    pub(crate) fn statistics(&self) -> Statistics {
        self.nodes[0].core.statistics()
    }

    pub(crate) fn warming(&self) -> (u64, u64) {
        (self.statistics().warmed_chunks, self.statistics().warming_chunks)
    }

    /// How many leading chunks the pool has. It is no use of them.
    pub(crate) fn leading(&self, keys: &[Key]) -> usize {
        keys.iter().take_while(|key| self.store().has(key)).count()
    }

    pub(crate) fn set_behaviour(&mut self, tier: usize, behaviour: Behaviour) {
        self.network.set_behaviour(tier, behaviour);
        self.turn(0);
        self.check();
    }

    pub(crate) fn put(&mut self, keys: &[Key], size: u64, parent: Option<Key>) -> u64 {
        self.put_for("", keys, size, parent)
    }

    pub(crate) fn put_for(&mut self, tenant: &str, keys: &[Key], size: u64, parent: Option<Key>) -> u64 {
        let request = Reserve::new(CLIENT, Default::default(), vec![size; keys.len()]);
        let count = self.network.put(
            0,
            Reserve { keys: keys.to_vec(), parent, tenant: tenant.into(), ..request },
            bytes_of,
        );
        self.erased.retain(|key| !keys.contains(key) || !self.network.nodes[0].core.store().has(key));
        self.check();
        count
    }

    /// Holds a view of each chunk for good.
    pub(crate) fn view(&mut self, keys: &[Key]) {
        let request = acquire(keys, Some(self.new_holds(keys.len())));
        assert_eq!(self.call(0, &request).parts.len(), keys.len());
    }

    pub(crate) fn remove(&mut self, keys: &[Key]) {
        self.erased.extend(keys);
        self.call(
            0,
            &Remove { client: Some(CLIENT), keys: keys.to_vec(), wait_ms: Some(0), tenant: String::new() },
        );
        self.check();
    }

    /// `keys` are all that there can be.
    pub(crate) fn clear(&mut self, keys: &[Key]) {
        self.erased.extend(keys);
        self.call(0, &Erase { selection: Selection::All, everywhere: false });
        self.check();
    }

    /// Returns its number, for `outcome`.
    pub(crate) fn ask(&mut self, query: Query, terms: Terms) -> usize {
        self.ask_any(vec![query], terms)
    }

    /// The outcome is that of the chain with the most hits.
    pub(crate) fn ask_any(&mut self, queries: Vec<Query>, terms: Terms) -> usize {
        let (Terms::Deadline(most) | Terms::Recompute(most)) = terms;
        let number = self.asked.len();
        self.asked.push(Asked { at: self.network.clock, most, queries: queries.clone(), outcome: None });
        let (from, wait_ms) = (number as u64 + 1, Some(most as u32));
        if queries[0].is_scattered {
            self.send_message(
                0,
                from,
                &Acquire { skip_missing: true, wait_ms, ..acquire(&queries[0].keys, None) },
            );
        } else {
            let chains = queries
                .into_iter()
                .map(|Query { keys, groups, held, .. }| MatchChain { keys, groups, held: held as u32 })
                .collect();
            let recompute_seconds = matches!(terms, Terms::Recompute(_)).then_some(most as f64 / 1000.0);
            let (client, tenant) = (Some(CLIENT), String::new());
            let wait_ms = wait_ms.filter(|_| recompute_seconds.is_none());
            self.send_message(
                0,
                from,
                &Match {
                    client,
                    chains,
                    relay: Vec::new(),
                    pin: None,
                    wait_ms,
                    recompute_seconds,
                    peek: false,
                    tenant,
                },
            );
        }
        self.check();
        number
    }

    pub(crate) fn outcome(&mut self, number: usize) -> Outcome {
        while self.asked[number].outcome.is_none() {
            self.pass(1);
        }
        self.asked[number].outcome.unwrap()
    }

    pub(crate) fn look_up(&mut self, keys: &[Key], terms: Terms) -> Outcome {
        let number = self.ask(Query::of_chain(keys.to_vec()), terms);
        self.outcome(number)
    }

    pub(crate) fn pass(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds {
            self.network.pass(1);
            self.turn(0);
            self.check();
            let is_late = |asked: &&Asked| asked.outcome.is_none() && self.clock > asked.at + asked.most;
            assert!(self.asked.iter().find(is_late).is_none(), "a lookup is late");
        }
    }

    /// Waits until no tier has had a task for longer than any pause, and checks that nothing is held then.
    pub(crate) fn settle(&mut self) {
        let (end, mut busy_at) = (self.clock + 200_000, self.clock);
        while self.clock < busy_at + 1100 {
            assert!(self.clock < end, "it never comes to rest");
            self.pass(1);
            if self.tiers.iter().any(|tier| !tier.tasks.is_empty()) {
                busy_at = self.clock;
            }
        }
        let stats = self.statistics();
        assert_eq!((stats.views, stats.reservations, stats.held_bytes, stats.pinned_chunks), (0, 0, 0, 0));
        assert!(stats.tiers.iter().all(|tier| tier.queued_chunks == 0));
        books::check(self.nodes[0].core.store_mut());
    }

    fn check(&mut self) {
        // A lookup's statistics come just before its reply.
        let mut answered = None;
        for (_, output) in std::mem::take(&mut self.outputs) {
            match output {
                Output::Observed(Observation::Lookup(lookup)) => answered = Some(lookup),
                Output::Reply(to, reply) => {
                    let number = number_of(&to.caller) as usize - 1;
                    let matches: Matches = codec::decode_reply(&reply, 0).unwrap_or_default();
                    let stored = matches.chains.first().map_or((0, 0), |own| (own.count, own.leading));
                    self.answer(number, stored, answered.take().expect("a lookup was refused").miss);
                }
                _ => {}
            }
            assert!(!self.erased.iter().any(|key| self.store().has(key)), "an erased chunk is back");
        }
    }

    fn answer(&mut self, number: usize, stored: (u64, u64), shortfall: Option<Miss>) {
        let store = self.store();
        let hits_of = |query: &Query| query.longest(|key| store.has(key));
        let query = self.asked[number].queries.iter().max_by_key(|query| hits_of(query)).unwrap();
        let hits = hits_of(query);
        for (key, _) in query.needs(hits) {
            let part = Cached::find(store, &key).unwrap().parts().next().unwrap();
            let bytes = self.nodes[0].pool.data.read(&store.pages.extents(part));
            assert!(bytes_of(key).starts_with(&bytes), "{key:?} has wrong bytes");
        }
        let waited = self.clock - self.asked[number].at;
        let earlier = self.asked[number].outcome.replace(Outcome { hits, stored, waited, shortfall });
        assert!(earlier.is_none(), "a lookup was answered twice");
    }
}
