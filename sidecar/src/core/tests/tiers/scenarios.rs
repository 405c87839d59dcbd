//! Histories whose right ends are known. Times are simulated milliseconds.

use kvsidecar_protocol::Key;

use super::world::Terms::{Deadline, Recompute};
use super::world::{PAGE, World};
use crate::config::Eviction;
use crate::core::Query;
use crate::core::tests::fixture::chain;
use crate::core::tests::tier::{Behaviour, Tier};
use crate::core::{Input, ListDraft, Miss, Work};

/// A gigabit a second.
pub(crate) const GIGABIT: u64 = 125_000;

pub(crate) fn run_all(seed: u64) {
    a_long_chain_arrives_at_the_speed_of_the_link(seed);
    a_silent_task_is_sent_again(seed);
    lookups_share_a_prefix_and_each_gets_its_suffix(seed);
    what_is_removed_on_its_way_stays_removed(seed);
    a_long_chain_costs_as_much_to_write_as_short_ones(seed);
    throttling_loses_nothing(seed);
    a_miss_asks_all_tiers_at_once(seed);
    further_chains_cost_no_round_trip(seed);
    what_one_chain_has_found_stays_while_another_is_fetched(seed);
    a_tier_is_waited_for_while_that_beats_computing(seed);
    a_declined_tier_is_used_again_once_it_is_fast(seed);
    a_tier_that_is_outrun_loses_the_tails_of_the_least_used_chains(seed);
    a_new_pool_takes_the_chains_that_were_used_last_and_evicts_nothing(seed);
    warming_gives_way_to_a_lookup(seed);
    warming_outlasts_the_tiers_outages(seed);
    a_clear_reaches_a_disk_that_was_down(seed);
    writes_go_on_while_a_disk_is_cleared(seed);
    what_a_failed_read_has_written_is_overwritten(seed);
}

fn a_long_chain_arrives_at_the_speed_of_the_link(seed: u64) {
    let (first, keys) = (chain(0, 1), chain(1, 512));
    for (latency, bandwidth) in [(30, GIGABIT), (100, GIGABIT), (100, 10 * GIGABIT)] {
        for (tier, trips) in
            [(Tier::like_valkey(latency, bandwidth), 3), (Tier::like_s3(latency, bandwidth), 5)]
        {
            let mut world = World::new(seed, 600, vec![tier.with(&first, PAGE).with(&keys, PAGE)]);
            world.look_up(&first, Deadline(1000));
            let outcome = world.look_up(&keys, Recompute(60_000));
            assert_eq!(outcome.hits, 512);
            assert!(
                outcome.waited <= trips * latency + 512 * PAGE * 5 / 4 / bandwidth,
                "{latency}: {outcome:?}"
            );
            world.settle();
        }
    }
}

fn a_silent_task_is_sent_again(seed: u64) {
    let keys = chain(1, 64);
    let mut world = World::new(seed, 100, vec![Tier::like_valkey(30, GIGABIT).with(&keys, PAGE)]);
    let lookup = world.ask(Query::of_chain(keys), Deadline(1000));
    world.pass(10 + 20 * (seed % 4));
    world.tiers[0].stall_one();
    assert_eq!(world.outcome(lookup).hits, 64);
    assert_eq!(world.statistics().tiers[0].stalled_requests, 1);
    world.settle();
}

fn lookups_share_a_prefix_and_each_gets_its_suffix(seed: u64) {
    let long = chain(1, 400);
    let short = [&long[..4], &chain(2, 4)].concat();
    let mut world =
        World::new(seed, 500, vec![Tier::like_valkey(100, GIGABIT).with(&long, PAGE).with(&short, PAGE)]);
    let lookups = [long.clone(), short, long].map(|keys| world.ask(Query::of_chain(keys), Deadline(2000)));
    let [first, short, second] = lookups.map(|lookup| world.outcome(lookup));
    assert_eq!((first.hits, second.hits, short.hits), (400, 400, 8));
    assert!(short.waited < first.waited / 2 && first.waited < 1400, "{short:?} {first:?}");
    assert_eq!(world.statistics().tiers[0].read_chunks, 404);
}

