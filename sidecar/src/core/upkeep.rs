//! The work that no request waits for. It goes in small steps, and requests are served in between.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::tiers::Purge;
use super::writes::Writer;

/// How often dead clients and expired pins are looked for.
const ROUND: Duration = Duration::from_millis(250);
const RECLAIM_PERIOD: Duration = Duration::from_millis(2);
const CLOSED_SCOPES: usize = 256;
const OVERWRITTEN_BYTES: u64 = 2 << 20;
const OVERWRITE_PERIOD: Duration = Duration::from_millis(1);
/// Between two passes over the pool.
const OVERWRITE_REST: Duration = Duration::from_millis(500);
const LONGEST_PURGE_PERIOD: Duration = Duration::from_secs(60);

/// When each kind of work is next due.
pub(crate) struct Upkeep {
    round: Instant,
    reclaim: Instant,
    overwrite: Instant,
    purge: Instant,
    max_age: Option<Duration>,
}

impl Upkeep {
    pub(crate) fn new(max_age: Option<Duration>, now: Instant) -> Self {
        Self { round: now, reclaim: now, overwrite: now, purge: now, max_age }
    }

    pub(crate) fn next_deadline(&self, cx: &Context) -> Instant {
        let reclaim = has_garbage(cx).then_some(self.reclaim);
        let overwrite = (cx.store.pages.to_overwrite() > 0).then_some(self.overwrite);
        reclaim.into_iter().chain(overwrite).fold(self.round, Instant::min)
    }

    /// Returns whether it is time to look for dead clients and expired pins.
    pub(crate) fn advance(&mut self, cx: &mut Context, writer: &mut Writer) -> bool {
        let now = cx.now;
        if now >= self.reclaim && has_garbage(cx) {
            cx.store.reclaim();
            cx.store.scopes.close_idle(CLOSED_SCOPES);
            self.reclaim = now + RECLAIM_PERIOD;
        }
        if now >= self.overwrite && cx.store.pages.to_overwrite() > 0 {
            let goes_on = cx.store.pages.overwrite(OVERWRITTEN_BYTES, |extent| cx.host.zero(extent));
            self.overwrite = now + if goes_on { OVERWRITE_PERIOD } else { OVERWRITE_REST };
        }
        if let Some((max_age, expired_at)) =
            self.max_age.zip(cx.store.ages.expired_at()).filter(|_| now >= self.purge)
        {
            writer.purge_own(cx, &Arc::new(Purge::Expired(expired_at)));
            self.purge = now + LONGEST_PURGE_PERIOD.min(max_age / 4);
        }
        let is_due = now >= self.round;
        if is_due {
            self.round = now + ROUND;
        }
        is_due
    }
}

fn has_garbage(cx: &Context) -> bool {
    cx.store.has_stale_chunks() || cx.store.scopes.has_idle()
}
