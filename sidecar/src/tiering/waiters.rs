//! The askers that wait for the tiers. Each of an asker's chains is fetched by itself and all at once, and the asker
//! is answered when the last has ended. What the others have found stays in the pool until then.

use kvsidecar_protocol::control::Memory;
use slotmap::SlotMap;

use super::Provenance;
use crate::store::{Guarded, Query, Store};

slotmap::new_key_type! {
    pub struct WaiterId;
}

/// A lookup to answer now, with what the tiers did for each of its chains.
pub struct Ready<T> {
    pub asker: T,
    pub queries: Vec<Query>,
    pub provenances: Vec<Provenance>,
}

struct Waiter<T> {
    answer: Ready<T>,
    open_chains: usize,
    guarded: Guarded,
}

pub struct Waiters<T>(SlotMap<WaiterId, Waiter<T>>);

impl<T> Waiters<T> {
    pub fn new() -> Self {
        Self(SlotMap::with_key())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn askers(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut().map(|waiter| &mut waiter.answer.asker)
    }

    /// Call `end_chain` once for each of the queries.
    pub fn add(&mut self, asker: T, queries: Vec<Query>) -> WaiterId {
        let open_chains = queries.len();
        let answer = Ready { asker, queries, provenances: vec![Provenance::default(); open_chains] };
        self.0.insert(Waiter { answer, open_chains, guarded: Guarded::default() })
    }

    pub fn end_chain(
        &mut self,
        store: &mut Store<impl Memory>,
        id: WaiterId,
        chain: usize,
        provenance: Provenance,
    ) {
        let Waiter { answer, open_chains, guarded } = &mut self.0[id];
        let query = &answer.queries[chain];
        for (key, _) in query.needs(query.longest(|key| store.has(key))) {
            store.guard(guarded, &key);
        }
        answer.provenances[chain] = provenance;
        *open_chains -= 1;
    }

    pub fn take_ready(&mut self, store: &mut Store<impl Memory>) -> Vec<Ready<T>> {
        let ended: Vec<WaiterId> =
            self.0.iter().filter(|(_, waiter)| waiter.open_chains == 0).map(|(id, _)| id).collect();
        let release = |waiter: Waiter<T>| {
            store.unguard(waiter.guarded);
            waiter.answer
        };
        ended.into_iter().filter_map(|id| self.0.remove(id)).map(release).collect()
    }
}
