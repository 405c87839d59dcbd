//! Makes room for a reservation, after working out how much of it can be given room at all.
//!
//! A chunk of several parts is useless until it has them all, and its ranks ask one by one. So a part is given
//! room only if there is also room for what its chunk, and each chunk before it, still lacks.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::ScopeId;
use kvsidecar_protocol::messages::Reserve;

use super::state::Store;
use crate::core::ids::{ChunkId, PartId, TenantId};
use crate::core::index::Chunk;
use crate::core::scopes::{Demand, Donors};

/// Evictions for one tenant that are only thought through.
struct DryRun<'a> {
    store: &'a Store,
    asker: TenantId,
    /// The asker's pages, and the free ones.
    used: u64,
    free: u64,
    donors: Donors<'a>,
    removable: HashMap<TenantId, Box<dyn Iterator<Item = &'a Chunk> + 'a>>,
}

impl<'a> DryRun<'a> {
    fn new(store: &'a Store, asker: TenantId) -> Self {
        let (used, free) = (pages_of(store, asker), store.pages.free().count().into());
        let donors = store.scopes.tenants().donors(Some(asker));
        Self { store, asker, used, free, donors, removable: HashMap::new() }
    }

    fn evict(&mut self, demand: Demand) -> Option<&'a Chunk> {
        let index = self.store.index();
        let mut victim = None;
        let mut take = |tenant| {
            let chunks = self.removable.entry(tenant).or_insert_with(|| Box::new(index.removable(tenant)));
            victim = chunks.next();
            victim.map(|chunk| chunk.pages)
        };
        if demand.exceeds_quota(self.used) {
            take(self.asker);
        } else {
            self.donors.next(demand.least_donor(self.used, self.free), take)?;
        }
        let chunk = victim?;
        self.free += u64::from(chunk.pages);
        if chunk.tenant == self.asker {
            self.used -= u64::from(chunk.pages);
        }
        Some(chunk)
    }
}

pub(crate) fn demand(store: &Store, scope: ScopeId, pages: u64) -> Demand {
    store.scopes.tenants().demand(store.scopes[scope].tenant, pages)
}

/// Whether it can be met with no eviction.
pub(crate) fn has_room(store: &Store, demand: Demand) -> bool {
    demand.pages <= store.pages.free().count().into() && !demand.exceeds_quota(pages_of(store, demand.tenant))
}

/// The tenant that loses a chunk for this demand.
pub(crate) fn next_donor(store: &Store, demand: Demand) -> Option<TenantId> {
    let used = pages_of(store, demand.tenant);
    let first_leaf = |tenant| store.index().leaves(tenant).next().map(|_| 0);
    if demand.exceeds_quota(used) {
        return first_leaf(demand.tenant).map(|_| demand.tenant);
    }
    let least = demand.least_donor(used, store.pages.free().count().into());
    store.scopes.tenants().donors(Some(demand.tenant)).next(least, first_leaf)
}

/// Evicts the tenant's own chunks until the demand is within its quota, and returns whether it is.
pub(crate) fn meet_quota(store: &mut Store, demand: Demand) -> bool {
    while demand.exceeds_quota(pages_of(store, demand.tenant)) {
        if !store.evict_from(demand.tenant) {
            return false;
        }
    }
    true
}

/// Takes the place of all earlier quotas, which are in bytes, and evicts what is past them.
pub(crate) fn set_quotas(store: &mut Store, quotas: &BTreeMap<String, u64>) {
    let geometry = store.geometry();
    let pages = |bytes: u64| (bytes / geometry.page_bytes()).min(geometry.pages().into()) as u32;
    store
        .scopes
        .tenants_mut()
        .set_quotas(quotas.iter().map(|(name, &bytes)| (name.clone(), pages(bytes))).collect());
    store.hold_kept();
    for name in quotas.keys() {
        let tenants = store.scopes.tenants();
        if let Some(demand) = tenants.find(name).map(|tenant| tenants.demand(tenant, 0)) {
            meet_quota(store, demand);
        }
    }
}

/// Whether a tenant would have to evict its own chunks for one with parts of these lengths.
pub(crate) fn exceeds_quota(store: &Store, tenant: &str, lengths: &[u64]) -> bool {
    let tenants = store.scopes.tenants();
    let used = tenants.find(tenant).map_or(0, |id| pages_of(store, id));
    let wanted: u64 = lengths.iter().map(|&length| store.geometry().pages_for(length)).sum();
    tenants.quotas().get(tenant).is_some_and(|&quota| used + wanted > quota.into())
}

/// Evicts until a part fits, and allocates it.
pub(crate) fn make_part(
    store: &mut Store,
    scope: ScopeId,
    length: u64,
    contiguous: bool,
    key: Option<Key>,
) -> Option<PartId> {
    let demand = demand(store, scope, store.geometry().pages_for(length));
    if contiguous && !can_free_run(store, demand) || !meet_quota(store, demand) {
        return None;
    }
    loop {
        if let Some(part) = store.allocate(length, contiguous, scope, key) {
            assert!(
                !self::demand(store, scope, 0).exceeds_quota(pages_of(store, demand.tenant)),
                "a quota is a cap"
            );
            return Some(part);
        }
        store.evict_from(next_donor(store, demand)?);
        store.pages.note_full();
    }
}

