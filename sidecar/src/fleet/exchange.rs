//! Reads and writes the slots of each shared tier, on tokio, and brings the news to the core's thread.

use std::sync::{Arc, mpsc};

use futures_util::future::join_all;
use kvsidecar_protocol::Timestamp;
use tokio::task::JoinHandle;

use super::slots::{Card, Slots};
use crate::core::{ChunkList, Fault, ListDraft};
use crate::observe::Description;
use crate::tiers::{Opened, time};

/// A new pool reads no more lists once they have this many chunks.
const ENOUGH_CHUNKS: usize = 1 << 18;

pub(crate) enum News {
    /// With the number and the name of its tier, and its card.
    List(usize, String, Card, ChunkList),
    /// A list has not reached every tier.
    Unpublished,
    /// Other sidecars' engines, with the name of their tier.
    Engines(String, Vec<Description>),
}

#[derive(Clone)]
struct SharedTier {
    number: usize,
    tier: Arc<Opened>,
    group: String,
    sender: mpsc::Sender<News>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

pub(crate) struct Exchange {
    shared_tiers: Vec<SharedTier>,
    pub news: mpsc::Receiver<News>,
    publishing: Option<JoinHandle<()>>,
}

impl Exchange {
    /// `None` if no other sidecar can share any of the tiers.
    pub(crate) fn new(tiers: &[Arc<Opened>], group: &str, wake: Arc<dyn Fn() + Send + Sync>) -> Option<Self> {
        let (sender, news) = mpsc::channel();
        let shared = |(number, tier)| SharedTier {
            number,
            tier,
            group: group.to_owned(),
            sender: sender.clone(),
            wake: wake.clone(),
        };
        let shared_tiers: Vec<SharedTier> = tiers
            .iter()
            .cloned()
            .enumerate()
            .map(shared)
            .filter(|shared| shared.tier.traits.has_notes)
            .collect();
        (!shared_tiers.is_empty()).then_some(Self { shared_tiers, news, publishing: None })
    }

    /// Fetches the wanted lists that were written after a time, from each tier once it is up.
    pub(crate) fn gather(
        &self,
        after: Timestamp,
        is_wanted: impl Fn(&Card) -> bool + Clone + Send + Sync + 'static,
    ) {
        for shared in self.shared_tiers.iter().cloned() {
            let is_wanted = is_wanted.clone();
            tokio::spawn(
                async move { shared.tier.monitored.retry(|| shared.gather(after, &is_wanted)).await },
            );
        }
    }

    pub(crate) fn is_publishing(&self) -> bool {
        self.publishing.as_ref().is_some_and(|task| !task.is_finished())
    }

    /// It takes the place of any that is under way. With no draft, the pool is as it was at the last.
    pub(crate) fn publish(&mut self, card: Card, draft: Option<ListDraft>) {
        let shared_tiers = self.shared_tiers.clone();
        let task = tokio::spawn(async move {
            let Ok(list) = tokio::task::spawn_blocking(|| draft.map(ListDraft::finish)).await else { return };
            let publish = async |shared: &SharedTier| {
                let outcome = shared.tier.monitored.run(shared.publish(&card, list.as_ref())).await;
                if outcome.is_err() && list.is_some() {
                    shared.send(News::Unpublished);
                }
            };
            join_all(shared_tiers.iter().map(publish)).await;
        });
        self.publishing.replace(task).inspect(JoinHandle::abort);
    }
}

impl SharedTier {
    async fn gather(&self, after: Timestamp, is_wanted: &impl Fn(&Card) -> bool) -> Result<(), Fault> {
        let slots = Slots::read(self.tier.notebook(), &self.group).await?;
        let mut chunks = 0;
        for (slot, card) in slots.by_priority(after, time()) {
            if chunks < ENOUGH_CHUNKS
                && is_wanted(card)
                && let Some(mut list) = slots.list(slot).await?
            {
                chunks += list.count();
                list.pool = card.pool;
                self.send(News::List(self.number, self.tier.monitored.name.clone(), card.clone(), list));
            }
        }
        Ok(())
    }

    async fn publish(&self, card: &Card, list: Option<&ChunkList>) -> Result<(), Fault> {
        let slots = Slots::read(self.tier.notebook(), &self.group).await?;
        self.send(News::Engines(self.tier.monitored.name.clone(), slots.engines(Some(card.pool), card.time)));
        match list {
            _ if self.tier.traits.is_read_only => Ok(()),
            Some(list) => slots.write(card, list).await,
            None => slots.renew(card).await,
        }
    }

    fn send(&self, news: News) {
        // Nobody listens once the sidecar is stopping.
        let _ = self.sender.send(news);
        (self.wake)();
    }
}
