//! Who gives way for what comes from a tier.

use std::collections::BTreeMap;

use super::scenarios::{GIGABIT, successor};
use super::tier::Tier;
use super::world::Terms::Deadline;
use super::world::{PAGE, World};
use crate::store::Query;
use crate::store::tests::fixture::chain;

/// It is only read, so the chunks that a test puts into the pool need no bytes.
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
            let mut world = World::new(0, 256, vec![tier_of_others(GIGABIT).with_tenant("a", &keys, PAGE)]);
            let quotas = BTreeMap::from_iter(quota.map(|bytes| ("a".to_owned(), bytes)));
            world.pool.store.set_quotas(&quotas);
            world.pool.put_for("quiet", &chain(0, 120), PAGE);
            let mut hits = 0;
            for keys in keys.chunks(keys_at_once) {
                let found = world.look_up(keys, Deadline(5000)).hits;
                keys[..found].iter().for_each(|&key| world.pool.view(key));
                hits += found;
            }
            assert_eq!((world.pool.hits(&chain(0, 120)), hits), (120, 136));
        }
    }
}

#[test]
fn a_tenant_at_its_quota_neither_ends_warming_nor_loses_a_chunk_to_it() {
    let (of_others, of_a, fresh) = (chain(1, 600), chain(2, 20), chain(4, 10));
    let tier = tier_of_others(GIGABIT).with(&of_others, PAGE).with_tenant("a", &of_a, PAGE);
    let mut world = successor(0, 2000, &[of_others, of_a], tier);
    world.pool.store.set_quotas(&BTreeMap::from([("a".to_owned(), 10 * PAGE)]));
    world.pool.put_for("a", &chain(3, 10), PAGE);
    world.pool.put_for("a", &fresh, PAGE);
    world.settle();
    assert_eq!((world.tiering.warming(), world.pool.hits(&fresh)), ((600, 0), 10));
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
        assert_eq!(world.pool.put(&chain(name, 64), PAGE, None), 64, "after {} ms", world.clock);
    }
    world.settle();
}

#[test]
fn a_fetch_that_nobody_awaits_keeps_the_head_of_a_chain_that_is_longer_than_the_pool() {
    let keys = chain(1, 100);
    let mut world = World::new(0, 60, vec![tier_of_others(GIGABIT).with(&keys, PAGE)]);
    assert_eq!(world.look_up(&keys, Deadline(1)).hits, 0);
    world.settle();
    assert_eq!(world.pool.hits(&keys), 60);
}
