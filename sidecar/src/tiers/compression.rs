//! Whether to compress a write. Unless the URL says, that is done where it makes a load quicker: now and then a
//! write is read back, and the tier's speed is compared with that of unpacking these very bytes on this machine.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::sync::MutexGuard;

use super::format;

const TRIAL_PERIOD: Duration = Duration::from_secs(600);
/// Reading less than this says nothing of a tier's speed.
const LEAST_TRIAL_BYTES: u64 = 64 << 10;

pub(super) struct Compression {
    setting: Option<bool>,
    /// What the last trial found, and when.
    verdict: Mutex<Option<(bool, Instant)>>,
    trial: tokio::sync::Mutex<()>,
}

/// The duty to read a write back. If it is dropped, a later write gets it.
pub(super) struct Trial<'a> {
    compression: &'a Compression,
    break_even: f64,
    _turn: MutexGuard<'a, ()>,
}

impl Trial<'_> {
    /// `speed` is in bytes a second, if the write could be read. Returns whether writes are compressed now.
    pub(super) fn end(self, speed: Option<f64>) -> bool {
        let pays = speed.map_or(self.compression.is_on(), |speed| speed < self.break_even);
        *self.compression.verdict.lock().unwrap() = Some((pays, Instant::now()));
        pays
    }
}

impl Compression {
    pub(super) fn new(setting: Option<bool>) -> Self {
        Self { setting, verdict: Mutex::default(), trial: tokio::sync::Mutex::default() }
    }

    pub(super) fn is_on(&self) -> bool {
        self.setting.or(self.verdict().map(|(pays, _)| pays)).unwrap_or(false)
    }

    /// Call it before each write, with the first of its bytes. Writes wait here for the first trial, but no other.
    pub(super) async fn trial(&self, sample: &[u8], bytes: u64) -> Option<Trial<'_>> {
        if !self.is_trial_due() || !(LEAST_TRIAL_BYTES..=format::MOST_BYTES).contains(&bytes) {
            return None;
        }
        let break_even = format::break_even(sample)?;
        let turn =
            if self.verdict().is_some() { self.trial.try_lock().ok()? } else { self.trial.lock().await };
        self.is_trial_due().then_some(Trial { compression: self, break_even, _turn: turn })
    }

    fn is_trial_due(&self) -> bool {
        self.setting.is_none() && self.verdict().is_none_or(|(_, at)| at.elapsed() >= TRIAL_PERIOD)
    }

    fn verdict(&self) -> Option<(bool, Instant)> {
        *self.verdict.lock().unwrap()
    }
}
