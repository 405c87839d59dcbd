//! Erasure among very many tenants, and of very many chunks.

use kvsidecar_protocol::messages::{Erase, Lookup, Reserve, Selection};
use kvsidecar_protocol::{HoldId, Key, limits};

use super::PAGE;
use super::fixture::{CLIENT, Fixture, chain};
use super::network::{Config, Network};
use super::tier::Tier;
use crate::core::{Erasure, Observation, Output, Reach, Selector, Traits, books};

const TENANTS: u64 = 100_000;

fn lookup(keys: Vec<Key>) -> Lookup {
    let (client, tenant) = (Some(CLIENT), String::new());
    Lookup { client, keys, pin: None, wait_ms: None, recompute_seconds: None, peek: false, tenant }
}

fn put(network: &mut Network, node: usize, tenant: &str, keys: Vec<Key>) {
    let count = keys.len();
    let request = Reserve { keys, tenant: tenant.into(), ..Reserve::new(CLIENT, HoldId(0), vec![1; count]) };
    assert_eq!(network.put(node, request, |_| []), count as u64);
    network.outputs.clear();
}

fn pass(network: &mut Network, turns: u32) {
    for _ in 0..turns {
        network.pass(10);
        (0..network.nodes.len()).for_each(|node| network.turn(node));
    }
}

#[test]
fn of_100_000_tenants_only_the_one_that_is_cleared_misses_here_after_a_restart_and_in_a_new_pod() {
    let mut tier = Tier::like_valkey(1, 1_000_000);
    tier.traits = Traits { has_notes: true, chunks: 4096, ..tier.traits };
    let mut network = Network::new(0, vec![tier]);
    let config = Config::new(PAGE, TENANTS * 5 / 4, vec![0]);
    network.start_pod(0, config.clone());
    network.attach(0, CLIENT, "model");
    pass(&mut network, 5);
    (0..TENANTS).for_each(|tenant| put(&mut network, 0, &tenant.to_string(), chain(tenant, 1)));
    pass(&mut network, 400);
    let erase = Erase { selection: Selection::Tenant("70000".into()), everywhere: true };
    assert_eq!(network.call(0, &erase).count, 1);
    pass(&mut network, 100);
    // This tier cannot list its objects, so that tenant's is still there.
    assert_eq!(network.tiers[0].objects.len() as u64, TENANTS);

    network.restart(0);
    network.start_pod(1, config);
    network.attach(1, CLIENT, "model");
    for first in (0..TENANTS).step_by(50) {
        (first..first + 50).for_each(|tenant| network.send_message(1, 1, &lookup(chain(tenant, 1))));
        pass(&mut network, 6);
        network.outputs.clear();
    }
    for node in &mut network.nodes {
        let missing: Vec<u64> = (0..TENANTS).filter(|&it| !node.core.store().has(&chain(it, 1)[0])).collect();
        assert_eq!(missing, [70_000]);
        books::check(node.core.store_mut());
    }
}

#[test]
fn a_large_tenant_misses_at_once_and_is_removed_in_small_steps_while_it_and_others_write() {
    let mut network = Network::new(0, Vec::new());
    network.start_pod(0, Config::new(PAGE, 60_000, Vec::new()));
    network.attach(0, CLIENT, "model");
    (0..50).for_each(|name| put(&mut network, 0, "a", chain(name, 1000)));
    put(&mut network, 0, "b", chain(100, 10));
    assert_eq!(
        network.call(0, &Erase { selection: Selection::Tenant("a".into()), everywhere: false }).count,
        50_000
    );
    assert!((0..50).all(|name| network.call(0, &lookup(chain(name, 1000))).count == 0));
    assert!(network.nodes[0].core.store().index().len() > 45_000);
    put(&mut network, 0, "a", chain(49, 10));
    while network.nodes[0].core.store().has_stale_chunks() {
        pass(&mut network, 1);
        let is_removal =
            |(_, output): &&(usize, Output)| matches!(output, Output::Observed(Observation::Absent(..)));
        assert!(std::mem::take(&mut network.outputs).iter().filter(is_removal).count() <= 1024);
    }
    assert_eq!([49, 100].map(|name| network.call(0, &lookup(chain(name, 1000))).count), [10, 10]);
    books::check(network.nodes[0].core.store_mut());
}

#[test]
fn erasures_past_the_limit_become_one_of_everything() {
    let mut pool = Fixture::new(4);
    let now = pool.store.ages.now();
    let of_tenant = |number: usize| {
        Erasure::new(Selector::of(&Selection::Tenant(number.to_string())), now, Reach::Shared, 0)
    };
    pool.put_for("kept", &chain(0, 2), PAGE);
    pool.store.scopes.erase((0..limits::ERASURES).map(of_tenant).collect(), now).1.unwrap();
    let mut pool = pool.restart();
    assert_eq!(
        (pool.hits(&chain(0, 2)), pool.store.scopes.erasures().set().shared().len()),
        (2, limits::ERASURES)
    );
    pool.store.scopes.erase(vec![of_tenant(limits::ERASURES)], now).1.unwrap();
    let mut pool = pool.restart();
    let selectors: Vec<Selector> =
        pool.store.scopes.erasures().set().shared().iter().map(|it| it.selector).collect();
    assert_eq!((pool.hits(&chain(0, 2)), selectors), (0, vec![Selector::ALL]));
}
