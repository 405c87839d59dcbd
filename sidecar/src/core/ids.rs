//! The numbers by which the core's parts name each other's things.

use kvsidecar_protocol::limits;

slotmap::new_key_type! {
    /// It goes stale when its chunk is removed, even if the key is stored again.
    pub(crate) struct ChunkId;
    pub(crate) struct PartId;
    /// A lookup that waits for the tiers.
    pub(crate) struct LookupId;
}

/// It is used again once its tenant has no scope left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TenantId(pub usize);

/// Tiers, by their places in the configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct TierSet(pub u64);

impl TierSet {
    pub(crate) fn insert(&mut self, tier: usize) {
        self.0 |= 1 << tier;
    }

    pub(crate) fn remove(&mut self, tier: usize) {
        self.0 &= !(1 << tier);
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        (0..limits::TIERS).filter(move |&tier| self.has(tier))
    }

    pub(crate) fn has(self, tier: usize) -> bool {
        self.0 >> tier & 1 != 0
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<usize> for TierSet {
    fn from_iter<I: IntoIterator<Item = usize>>(tiers: I) -> Self {
        Self(tiers.into_iter().fold(0, |set, tier| set | 1 << tier))
    }
}
