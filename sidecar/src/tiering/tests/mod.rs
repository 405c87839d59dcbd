//! The tiering and a real store, with simulated tiers and time. Each seed gives one history.

mod random;
mod scenarios;
mod shares;
mod tier;
mod world;

use std::panic::catch_unwind;

use super::flaws::{Flaw, PLANTED};

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("KVSIDECAR_DEV_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

#[test]
fn each_scenario_ends_as_it_should() {
    seeds(4).for_each(scenarios::run_all);
}

#[test]
fn tiers_that_are_slow_or_stall_or_lie_or_die_never_cause_a_wrong_byte_a_late_answer_or_a_leak() {
    seeds(150).for_each(random::run);
}

#[test]
fn each_fault_that_is_put_back_is_noticed() {
    for flaw in [
        Flaw::HeadersComeFirst,
        Flaw::NothingIsSentAgain,
        Flaw::SuffixWaitsForSharedFetch,
        Flaw::RemovalMissesFlights,
        Flaw::EachWriteTouchesItsChain,
        Flaw::ThrottlingCostsAttempts,
    ] {
        PLANTED.set(Some(flaw));
        assert!(catch_unwind(|| scenarios::run_all(0)).is_err(), "{flaw:?} went unnoticed");
    }
}
