//! Shares and quotas.

use std::collections::BTreeMap;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Reserve;

use super::PAGE;
use super::fixture::{Fixture, chain};
use crate::config::Eviction;
use crate::core::books::Heap;
use crate::core::store::{Cached, room};
use crate::core::{TenantUsage, tenancy};

impl Fixture {
    fn pages_of(&self, tenant: &str) -> u64 {
        TenantUsage(&self.store).of(tenant).used_bytes / PAGE
    }

    fn flood(&mut self, tenant: &str, first: u64, chains: u64) {
        for name in first..first + chains {
            self.put_for(tenant, &chain(name, 10), PAGE);
        }
    }
}

#[test]
fn a_flood_takes_the_unused_memory_and_no_more_whatever_its_shape() {
    for eviction in [Eviction::Learned, Eviction::Lru] {
        let mut pool = Fixture::over(Heap::new(PAGE, 100), eviction);
        pool.put_for("b", &chain(0, 45), PAGE);
        pool.flood("a", 1, 100);
        assert_eq!(pool.put_for("a", &chain(1000, 1000), PAGE), 55);
        assert_eq!(pool.put_for("a", &chain(1001, 1), 60 * PAGE), 0);
        assert_eq!((pool.hits(&chain(0, 45)), pool.pages_of("a")), (45, 55));
        pool.check_books();
    }
}

#[test]
fn a_span_takes_no_more_than_a_share_from_a_tenant_of_small_chunks() {
    for eviction in [Eviction::Learned, Eviction::Lru] {
        for (span, is_given) in [(3, true), (32, false)] {
            let mut pool = Fixture::over(Heap::new(PAGE, 1024), eviction);
            let mut names: Vec<u64> = (0..1024).collect();
            for &name in &names {
                pool.put_for("small", &chain(name, 1), PAGE);
            }
            // The order of eviction then has nothing to do with the order of the pages.
            fastrand::Rng::with_seed(1).shuffle(&mut names);
            for &name in &names {
                pool.hits(&chain(name, 1));
            }
            let request = Reserve { contiguous: true, tenant: "a".into(), ..pool.request(vec![span * PAGE]) };
            let places = pool.places(&request);
            assert!(pool.pages_of("small") >= 512, "{} pages are left", pool.pages_of("small"));
            assert_eq!(places.len(), usize::from(is_given));
        }
    }
}

#[test]
fn newcomers_get_an_equal_share_of_a_full_pool() {
    let mut pool = Fixture::new(120);
    for (number, tenant) in (0..).zip(["", "a", "b"]) {
        pool.flood(tenant, 100 * number, 50);
    }
    assert_eq!(["", "a", "b"].map(|tenant| pool.pages_of(tenant)), [40; 3]);
}

#[test]
fn an_idle_tenant_gives_way_first() {
    const MINUTE: u64 = 60;
    let mut pool = Fixture::new(100);
    pool.set_seconds(MINUTE);
    pool.put_for("gone", &chain(0, 20), PAGE);
    pool.put_for("here", &chain(1, 20), PAGE);
    pool.set_seconds(50 * MINUTE);
    pool.hits(&chain(1, 1));
    pool.set_seconds(70 * MINUTE);
    pool.flood("a", 2, 50);
    assert_eq!(["gone", "here", "a"].map(|tenant| pool.pages_of(tenant)), [0, 20, 80]);
}

#[test]
fn a_quota_counts_reservations_also_after_a_crash() {
    let quotas = BTreeMap::from([("a".to_owned(), 10 * PAGE)]);
    let mut pool = Fixture::new(100);
    room::set_quotas(&mut pool.store, &quotas);
    let early = pool.reserve_for("a", &chain(0, 7), PAGE);
    pool.reopen();
    room::set_quotas(&mut pool.store, &quotas);
    assert_eq!(pool.put_for("a", &chain(1, 7), PAGE), 3);
    assert_eq!(pool.commit(&early), 7);
    assert_eq!(pool.put_for("a", &chain(2, 7), PAGE), 7);
    assert_eq!(pool.pages_of("a"), 10);

    room::set_quotas(&mut pool.store, &BTreeMap::from([("a".to_owned(), 4 * PAGE)]));
    assert_eq!(pool.pages_of("a"), 4);
    room::set_quotas(&mut pool.store, &BTreeMap::new());
    assert_eq!(pool.put_for("a", &chain(3, 50), PAGE), 50);
}

#[test]
fn a_flood_of_names_leaves_each_an_equal_share_and_displaces_the_least_recently_used() {
    let mut pool = Fixture::new(2000);
    pool.put_for("b", &chain(0, 10), PAGE);
    for name in 1..6000 {
        pool.set_seconds(name / 10);
        assert_eq!(pool.put_for(&name.to_string(), &chain(name, 1), PAGE), 1);
        pool.hits(&chain(0, 1));
        pool.reclaim();
    }
    pool.check_books();
    assert!(pool.store.scopes.iter().count() <= 2001);
    assert_eq!([0, 4000, 4010].map(|name| pool.hits(&chain(name, 10))), [1, 0, 1]);
}

#[test]
fn random_writers_never_pass_a_quota_or_push_a_small_tenant_out() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut pool = Fixture::new(200);
    room::set_quotas(&mut pool.store, &BTreeMap::from([("a".to_owned(), 30 * PAGE)]));
    pool.put_for("small", &chain(0, 40), PAGE);
    let mut waiting = Vec::new();
    for _ in 0..3000 {
        let tenant = rng.choice(["a", "b", ""]).unwrap();
        let keys = chain(rng.u64(1..60), rng.u64(1..12));
        waiting.push(pool.reserve_for(tenant, &keys, rng.u64(1..3 * PAGE)));
        if waiting.len() > 2 {
            pool.commit(&waiting.swap_remove(rng.usize(..3)));
        }
        assert!(pool.pages_of("a") <= 30);
        pool.check_books();
    }
    assert_eq!(pool.pages_of("small"), 40);
}

#[test]
fn a_crash_while_chunks_move_to_their_tenants_keys_loses_one_at_most() {
    let given = chain(0, 3);
    let moved: Vec<Key> = given.iter().map(|key| key.of_tenant("a")).collect();
    for stores in 0.. {
        let mut pool = Fixture::new(16);
        pool.put_for("a", &given, PAGE);
        pool.heap.crash_after(stores);
        tenancy::move_chunks(&mut pool.store, &given);
        let has_ended = !pool.heap.has_crashed();
        let is_damaged = pool.reopen();
        tenancy::move_chunks(&mut pool.store, &given);
        pool.check_books();
        let chunks: Vec<Cached> = moved.iter().filter_map(|key| Cached::find(&pool.store, key)).collect();
        assert!(
            !is_damaged && chunks.len() >= 2 && !given.iter().any(|key| pool.store.has(key)),
            "after {stores} stores"
        );
        assert!(chunks.iter().all(|chunk| chunk.scope().tenant() == "a"));
        if has_ended {
            assert_eq!(chunks[2].parent(), Some(moved[1]));
            break;
        }
    }
}
