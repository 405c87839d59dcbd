//! This sidecar's part in its fleet: when it leaves its pool's list in the shared tiers, and what it does with others'.

use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;
use tracing::info;

use super::exchange::{Exchange, News};
use super::slots::Card;
use crate::core::{ChunkList, ListDraft, Store};
use crate::observe::Identities;
use crate::tiers::time;

const REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct Membership {
    exchange: Exchange,
    due: Instant,
    draft: Option<ListDraft>,
    /// The engines on the last card.
    engines: Vec<Key>,
    has_stopped: bool,
}

impl Membership {
    pub(crate) fn new(exchange: Exchange) -> Self {
        let due = Instant::now() + REFRESH;
        Self { exchange, due, draft: None, engines: Vec::new(), has_stopped: false }
    }

    pub(crate) fn is_drafting(&self) -> bool {
        self.draft.is_some()
    }

    pub(crate) fn is_publishing(&self) -> bool {
        self.is_drafting() || self.exchange.is_publishing()
    }

    /// Begins the last list, which `is_publishing` then waits for.
    pub(crate) fn leave(&mut self, store: &mut Store) {
        self.has_stopped = true;
        self.draft = (store.index().len() > 0).then(|| ListDraft::begin(store));
    }

    /// Call it in each turn of the loop. It returns other pools' lists, each with the number of its tier.
    pub(crate) fn advance(
        &mut self,
        store: &mut Store,
        identities: &mut Identities,
        now: Instant,
    ) -> Vec<(usize, ChunkList)> {
        // Other pods should be compared with an engine as soon as it has come.
        let has_new_engine = identities.in_use().any(|engine| !self.engines.contains(&engine.root));
        if (has_new_engine || now >= self.due) && !self.has_stopped && !self.is_publishing() {
            self.due = now + REFRESH;
            self.draft = Some(ListDraft::begin(store));
        }
        if let Some(draft) = self.draft.take_if(|draft| draft.extend(store)) {
            let engines: Vec<_> = identities.in_use().cloned().collect();
            self.engines = engines.iter().map(|engine| engine.root).collect();
            let card =
                Card { pool: store.control.layout().0, time: time(), has_stopped: self.has_stopped, engines };
            self.exchange.publish(card, draft);
        }
        let mut lists = Vec::new();
        for news in self.exchange.news.try_iter() {
            match news {
                News::Engines(tier, engines) => identities.compare(&tier, &engines),
                News::List(tier, name, list) => {
                    info!(tier = ?name, chunks = list.count(), "warming from another pool's list");
                    lists.push((tier, list));
                }
            }
        }
        lists
    }
}
