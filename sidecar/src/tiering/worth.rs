//! Whether loading the rest of a fetch from a tier is quicker than computing it.

use super::TierState;
use super::fetch::Fetch;
use super::wants::Wants;
use crate::store::TierSet;

/// What is left of a fetch.
pub struct Load {
    chunks: usize,
    pub bytes: u64,
    /// Other fetches' bytes that will come first.
    queued: u64,
    has_flights: bool,
    is_confirmed: bool,
}

impl Load {
    /// `ahead` is the bytes that are left of the fetches that go before this one.
    pub fn of(fetch: &Fetch, wants: &Wants, ahead: u64) -> Self {
        let sizes: Vec<u64> = fetch.shapes.iter().map(|shape| shape.iter().flatten().sum()).collect();
        let next = fetch.left().first().and_then(|(key, _)| wants.get(key));
        Self {
            chunks: fetch.left().len(),
            bytes: fetch.left().iter().map(|&(_, role)| sizes[role]).sum(),
            // Those with the same prefix are fetching these very bytes.
            queued: if next.is_some_and(|want| want.users > 1) { 0 } else { ahead },
            has_flights: next.is_some_and(|want| want.flying.is_some()),
            is_confirmed: fetch.source.is_some() || next.is_some_and(|want| !want.has.is_empty()),
        }
    }

    /// Before a search has said which keys there are, only its own round trips are sure.
    pub fn of_search() -> Self {
        Self { chunks: 2, bytes: 0, queued: 0, has_flights: false, is_confirmed: false }
    }

    /// The tiers that can deliver it in less than `computing` seconds. What is not measured yet counts as free.
    pub fn quicker_tiers(&self, states: &[TierState], computing: f64) -> TierSet {
        (0..states.len()).filter(|&tier| self.seconds(&states[tier]) < computing).collect()
    }

    fn seconds(&self, TierState { traits, link, .. }: &TierState) -> f64 {
        let is_opened_first =
            !self.is_confirmed && (self.chunks > traits.chunks || self.bytes > traits.bytes);
        let rounds =
            self.chunks.div_ceil(traits.chunks * traits.most_parallel) + usize::from(is_opened_first);
        // A round trip that has begun is partly over.
        let trips = rounds.saturating_sub(self.has_flights.into()) as f64;
        let queued = if self.has_flights { self.queued } else { self.queued.max(link.bytes_in_air) };
        let flow = link.bandwidth().map_or(0.0, |bandwidth| (queued + self.bytes) as f64 / bandwidth);
        trips * link.latency().unwrap_or_default().as_secs_f64() + flow
    }
}
