//! Reads and writes the slots of each shared tier, on tokio, and brings the news to the store's thread.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::future::join_all;
use kvsidecar_protocol::Timestamp;
use tokio::task::JoinHandle;
use tracing::debug;

use super::{Card, Slots};
use crate::observe::Description;
use crate::store::{Outline, OutlineDraft};
use crate::tiers::{Fault, Monitored, Notes, time};

const RETRY: Duration = Duration::from_millis(250);
/// A new pool reads no more outlines once they have this many chunks.
const ENOUGH_CHUNKS: usize = 1 << 18;

pub enum News {
    /// With the number of its tier.
    Outline(usize, Outline),
    /// Other sidecars' engines, with the name of their tier.
    Engines(String, Vec<Description>),
}

#[derive(Clone)]
struct Post {
    number: usize,
    tier: Arc<Monitored>,
    is_read_only: bool,
    group: String,
    sender: mpsc::Sender<News>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

pub struct Exchange {
    posts: Vec<Post>,
    pub news: mpsc::Receiver<News>,
    publishing: Option<JoinHandle<()>>,
}

impl Exchange {
    /// Each tier comes with whether it is only read. `None` if no other sidecar can share any of them.
    pub fn new(
        tiers: impl Iterator<Item = (Arc<Monitored>, bool)>,
        group: &str,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Option<Self> {
        let (sender, news) = mpsc::channel();
        let post = |(number, (tier, is_read_only))| Post {
            number,
            tier,
            is_read_only,
            group: group.to_owned(),
            sender: sender.clone(),
            wake: wake.clone(),
        };
        let posts: Vec<Post> =
            tiers.enumerate().map(post).filter(|post| post.tier.tier.notes().is_some()).collect();
        (!posts.is_empty()).then_some(Self { posts, news, publishing: None })
    }

    /// Fetches the outlines that were written after a time, from each tier once it is up.
    pub fn gather(&self, after: Timestamp) {
        for post in self.posts.iter().cloned() {
            tokio::spawn(async move {
                while let Err(Fault::Down | Fault::Throttled(_) | Fault::Unreachable(_)) =
                    post.tier.run(post.gather(after)).await
                {
                    tokio::time::sleep(RETRY).await;
                }
            });
        }
    }

    pub fn is_publishing(&self) -> bool {
        self.publishing.as_ref().is_some_and(|task| !task.is_finished())
    }

    /// It takes the place of any that is under way.
    pub fn publish(&mut self, card: Card, draft: OutlineDraft) {
        let posts = self.posts.clone();
        let task = tokio::spawn(async move {
            let Ok(outline) = tokio::task::spawn_blocking(|| draft.finish()).await else { return };
            let outcomes =
                join_all(posts.iter().map(|post| post.tier.run(post.publish(&card, &outline)))).await;
            let failures = outcomes.iter().filter(|outcome| outcome.is_err()).count();
            debug!(chunks = outline.count(), failures, "left the pool's outline in the shared tiers");
        });
        self.publishing.replace(task).inspect(JoinHandle::abort);
    }
}

impl Post {
    async fn gather(&self, after: Timestamp) -> Result<(), Fault> {
        let slots = Slots::read(self.notes(), &self.group).await?;
        let mut chunks = 0;
        for slot in slots.by_promise(after, time()) {
            if chunks < ENOUGH_CHUNKS
                && let Some(outline) = slots.outline(slot).await?
            {
                chunks += outline.count();
                self.tell(News::Outline(self.number, outline));
            }
        }
        Ok(())
    }

    async fn publish(&self, card: &Card, outline: &Outline) -> Result<(), Fault> {
        let slots = Slots::read(self.notes(), &self.group).await?;
        self.tell(News::Engines(self.tier.name.clone(), slots.engines(Some(card.pool), card.time)));
        if self.is_read_only { Ok(()) } else { slots.write(card, outline).await }
    }

    fn notes(&self) -> &dyn Notes {
        self.tier.tier.notes().expect("only a tier with notes has a post")
    }

    fn tell(&self, news: News) {
        // Nobody listens once the sidecar is stopping.
        let _ = self.sender.send(news);
        (self.wake)();
    }
}
