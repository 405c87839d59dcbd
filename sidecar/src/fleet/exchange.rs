//! Reads and writes the slots of each shared tier, on tokio, and brings the news to the core's thread.

use std::sync::{Arc, mpsc};

use futures_util::future::join_all;
use kvsidecar_protocol::Timestamp;
use tokio::task::JoinHandle;
use tracing::debug;

use super::slots::{Card, Slots};
use crate::core::{ChunkList, Fault, ListDraft};
use crate::observe::Description;
use crate::tiers::{Monitored, Notes, time};

/// A new pool reads no more lists once they have this many chunks.
const ENOUGH_CHUNKS: usize = 1 << 18;

pub(crate) enum News {
    /// With the number and the name of its tier.
    List(usize, String, ChunkList),
    /// Other sidecars' engines, with the name of their tier.
    Engines(String, Vec<Description>),
}

#[derive(Clone)]
struct SharedTier {
    number: usize,
    tier: Arc<Monitored>,
    is_read_only: bool,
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
    /// Each tier comes with whether it is only read. `None` if no other sidecar can share any of them.
    pub(crate) fn new(
        tiers: impl Iterator<Item = (Arc<Monitored>, bool)>,
        group: &str,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Option<Self> {
        let (sender, news) = mpsc::channel();
        let shared = |(number, (tier, is_read_only))| SharedTier {
            number,
            tier,
            is_read_only,
            group: group.to_owned(),
            sender: sender.clone(),
            wake: wake.clone(),
        };
        let shared_tiers: Vec<SharedTier> =
            tiers.enumerate().map(shared).filter(|shared| shared.tier.tier.notes().is_some()).collect();
        (!shared_tiers.is_empty()).then_some(Self { shared_tiers, news, publishing: None })
    }

    /// Fetches the lists that were written after a time, from each tier once it is up.
    pub(crate) fn gather(&self, after: Timestamp) {
        for shared in self.shared_tiers.iter().cloned() {
            tokio::spawn(async move { shared.tier.retry(|| shared.gather(after)).await });
        }
    }

    pub(crate) fn is_publishing(&self) -> bool {
        self.publishing.as_ref().is_some_and(|task| !task.is_finished())
    }

    /// It takes the place of any that is under way.
    pub(crate) fn publish(&mut self, card: Card, draft: ListDraft) {
        let shared_tiers = self.shared_tiers.clone();
        let task = tokio::spawn(async move {
            let Ok(list) = tokio::task::spawn_blocking(|| draft.finish()).await else { return };
            let outcomes =
                join_all(shared_tiers.iter().map(|shared| shared.tier.run(shared.publish(&card, &list))))
                    .await;
            let failures = outcomes.iter().filter(|outcome| outcome.is_err()).count();
            debug!(chunks = list.count(), failures, "left the pool's list in the shared tiers");
        });
        self.publishing.replace(task).inspect(JoinHandle::abort);
    }
}

impl SharedTier {
    async fn gather(&self, after: Timestamp) -> Result<(), Fault> {
        let slots = Slots::read(self.notes(), &self.group).await?;
        let mut chunks = 0;
        for slot in slots.by_priority(after, time()) {
            if chunks < ENOUGH_CHUNKS
                && let Some(list) = slots.list(slot).await?
            {
                chunks += list.count();
                self.send(News::List(self.number, self.tier.name.clone(), list));
            }
        }
        Ok(())
    }

    async fn publish(&self, card: &Card, list: &ChunkList) -> Result<(), Fault> {
        let slots = Slots::read(self.notes(), &self.group).await?;
        self.send(News::Engines(self.tier.name.clone(), slots.engines(Some(card.pool), card.time)));
        if self.is_read_only { Ok(()) } else { slots.write(card, list).await }
    }

    fn notes(&self) -> &dyn Notes {
        self.tier.tier.notes().expect("only tiers with notes are kept")
    }

    fn send(&self, news: News) {
        // Nobody listens once the sidecar is stopping.
        let _ = self.sender.send(news);
        (self.wake)();
    }
}
