//! Age limits, erasures, the overwriting of erased bytes, and the pools of formats 1 and 2.

use std::sync::Arc;
use std::time::Duration;

use kvsidecar_protocol::control::{Header, Memory, NamespaceEntry, Page, ScopeId};
use kvsidecar_protocol::messages::Selection;
use kvsidecar_protocol::{Extent, Namespace, Timestamp};

use super::fixture::{CLIENT, Fixture, chain};
use super::{PAGE, key};
use crate::config::Eviction;
use crate::core::ids::TierSet;
use crate::core::store::Cached;
use crate::core::{Erasure, Origin, Reach, SCOPE_BYTES, ScopeName, Selector};

const SECOND: u64 = 1_000_000_000;

fn limit_age(pool: &mut Fixture, seconds: u64) {
    let births: Vec<_> =
        pool.store.index().iter().map(|(id, it)| (pool.store.control.birth(it.home), id)).collect();
    pool.store.ages.set_limit(Duration::from_secs(seconds), births.into_iter());
}

#[test]
fn a_chunk_expires_however_often_it_is_hit_or_put_and_across_restarts() {
    let mut pool = Fixture::new(16);
    for second in 1..=11 {
        pool = pool.restart();
        limit_age(&mut pool, 10);
        pool.set_seconds(second);
        assert_eq!(pool.hits(&chain(0, 4)), if matches!(second, 1 | 11) { 0 } else { 4 });
        pool.put(&chain(0, 4), PAGE, None);
    }
    assert_eq!(pool.statistics().expired_chunks, 4);
}

#[test]
fn an_erasure_spares_other_tenants_and_later_chunks_wherever_a_crash_cuts_it() {
    for stores in 0.. {
        let mut pool = Fixture::new(16);
        pool.put_for("a", &chain(0, 2), PAGE);
        pool.put_for("b", &chain(1, 2), PAGE);
        let unfinished = pool.reserve_for("a", &chain(2, 2), PAGE);
        pool.erase(Selection::Tenant("a".into()));
        pool.heap.crash_after(stores);
        pool.put_for("a", &chain(3, 2), PAGE);
        pool.reclaim();
        let has_ended = !pool.heap.has_crashed();
        assert!(!pool.reopen());
        assert_eq!(pool.commit(&unfinished), 0, "it was computed before the erasure");
        assert_eq!([0, 1, 2].map(|name| pool.hits(&chain(name, 2))), [0, 2, 0]);
        pool.check_books();
        if has_ended {
            return assert_eq!(pool.hits(&chain(3, 2)), 2);
        }
    }
}

#[test]
fn a_tenant_that_has_nothing_left_leaves_no_name_behind() {
    let mut pool = Fixture::new(4);
    let has_name = |pool: &Fixture| {
        [0, 1].iter().any(|&it| pool.heap.table(it).read().unwrap().windows(5).any(|it| it == b"alice"))
    };
    pool.put_for("alice", &chain(0, 2), PAGE);
    assert!(has_name(&pool));
    pool.clear(Selection::Tenant("alice".into()));
    assert!(!has_name(&pool));
}

#[test]
fn a_damaged_erasure_erases_everything() {
    let mut pool = Fixture::new(8);
    pool.put_for("a", &chain(0, 2), PAGE);
    pool.erase(Selection::Tenant("a".into()));
    pool.heap.table(1).write(9, &[1, 2, 3]).unwrap();
    let mut pool = pool.restart();
    assert_eq!((pool.hits(&chain(0, 2)), pool.put_for("a", &chain(1, 2), PAGE)), (0, 2));
    assert_eq!(pool.restart().hits(&chain(1, 2)), 2);
}

#[test]
fn a_clear_leaves_no_byte_in_free_pages_or_behind_shorter_chunks_even_after_a_crash() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let mut pool = Fixture::new(24);
        pool.store.pages.start_scrubbing(true, false);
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
        pool.erase(Selection::Tenant("a".into()));
        if round % 2 == 0 {
            pool = pool.restart();
            pool.store.pages.start_scrubbing(false, false);
        }
        pool.reclaim();
        for name in 100..200 {
            pool.store.pages.overwrite(PAGE, |extent| fill(&mut data, extent, 0));
            if name < 105 {
                put(&mut pool, &mut data, name, "b");
            }
        }
        assert!(!data.contains(&b'a') && pool.store.pages.to_overwrite() == 0);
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
    pool.store.pages.start_scrubbing(true, false);
    pool.put(&chain(0, 1), PAGE, None);
    pool.view(key(0, 0));
    pool.clear(Selection::All);
    pool.store.pages.overwrite(u64::MAX, |_| panic!("a view was overwritten"));
    pool.store.detach(CLIENT);
    let mut zeroed = 0;
    pool.store.pages.overwrite(u64::MAX, |extent| zeroed += extent.length);
    assert_eq!(zeroed, PAGE);
}

