//! How much of a reservation can be given room, worked out before anything is evicted for it.
//!
//! A chunk of several parts is useless until it has them all, and its ranks ask one by one. So a part is given
//! room only if there is also room for what its chunk, and each chunk before it, still lacks.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Memory, NamespaceSlot};
use kvsidecar_protocol::messages::Reserve;

use super::index::{Chunk, ChunkId};
use super::tenants::{Demand, TenantId};
use super::{PartId, Store};

/// The parts of chunks with several that are reserved, and not yet committed. A restart forgets them, which for
/// a moment makes the store ask for more room than it needs.
#[derive(Default)]
pub struct Underway {
    keys: HashMap<PartId, Key>,
    counts: HashMap<Key, u16>,
}

impl Underway {
    pub fn begin(&mut self, part: PartId, key: Key) {
        self.keys.insert(part, key);
        let count = self.counts.entry(key).or_default();
        *count = count.saturating_add(1);
    }

    pub fn end(&mut self, part: PartId) {
        let Some(key) = self.keys.remove(&part) else { return };
        if let Entry::Occupied(mut count) = self.counts.entry(key) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub fn count(&self, key: &Key) -> u16 {
        self.counts.get(key).copied().unwrap_or(0)
    }
}

/// Evictions that are only thought through.
struct DryRun<'a, M, I> {
    store: &'a Store<M>,
    free: u64,
    /// For each tenant.
    accounts: Vec<Account<I>>,
}

struct Account<I> {
    pages: u64,
    removable: I,
    is_spent: bool,
}

impl<'a, M: Memory, I: Iterator<Item = &'a Chunk>> DryRun<'a, M, I> {
    fn pages_of(&self, tenant: TenantId) -> u64 {
        self.accounts[usize::from(tenant.0)].pages
    }

    fn grant(&mut self, demand: Demand) {
        self.accounts[usize::from(demand.tenant.0)].pages += demand.pages;
        self.free -= demand.pages;
    }

    fn evict(&mut self, demand: Demand) -> Option<&'a Chunk> {
        loop {
            let can_give = |tenant: TenantId| !self.accounts[usize::from(tenant.0)].is_spent;
            let donor =
                self.store.choose_donor(Some(demand), self.free, |tenant| self.pages_of(tenant), can_give)?;
            let account = &mut self.accounts[usize::from(donor.0)];
            if let Some(chunk) = account.removable.next() {
                account.pages -= u64::from(chunk.pages());
                self.free += u64::from(chunk.pages());
                return Some(chunk);
            }
            account.is_spent = true;
        }
    }
}

impl<M: Memory> Store<M> {
    /// How many more bytes would have to be free for this request to evict nothing.
    pub fn shortfall(&self, request: &Reserve) -> u64 {
        let all_pages = u64::from(self.geometry().pages());
        let cached: Vec<_> = request.keys.iter().map(|key| self.index.find(key)).collect();
        let parent = request.parent.and_then(|key| self.index.find(&key));
        let needs = self.needs(request, parent, &cached);
        let possible = needs.iter().take_while(|&&pages| pages <= all_pages);
        let mut short = 0;
        if request.contiguous {
            let mut free = self.free.clone();
            for &pages in possible {
                if free.take(pages as u32, true).is_none() {
                    short += pages;
                }
            }
        } else {
            short = possible.sum::<u64>().saturating_sub(self.free.count().into());
        }
        self.geometry().bytes(short.min(all_pages) as u32)
    }

    /// The item before which the request's slice ends.
    pub(super) fn slice_end(&self, request: &Reserve, cached: &[Option<ChunkId>]) -> usize {
        let mut left = request.slice_bytes.unwrap_or(u64::MAX);
        for (item, &size) in request.sizes.iter().enumerate().skip(request.first_item as usize) {
            if !self.has_part(cached.get(item).copied().flatten(), request.part) {
                if left == 0 {
                    return item;
                }
                left = left.saturating_sub(size);
            }
        }
        request.sizes.len()
    }

