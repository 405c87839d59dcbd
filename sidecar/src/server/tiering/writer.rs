//! The task that changes one tier. Writes run side by side, and a removal waits for those before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvsidecar_protocol::{Generation, Key};
use tokio::sync::{RwLock, mpsc};

use super::events::{Event, Events};
use crate::pool::Pages;
use crate::tiers::{Header, Monitored, Object};

/// The most keys in one call of `remove`.
const REMOVED_KEYS: usize = 512;
const QUEUED_ERASURES: usize = 1024;

pub struct Batch {
    pub id: u64,
    pub chunks: Vec<(Header, Pages, Generation)>,
    /// A tier sees none of the pool's hits, and would evict a chain's head first if it were not told this.
    pub touch: Vec<Key>,
}

pub enum Erasure {
    Remove(Vec<Key>),
    Clear(Option<String>),
}

enum Command {
    Write(Batch),
    Erase(Arc<Erasure>),
}

pub struct Writer {
    commands: mpsc::UnboundedSender<Command>,
    erasures_sent: usize,
    erasures_done: Arc<AtomicUsize>,
}

impl Writer {
    pub fn start(index: usize, tier: Arc<Monitored>, events: Events) -> Self {
        let (commands, mut queue) = mpsc::unbounded_channel();
        let erasures_done = Arc::new(AtomicUsize::new(0));
        let done = erasures_done.clone();
        tokio::spawn(async move {
            let order = Arc::new(RwLock::new(()));
            while let Some(command) = queue.recv().await {
                match command {
                    Command::Write(batch) => {
                        let (turn, tier, events) =
                            (order.clone().read_owned().await, tier.clone(), events.clone());
                        tokio::spawn(async move {
                            events.send(write(index, &tier, batch).await);
                            drop(turn);
                        });
                    }
                    Command::Erase(erasure) => {
                        let _alone = order.write().await;
                        erase(&tier, &erasure).await;
                        done.fetch_add(1, Ordering::Release);
                        events.ring();
                    }
                }
            }
        });
        Self { commands, erasures_sent: 0, erasures_done }
    }

    /// The backlog bounds how many of these are out.
    pub fn write(&self, batch: Batch) {
        let _ = self.commands.send(Command::Write(batch));
    }

    /// Returns a mark for `has_erased`, or `None` if too many are queued.
    pub fn erase(&mut self, erasure: Arc<Erasure>) -> Option<u64> {
        if self.erasures_sent - self.erasures_done.load(Ordering::Acquire) >= QUEUED_ERASURES {
            return None;
        }
        self.commands.send(Command::Erase(erasure)).ok()?;
        self.erasures_sent += 1;
        Some(self.erasures_sent as u64)
    }

    pub fn has_erased(&self, mark: u64) -> bool {
        self.erasures_done.load(Ordering::Acquire) as u64 >= mark
    }
}

async fn write(index: usize, tier: &Monitored, batch: Batch) -> Event {
    let chunks = batch.chunks.iter().map(|(header, _, generation)| (header.key, *generation)).collect();
    let objects = batch.chunks.into_iter().map(|(header, pages, _)| Object::seal(&header, pages)).collect();
    let outcome = tier.run(tier.tier.write(objects)).await;
    let lacking = match outcome {
        Ok(()) => tier.run(tier.tier.touch(&batch.touch)).await.unwrap_or_default(),
        Err(_) => Vec::new(),
    };
    Event::Written { tier: index, batch: batch.id, chunks, outcome, lacking }
}

/// A failure is counted and logged with the tier's other errors.
async fn erase(tier: &Monitored, erasure: &Erasure) {
    match erasure {
        Erasure::Clear(model) => _ = tier.run(tier.tier.clear(model.as_deref())).await,
        Erasure::Remove(keys) => {
            for keys in keys.chunks(REMOVED_KEYS) {
                let _ = tier.run(tier.tier.remove(keys)).await;
            }
        }
    }
}
