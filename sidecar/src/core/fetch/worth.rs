//! Whether loading the rest of a job from a tier is quicker than computing it.

use super::missing::MissingKeys;
use super::route::Route;
use crate::core::ids::TierSet;
use crate::core::tiers::Tier;

/// What is left of a job.
pub(crate) struct Load {
    chunks: usize,
    pub bytes: u64,
    /// Other jobs' bytes that will come first.
    queued: u64,
    has_tasks: bool,
    is_confirmed: bool,
}

impl Load {
    /// `ahead` is the bytes that are left of the jobs that go before this one.
    pub(crate) fn of(route: &Route, keys: &MissingKeys, ahead: u64) -> Self {
        let bytes_of = |role: usize| route.sizes()[role].iter().flatten().sum::<u64>();
        let next = route.left().first().and_then(|(key, _)| keys.get(key));
        Self {
            chunks: route.left().len(),
            bytes: route.left().iter().map(|&(_, role)| bytes_of(role)).sum(),
            // Those with the same prefix are fetching these very bytes.
            queued: if next.is_some_and(|next| next.is_shared()) { 0 } else { ahead },
            has_tasks: next.is_some_and(|next| next.reading().is_some()),
            is_confirmed: route.has_source() || next.is_some_and(|next| !next.offered_by().is_empty()),
        }
    }

    /// Before a search has said which keys there are, only its own round trips are sure.
    pub(crate) fn of_search() -> Self {
        Self { chunks: 2, bytes: 0, queued: 0, has_tasks: false, is_confirmed: false }
    }

    /// The tiers that can deliver it in less than `computing` seconds. What is not measured yet counts as free.
    pub(crate) fn quicker_tiers(&self, tiers: &[Tier], computing: f64) -> TierSet {
        (0..tiers.len()).filter(|&tier| self.seconds(&tiers[tier]) < computing).collect()
    }

    fn seconds(&self, Tier { traits, link, .. }: &Tier) -> f64 {
        let is_opened_first =
            !self.is_confirmed && (self.chunks > traits.chunks || self.bytes > traits.bytes);
        let rounds =
            self.chunks.div_ceil(traits.chunks * traits.most_parallel) + usize::from(is_opened_first);
        // A round trip that has begun is partly over.
        let trips = rounds.saturating_sub(self.has_tasks.into()) as f64;
        let queued = if self.has_tasks { self.queued } else { self.queued.max(link.bytes_in_flight) };
        let flow = link.bandwidth().map_or(0.0, |bandwidth| (queued + self.bytes) as f64 / bandwidth);
        trips * link.latency().unwrap_or_default().as_secs_f64() + flow
    }
}
