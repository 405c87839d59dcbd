//! How long requests take, from when the loop takes them off the socket until their reply is ready.

use std::time::Duration;

use kvsidecar_protocol::messages::Latency;

use crate::core::Timed;

const BOUNDS_MICROS: [u32; 18] = [
    5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000,
];

/// In the order of `Timed`'s variants.
const NAMES: [&str; 4] = ["lookup", "acquire", "reserve", "commit"];

#[derive(Default)]
struct Histogram {
    /// The last has no bound.
    counts: [u64; BOUNDS_MICROS.len() + 1],
    sum: Duration,
}

#[derive(Default)]
pub(crate) struct Latencies([Histogram; NAMES.len()]);

impl Latencies {
    pub(crate) fn add(&mut self, request: Timed, took: Duration) {
        let histogram = &mut self.0[request as usize];
        let bucket = BOUNDS_MICROS.partition_point(|&bound| Duration::from_micros(bound.into()) < took);
        histogram.counts[bucket] += 1;
        histogram.sum += took;
    }

    pub(super) fn statistics(&self) -> Vec<Latency> {
        let of = |(name, histogram): (&str, &Histogram)| Latency {
            request: name.to_owned(),
            count: histogram.counts.iter().sum(),
            sum_seconds: histogram.sum.as_secs_f64(),
            buckets: BOUNDS_MICROS
                .iter()
                .map(|&micros| f64::from(micros) / 1e6)
                .zip(histogram.counts)
                .collect(),
        };
        NAMES.into_iter().zip(&self.0).map(of).collect()
    }
}