    pub(super) fn has_part(&self, chunk: Option<ChunkId>, part: u16) -> bool {
        chunk.is_some_and(|chunk| self.index[chunk].part(part).is_some())
    }

    /// How many leading items of the request eviction can make room for. Its own chain must be guarded.
    pub(super) fn count_fitting(
        &self,
        request: &Reserve,
        namespace: NamespaceSlot,
        parent: Option<ChunkId>,
        cached: &[Option<ChunkId>],
    ) -> usize {
        let mut dry_run = self.dry_run();
        let needs = self.needs(request, parent, cached);
        for (item, &pages) in needs.iter().enumerate() {
            // It saves a walk through the whole pool.
            if pages > self.usable_pages.into() {
                return item;
            }
            let demand = self.demand(namespace, pages);
            while dry_run.free < pages || pages > 0 && demand.exceeds_quota(dry_run.pages_of(demand.tenant)) {
                if dry_run.evict(demand).is_none() {
                    return item;
                }
            }
            dry_run.grant(demand);
        }
        needs.len()
    }

    /// Whether eviction can free a demand's pages in one run.
    pub(super) fn can_free_run(&self, demand: Demand) -> bool {
        let pages = demand.pages as u32;
        if self.free.longest_run() >= pages {
            return true;
        }
        let mut free = self.free.clone();
        let mut dry_run = self.dry_run();
        while let Some(chunk) = dry_run.evict(demand) {
            for &part in chunk.parts.iter().flatten() {
                self.parts[part].runs.iter().for_each(|&run| free.give(run));
            }
            if free.longest_run() >= pages {
                return true;
            }
        }
        false
    }

    fn dry_run(&self) -> DryRun<'_, M, impl Iterator<Item = &Chunk>> {
        let account = |tenant| Account {
            pages: self.pages_of(tenant),
            removable: self.index.removable(tenant),
            is_spent: false,
        };
        DryRun {
            store: self,
            free: self.free.count().into(),
            accounts: self.namespaces.tenants.ids().map(account).collect(),
        }
    }

    /// For each item up to the end of the slice, the pages that must be found for it and for the other ranks, whose
    /// parts are taken to be as large. What the chunks before the request lack counts with its first new item.
    fn needs(&self, request: &Reserve, parent: Option<ChunkId>, cached: &[Option<ChunkId>]) -> Vec<u64> {
        let mut earlier_parts = if request.parts > 1 { self.parts_lacking_up_to(parent) } else { 0 };
        let mut needs = Vec::with_capacity(request.sizes.len());
        for (item, &size) in request.sizes[..self.slice_end(request, cached)].iter().enumerate() {
            let chunk = cached.get(item).copied().flatten().map(|id| &self.index[id]);
            let missing = chunk.map_or(request.parts, |chunk| chunk.missing_parts().min(request.parts));
            let underway = request.keys.get(item).map_or(0, |key| self.underway.count(key));
            let lacking = u64::from(missing.saturating_sub(underway));
            if item < request.first_item as usize
                || chunk.is_some_and(|chunk| chunk.part(request.part).is_some())
            {
                earlier_parts += if request.parts > 1 { lacking } else { 0 };
                needs.push(0);
            } else {
                let parts = lacking.max(1) + std::mem::take(&mut earlier_parts);
                needs.push(self.geometry().pages_for(size).saturating_mul(parts));
            }
        }
        needs
    }

    /// The parts that nobody has reserved yet, in the unfinished chunks that end with `last`.
    fn parts_lacking_up_to(&self, last: Option<ChunkId>) -> u64 {
        let mut lacking = 0;
        for id in std::iter::successors(last, |&id| self.index.parent(id)) {
            let chunk = &self.index[id];
            if chunk.is_whole() {
                break;
            }
            lacking += u64::from(chunk.missing_parts().saturating_sub(self.underway.count(&chunk.key)));
        }
        lacking
    }
}
