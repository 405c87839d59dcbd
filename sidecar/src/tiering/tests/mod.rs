//! The tiering and a real store, with simulated tiers and time. Each seed gives one history.

mod flaws;
mod random;
mod scenarios;
mod shares;
mod tier;
mod world;

use std::panic::catch_unwind;

use self::flaws::{Flaw, PLANTED};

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
    let cases: [(Flaw, fn(u64)); 6] = [
        (Flaw::HeadersComeFirst, scenarios::a_long_chain_arrives_at_the_speed_of_the_link),
        (Flaw::NothingIsSentAgain, scenarios::a_silent_flight_is_sent_again),
        (Flaw::SuffixWaitsForSharedFetch, scenarios::lookups_share_a_prefix_and_each_gets_its_suffix),
        (Flaw::RemovalMissesFlights, scenarios::what_is_removed_on_its_way_stays_removed),
        (Flaw::EachWriteTouchesItsChain, scenarios::a_long_chain_costs_as_much_to_write_as_short_ones),
        (Flaw::ThrottlingCostsAttempts, scenarios::throttling_loses_nothing),
    ];
    for (flaw, scenario) in cases {
        PLANTED.set(Some(flaw));
        assert!(catch_unwind(|| scenario(0)).is_err(), "{flaw:?} went unnoticed");
    }
}
