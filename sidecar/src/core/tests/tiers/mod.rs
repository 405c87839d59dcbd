//! One core, with simulated tiers and time. Each seed gives one history.

mod held;
mod random;
mod scenarios;
mod shares;
mod world;

use super::seeds;

#[test]
fn each_scenario_ends_as_it_should() {
    seeds(4).for_each(scenarios::run_all);
}

#[test]
fn tiers_that_are_slow_or_stall_or_lie_or_die_never_cause_a_wrong_byte_a_late_answer_or_a_leak() {
    seeds(100).for_each(random::run);
}
