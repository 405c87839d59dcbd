//! Removals, and the work that goes on after an erasure and under an age limit: overwriting the pool, and
//! sweeping the disk.

use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Refusal;

use super::Service;
use crate::store::PinOwner;
use crate::tiering::{Erasure, Mark, Removal};

/// The loop overwrites this much at a time, and then only serves requests for a pause.
const SCRUBBED_BYTES: u64 = 2 << 20;
const SCRUB_PAUSE: Duration = Duration::from_micros(500);
/// Between two passes over the pool.
const SCRUB_REST: Duration = Duration::from_millis(500);
const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// When each kind of work is next due.
pub struct Timers {
    pub max_age: Option<Duration>,
    scrub: Instant,
    sweep: Instant,
}

impl Timers {
    pub fn new(max_age: Option<Duration>) -> Self {
        Self { max_age, scrub: Instant::now(), sweep: Instant::now() }
    }
}

impl Service {
    /// Returns how many chunks the pool had, and what the tiers are to do.
    pub(super) fn remove(
        &mut self,
        owner: &PinOwner,
        tenant: String,
        given: Vec<Key>,
    ) -> Result<(u64, Erasure), Refusal> {
        let tenant = self.is_scoped(owner)?.then_some(tenant);
        let mut keys = given.clone();
        if let Some(tenant) = &tenant {
            self.scope(tenant, &mut keys);
        }
        let anchored = self.store.anchored_to(&keys);
        let chunks = self.store.remove(&keys);
        // The tiers may still have the tenant's chunks under the keys as given.
        if keys != given {
            keys.extend(given);
        }
        keys.extend(anchored);
        Ok((chunks, Erasure::Remove(Removal { keys, tenant })))
    }

    /// Does in the tiers what the store has just done.
    pub(super) fn erase_in_tiers(&mut self, erasure: &Erasure) -> Option<Mark> {
        self.carrier.as_mut().map(|carrier| carrier.tiering.erase(&self.store, erasure))
    }

    pub(super) fn scrub_and_sweep(&mut self, now: Instant) {
        if self.next_scrub().is_some_and(|due| now >= due) {
            let goes_on = self.store.scrub(SCRUBBED_BYTES, |extent| self.pool.growth.zero(extent));
            self.timers.scrub = Instant::now() + if goes_on { SCRUB_PAUSE } else { SCRUB_REST };
        }
        if let Some((max_age, carrier)) = self.timers.max_age.zip(self.carrier.as_mut())
            && now >= self.timers.sweep
        {
            self.timers.sweep = now + LONGEST_SWEEP_INTERVAL.min(max_age / 4);
            carrier.tiering.sweep(&self.store);
        }
    }

    pub(super) fn next_scrub(&self) -> Option<Instant> {
        self.store.has_condemned_pages().then_some(self.timers.scrub)
    }
}
