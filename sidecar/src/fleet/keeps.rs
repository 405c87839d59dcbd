//! Holds each tier's book of kept prefixes and this sidecar's equal. A second, small note has the book's digest, so
//! that the book is read only when it has changed. Whoever finds that the tier lacks something writes both again, which
//! also mends a book that two sidecars wrote at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use crate::core::{Book, Fault, Input};
use crate::tiers::{Note, Opened, time};

const BOOK: Note = Note { format: 1, name: "kept" };
const DIGEST: Note = Note { format: 1, name: "kept-digest" };
const POLL: Duration = Duration::from_secs(2);
/// Between two writes, however often the book changes.
const REST: Duration = Duration::from_millis(250);
/// A store may have evicted the book and kept its digest.
const THOROUGH: Duration = Duration::from_secs(60);

/// Each book has a number, from 0 for the one that the pool had.
type Numbered = (u64, Arc<Book>);

pub(crate) struct KeptExchange {
    ours: watch::Sender<Numbered>,
    /// For each tier that can be told: the number of the latest book that it has.
    sent: Vec<Option<Arc<AtomicU64>>>,
    news: mpsc::Receiver<Input<'static>>,
}

impl KeptExchange {
    pub(crate) fn start(tiers: &[Arc<Opened>], book: Arc<Book>, wake: &Arc<dyn Fn() + Send + Sync>) -> Self {
        let ours = watch::Sender::new((0, book));
        let (sender, news) = mpsc::channel();
        let start = |tier: &Arc<Opened>| {
            tier.monitored.tier.notes()?;
            let sent = Arc::new(AtomicU64::new(0));
            let courier =
                Courier { tier: tier.clone(), news: sender.clone(), wake: wake.clone(), settled: None };
            tokio::spawn(courier.run(ours.subscribe(), sent.clone()));
            (!tier.traits.is_read_only).then_some(sent)
        };
        Self { sent: tiers.iter().map(start).collect(), ours, news }
    }

    pub(crate) fn take_news(&self) -> Vec<Input<'static>> {
        self.news.try_iter().collect()
    }

    /// Does nothing if it is the one from the last call.
    pub(crate) fn publish(&self, book: &Arc<Book>) {
        if !Arc::ptr_eq(&self.ours.borrow().1, book) {
            self.ours.send_modify(|ours| *ours = (ours.0 + 1, book.clone()));
        }
    }

    /// Whether this tier has yet to get a change.
    pub(crate) fn is_behind(&self, tier: usize) -> bool {
        self.sent[tier].as_ref().is_some_and(|sent| sent.load(Ordering::Acquire) < self.ours.borrow().0)
    }
}

struct Courier {
    tier: Arc<Opened>,
    news: mpsc::Sender<Input<'static>>,
    wake: Arc<dyn Fn() + Send + Sync>,
    /// `None` until the tier's book has been read.
    settled: Option<Settled>,
}

/// How things stood after the last reading of the book.
struct Settled {
    ours: u64,
    /// One for each copy of the note.
    theirs: Vec<Option<u64>>,
    at: Instant,
}

impl Courier {
    async fn run(mut self, mut ours: watch::Receiver<Numbered>, sent: Arc<AtomicU64>) {
        let (mut number, mut book) = ours.borrow_and_update().clone();
        let mut digest = book.digest();
        loop {
            let monitored = self.tier.monitored.clone();
            let outcome = monitored.run(self.exchange(&book, digest)).await;
            if outcome.is_ok() {
                sent.store(number, Ordering::Release);
                (self.wake)();
            }
            sleep(REST).await;
            let has_changed = tokio::select! {
                changed = ours.changed() => changed.is_ok(),
                () = sleep(POLL), if self.tier.traits.is_shared || outcome.is_err() => false,
                () = std::future::ready(()), if matches!(outcome, Err(Fault::Down)) => false,
            };
            if has_changed {
                (number, book) = ours.borrow_and_update().clone();
                digest = book.digest();
            } else if ours.has_changed().is_err() {
                return;
            }
        }
    }

    async fn exchange(&mut self, ours: &Book, digest: u64) -> Result<(), Fault> {
        let notes = self.tier.notebook();
        let mut digests: Vec<Option<u64>> = notes.read_kept(DIGEST).await?;
        let is_unchanged = |last: &Settled| last.ours == digest && last.theirs == digests;
        if self.settled.as_ref().is_some_and(|last| is_unchanged(last) && last.at.elapsed() < THOROUGH) {
            return Ok(());
        }
        let copies: Vec<Book> =
            notes.read_kept(BOOK).await?.into_iter().map(Option::unwrap_or_default).collect();
        let mut merged = ours.clone();
        copies.iter().for_each(|copy| _ = merged.merge(copy, time()));
        if merged != *ours {
            let is_first_reading = self.settled.is_none();
            // Nobody listens once the sidecar is stopping.
            let _ = self.news.send(Input::Kept { book: Box::new(merged.clone()), is_first_reading });
            (self.wake)();
        }
        let (merged_digest, empty_digest) = (merged.digest(), Book::default().digest());
        let is_current = copies.iter().all(|copy| *copy == merged)
            && digests.iter().all(|theirs| theirs.unwrap_or(empty_digest) == merged_digest);
        if !is_current && !self.tier.traits.is_read_only {
            notes.keep(BOOK, &merged).await?;
            notes.keep(DIGEST, &merged_digest).await?;
            digests.fill(Some(merged_digest));
        }
        self.settled = Some(Settled { ours: merged_digest, theirs: digests, at: Instant::now() });
        Ok(())
    }
}
