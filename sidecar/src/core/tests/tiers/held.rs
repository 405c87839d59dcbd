//! Lookups by an asker that holds the first chunks itself.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{Group, Match, MatchChain};

use super::scenarios::GIGABIT;
use super::world::Terms::{Deadline, Recompute};
use super::world::{Outcome, PAGE, Terms, World};
use crate::core::Query;
use crate::core::tests::fixture::chain;
use crate::core::tests::tier::{Behaviour, Tier};

fn beside_a_tier(stored: &[Key]) -> World {
    World::new(1, 100, vec![Tier::like_valkey(30, GIGABIT).with(stored, PAGE)])
}

fn ask(world: &mut World, keys: &[Key], held: usize, terms: Terms) -> Outcome {
    let lookup = world.ask(Query { held, ..Query::of_chain(keys.to_vec()) }, terms);
    world.outcome(lookup)
}

fn read_chunks(world: &mut World) -> u64 {
    world.settle();
    world.statistics().tiers[0].read_chunks
}

#[test]
fn only_what_the_asker_lacks_is_fetched_and_counted() {
    let keys = chain(1, 48);
    let mut world = beside_a_tier(&keys);
    assert_eq!(ask(&mut world, &keys, 40, Deadline(1000)).stored, (48, 48));
    assert_eq!(read_chunks(&mut world), 8);
    assert_eq!((world.statistics().asked_chunks, world.statistics().hit_chunks), (8, 8));
}

#[test]
fn a_tier_that_has_the_last_held_chunk_is_asked_for_no_other() {
    let keys = chain(1, 48);
    let mut world = beside_a_tier(&keys);
    let before = world.tiers[0].named_keys;
    assert_eq!(ask(&mut world, &keys, 48, Deadline(1000)).stored, (48, 48));
    assert_eq!((read_chunks(&mut world), world.tiers[0].named_keys - before), (0, 1));
}

#[test]
fn the_answer_says_where_the_held_chunks_stop_being_stored() {
    let keys = chain(1, 48);
    for stored in [0, 1, 16, 47] {
        let mut world = beside_a_tier(&keys[..stored]);
        assert_eq!(ask(&mut world, &keys, 48, Deadline(1000)).stored, (stored as u64, stored as u64));
        assert_eq!(read_chunks(&mut world), 0);
    }
}

#[test]
fn a_hit_goes_on_after_a_gap_in_what_is_held() {
    let keys = chain(1, 12);
    let mut world = World::new(1, 100, Vec::new());
    world.put(&keys[..3], PAGE, None);
    world.put(&keys[8..], PAGE, Some(keys[7]));
    assert_eq!(ask(&mut world, &keys, 8, Deadline(1000)).stored, (12, 3));
    assert_eq!(ask(&mut world, &keys, 7, Deadline(1000)).stored, (3, 3));
}

#[test]
fn a_held_prefix_counts_as_stored_only_up_to_its_last_state() {
    let (keys, states) = (chain(1, 12), chain(2, 12));
    let mut world = beside_a_tier(&[&keys[..], &states[4..5]].concat());
    let groups = vec![Group { keys: states, last: Some(1), period: None }];
    let lookup = world.ask(Query { groups, held: 12, ..Query::of_chain(keys) }, Deadline(1000));
    assert_eq!(world.outcome(lookup).stored, (5, 12));
    assert_eq!(read_chunks(&mut world), 0);
}

#[test]
fn a_far_tier_is_taken_to_have_the_held_chunks_and_one_that_is_down_is_not() {
    let keys = chain(1, 48);
    let mut world = beside_a_tier(&[]);
    world.look_up(&chain(2, 1), Deadline(1000));
    let outcome = ask(&mut world, &keys, 48, Recompute(5));
    assert_eq!((outcome.stored, outcome.waited), ((48, 48), 0));
    world.set_behaviour(0, Behaviour::Dead);
    assert_eq!(ask(&mut world, &keys, 48, Recompute(5)).stored, (0, 0));
}

#[test]
fn a_peek_at_held_chunks_says_what_the_pool_has() {
    let keys = chain(1, 48);
    let mut world = beside_a_tier(&keys);
    world.look_up(&keys[..5], Deadline(1000));
    world.settle();
    let before = world.tiers[0].named_keys;
    let peek = Match {
        client: None,
        chains: vec![MatchChain { keys, groups: Vec::new(), held: 48 }],
        relay: Vec::new(),
        pin: None,
        wait_ms: None,
        recompute_seconds: None,
        peek: true,
        tenant: String::new(),
    };
    assert_eq!(world.call(0, &peek).chains[0].leading, 5);
    assert_eq!(world.tiers[0].named_keys, before);
}