fn what_is_removed_on_its_way_stays_removed(seed: u64) {
    let keys = chain(1, 16);
    let mut world =
        World::new(seed, 100, vec![Tier::like_a_disk(), Tier::like_valkey(50, GIGABIT).with(&keys, PAGE)]);
    world.look_up(&keys[..1], Deadline(1000));
    let lookup = world.ask(Query::of_chain(keys.clone()), Deadline(1000));
    while !world.tiers[1].tasks.iter().any(|task| matches!(task.work, Work::Read(_))) {
        world.pass(1);
    }
    world.remove(&keys);
    assert_eq!(world.outcome(lookup).hits, 0);
    world.settle();
    assert!(world.tiers.iter().all(|tier| tier.objects.is_empty()));
}

fn a_long_chain_costs_as_much_to_write_as_short_ones(seed: u64) {
    let [long, short] = [2048, 16].map(|length| {
        let mut world = World::new(seed, 2100, vec![Tier::like_valkey(1, 100 * GIGABIT)]);
        for keys in (0..2048 / length).map(|name| chain(name, length)) {
            for start in (0..keys.len()).step_by(16) {
                world.put(&keys[start..start + 16], PAGE, keys[..start].last().copied());
                world.pass(3);
            }
        }
        world.settle();
        assert_eq!(world.tiers[0].objects.len(), 2048);
        world.tiers[0].named_keys
    });
    assert!(long <= 4 * short, "{long} keys beside {short}");
}

fn throttling_loses_nothing(seed: u64) {
    let (keys, cached) = (chain(1, 200), chain(2, 100));
    let mut world = World::new(seed, 400, vec![Tier::like_s3(20, GIGABIT).with(&cached, PAGE)]);
    world.set_behaviour(0, Behaviour::Throttling(0));
    world.put(&keys, PAGE, None);
    world.pass(5000);
    assert!(world.statistics().tiers[0].throttled_requests < 80, "it was not left in peace");
    world.set_behaviour(0, Behaviour::Throttling(8));
    world.settle();
    assert_eq!((world.tiers[0].objects.len(), world.statistics().tiers[0].dropped_chunks), (300, 0));
    assert_eq!(world.look_up(&cached, Deadline(5000)).hits, 100);
}

fn a_miss_asks_all_tiers_at_once(seed: u64) {
    let tiers =
        vec![Tier::like_valkey(100, GIGABIT), Tier::like_s3(100, GIGABIT), Tier::like_s3(100, GIGABIT)];
    let outcome = World::new(seed, 10, tiers).look_up(&chain(1, 300), Deadline(1000));
    assert!(outcome.waited < 120 && outcome.shortfall.is_none(), "{outcome:?}");
}

fn further_chains_cost_no_round_trip(seed: u64) {
    let (first, stored) = (chain(0, 1), chain(1, 20));
    for make_tier in [Tier::like_valkey, Tier::like_s3] {
        let ask = |names: &[u64]| {
            let tier = make_tier(100, 10 * GIGABIT).with(&first, PAGE).with(&stored, PAGE);
            let mut world = World::new(seed, 200, vec![tier]);
            world.look_up(&first, Deadline(1000));
            let queries = names.iter().map(|&name| Query::of_chain(chain(name, 20))).collect();
            let lookup = world.ask_any(queries, Deadline(1000));
            let outcome = world.outcome(lookup);
            world.settle();
            (outcome.hits, outcome.waited / 100)
        };
        assert_eq!(ask(&[2, 3, 4, 5, 6, 7, 8, 9]), (0, 1));
        assert_eq!(ask(&[2, 3, 4, 5, 6, 7, 8, 1]), (20, ask(&[1]).1));
    }
}

fn what_one_chain_has_found_stays_while_another_is_fetched(seed: u64) {
    let (absent, cached) = (chain(1, 8), chain(2, 8));
    let mut world = World::new(seed, 32, vec![Tier::like_valkey(100, GIGABIT)]);
    world.put(&cached, PAGE, None);
    world.settle();
    let lookup = world.ask_any(vec![Query::of_chain(absent), Query::of_chain(cached)], Deadline(1000));
    (10..200).for_each(|name| _ = world.put(&chain(name, 1), PAGE, None));
    assert_eq!(world.outcome(lookup).hits, 8);
    world.settle();
}

