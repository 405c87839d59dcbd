//! Eviction, limits, damage and resizing, one behaviour a test.

use fastrand::Rng;
use kvsidecar_protocol::control::{Geometry, Memory, Page, Run};
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, Extent, HoldId, Key, PIECE_BYTES, limits};

use super::fixture::{CLIENT, Fixture, chain};
use super::{PAGE, attach, key};
use crate::config::Eviction;
use crate::core::pages::FreePages;
use crate::core::{Query, carry_over, get, put};

#[test]
fn the_least_recently_used_chain_goes_first_from_its_tail_even_after_a_restart() {
    let mut pool = Fixture::new(8);
    pool.put(&chain(1, 4), PAGE, None);
    pool.put(&chain(2, 4), PAGE, None);
    pool.hits(&chain(1, 4));
    let mut pool = pool.restart();
    pool.put(&chain(3, 3), PAGE, None);
    assert_eq!([1, 2, 3].map(|name| pool.hits(&chain(name, 4))), [4, 1, 3]);
}

#[test]
fn parents_are_learned_from_lookups() {
    let mut pool = Fixture::new(4);
    for key in chain(1, 4) {
        pool.put(&[key], PAGE, None);
    }
    pool.hits(&chain(1, 4));
    let mut pool = pool.restart();
    pool.put(&chain(2, 2), PAGE, None);
    assert_eq!(pool.hits(&chain(1, 4)), 2);
}

#[test]
fn hints_that_contradict_each_other_leave_every_chunk_evictable() {
    let (mut pool, keys) = (Fixture::new(3), chain(1, 3));
    pool.put(&keys, PAGE, None);
    pool.hits(&[keys[2], keys[0], keys[0], keys[1]]);
    assert_eq!(pool.put(&chain(2, 3), PAGE, None), 3);
}

#[test]
fn eviction_makes_room_for_a_contiguous_reservation() {
    let mut pool = Fixture::new(8);
    (0..8).for_each(|name| assert_eq!(pool.put(&chain(name, 1), PAGE, None), 1));
    pool.remove(&[key(0, 0), key(2, 0), key(4, 0), key(6, 0)]);
    let request = Reserve { contiguous: true, ..pool.request(vec![3 * PAGE]) };
    assert_eq!(pool.places(&request), [Some(vec![Extent { offset: 0, length: 3 * PAGE }])]);
    assert_eq!(pool.statistics().chunks, 3);
}

#[test]
fn no_run_crosses_a_piece() {
    let mut free = FreePages::none(Geometry::new(PIECE_BYTES / 4, 8).unwrap());
    free.give(Run { start: Page(2), pages: 4 });
    assert_eq!(free.take(3, true), None);
    let runs = free.take(4, false).unwrap();
    assert_eq!(runs.iter().map(|run| run.range()).collect::<Vec<_>>(), [4..6, 2..4]);
}

#[test]
fn a_request_that_was_given_up_gets_nothing_but_one_that_is_awaited_does() {
    let mut pool = Fixture::new(8);
    let (given_up, awaited) = (pool.request(vec![PAGE]), pool.request(vec![PAGE]));
    pool.store
        .clients
        .declare(&Declare { client: CLIENT, below: HoldId(2), holds: vec![awaited.first_hold] })
        .unwrap();
    assert_eq!(put::reserve(&mut pool.store, &given_up).unwrap_err().code, Code::BadField);
    assert_eq!(pool.places(&awaited).len(), 1);
}

fn assert_exhausted<T: std::fmt::Debug>(outcome: Result<T, Refusal>, naming: &str) {
    let refusal = outcome.unwrap_err();
    assert!(refusal.code == Code::Exhausted && refusal.message.contains(naming), "{refusal:?}");
}

#[test]
fn each_full_table_is_refused_by_name() {
    let mut pool = Fixture::new(8);
    let keys = chain(1, 1);
    pool.put(&keys, PAGE, None);
    for client in 2..=limits::CLIENTS as u64 {
        pool.store.attach(&attach(ClientId(client))).unwrap();
    }
    assert_exhausted(pool.store.attach(&attach(ClientId(5000))), "1024 clients");

    let views = |client, count| Acquire {
        skip_missing: false,
        tenant: String::new(),
        wait_ms: None,
        client: ClientId(client),
        keys: vec![keys[0]; count],
        part: 0,
        first_hold: Some(HoldId(count as u64)),
    };
    for client in 2..6 {
        get::acquire(&mut pool.store, &views(client, limits::HOLDS_PER_CLIENT)).unwrap();
    }
    assert_exhausted(get::acquire(&mut pool.store, &views(2, 1)), "65536 reservations and views per client");
    assert_exhausted(get::acquire(&mut pool.store, &views(6, 1)), "262144 reservations and views in all");

    let mut pin = |client, id: usize| {
        let matched = pool.matched(Query::of_chain(keys.clone()), Some((ClientId(client), &id.to_string())));
        matched.map(|matched| matched.count)
    };
    (0..limits::PINS_PER_CLIENT).for_each(|id| _ = pin(1, id).unwrap());
    assert_exhausted(pin(1, usize::MAX), "16384 pins per client");
    assert_eq!([pin(1, 0), pin(2, 0)], [Ok(1), Ok(1)]);
}

