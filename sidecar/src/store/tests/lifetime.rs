//! Age limits, clears, the overwriting of erased bytes, and the pools of format 1.

use std::time::Duration;

use kvsidecar_protocol::control::{Header, Memory, Page};
use kvsidecar_protocol::messages::Selection;
use kvsidecar_protocol::{Extent, Namespace, Timestamp, limits};

use super::fixture::{Fixture, chain};
use super::{PAGE, key, open};
use crate::cutoffs::Cutoff;

const SECOND: u64 = 1_000_000_000;

#[test]
fn a_chunk_expires_however_often_it_is_hit_or_put_and_across_restarts() {
    let mut pool = Fixture::new(16);
    for second in 1..=11 {
        pool = pool.restart();
        pool.store.set_max_age(Duration::from_secs(10));
        pool.store.set_time(Timestamp(second * SECOND));
        assert_eq!(pool.hits(&chain(0, 4)), if matches!(second, 1 | 11) { 0 } else { 4 });
        pool.put(&chain(0, 4), PAGE, None);
    }
    assert_eq!(pool.store.statistics().expired_chunks, 4);
}

#[test]
fn a_cutoff_spares_other_tenants_and_later_chunks() {
    let mut pool = Fixture::new(16);
    pool.store.set_time(Timestamp(SECOND));
    pool.put_for("a", &chain(0, 2), PAGE);
    pool.put_for("b", &chain(1, 2), PAGE);
    pool.store.set_time(Timestamp(3 * SECOND));
    pool.put_for("a", &chain(2, 2), PAGE);
    pool.clear_until(Cutoff { selection: Selection::Tenant("a".into()), time: Timestamp(2 * SECOND) });
    assert_eq!([0, 1, 2].map(|name| pool.hits(&chain(name, 2))), [0, 2, 2]);
}

#[test]
fn no_clear_is_forgotten_when_the_table_overflows() {
    let mut pool = Fixture::new(16);
    let numbers = 1..2 * limits::NAMESPACES as u64;
    for number in numbers.clone() {
        pool.store.record_clear(&Cutoff {
            selection: Selection::Tenant(number.to_string()),
            time: Timestamp(number),
        });
    }
    let store = pool.restart().store;
    let cleared_at = |tenant: &str| store.cleared_at(&Namespace::new("any", tenant)).0;
    assert!(numbers.clone().all(|number| cleared_at(&number.to_string()) >= number));
    assert!(cleared_at("other") < numbers.end - 1000);
}

#[test]
fn a_clear_leaves_no_byte_in_free_pages_or_behind_shorter_chunks_even_after_a_crash() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let mut pool = Fixture::new(24);
        pool.store.track_leftovers(true);
        let mut data = vec![0; 24 * PAGE as usize];
        let fill = |data: &mut [u8], extent: Extent, byte| {
            data[extent.offset as usize..][..extent.length as usize].fill(byte)
        };
        let mut put = |pool: &mut Fixture, data: &mut [u8], name, tenant: &str| {
            pool.put_for(tenant, &[key(name, 0)], rng.u64(1..3 * PAGE));
            pool.find(key(name, 0))
                .into_iter()
                .flatten()
                .for_each(|extent| fill(data, extent, tenant.as_bytes()[0]));
        };
        (0..60).for_each(|name| put(&mut pool, &mut data, name, ["a", "b"][name as usize % 2]));
        pool.clear(Selection::Tenant("a".into()));
        if round % 2 == 0 {
            pool = pool.restart();
            pool.store.track_leftovers(false);
        }
        for name in 100..200 {
            pool.store.scrub(PAGE, |extent| fill(&mut data, extent, 0));
            if name < 105 {
                put(&mut pool, &mut data, name, "b");
            }
        }
        assert!(!data.contains(&b'a') && !pool.store.has_condemned_pages());
        let kept: Vec<Extent> = (0..105).filter_map(|name| pool.find(key(name, 0))).flatten().collect();
        let is_intact = |extent: &Extent| {
            data[extent.offset as usize..][..extent.length as usize].iter().all(|&byte| byte == b'b')
        };
        assert!(!kept.is_empty() && kept.iter().all(is_intact));
    }
}

