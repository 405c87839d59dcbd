//! Real clients and a store that can die between any two of its writes, in a seeded random order.
//!
//! Clients pause and die, and their requests and replies are lost or come late. The model is what they were told:
//! the chunks that were acknowledged, and the hits that were pinned.

mod process;
mod program;
mod wire;
mod world;

use self::world::World;

/// Pages for all the chunks and all that clients can hold, and pages for a third of the chunks.
const ROOMY: u64 = 1000;
const TIGHT: u64 = 24;

/// A safety rule taken away, in the way that a tempting shortcut would.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    TimerEndsHolds,
    NoDeclaration,
    SilenceIsDeath,
    DeathFreesNothing,
    HoldsAreNotRecorded,
    NoGenerationCheck,
    NoViewForZeroCopy,
    WindowIsTakenForState,
}

#[derive(Clone, Debug, PartialEq)]
enum Violation {
    WrongBytes,
    Leak,
    Lost,
    /// A match was granted without a state or a part of a window.
    PartialHit,
    Books(String),
}

type Outcome = Result<(), Violation>;

fn require(holds: bool, otherwise: Violation) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise) }
}

#[test]
fn no_interleaving_gives_wrong_bytes_a_lost_chunk_or_a_leak() {
    let seeds = std::env::var("KVSIDECAR_DEV_SEEDS").map_or(90, |seeds| seeds.parse().unwrap());
    let mut right_reads = 0;
    let mut grouped_hits = 0;
    let mut restarts = 0;
    for seed in 0..seeds {
        let mut world = World::new(seed, if seed % 3 == 0 { ROOMY } else { TIGHT }, None);
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        right_reads += world.right_reads();
        grouped_hits += world.grouped_hits();
        restarts += world.restarts;
    }
    assert!(right_reads > 10 * seeds && restarts > 2 * seeds, "{right_reads} reads, {restarts} restarts");
    assert!(grouped_hits > seeds, "{grouped_hits} hits with groups");
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    let run = || {
        let mut world = World::new(1, TIGHT, None);
        (world.run(), world.right_reads(), world.restarts)
    };
    assert_eq!(run(), run());
}

fn assert_caught(flaw: Flaw, as_violation: Violation) {
    let expected = Err(as_violation);
    assert!(
        (0..100).any(|seed| World::new(seed, TIGHT, Some(flaw)).run() == expected),
        "{flaw:?} went unnoticed"
    );
}

#[test]
fn it_catches_a_timer_that_takes_pages_back() {
    assert_caught(Flaw::TimerEndsHolds, Violation::WrongBytes);
}

#[test]
fn it_catches_holds_that_are_never_declared() {
    assert_caught(Flaw::NoDeclaration, Violation::Leak);
}

#[test]
fn it_catches_a_paused_client_being_taken_for_dead() {
    assert_caught(Flaw::SilenceIsDeath, Violation::WrongBytes);
}

#[test]
fn it_catches_a_death_that_frees_nothing() {
    assert_caught(Flaw::DeathFreesNothing, Violation::Leak);
}

#[test]
fn it_catches_holds_that_a_restart_forgets() {
    assert_caught(Flaw::HoldsAreNotRecorded, Violation::WrongBytes);
}

#[test]
fn it_catches_a_read_that_skips_its_check() {
    assert_caught(Flaw::NoGenerationCheck, Violation::WrongBytes);
}

#[test]
fn it_catches_bytes_that_are_used_without_a_view() {
    assert_caught(Flaw::NoViewForZeroCopy, Violation::WrongBytes);
}

#[test]
fn it_catches_a_hit_that_lacks_a_part_of_its_window() {
    assert_caught(Flaw::WindowIsTakenForState, Violation::PartialHit);
}