fn a_tier_is_waited_for_while_that_beats_computing(seed: u64) {
    let chains = [1, 2, 3, 4].map(|name| chain(name, 200));
    let mut world =
        World::new(seed, 900, vec![Tier::like_valkey(100, GIGABIT / 10).with(&chains.concat(), PAGE)]);
    // Each chain takes 4.2 s.
    assert_eq!(world.look_up(&chains[0], Recompute(6000)).hits, 200);
    for (keys, computing) in [(&chains[1][..], 3000), (&chains[2][..1], 80)] {
        let outcome = world.look_up(keys, Recompute(computing));
        assert_eq!((outcome.waited, outcome.shortfall), (0, Some(Miss::Declined)));
    }
    world.ask(Query::of_chain(chains[1][..150].to_vec()), Recompute(60_000));
    world.pass(500);
    assert_eq!(world.look_up(&chains[3], Recompute(6000)).waited, 0, "it would have to queue");
    world.settle();
}

fn a_declined_tier_is_used_again_once_it_is_fast(seed: u64) {
    let chains: Vec<_> = (0..40).map(|name| chain(name, 32)).collect();
    let mut world =
        World::new(seed, 200, vec![Tier::like_valkey(5, GIGABIT / 20).with(&chains.concat(), PAGE)]);
    world.look_up(&chains[0], Deadline(5000));
    assert_eq!(world.look_up(&chains[1], Recompute(300)).shortfall, Some(Miss::Declined));
    world.tiers[0].bandwidth = 10 * GIGABIT;
    let is_whole = |keys: &Vec<_>| {
        world.pass(3000);
        world.look_up(keys, Recompute(300)).hits == 32
    };
    assert!(chains[2..].iter().any(is_whole));
}

fn a_tier_that_is_outrun_loses_the_tails_of_the_least_used_chains(seed: u64) {
    let chains: Vec<_> = (0..12).map(|name| chain(name, 64)).collect();
    let mut world = World::new(seed, 256, vec![Tier::like_valkey(5, GIGABIT / 4)]);
    for (number, keys) in chains.iter().enumerate() {
        world.put(keys, PAGE, None);
        if number == 3 {
            world.look_up(keys, Deadline(0));
        }
        world.pass(200);
    }
    world.settle();
    let tier = &world.tiers[0].objects;
    let leading = |keys: &Vec<_>| keys.iter().take_while(|key| tier.contains_key(*key)).count();
    let written: Vec<usize> = chains.iter().map(leading).collect();
    assert_eq!(written.iter().sum::<usize>(), tier.len(), "a chain has a gap");
    assert!(written[3] == 64 && written[2].min(written[4]) < 64, "{written:?}");
}

/// Each round has a chain of 4 chunks that comes back after 40 rounds, and one of 12 that never does.
#[test]
fn a_budget_is_kept_and_is_spent_on_the_chains_that_come_back() {
    const ROUND_MS: u64 = 5;
    let mut tier = Tier::like_valkey(0, 100 * GIGABIT);
    let rate = 6 * PAGE * 1000 / ROUND_MS;
    tier.traits.write_rate = Some(rate);
    let mut world = World::new(0, 128, vec![tier]);
    let mut hits = 0;
    for round in 0..600_u64 {
        let returning = round.checked_sub(40).map(|earlier| chain(1 + earlier, 4));
        for keys in [chain(1000 + round, 12), chain(1 + round, 4)].into_iter().chain(returning) {
            let found = world.look_up(&keys, Deadline(1000)).hits;
            hits += if round >= 400 { found } else { 0 };
            world.put(&keys, PAGE, None);
        }
        world.pass(ROUND_MS);
    }
    let counts = &world.statistics().tiers[0];
    assert!(counts.stored_bytes <= rate * world.clock / 1000 + PAGE && counts.dropped_chunks > 0);
    // Spent in order of arrival, it would keep 6 in 16.
    assert!(hits >= 200 * 4 * 3 / 4, "{hits} hits");
}

/// Has a new pool warm itself from one that has put these chains in order.
pub(crate) fn warming(mut new: World, chains: &[Vec<Key>]) -> World {
    let mut old = World::with(0, 2000, Vec::new(), |config| config.eviction = Eviction::Lru);
    chains.iter().for_each(|keys| _ = old.put(keys, PAGE, None));
    let store = old.nodes[0].core.store_mut();
    let mut draft = ListDraft::begin(store);
    while !draft.extend(store) {}
    new.input(0, Input::List(0, draft.finish()));
    new.input(0, Input::Tick);
    new
}

