//! Looking for a reply for a moment before going to sleep. A request wakes six threads on its way there and
//! back, and waking a core that has gone idle costs more than all their work.
//!
//! A caller that looks offers its core to other threads at each turn. If one of them keeps it, or replies are
//! slow anyway, the machine has better uses for that core, and the caller rests from looking.

use std::time::{Duration, Instant};

/// Enough for a reply from a sidecar whose core was asleep.
const LIMIT: Duration = Duration::from_micros(500);
/// Longer than libzmq's threads keep a core, and shorter than a busy thread's time slice.
const LOST_CORE: Duration = Duration::from_micros(500);
/// After this many looks in a row that came to nothing.
const MISSES: u32 = 3;
/// Long beside the time slice that a lost core costs.
const SHORTEST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Spin {
    misses: u32,
    resting_until: Option<Instant>,
    rest: Duration,
}

impl Spin {
    /// Calls `look` until it finds something, or `LIMIT` has passed; while resting, not at all.
    pub(crate) fn until<T>(&mut self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        if self.resting_until.is_some_and(|end| start < end) {
            return None;
        }
        let mut now = start;
        while now - start < LIMIT {
            std::thread::yield_now();
            let before = std::mem::replace(&mut now, Instant::now());
            if now - before > LOST_CORE {
                self.rest_from(now);
                return None;
            }
            if let Some(found) = look() {
                self.misses = 0;
                return Some(found);
            }
        }
        self.misses = self.misses.saturating_add(1);
        if self.misses >= MISSES {
            self.rest_from(now);
        }
        None
    }

    /// The rest grows for as long as the next is needed soon after the last.
    fn rest_from(&mut self, now: Instant) {
        let is_again = self.resting_until.is_some_and(|end| now < end + self.rest);
        self.rest = if is_again { LONGEST_REST.min(4 * self.rest) } else { SHORTEST_REST };
        self.resting_until = Some(now + self.rest);
    }
}
