use std::collections::BTreeMap;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Selection;

use super::PAGE;
use super::fixture::{Fixture, chain};
use crate::core::store::room;

const PAGES: u64 = 48;
const LIMIT: u32 = 20;

fn tenant_of(name: u64) -> &'static str {
    ["a", "b"][name as usize % 2]
}

fn with_parents(keys: Vec<Key>) -> impl Iterator<Item = (Key, Option<Key>)> {
    let parents = std::iter::once(None).chain(keys.clone().into_iter().map(Some));
    keys.into_iter().zip(parents)
}

#[test]
fn what_is_held_is_never_evicted_stays_within_its_limits_and_leaves_no_pin() {
    let mut held_through_floods = 0;
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pool = Fixture::new(PAGES);
        pool.store.kept.set_limit(LIMIT);
        let mut quota = PAGES;
        for step in 0..200 {
            let name = random.u64(..6);
            let held: Vec<Key> =
                (0..6).flat_map(|name| chain(name, 8)).filter(|key| pool.store.kept.is_held(key)).collect();
            match random.u8(..10) {
                0 => {
                    let names: Vec<u64> = (0..6).filter(|_| random.bool()).collect();
                    pool.store.keep_only(names.into_iter().flat_map(|name| with_parents(chain(name, 8))));
                }
                1 => _ = pool.remove(&chain(name, 8)[random.usize(..8)..][..1]),
                2 => _ = pool.clear(Selection::Tenant(tenant_of(name).into())),
                3 => {
                    quota = random.u64(..PAGES);
                    room::set_quotas(&mut pool.store, &BTreeMap::from([("a".into(), quota * PAGE)]));
                }
                4..7 => {
                    _ = pool.put_for(tenant_of(name), &chain(name, random.u64(1..=8)), (1 + name % 3) * PAGE)
                }
                _ => {
                    pool.put_for(tenant_of(name), &chain(100 + step, PAGES), PAGE);
                    assert!(held.iter().all(|key| pool.store.has(key)), "seed {seed}");
                    held_through_floods += held.len();
                }
            }
            pool.check_books();
            let (store, tenants) = (&pool.store, pool.store.scopes.tenants());
            let pinned = store.index().iter().filter(|(_, chunk)| store.kept.is_held(&chunk.key));
            assert_eq!(pinned.map(|(_, chunk)| chunk.pages).sum::<u32>(), store.kept.pages(), "seed {seed}");
            assert!(store.kept.pages() <= LIMIT, "seed {seed}");
            assert!(tenants.find("a").is_none_or(|id| u64::from(tenants[id].pages) <= quota), "seed {seed}");
        }
        pool.store.keep_only(std::iter::empty());
        assert_eq!(pool.statistics().pinned_chunks, 0, "seed {seed}");
    }
    assert!(held_through_floods > 1000);
}
