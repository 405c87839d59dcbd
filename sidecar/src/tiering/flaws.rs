//! Faults that the simulation puts back, one at a time, to show that it would notice them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    HeadersComeFirst,
    NothingIsSentAgain,
    SuffixWaitsForSharedFetch,
    RemovalMissesFlights,
    EachWriteTouchesItsChain,
    ThrottlingCostsAttempts,
}

#[cfg(test)]
thread_local! {
    pub static PLANTED: std::cell::Cell<Option<Flaw>> = const { std::cell::Cell::new(None) };
}

impl Flaw {
    #[cfg(test)]
    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }

    #[cfg(not(test))]
    pub fn is_planted(self) -> bool {
        false
    }
}