#[test]
fn a_view_keeps_its_bytes_until_it_ends() {
    let mut pool = Fixture::new(4);
    pool.store.track_leftovers(true);
    pool.put(&chain(0, 1), PAGE, None);
    pool.view(key(0, 0));
    pool.clear(Selection::All);
    pool.store.scrub(u64::MAX, |_| panic!("a view was overwritten"));
    pool.store.detach(super::fixture::CLIENT);
    let mut zeroed = 0;
    pool.store.scrub(u64::MAX, |extent| zeroed += extent.length);
    assert_eq!(zeroed, PAGE);
}

/// `shim-python/tests/released` does the same to a pool that the released sidecar wrote.
#[test]
fn a_crash_at_any_store_of_the_migration_from_format_1_loses_nothing() {
    let mut pool = Fixture::new(16);
    for part in 0..2 {
        let commit = pool.reserve(&chain(0, 3), 2 * PAGE, None, (part, 2));
        pool.store.commit(&commit).unwrap();
    }
    let unfinished = pool.reserve(&chain(1, 2), PAGE, None, (0, 1));
    (0..16).for_each(|page| pool.control.set_birth(Page(page), Timestamp(0)));
    (0..16).for_each(|page| pool.control.set_owed(Page(page), 1));
    pool.control.set(Header::Policy, 0);
    let released: Vec<u64> = (0..pool.heap.words()).map(|word| pool.heap.load(word)).collect();

    for stores in 0.. {
        for (word, &value) in
            released.iter().enumerate().filter(|&(word, &value)| pool.heap.load(word) != value)
        {
            pool.heap.store(word, value);
        }
        pool.heap.crash_after(stores);
        open(&pool.control, |_| true);
        let has_ended = !pool.heap.has_crashed();
        pool.heap.crash_after(u64::MAX);
        let (mut store, is_damaged) = open(&pool.control, |_| true);
        assert_eq!((is_damaged, store.lookup(&chain(0, 3), None)), (false, Ok(3)), "after {stores} stores");
        assert_ne!(pool.control.birth(Page(0)), Timestamp(0));
        assert_eq!(store.set_tiers([0].into_iter().collect()).len(), 3);
        assert_eq!(store.commit(&unfinished), Ok(2));
        if has_ended {
            break;
        }
    }
}

#[test]
fn a_clear_goes_in_small_steps_and_misses_nothing_while_others_write() {
    let mut pool = Fixture::new(20_000);
    pool.store.set_time(Timestamp(SECOND));
    for name in 0..100 {
        pool.put_for("a", &chain(name, 150), PAGE);
        pool.put_for("b", &chain(100 + name, 10), PAGE);
    }
    let cutoff = pool.store.cutoff_now(Selection::Tenant("a".into()));
    pool.store.begin_clear(vec![cutoff.clone()], vec![cutoff.clone()]);
    assert_eq!(
        pool.store.cleared_at(&Namespace::new("model", "a")),
        cutoff.time,
        "a tier could bring them back"
    );
    for name in 1000.. {
        let before = pool.store.statistics().chunks;
        let ended = pool.store.continue_clear();
        assert!(before - pool.store.statistics().chunks <= 1024);
        if let Some(clear) = ended {
            assert_eq!(clear.chunks, 15_000);
            break;
        }
        assert_eq!(pool.put_for("a", &chain(name, 10), PAGE), 10);
    }
    assert!((0..100).flat_map(|name| chain(name, 150)).all(|key| !pool.store.has(&key)));
    assert_eq!((pool.hits(&chain(199, 10)), pool.hits(&chain(1000, 10))), (10, 10));
    pool.store.audit().unwrap();
}
