//! What has been measured of the way to one tier, and what follows: how much to have in flight, and when a
//! task is stalled.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::pace::Pace;
use super::task::Traits;

/// The latency is the least of this many, since any of them may include making a connection.
const LATENCIES: usize = 4;
/// The bandwidth is that of about this many seconds of flow, and is not known before `LEAST_FLOW`.
const REMEMBERED_FLOW: f64 = 1.0;
const LEAST_FLOW: f64 = 0.02;
/// Until the bandwidth is known, a round trip's worth of this many bytes a second may be in flight.
const FIRST_BANDWIDTH: f64 = 640e6;
/// A new connection takes two round trips beside the request's own.
const WINDOW_TRIPS: f64 = 3.0;
const LEAST_PATIENCE: Duration = Duration::from_millis(100);
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// A server may copy a whole value before it sends a byte, for several tasks in turn, and it finishes that even if
/// the task is given up. So a task may also be silent for as long as its bytes take at this speed.
const SLOWEST_PREPARATION: f64 = 50e6;
/// Reads that share a link end together, and are then unpacked while it idles. So one more starts when they have
/// less than this many seconds to go.
const HANDOVER: f64 = 0.025;
const LONGEST_SILENCE: f64 = 10.0;
/// How often a tier that is being declined is tried all the same.
const RETRIAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Link {
    /// Of the tasks that read or ask.
    pub tasks: usize,
    pub bytes_in_flight: u64,
    pub pace: Pace,
    /// How many small tasks to send for the latency's sake alone.
    latency_probes: u8,
    latencies: VecDeque<Duration>,
    flowed_bytes: f64,
    flowed_seconds: f64,
    last_delivery: Option<Instant>,
    /// The mean and the mean deviation of each task's longest silence, in seconds.
    silence: (f64, f64),
    tried_at: Option<Instant>,
}

impl Link {
    pub(crate) fn latency(&self) -> Option<Duration> {
        self.latencies.iter().min().copied()
    }

    /// In bytes a second.
    pub(crate) fn bandwidth(&self) -> Option<f64> {
        (self.flowed_seconds >= LEAST_FLOW && self.flowed_bytes > 0.0)
            .then(|| self.flowed_bytes / self.flowed_seconds)
    }

    /// For a tier that has just come up. The first probe makes a connection, and the second uses it.
    pub(crate) fn measure_anew(&mut self) {
        self.latency_probes = 2;
    }

    /// Whether to send a small task now, for the latency's sake alone. It then counts as sent.
    pub(crate) fn take_probe(&mut self) -> bool {
        let is_due = self.latency_probes > 0 && self.tasks == 0;
        self.latency_probes -= u8::from(is_due);
        is_due
    }

    /// For the first answer to a task that had the link to itself.
    pub(crate) fn note_latency(&mut self, latency: Duration) {
        if self.latencies.len() == LATENCIES {
            self.latencies.pop_front();
        }
        self.latencies.push_back(latency);
    }

    /// Counts bytes of a task that was sent at `sent`. Only time in which it could have flowed counts with them.
    pub(crate) fn note_delivery(
        &mut self,
        traits: Traits,
        sent: Instant,
        was_flowing: bool,
        bytes: u64,
        now: Instant,
    ) {
        let latency = self.latency().unwrap_or_default();
        let last = self.last_delivery.replace(now);
        // Otherwise a second of slow flow would outweigh many retrials on a link that has become fast.
        if last.is_some_and(|last| sent >= last + RETRIAL) {
            (self.flowed_bytes, self.flowed_seconds) = (0.0, 0.0);
        }
        let start = if traits.is_streamed {
            last.filter(|&last| was_flowing || sent + 2 * latency <= last)
        } else {
            last.max(Some(sent + latency))
        };
        let Some(start) = start else { return };
        self.flowed_bytes += bytes as f64;
        self.flowed_seconds += now.saturating_duration_since(start).as_secs_f64();
        if self.flowed_seconds > REMEMBERED_FLOW {
            self.flowed_bytes *= REMEMBERED_FLOW / self.flowed_seconds;
            self.flowed_seconds = REMEMBERED_FLOW;
        }
        self.tried_at = Some(now);
    }

    /// For a task that ended well.
    pub(crate) fn note_silence(&mut self, longest: Duration) {
        let (mean, deviation) = &mut self.silence;
        let error = longest.as_secs_f64().min(LONGEST_SILENCE) - *mean;
        *mean += error / 8.0;
        *deviation += (error.abs() - *deviation) / 4.0;
    }

    /// How long a task may be silent: a new connection with TLS, or what other tasks have lately needed.
    /// It may also have to wait for the `queued` bytes of other tasks, and for the server to get its `own` ready.
    pub(crate) fn patience(&self, queued: u64, own: u64) -> Duration {
        let turn =
            Duration::from_secs_f64(self.bandwidth().map_or(0.0, |bandwidth| queued as f64 / bandwidth));
        let usual = Duration::from_secs_f64(self.silence.0 + 4.0 * self.silence.1);
        let connecting = self.latency().map_or(FIRST_PATIENCE, |latency| LEAST_PATIENCE + 4 * latency);
        (connecting + Duration::from_secs_f64(own as f64 / SLOWEST_PREPARATION)).max(usual).max(turn)
    }

    /// An urgent task passes the window, so that a short lookup need not wait for a long one to end.
    pub(crate) fn has_room(&mut self, traits: Traits, is_urgent: bool, now: Instant) -> bool {
        let trip = self.latency().unwrap_or_default().as_secs_f64();
        let window = trip * self.bandwidth().map_or(FIRST_BANDWIDTH, |bandwidth| WINDOW_TRIPS * bandwidth);
        let is_ending =
            self.bandwidth().is_some_and(|speed| (self.bytes_in_flight as f64) < HANDOVER * speed);
        let parallel = traits.parallel + usize::from(is_ending);
        let is_open = is_urgent || self.tasks < parallel || (self.bytes_in_flight as f64) < window;
        let most = traits.most_parallel + if is_urgent { traits.parallel } else { 0 };
        is_open && self.tasks < most && self.pace.allows(self.tasks, now)
    }

    /// Whether it is time to fetch something for the measurements' sake. It then counts as done.
    pub(crate) fn take_retrial(&mut self, now: Instant) -> bool {
        let is_due = self.tried_at.is_some_and(|tried| now >= tried + RETRIAL);
        if is_due || self.tried_at.is_none() {
            self.tried_at = Some(now);
        }
        is_due
    }
}
