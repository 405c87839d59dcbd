//! What must hold of one node after each of its steps.

use std::collections::{BTreeMap, BTreeSet};

use kvsidecar_protocol::{ClientId, Extent, Key};

use super::chunks::{CAPPED, Name, QUIET, groups_of, put_of, tenant_name};
use super::erasures::Clear;
use super::program::{GROUPED, Record};
use crate::core::store::Cached;
use crate::core::tests::PAGE;
use crate::core::tests::network::{Network, Node, PIN_TTL};
use crate::core::{Miss, Observation, Query, TenantUsage, Work, books};

pub(crate) const QUOTA: u64 = 10 * PAGE;
/// No step of the loop removes more chunks than this, however many are erased.
const REMOVED_AT_ONCE: usize = 3000;
/// In milliseconds: a second for the clocks, and more for a put that was slow to be acknowledged.
const AGE_SLACK: u64 = 1000;

/// What one node has promised, as far as its outputs tell.
#[derive(Default)]
pub(crate) struct Promises {
    /// The hits that are pinned, with when.
    pins: BTreeMap<(ClientId, String), (u64, Vec<Key>)>,
    /// The paths of the engines that have described themselves to this run of the sidecar.
    pub engines: BTreeSet<String>,
    /// The pages that the quiet tenant keeps, unless it is erased.
    pub quiet_floor: u64,
    /// Since when a tier has had writes queued behind a purge, and none running.
    blocked_since: Option<u64>,
}

impl Promises {
    pub(crate) fn restart(&mut self) {
        self.pins.clear();
        self.engines.clear();
        self.blocked_since = None;
    }

    /// `is_erased` says whether anybody has ever asked for a key to go.
    pub(crate) fn hear(
        &mut self,
        node: &Node,
        now: u64,
        observations: Vec<Observation>,
        is_erased: impl Fn(&Key) -> bool,
    ) {
        let mut removed = 0;
        for observation in observations {
            match observation {
                Observation::Lookup(lookup) => {
                    let Some((client, pin)) = lookup.asker.client().zip(lookup.pin) else { continue };
                    let groups = if pin == GROUPED { groups_of(&lookup.keys).to_vec() } else { Vec::new() };
                    let query = Query { groups, ..Query::of_chain(lookup.keys) };
                    let needed: Vec<Key> = query.needs(lookup.hits).map(|(key, _)| key).collect();
                    assert!(
                        needed.iter().all(|key| node.core.store().has(key)),
                        "a hit lacks a chunk that it needs"
                    );
                    self.pins.insert((client, pin), (now, needed));
                }
                Observation::Unpinned(asker, pin) => {
                    _ = asker.client().map(|client| self.pins.remove(&(client, pin)))
                }
                Observation::Described(name, _) => _ = self.engines.insert(name.model().to_owned()),
                Observation::Detached(client) => self.pins.retain(|(other, _), _| *other != client),
                Observation::Absent(key, Miss::Evicted) => {
                    let is_pinned =
                        self.pins.values().any(|(since, keys)| now < since + PIN_TTL && keys.contains(&key));
                    assert!(!is_pinned, "a pinned chunk was evicted");
                }
                Observation::Absent(key, why @ (Miss::Cleared | Miss::Expired)) => {
                    assert!(
                        why == Miss::Expired || is_erased(&key),
                        "{key:?} was erased, though nobody asked for that"
                    );
                    self.pins.values_mut().for_each(|(_, keys)| keys.retain(|other| *other != key));
                    if Name::of(&key).tenant == QUIET {
                        self.quiet_floor = 0;
                    }
                    removed += usize::from(why == Miss::Cleared);
                }
                _ => {}
            }
        }
        assert!(removed <= REMOVED_AT_ONCE, "one step has removed {removed} chunks");
    }

    pub(crate) fn check_shares(&self, node: &Node) {
        let used = |tenant| TenantUsage(node.core.store()).of(&tenant_name(tenant)).used_bytes;
        assert!(used(CAPPED) <= QUOTA, "a tenant is past its quota");
        assert!(
            used(QUIET) >= self.quiet_floor * PAGE,
            "a tenant has been pushed down to {} pages",
            used(QUIET) / PAGE
        );
    }

    /// A purge must hold up no write, and a fetch that nobody awaits must keep little from eviction.
    pub(crate) fn check_progress(&mut self, network: &Network, number: usize) {
        let node = &network.nodes[number];
        let statistics = node.core.statistics();
        let is_blocked = node.config.tiers.iter().zip(&statistics.tiers).any(|(&tier, counts)| {
            let mut own =
                network.tiers[tier].tasks.iter().filter(|task| task.sender.run == node.run).peekable();
            let is_purging = own.peek().is_some() && own.all(|task| matches!(task.work, Work::Purge(_)));
            is_purging && counts.up && counts.queued_chunks > 0 && network.clock >= node.paused_until
        });
        self.blocked_since = is_blocked.then(|| self.blocked_since.unwrap_or(network.clock));
        assert!(
            self.blocked_since.is_none_or(|since| network.clock < since + 1500),
            "writes wait for a purge"
        );
        if statistics.waiting_lookups == 0 {
            let promised: usize = self.pins.values().map(|(_, keys)| keys.len()).sum();
            let others = statistics.pinned_chunks.saturating_sub(statistics.views + promised as u64);
            assert!(others <= 24, "{others} chunks are pinned for nobody");
        }
    }
}

/// The books balance, and the pool has no chunk that is erased or too old.
pub(crate) fn check_pool(network: &mut Network, number: usize, clears: &[Clear], record: &Record) {
    books::check(network.nodes[number].core.store_mut());
    let node = &network.nodes[number];
    let (store, max_age) = (node.core.store(), node.config.max_age);
    let binding: Vec<&Clear> = clears.iter().filter(|clear| clear.binds[number]).collect();
    for chunk in Cached::all(store)
        .filter(|chunk| max_age.is_some() || binding.iter().any(|it| it.target.covers(&chunk.key())))
    {
        for part in chunk.parts() {
            let bytes = node.pool.data.read(&[Extent { length: 4, ..store.pages.extents(part)[0] }]);
            let erasure = binding.iter().find(|clear| clear.covers(&chunk.key(), &bytes, record));
            assert!(erasure.is_none(), "node {number} serves {:?} after {erasure:?}", chunk.key());
            let age = record.puts[put_of(&bytes)].map_or(0, |ended| node.heard_at.saturating_sub(ended));
            assert!(
                max_age.is_none_or(|most| age <= most.as_millis() as u64 + AGE_SLACK),
                "a chunk is {age} ms old"
            );
        }
    }
}