/// How many more bytes would have to be free for this request to evict nothing.
pub(crate) fn shortfall(store: &Store, request: &Reserve) -> u64 {
    let all_pages = u64::from(store.geometry().pages());
    let cached: Vec<_> = request.keys.iter().map(|key| store.find(key)).collect();
    let needs = needs(store, request, request.parent.and_then(|key| store.find(&key)), &cached);
    let possible = needs.into_iter().take_while(|&pages| pages <= all_pages);
    let short = if request.contiguous {
        let mut free = store.pages.free().clone();
        possible.filter(|&pages| free.take(pages as u32, true).is_none()).sum()
    } else {
        possible.sum::<u64>().saturating_sub(store.pages.free().count().into())
    };
    store.geometry().bytes(short.min(all_pages) as u32)
}

/// The item before which the request's slice ends.
pub(crate) fn slice_end(store: &Store, request: &Reserve, cached: &[Option<ChunkId>]) -> usize {
    let mut left = request.slice_bytes.unwrap_or(u64::MAX);
    for (item, &size) in request.sizes.iter().enumerate().skip(request.first_item as usize) {
        if !has_part(store, cached.get(item).copied().flatten(), request.part) {
            if left == 0 {
                return item;
            }
            left = left.saturating_sub(size);
        }
    }
    request.sizes.len()
}

pub(crate) fn has_part(store: &Store, chunk: Option<ChunkId>, part: u16) -> bool {
    chunk.is_some_and(|chunk| store.index()[chunk].part(part).is_some())
}

/// How many leading items of the request eviction can make room for. Its own chain must be pinned.
pub(crate) fn count_fitting(
    store: &Store,
    request: &Reserve,
    scope: ScopeId,
    parent: Option<ChunkId>,
    cached: &[Option<ChunkId>],
) -> usize {
    let mut dry_run = DryRun::new(store, store.scopes[scope].tenant);
    let needs = needs(store, request, parent, cached);
    for (item, &pages) in needs.iter().enumerate() {
        // It saves a walk through the whole pool.
        if pages > store.pages.usable().into() {
            return item;
        }
        let demand = demand(store, scope, pages);
        while dry_run.free < pages || pages > 0 && demand.exceeds_quota(dry_run.used) {
            if dry_run.evict(demand).is_none() {
                return item;
            }
        }
        dry_run.used += pages;
        dry_run.free -= pages;
    }
    needs.len()
}

/// Whether eviction can free a demand's pages in one run.
fn can_free_run(store: &Store, demand: Demand) -> bool {
    if u64::from(store.pages.free().longest_run()) >= demand.pages {
        return true;
    }
    let mut free = store.pages.free().clone();
    let mut dry_run = DryRun::new(store, demand.tenant);
    while let Some(chunk) = dry_run.evict(demand) {
        chunk.parts().flat_map(|part| &store.pages[part].runs).for_each(|&run| free.give(run));
        if u64::from(free.longest_run()) >= demand.pages {
            return true;
        }
    }
    false
}

/// For each item up to the end of the slice, the pages that must be found for it and for the other ranks, whose
/// parts are taken to be as large. What the chunks before the request lack counts with its first new item.
fn needs(store: &Store, request: &Reserve, parent: Option<ChunkId>, cached: &[Option<ChunkId>]) -> Vec<u64> {
    let mut earlier_parts = if request.parts > 1 { parts_lacking_up_to(store, parent) } else { 0 };
    let mut needs = Vec::with_capacity(request.sizes.len());
    for (item, &size) in request.sizes[..slice_end(store, request, cached)].iter().enumerate() {
        let chunk = cached.get(item).copied().flatten();
        let missing = chunk.map_or(request.parts, |id| store.index()[id].missing_parts.min(request.parts));
        let reserved = request.keys.get(item).map_or(0, |key| store.pages.reserved_parts(key));
        let lacking = u64::from(missing.saturating_sub(reserved));
        if item < request.first_item as usize || has_part(store, chunk, request.part) {
            earlier_parts += if request.parts > 1 { lacking } else { 0 };
            needs.push(0);
        } else {
            let parts = lacking.max(1) + std::mem::take(&mut earlier_parts);
            needs.push(store.geometry().pages_for(size).saturating_mul(parts));
        }
    }
    needs
}

/// The parts that nobody has reserved yet, in the unfinished chunks that end with `last`.
fn parts_lacking_up_to(store: &Store, last: Option<ChunkId>) -> u64 {
    let unfinished =
        store.index().lineage(last).map(|id| &store.index()[id]).take_while(|chunk| !chunk.is_whole());
    unfinished
        .map(|chunk| u64::from(chunk.missing_parts.saturating_sub(store.pages.reserved_parts(&chunk.key))))
        .sum()
}

fn pages_of(store: &Store, tenant: TenantId) -> u64 {
    store.scopes.tenants()[tenant].pages.into()
}
