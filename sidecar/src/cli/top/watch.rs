//! What `top` has heard from the sidecar, and the rates that follow from it.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use kvsidecar_protocol::messages::Statistics;

const HISTORY: usize = 1024;

pub(super) struct Watch {
    pub socket: String,
    pub stats: Statistics,
    /// Why `stats` is not current.
    pub fault: Option<String>,
    /// The hit rate between each two reports, newest first. `None` where there was no lookup.
    pub history: VecDeque<Option<f64>>,
    at: Instant,
    /// The report before, and how many seconds before, unless it was another sidecar's.
    earlier: Option<(Statistics, f64)>,
}

impl Watch {
    pub(super) fn new(socket: &Path, stats: Statistics) -> Self {
        let socket = socket.display().to_string();
        Self { socket, stats, fault: None, history: VecDeque::new(), at: Instant::now(), earlier: None }
    }

    pub(super) fn update(&mut self, report: Result<Statistics>, at: Instant) {
        self.fault = report.as_ref().err().map(|error| error.to_string());
        self.earlier = report.ok().and_then(|stats| {
            let seconds = (at - std::mem::replace(&mut self.at, at)).as_secs_f64();
            let earlier = std::mem::replace(&mut self.stats, stats);
            (earlier.epoch == self.stats.epoch).then_some((earlier, seconds))
        });
        let asked = self.rate(|stats| stats.asked_chunks).filter(|&asked| asked > 0.0);
        self.history
            .push_front(self.rate(|stats| stats.hit_chunks).zip(asked).map(|(hit, asked)| hit / asked));
        self.history.truncate(HISTORY);
    }

    /// How much a total has lately grown in a second.
    pub(super) fn rate(&self, total: impl Fn(&Statistics) -> u64) -> Option<f64> {
        let (earlier, seconds) = self.earlier.as_ref()?;
        Some(total(&self.stats).checked_sub(total(earlier))? as f64 / seconds)
    }
}