/// Turns the pool into one of format 2, in which the tenant `gone` was cleared in the fifth second.
fn take_back_to_format_2(pool: &Fixture) {
    let control = &pool.store.control;
    for (id, tenant, cleared_at) in [(0, "", 0), (1, "a", 0), (2, "gone", 5 * SECOND)] {
        let name = Namespace::new(if cleared_at == 0 { "model" } else { "" }, tenant);
        control.set_namespace(ScopeId(id), Some(&NamespaceEntry { name, cleared_at: Timestamp(cleared_at) }));
    }
    control.set(Header::Version, 2 | u64::from(!2u32) << 32);
    [0, 1].iter().for_each(|&table| pool.heap.table(table).write(0, &[0; 3 * SCOPE_BYTES]).unwrap());
}

fn is_covered(pool: &Fixture, tenant: &str, second: u64) -> bool {
    let origin = Origin {
        scope: Arc::new(ScopeName::new("model", None, tenant)),
        birth: Timestamp(second * SECOND),
        stamp: None,
    };
    pool.store.scopes.erasures().set().covers(&origin, Timestamp(100 * SECOND), |_| true)
}

/// `shim-python/tests/released` does the same to pools that the released sidecars wrote.
#[test]
fn a_crash_at_any_store_of_a_migration_loses_no_chunk_no_hold_and_no_erasure() {
    let mut pool = Fixture::new(20);
    for part in 0..2 {
        let commit = pool.reserve(&chain(0, 3), 2 * PAGE, None, (part, 2));
        pool.commit(&commit);
    }
    let unfinished = pool.reserve(&chain(1, 2), PAGE, None, (0, 1));
    pool.put_for("a", &chain(2, 2), PAGE);
    // Format 1 has no births, and another version of eviction's words.
    (0..20).for_each(|page| pool.store.control.set_birth(Page(page), Timestamp(0)));
    (0..20).for_each(|page| pool.store.control.set_owed(Page(page), 1));
    pool.store.control.set(Header::Policy, 0);
    take_back_to_format_2(&pool);
    let released: Vec<u64> = (0..pool.heap.words()).map(|word| pool.heap.load(word)).collect();

    for stores in 0.. {
        for (word, &value) in
            released.iter().enumerate().filter(|&(word, &value)| pool.heap.load(word) != value)
        {
            pool.heap.store(word, value);
        }
        take_back_to_format_2(&pool);
        pool.heap.crash_after(stores);
        pool.heap.open(Eviction::Learned, |_| true);
        let has_ended = !pool.heap.has_crashed();
        assert!(!pool.reopen(), "after {stores} stores");
        assert_eq!([0, 2].map(|name| pool.hits(&chain(name, 3))), [3, 2], "after {stores} stores");
        assert_ne!(pool.store.control.birth(Page(0)), Timestamp(0));
        pool.store.tiers = TierSet(1);
        assert_eq!(Cached::all(&pool.store).filter(|chunk| chunk.owed().has(0)).count(), 5);
        assert_eq!(pool.commit(&unfinished), 2);
        assert_eq!(
            [("gone", 4), ("gone", 6), ("a", 4)].map(|(tenant, second)| is_covered(&pool, tenant, second)),
            [true, false, false]
        );
        assert_eq!(pool.erase(Selection::Tenant("a".into())), 2);
        if has_ended {
            break;
        }
    }
}

#[test]
fn an_erasure_in_a_note_of_format_1_is_carried_out_unless_release_0_1_has_done_that() {
    for (second, hits) in [(5, 2), (6, 0)] {
        let mut pool = Fixture::new(8);
        take_back_to_format_2(&pool);
        pool = pool.restart();
        pool.put_for("gone", &chain(0, 2), PAGE);
        let selector = Selector::of(&Selection::Tenant("gone".into()));
        let erasure = Erasure::new(selector, Timestamp(second * SECOND), Reach::Timed, 0);
        pool.store.scopes.erase(vec![erasure], Timestamp(0)).1.unwrap();
        assert_eq!(pool.hits(&chain(0, 2)), hits);
        assert!(is_covered(&pool, "gone", second - 1) && !is_covered(&pool, "gone", second + 1));
    }
}
