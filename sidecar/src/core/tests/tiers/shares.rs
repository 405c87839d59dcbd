//! Who gives way for what comes from a tier.

use std::collections::BTreeMap;

use super::scenarios::{GIGABIT, warming};
use super::world::Terms::Deadline;
use super::world::{PAGE, World};
use crate::core::Query;
use crate::core::tests::fixture::chain;
use crate::core::tests::tier::Tier;

/// It is only read, so no write holds a page.
fn tier_of_others(bandwidth: u64) -> Tier {
    let mut tier = Tier::like_valkey(5, bandwidth);
    tier.traits.is_read_only = true;
    tier
}

#[test]
fn the_owner_of_a_fetched_chunk_makes_its_room_though_the_asker_names_no_tenant() {
    let keys = chain(1, 240);
    for quota in [None, Some(136 * PAGE)] {
        for keys_at_once in [240, 1] {
            let quotas = BTreeMap::from_iter(quota.map(|bytes| ("a".to_owned(), bytes)));
            let tier = tier_of_others(GIGABIT).with_tenant("a", &keys, PAGE);
            let mut world = World::with(0, 256, vec![tier], |config| config.quotas = quotas);
            world.put_for("quiet", &chain(0, 120), PAGE, None);
            let mut hits = 0;
            for keys in keys.chunks(keys_at_once) {
                let found = world.look_up(keys, Deadline(5000)).hits;
                world.view(&keys[..found]);
                hits += found;
            }
            assert_eq!((world.leading(&chain(0, 120)), hits), (120, 136));
        }
    }
}

#[test]
fn a_tenant_at_its_quota_neither_ends_warming_nor_loses_a_chunk_to_it() {
    let (of_others, of_a, fresh) = (chain(1, 600), chain(2, 20), chain(4, 10));
    let tier = tier_of_others(GIGABIT).with(&of_others, PAGE).with_tenant("a", &of_a, PAGE);
    let world = World::with(0, 2000, vec![tier], |config| {
        config.quotas = BTreeMap::from([("a".to_owned(), 10 * PAGE)])
    });
    let mut world = warming(world, &[of_others, of_a]);
    world.put_for("a", &chain(3, 10), PAGE, None);
    world.put_for("a", &fresh, PAGE, None);
    world.settle();
    assert_eq!((world.warming(), world.leading(&fresh)), ((600, 0), 10));
}

#[test]
fn fetches_that_nobody_awaits_give_way_to_puts() {
    let chains: Vec<_> = (0..12).map(|name| chain(name, 64)).collect();
    let mut world = World::new(0, 192, vec![tier_of_others(GIGABIT / 10).with(&chains.concat(), PAGE)]);
    for keys in chains {
        world.ask(Query::of_chain(keys), Deadline(100));
    }
    for name in 100..140 {
        world.pass(250);
        assert_eq!(world.put(&chain(name, 64), PAGE, None), 64, "after {} ms", world.clock);
    }
    world.settle();
}

#[test]
fn a_fetch_that_nobody_awaits_keeps_the_head_of_a_chain_that_is_longer_than_the_pool() {
    let keys = chain(1, 100);
    let mut world = World::new(0, 60, vec![tier_of_others(GIGABIT).with(&keys, PAGE)]);
    assert_eq!(world.look_up(&keys, Deadline(1)).hits, 0);
    world.settle();
    assert_eq!(world.leading(&keys), 60);
}
