//! Known faults, which the world can act out between the machine and its tiers, to show that the scenarios notice them.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// Each read takes a round trip more.
    HeadersComeFirst,
    /// The machine is told that no tier reports progress, so it takes no flight for stalled.
    NothingIsSentAgain,
    /// A lookup reaches the machine only once those before it have been answered.
    SuffixWaitsForSharedFetch,
    /// The machine hears of a removal only once the flights in the air have ended.
    RemovalMissesFlights,
    EachWriteTouchesItsChain,
    /// Throttling is reported as a failure.
    ThrottlingCostsAttempts,
}

thread_local! {
    pub static PLANTED: Cell<Option<Flaw>> = const { Cell::new(None) };
}

impl Flaw {
    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }
}
