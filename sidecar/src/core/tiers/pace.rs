//! How many tasks a tier that throttles us may have: half as many after each refusal, and slowly more again.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// What each success adds to the limit.
const RECOVERY: f64 = 0.1;

pub(crate) struct Pace {
    limit: f64,
    slowed_at: Option<Instant>,
    /// While even one task is too many, the pauses double.
    pause: Duration,
    paused_until: Option<Instant>,
}

impl Default for Pace {
    fn default() -> Self {
        Self { limit: f64::INFINITY, slowed_at: None, pause: FIRST_PAUSE, paused_until: None }
    }
}

impl Pace {
    pub(crate) fn allows(&mut self, tasks: usize, now: Instant) -> bool {
        self.paused_until.take_if(|until| now >= *until);
        self.paused_until.is_none() && (tasks as f64) < self.limit.floor()
    }

    pub(crate) fn paused_until(&self) -> Option<Instant> {
        self.paused_until
    }

    /// `tasks` counts the refused one. Those that were sent before the last slowing say nothing new.
    pub(crate) fn slow_down(&mut self, tasks: usize, sent: Instant, now: Instant) {
        if self.slowed_at.is_some_and(|slowed| sent < slowed) {
            return;
        }
        self.limit = (self.limit.min(tasks as f64) / 2.0).max(1.0);
        self.slowed_at = Some(now);
        self.paused_until = Some(now + self.pause);
        if tasks <= 1 {
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
        }
    }

    pub(crate) fn succeed(&mut self) {
        self.limit += RECOVERY;
        self.pause = FIRST_PAUSE;
    }
}
