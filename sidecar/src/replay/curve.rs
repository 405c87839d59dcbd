//! Hit rate against pool size, from live lookups. Each point is a store of its own. To keep them small, they see
//! only the keys whose hash falls in a fraction of the range, and are smaller by the same fraction.

use std::hash::{DefaultHasher, Hash, Hasher};

use kvsidecar_protocol::Key;

use super::simulator::Simulator;
use crate::config::Eviction;

const SCALES: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];
/// About how many chunks the store for the pool's own size holds.
const SAMPLE_CHUNKS: f64 = 8192.0;
/// A typical chunk's pages in those stores, which is how finely they tell sizes apart.
const RESOLUTION: u64 = 16;
/// The counts are halved each time that this many chunks have been sampled, so that old traffic fades.
const HALF_LIFE: f64 = (1 << 21) as f64;

pub(crate) struct Curve {
    size_bytes: u64,
    page_bytes: u64,
    eviction: Eviction,
    /// A moving average over lookups.
    chunk_bytes: f64,
    sample: Option<Sample>,
}

struct Sample {
    /// The chunk size that it was laid out for.
    chunk_bytes: u64,
    fraction: f64,
    /// Each with its misses.
    stores: Vec<(Simulator, f64)>,
    /// All chunks, sampled or not.
    asked: f64,
}

impl Curve {
    pub(crate) fn new(size_bytes: u64, page_bytes: u64, eviction: Eviction) -> Self {
        Self { size_bytes, page_bytes, eviction, chunk_bytes: 0.0, sample: None }
    }

    /// Takes one lookup, whose chunks have about `chunk_bytes` each, and whether the real pool may decline its put.
    pub(crate) fn observe(&mut self, keys: &[Key], chunk_bytes: u64, may_decline: bool) {
        let chunk_bytes = chunk_bytes.max(1).next_multiple_of(self.page_bytes);
        let weight = if self.sample.is_some() { 1.0 / 256.0 } else { 1.0 };
        self.chunk_bytes += weight * (chunk_bytes as f64 - self.chunk_bytes);
        // Chunks of quite another size would make the stores too coarse or too large, so the curve starts over.
        self.sample.take_if(|sample| !(0.25..4.0).contains(&(self.chunk_bytes / sample.chunk_bytes as f64)));
        let sample = self
            .sample
            .get_or_insert_with(|| Sample::new(self.size_bytes, self.chunk_bytes as u64, self.eviction));
        sample.observe(keys, chunk_bytes, may_decline);
    }

    /// Pool sizes in bytes, and their hit rates. There is none before the first lookup.
    pub(crate) fn points(&self) -> Vec<(u64, f64)> {
        let Some(sample) = self.sample.as_ref().filter(|sample| sample.asked > 0.0) else {
            return Vec::new();
        };
        // Misses are estimated rather than hits: a few keys, such as a system prompt's, make much of the hits, and
        // whether the sample has them is luck.
        let hit_rate = |misses: f64| (1.0 - misses / sample.fraction / sample.asked).max(0.0);
        let sizes = SCALES.iter().map(|scale| (scale * self.size_bytes as f64) as u64);
        sizes.zip(sample.stores.iter().map(|&(_, misses)| hit_rate(misses))).collect()
    }
}

impl Sample {
    fn new(size_bytes: u64, chunk_bytes: u64, eviction: Eviction) -> Self {
        let chunks = size_bytes as f64 / chunk_bytes as f64;
        let fraction = (SAMPLE_CHUNKS / chunks).min(1.0);
        let pages = |scale: f64| (scale * chunks * fraction * RESOLUTION as f64).round() as u64;
        let stores = SCALES.iter().map(|&scale| (Simulator::new(pages(scale), eviction), 0.0)).collect();
        Self { chunk_bytes, fraction, stores, asked: 0.0 }
    }

    fn observe(&mut self, keys: &[Key], chunk_bytes: u64, may_decline: bool) {
        let sampled: Vec<Key> =
            keys.iter().copied().filter(|key| self.fraction == 1.0 || place(key) < self.fraction).collect();
        let pages =
            (RESOLUTION as f64 * chunk_bytes as f64 / self.chunk_bytes as f64).round().max(1.0) as u64;
        self.asked += keys.len() as f64;
        let fade = if self.asked * self.fraction > HALF_LIFE { 0.5 } else { 1.0 };
        self.asked *= fade;
        for (store, misses) in &mut self.stores {
            let hits = if sampled.is_empty() { 0 } else { store.request(&sampled, pages, may_decline) };
            *misses = fade * (*misses + (sampled.len() - hits) as f64);
        }
    }
}

/// From 0 to 1. A client's keys need not look random.
fn place(key: &Key) -> f64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish() as f64 / u64::MAX as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Documents of 8 chunks under one prompt, some far more popular than others.
    fn request(rng: &mut fastrand::Rng) -> Vec<Key> {
        let document = (30_000.0 * rng.f64().powi(3)) as u64;
        let key = |number: u64| Key(std::array::from_fn(|byte| number.to_le_bytes()[byte % 8]));
        std::iter::once(0).chain((1..=8).map(|chunk| 8 * document + chunk)).map(key).collect()
    }

    #[test]
    fn a_sample_is_close_to_a_store_that_sees_everything() {
        const CHUNK: u64 = 1 << 20;
        const POOL: u64 = 40_000;
        let (mut rng, mut curve) =
            (fastrand::Rng::with_seed(1), Curve::new(POOL * CHUNK, 4096, Eviction::Lru));
        let mut whole = SCALES.map(|scale| (Simulator::new((scale * POOL as f64) as u64, Eviction::Lru), 0));
        for _ in 0..30_000 {
            let keys = request(&mut rng);
            curve.observe(&keys, CHUNK, true);
            whole.iter_mut().for_each(|(store, hits)| *hits += store.request(&keys, 1, true));
        }
        let points = curve.points();
        assert!(points[4].1 > points[0].1 + 0.1, "{points:?}");
        for ((size, estimate), (_, hits)) in points.into_iter().zip(whole) {
            let truth = hits as f64 / (9.0 * 30_000.0);
            assert!((estimate - truth).abs() < 0.02, "{size}: {estimate} for {truth}");
        }
    }
}
