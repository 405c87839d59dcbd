//! Where the request loop posts its statistics for scrapes. The loop never waits for a scrape, and a scrape
//! waits only so long for the loop before it settles for what was posted last.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::Statistics;
use tokio::sync::watch;
use tokio::time::{sleep_until, timeout};

/// However many scrapes there are, the loop is asked no more often than this.
const PACE: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Posted {
    pub statistics: Statistics,
    pub at: Instant,
}

pub(crate) struct Board {
    requested: AtomicBool,
    latest: watch::Sender<Option<Arc<Posted>>>,
    wake_loop: Box<dyn Fn() + Send + Sync>,
}

impl Board {
    pub(crate) fn new(wake_loop: impl Fn() + Send + Sync + 'static) -> Self {
        // Requested from the start, so that there is something to show of a loop that sticks later.
        Self {
            requested: AtomicBool::new(true),
            latest: watch::Sender::new(None),
            wake_loop: Box::new(wake_loop),
        }
    }

    /// Whether the loop should `post` now.
    pub(crate) fn take_request(&self) -> bool {
        self.requested.load(Ordering::Relaxed) && self.requested.swap(false, Ordering::Acquire)
    }

    pub(crate) fn post(&self, statistics: Statistics) {
        self.latest.send_replace(Some(Arc::new(Posted { statistics, at: Instant::now() })));
    }

    /// `None` if the loop has yet to start.
    pub(super) async fn read(&self) -> Option<Arc<Posted>> {
        let (arrived, mut latest) = (Instant::now(), self.latest.subscribe());
        let is_fresh =
            |posted: &Option<Arc<Posted>>| posted.as_ref().is_some_and(|posted| posted.at >= arrived);
        let last = latest.borrow().as_ref().map(|posted| posted.at);
        sleep_until(last.map_or(arrived, |last| last + PACE).into()).await;
        if !is_fresh(&latest.borrow()) {
            self.requested.store(true, Ordering::Release);
            (self.wake_loop)();
            let _ = timeout(PATIENCE, latest.wait_for(is_fresh)).await;
        }
        latest.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_scrape_of_a_stuck_loop_gets_what_was_posted_last() {
        let board = Board::new(|| {});
        assert!(board.take_request() && !board.take_request());
        board.post(Statistics { lookups: 7, ..Statistics::default() });
        let posted = board.read().await.unwrap();
        assert_eq!(posted.statistics.lookups, 7);
        assert!(posted.at.elapsed() >= PATIENCE && board.take_request());
    }
}
