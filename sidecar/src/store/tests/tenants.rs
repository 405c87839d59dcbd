//! Shares and quotas.

use std::collections::BTreeMap;

use kvsidecar_protocol::messages::{Attach, Commit, Reserve};
use kvsidecar_protocol::{ClientId, Key, Timestamp, limits};

use super::fixture::{Fixture, chain};
use super::{PAGE, attach, open};
use crate::config::Eviction;

impl Fixture {
    fn reserve_for(&mut self, tenant: &str, keys: &[Key], size: u64) -> Commit {
        let request = self.request(vec![size; keys.len()]);
        self.commit_after(Reserve { keys: keys.to_vec(), tenant: tenant.into(), ..request })
    }

    pub fn put_for(&mut self, tenant: &str, keys: &[Key], size: u64) -> u64 {
        let commit = self.reserve_for(tenant, keys, size);
        self.store.commit(&commit).unwrap()
    }

    fn pages_of(&self, tenant: &str) -> u64 {
        let tenants = self.store.tenant_statistics();
        tenants.iter().find(|row| row.name == tenant).map_or(0, |row| row.used_bytes / PAGE)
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
        let mut pool = Fixture::new(100);
        pool.store.set_eviction(eviction);
        pool.put_for("b", &chain(0, 45), PAGE);
        pool.flood("a", 1, 100);
        assert_eq!(pool.put_for("a", &chain(1000, 1000), PAGE), 55);
        assert_eq!(pool.put_for("a", &chain(1001, 1), 60 * PAGE), 0);
        assert_eq!((pool.hits(&chain(0, 45)), pool.pages_of("a")), (45, 55));
        pool.store.audit().unwrap();
    }
}

#[test]
fn a_span_takes_no_more_than_a_share_from_a_tenant_of_small_chunks() {
    for eviction in [Eviction::Learned, Eviction::Lru] {
        for (span, is_given) in [(3, true), (32, false)] {
            let mut pool = Fixture::new(1024);
            pool.store.set_eviction(eviction);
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
            let places = pool.store.reserve(&request).unwrap().extents;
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
    const MINUTE: u64 = 60_000_000_000;
    let mut pool = Fixture::new(100);
    pool.store.set_time(Timestamp(MINUTE));
    pool.put_for("gone", &chain(0, 20), PAGE);
    pool.put_for("here", &chain(1, 20), PAGE);
    pool.store.set_time(Timestamp(50 * MINUTE));
    pool.hits(&chain(1, 1));
    pool.store.set_time(Timestamp(70 * MINUTE));
    pool.flood("a", 2, 50);
    assert_eq!(["gone", "here", "a"].map(|tenant| pool.pages_of(tenant)), [0, 20, 80]);
}

#[test]
fn a_quota_counts_reservations_also_after_a_crash() {
    let quotas = BTreeMap::from([("a".to_owned(), 10 * PAGE)]);
    let mut pool = Fixture::new(100);
    pool.store.set_quotas(&quotas);
    let early = pool.reserve_for("a", &chain(0, 7), PAGE);
    pool.store = open(&pool.control, |_| true).0;
    pool.store.set_quotas(&quotas);
    assert_eq!(pool.put_for("a", &chain(1, 7), PAGE), 3);
    assert_eq!(pool.store.commit(&early).unwrap(), 7);
    assert_eq!(pool.put_for("a", &chain(2, 7), PAGE), 7);
    assert_eq!(pool.pages_of("a"), 10);

    pool.store.set_quotas(&BTreeMap::from([("a".to_owned(), 4 * PAGE)]));
    assert_eq!(pool.pages_of("a"), 4);
    pool.store.set_quotas(&BTreeMap::new());
    assert_eq!(pool.put_for("a", &chain(3, 50), PAGE), 50);
}

#[test]
fn a_flood_of_names_displaces_only_the_smallest_tenants() {
    let mut pool = Fixture::new(4000);
    pool.put_for("b", &chain(0, 10), PAGE);
    let other = ClientId(2);
    pool.store.attach(&Attach { model: "other".into(), ..attach(other) }).unwrap();
    let keys = chain(9999, 1);
    let request = Reserve { client: other, keys, tenant: "b".into(), ..pool.request(vec![PAGE]) };
    pool.store.reserve(&request).unwrap();
    for name in 1..2 * limits::NAMESPACES as u64 {
        assert_eq!(pool.put_for(&name.to_string(), &chain(name, 1), PAGE), 1);
    }
    assert_eq!(pool.restart().hits(&chain(0, 10)), 10);
}

#[test]
fn random_writers_never_pass_a_quota_or_push_a_small_tenant_out() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut pool = Fixture::new(200);
    pool.store.set_quotas(&BTreeMap::from([("a".to_owned(), 30 * PAGE)]));
    pool.put_for("small", &chain(0, 40), PAGE);
    let mut waiting = Vec::new();
    for _ in 0..3000 {
        let tenant = rng.choice(["a", "b", ""]).unwrap();
        let keys = chain(rng.u64(1..60), rng.u64(1..12));
        waiting.push(pool.reserve_for(tenant, &keys, rng.u64(1..3 * PAGE)));
        if waiting.len() > 2 {
            pool.store.commit(&waiting.swap_remove(rng.usize(..3))).unwrap();
        }
        assert!(pool.pages_of("a") <= 30);
        pool.store.audit().unwrap();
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
        pool.store.rekey_for_tenants(&given);
        let has_ended = !pool.heap.has_crashed();
        pool.heap.crash_after(u64::MAX);
        let (mut store, is_damaged) = open(&pool.control, |_| true);
        store.rekey_for_tenants(&given);
        let kept = moved.iter().filter(|key| store.tenant_of(key) == Some("a")).count();
        assert!(!is_damaged && kept >= 2 && !given.iter().any(|key| store.has(key)), "after {stores} stores");
        store.audit().unwrap();
        if has_ended {
            assert_eq!((kept, store.parent(&moved[2])), (3, Some(moved[1])));
            break;
        }
    }
}
