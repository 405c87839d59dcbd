//! The task that finds out which prefix of a query with groups the pool and the tiers could serve together.

use std::sync::Arc;

use futures_util::future::join_all;
use hashbrown::HashSet;
use kvsidecar_protocol::Key;

use super::events::{Event, Events, JobId};
use crate::store::Query;
use crate::tiers::Monitored;

pub struct Search {
    pub id: JobId,
    pub query: Query,
    /// At first, the query's keys that are in the pool.
    pub present: HashSet<Key>,
    pub tiers: Arc<[Arc<Monitored>]>,
    pub events: Events,
}

impl Search {
    /// The chain is first asked for by its next key alone, so that a plain miss costs a tier little.
    pub async fn run(mut self) {
        let in_pool = self.leading();
        self.ask(in_pool + 1, in_pool).await;
        if self.leading() > in_pool {
            self.ask(self.query.keys.len(), self.query.keys.len()).await;
        }
        let longest = self.query.longest(|key| self.present.contains(key));
        self.events.send(Event::Searched { job: self.id, leading: self.leading(), longest });
    }

    fn leading(&self) -> usize {
        self.query.leading(|key| self.present.contains(key))
    }

    /// Asks every tier about so many leading keys of the chain, and of each group.
    async fn ask(&mut self, of_chain: usize, of_groups: usize) {
        let groups = self.query.groups.iter().flat_map(|group| &group.keys[..of_groups]);
        let keys = self.query.keys.iter().take(of_chain).chain(groups);
        let keys: Vec<Key> = keys.filter(|&key| !self.present.contains(key)).copied().collect();
        let answers = join_all(self.tiers.iter().map(|tier| tier.run(tier.tier.contains(&keys)))).await;
        for answer in answers.into_iter().flatten() {
            self.present.extend(keys.iter().zip(answer).filter(|&(_, has)| has).map(|(key, _)| key));
        }
    }
}