fn a_new_pool_takes_the_chains_that_were_used_last_and_evicts_nothing(seed: u64) {
    let chains: Vec<_> = (0..6).map(|name| chain(name, 50)).collect();
    let in_tier = [&chains[..4], &chains[5..]].concat().concat();
    let mut world =
        warming(World::new(seed, 120, vec![Tier::like_valkey(30, GIGABIT).with(&in_tier, PAGE)]), &chains);
    world.settle();
    let leading = |world: &World| -> Vec<usize> { chains.iter().map(|keys| world.leading(keys)).collect() };
    assert_eq!(leading(&world), [0, 0, 20, 50, 0, 50]);
    assert_eq!((world.warming(), world.statistics().evictions), ((120, 0), 0));
    world.put(&chain(9, 30), PAGE, None);
    assert_eq!(leading(&world), [0, 0, 0, 40, 0, 50], "what was oldest there goes first here");
    world.settle();
}

fn warming_gives_way_to_a_lookup(seed: u64) {
    let listed = chain(1, 1000);
    let asked = chain(2, 100);
    let tier = Tier::like_valkey(10, GIGABIT).with(&listed, PAGE).with(&asked, PAGE);
    let mut world = warming(World::new(seed, 2000, vec![tier]), &[listed]);
    world.pass(300);
    let outcome = world.look_up(&asked, Deadline(5000));
    // By itself it takes 210 ms, and what is in the air takes 70.
    assert!(outcome.hits == 100 && outcome.waited < 340, "{outcome:?}");
    world.settle();
    assert_eq!(world.warming(), (1000, 0));
}

fn warming_outlasts_the_tiers_outages(seed: u64) {
    let listed = chain(1, 1000);
    let tier = Tier::like_valkey(10, GIGABIT).with(&listed, PAGE);
    let mut world = warming(World::new(seed, 2000, vec![tier]), &[listed]);
    for _ in 0..12 {
        world.pass(100);
        world.set_behaviour(0, Behaviour::Dead);
        world.pass(50);
        world.set_behaviour(0, Behaviour::Well);
    }
    world.settle();
    assert_eq!(world.warming(), (1000, 0));
}

fn a_clear_reaches_a_disk_that_was_down(seed: u64) {
    let keys = chain(1, 20);
    let mut world = World::new(seed, 100, vec![Tier::like_a_disk().with(&keys, PAGE)]);
    world.set_behaviour(0, Behaviour::Dead);
    world.clear(&keys);
    world.pass(100);
    assert_eq!(world.tiers[0].objects.len(), 20);
    world.set_behaviour(0, Behaviour::Well);
    world.settle();
    assert!(world.tiers[0].objects.is_empty());
}

fn writes_go_on_while_a_disk_is_cleared(seed: u64) {
    let (old, new) = (chain(1, 20), chain(2, 20));
    let mut world = World::new(seed, 100, vec![Tier::like_a_disk()]);
    world.tiers[0].purge_time = 5000;
    world.put(&old, PAGE, None);
    world.clear(&old);
    world.pass(100);
    world.clear(&old);
    world.put(&new, PAGE, None);
    world.pass(100);
    assert!(new.iter().all(|key| world.tiers[0].objects.contains_key(key)));
    assert_eq!(world.statistics().tiers[0].pending_erasures, 2);
    world.settle();
    assert_eq!(world.tiers[0].objects.len(), new.len());
}

fn what_a_failed_read_has_written_is_overwritten(seed: u64) {
    let keys = chain(1, 100);
    let mut world = World::new(seed, 200, vec![Tier::like_valkey(5, GIGABIT).with(&keys, PAGE)]);
    world.look_up(&keys[..1], Deadline(5000));
    world.look_up(&chain(2, 100), Deadline(5000));
    assert_eq!(world.statistics().erasing_bytes, 0, "neither a hit nor a miss leaves anything");
    world.settle();
    world.ask(Query::of_chain(keys), Deadline(5000));
    world.pass(50);
    world.set_behaviour(0, Behaviour::Dead);
    world.pass(1);
    assert!(world.statistics().erasing_bytes > 0);
    world.settle();
    assert_eq!(world.statistics().erasing_bytes, 0);
}