#[test]
fn the_names_of_models_that_left_nothing_are_forgotten() {
    let mut pool = Fixture::new(8);
    pool.put(&chain(1, 1), PAGE, None);
    pool.store.detach(CLIENT);
    for name in 0..2000 {
        pool.store.attach(&Attach { model: name.to_string(), ..attach(CLIENT) }).unwrap();
        pool.store.detach(CLIENT);
        pool.reclaim();
    }
    assert_eq!(pool.store.scopes.iter().count(), 1);
    assert_eq!(pool.clear(Selection::Model("model".into())), 1);
}

/// Chunks of mixed sizes, some of them in several runs, with where each is.
fn fragmented(rng: &mut Rng) -> (Fixture, Vec<(Key, Vec<Extent>)>) {
    let mut pool = Fixture::new(64);
    for name in 0..40 {
        pool.put(&chain(name, 2), rng.u64(1..5 * PAGE), None);
        pool.hits(&chain(rng.u64(..=name), 2));
    }
    let keys = (0..40).flat_map(|name| chain(name, 2));
    let places = keys.filter_map(|key| Some((key, pool.find(key)?))).collect();
    (pool, places)
}

#[test]
fn a_flipped_bit_costs_at_most_the_chunk_that_it_is_in() {
    let mut losses = 0;
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (pool, places) = fragmented(&mut rng);
        let word = rng.usize(pool.store.control.generation_offset(Page(0)) as usize / 8..pool.heap.words());
        pool.heap.store(word, pool.heap.load(word) ^ 1 << rng.u32(..64));
        let mut pool = pool.restart();
        pool.check_books();
        let kept = places
            .iter()
            .filter_map(|(key, place)| pool.find(*key).map(|now| assert_eq!(now, *place)))
            .count();
        assert!(kept + 1 >= places.len() && pool.statistics().chunks == kept as u64, "seed {seed}");
        losses += places.len() - kept;
    }
    assert!(losses > 5);
}

#[test]
fn a_new_layout_never_changes_a_byte_and_a_smaller_pool_keeps_all_that_fits() {
    let offsets = |extents: &[Extent]| -> Vec<usize> {
        extents
            .iter()
            .flat_map(|extent| extent.offset..extent.offset + extent.length)
            .map(|at| at as usize)
            .collect()
    };
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let (old, places) = fragmented(&mut rng);
        let before: Vec<u32> = (0..64 * PAGE as u32).collect();
        let mut data = before.clone();
        data.resize(8 * before.len(), 0);
        let (page, pages) =
            [(PAGE, rng.u64(1..64)), (2 * PAGE, rng.u64(1..64)), (8 * PAGE, 64)][seed as usize % 3];
        let new = old.heap.successor(page, pages);
        let copy = |from: &[Extent], to: &[Extent]| {
            offsets(from).into_iter().zip(offsets(to)).for_each(|(from, to)| data[to] = data[from]);
            Ok::<_, ()>(())
        };
        let dropped = carry_over(old.store, &new.control(), copy).unwrap();

        let mut pool = Fixture::over(new, Eviction::Learned);
        pool.check_books();
        let bytes = |data: &[u32], extents: &[Extent]| {
            offsets(extents).iter().map(|&at| data[at]).collect::<Vec<_>>()
        };
        let check = |(key, place): &(Key, Vec<Extent>)| {
            pool.find(*key).map(|now| assert!(bytes(&data, &now) == bytes(&before, place)))
        };
        assert_eq!(places.iter().filter_map(check).count() + dropped, places.len());
        match seed % 3 {
            0 => assert!(dropped == 0 || pool.statistics().free_bytes < 5 * PAGE, "seed {seed}"),
            2 => assert_eq!(dropped, 0),
            _ => {}
        }
    }
}
