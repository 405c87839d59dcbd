//! Several real cores with real clients on one shared tier, in a seeded random order.
//!
//! Sidecars die between any two of their stores, pause, and are replaced. Their clocks are wrong by days and their
//! uploads slow. Clients pause and die, and their requests and replies are lost or come late. The tier goes down,
//! loses its data and gains shards. `scripts/put-back` shows that known faults do not get past it.

mod checks;
mod chunks;
mod erasures;
mod process;
mod program;
mod wire;
mod world;

pub(super) use process::description;

use self::world::{Tally, World};
use super::seeds;

#[test]
fn no_history_gives_wrong_bytes_a_leak_an_unfair_share_or_an_erased_chunk() {
    let mut tally = Tally::default();
    for seed in seeds(200) {
        println!("seed {seed}");
        tally += World::new(seed).run();
    }
    let Tally { seeds, reads, grouped_hits, fetched, restarts, erasures, .. } = tally;
    println!("{tally:?}");
    // A single seed may do little, but many must not.
    assert!(
        seeds < 100
            || [reads / 10, grouped_hits, fetched / 10, restarts / 2, erasures].iter().all(|&it| it > seeds)
    );
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    assert_eq!(World::new(1).run(), World::new(1).run());
}
