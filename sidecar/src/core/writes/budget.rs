//! How many bytes one tier has been given, and how many its `?write_rate=` still allows.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// What a quiet time leaves unused can be spent later, up to this much time's worth.
const SAVED: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);
const SAMPLE_PERIOD: Duration = Duration::from_secs(600);

pub(super) struct Budget {
    /// In bytes a second.
    rate: Option<f64>,
    /// A write may begin while this is above 0, so a large chunk leaves a debt.
    credit: f64,
    counted_to: Instant,
}

impl Budget {
    pub(super) fn new(rate: Option<u64>, now: Instant) -> Self {
        Self { rate: rate.map(|rate| rate as f64), credit: 0.0, counted_to: now }
    }

    /// The bytes that may be written now.
    pub(super) fn available(&mut self, now: Instant) -> u64 {
        let Some(rate) = self.rate else { return u64::MAX };
        let earned = rate * now.saturating_duration_since(self.counted_to).as_secs_f64();
        self.credit = (self.credit + earned).min(rate * SAVED.as_secs_f64());
        self.counted_to = now;
        self.credit.ceil() as u64
    }

    /// When something is available again, if nothing was.
    pub(super) fn resumes_at(&self) -> Option<Instant> {
        let rate = self.rate.filter(|_| self.credit <= 0.0)?;
        Some(self.counted_to + Duration::from_secs_f64((1.0 - self.credit) / rate) + Duration::from_millis(1))
    }

    pub(super) fn spend(&mut self, bytes: u64) {
        self.credit -= bytes as f64;
    }

    pub(super) fn refund(&mut self, bytes: u64) {
        self.credit += bytes as f64;
    }
}

/// The bytes that have been stored, and their pace over the last day.
pub(super) struct Meter {
    total: u64,
    /// The total at some times, of which the first is at most one sample older than a day.
    samples: VecDeque<(Instant, u64)>,
}

impl Meter {
    pub(super) fn new(now: Instant) -> Self {
        Self { total: 0, samples: VecDeque::from([(now, 0)]) }
    }

    pub(super) fn add(&mut self, bytes: u64) {
        self.total += bytes;
    }

    pub(super) fn sample(&mut self, now: Instant) {
        if self.samples.back().is_some_and(|&(at, _)| now >= at + SAMPLE_PERIOD) {
            self.samples.push_back((now, self.total));
        }
        if self.samples.get(1).is_some_and(|&(at, _)| now >= at + DAY) {
            self.samples.pop_front();
        }
    }

    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn daily(&self, now: Instant) -> u64 {
        let (since, before) = self.samples[0];
        let span = now.saturating_duration_since(since).max(Duration::from_secs(1));
        ((self.total - before) as f64 * DAY.div_duration_f64(span)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daily_bytes_are_those_of_the_last_day_or_else_of_the_time_so_far() {
        let start = Instant::now();
        let mut meter = Meter::new(start);
        let mut after = |minutes: std::ops::RangeInclusive<u32>, bytes| {
            for minute in minutes.clone() {
                meter.add(bytes);
                meter.sample(start + Duration::from_secs(60) * minute);
            }
            meter.daily(start + Duration::from_secs(60) * *minutes.end())
        };
        assert_eq!(after(1..=60, 1000), 1_440_000);
        assert_eq!(after(61..=3000, 10), 14_400);
    }
}
