//! Why a lookup's run of hits has ended.

/// When the tiers give different reasons, the greatest is reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Miss {
    #[default]
    NeverSeen,
    Evicted,
    TierDown,
    /// Computing it is quicker.
    Declined,
    Expired,
    Cleared,
    TierCorrupt,
    NoRoom,
    TierSlow,
    RankMissing,
    StateMissing,
    Stopped,
}

impl Miss {
    /// In the order of the variants.
    pub(crate) const NAMES: [&str; 12] = [
        "never_seen",
        "evicted",
        "tier_down",
        "declined",
        "expired",
        "cleared",
        "tier_corrupt",
        "no_room",
        "tier_slow",
        "rank_missing",
        "state_missing",
        "stopped",
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}
