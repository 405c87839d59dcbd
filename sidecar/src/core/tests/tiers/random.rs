//! Random histories. `World` checks each step of them.

use fastrand::Rng;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Group;

use super::world::{PAGE, Terms, World};
use crate::core::Query;
use crate::core::tests::fixture::chain;
use crate::core::tests::tier::{Behaviour, Tier};

const CHAINS: u64 = 6;
const LENGTH: usize = 24;
const STEPS: usize = 120;

/// They share their first chunks in pairs.
fn keys_of(name: u64) -> Vec<Key> {
    [chain(name / 2, 5), chain(100 + name, LENGTH as u64 - 5)].concat()
}

fn size_of(name: u64) -> u64 {
    [PAGE, PAGE / 3, 2 * PAGE + 1][name as usize / 2]
}

fn some_tier(rng: &mut Rng) -> Tier {
    let (latency, bandwidth) = (rng.u64(1..80), rng.u64(20_000..2_000_000));
    let mut tier = match rng.u8(..3) {
        0 => Tier::like_a_disk(),
        1 => Tier::like_valkey(latency, bandwidth),
        _ => Tier::like_s3(latency, bandwidth),
    };
    tier.purge_time = rng.u64(..500);
    for name in 0..CHAINS {
        tier = tier.with(&keys_of(name)[..rng.usize(..=LENGTH)], size_of(name));
        tier = tier.with(&chain(200 + name, rng.u64(..LENGTH as u64)), PAGE / 2);
    }
    tier
}

pub(super) fn run(seed: u64) {
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let tiers = (0..rng.usize(1..=3)).map(|_| some_tier(&mut rng)).collect();
    let mut world = World::new(seed, rng.u64(30..200), tiers);
    for _ in 0..STEPS {
        act(&mut world, &mut rng);
        let longest = rng.u64(1..100);
        world.pass(rng.u64(..longest));
    }

    (0..world.tiers.len()).for_each(|tier| world.set_behaviour(tier, Behaviour::Well));
    world.settle();
    let (keys, last) = (chain(999, 8), world.tiers.pop().unwrap());
    world.tiers.push(last.with(&keys, PAGE));
    // Another sidecar has written them since any clear.
    let birth = world.now(0).time;
    for key in &keys {
        world.tiers.last_mut().unwrap().objects.get_mut(key).unwrap().header.origin.birth = birth;
    }
    assert_eq!(world.look_up(&keys, Terms::Deadline(5000)).hits, 8, "the tiers are of use again");
    world.settle();
}

fn act(world: &mut World, rng: &mut Rng) {
    let name = rng.u64(..CHAINS);
    let keys = keys_of(name)[..rng.usize(1..=LENGTH)].to_vec();
    let terms = if rng.bool() { Terms::Deadline(rng.u64(..600)) } else { Terms::Recompute(rng.u64(..2000)) };
    let held = if rng.u8(..3) == 0 { rng.usize(..=keys.len()) } else { 0 };
    match rng.u8(..40) {
        0..11 => _ = world.ask(Query { held, ..Query::of_chain(keys) }, terms),
        11..14 => {
            let others =
                (0..rng.usize(1..4)).map(|_| keys_of(rng.u64(..CHAINS))[..rng.usize(..=LENGTH)].to_vec());
            world.ask_any(std::iter::once(keys).chain(others).map(Query::of_chain).collect(), terms);
        }
        14..18 => {
            let group =
                Group { keys: chain(200 + name, keys.len() as u64), last: Some(rng.u32(1..4)), period: None };
            world.ask(Query { groups: vec![group], held, ..Query::of_chain(keys) }, terms);
        }
        18..20 => _ = world.ask(Query { is_scattered: true, ..Query::of_chain(keys) }, terms),
        20..29 => _ = world.put(&keys, size_of(name), None),
        29..32 => world.remove(&keys[rng.usize(..keys.len())..]),
        32 if rng.bool() => world.clear(&(0..CHAINS).flat_map(keys_of).collect::<Vec<_>>()),
        _ => {
            let behaviours = [
                Behaviour::Well,
                Behaviour::Well,
                Behaviour::Stalling(5),
                Behaviour::Lying,
                Behaviour::Throttling(2),
                Behaviour::Dead,
            ];
            let tier = rng.usize(..world.tiers.len());
            world.set_behaviour(tier, rng.choice(behaviours).unwrap());
        }
    }
}
