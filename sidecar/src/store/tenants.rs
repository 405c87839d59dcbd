//! Who has how much of the pool, and who gives way when it is full.
//!
//! The largest tenant gives way, and only to one that is smaller, so none is pushed below an equal share. Before
//! it come the tenants that have long been idle. What names no tenant counts as one tenant.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use kvsidecar_protocol::Timestamp;
use kvsidecar_protocol::control::{Memory, NamespaceSlot};
use kvsidecar_protocol::messages::{Reserve, TenantStatistics};

use super::Store;

/// In nanoseconds. It is measured by the clock, since a flood could make any number of requests or writes pass.
const IDLE_AFTER: u64 = 3600 * 1_000_000_000;

/// A small number, which is used again once its tenant has no namespace left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TenantId(pub u16);

#[derive(Default)]
pub struct Tenant {
    name: String,
    namespaces: u16,
    pub pages: u32,
    /// When one of its chunks was last used. Zero if none has been since the store was restored.
    pub used_at: Timestamp,
}

#[derive(Default)]
pub struct Tenants(Vec<Tenant>);

impl Tenants {
    fn find(&self, name: &str) -> Option<TenantId> {
        self.ids().find(|&id| self[id].namespaces > 0 && self[id].name == name)
    }

    /// Counts one more namespace of this tenant.
    pub fn join(&mut self, name: &str) -> TenantId {
        let known = self.find(name).map(|id| usize::from(id.0));
        let unused = || self.0.iter().position(|tenant| tenant.namespaces == 0);
        let index = known.or_else(unused).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.push(Tenant::default());
        }
        self.0[index].name = name.to_owned();
        self.0[index].namespaces += 1;
        TenantId(index as u16)
    }

    pub fn leave(&mut self, id: TenantId) {
        self[id].namespaces -= 1;
    }

    pub fn has_named_one(&self) -> bool {
        self.0.iter().any(|tenant| tenant.pages > 0 && !tenant.name.is_empty())
    }

    pub fn ids(&self) -> impl Iterator<Item = TenantId> + use<> {
        (0..self.0.len() as u16).map(TenantId)
    }
}

impl std::ops::Index<TenantId> for Tenants {
    type Output = Tenant;

    fn index(&self, id: TenantId) -> &Tenant {
        &self.0[usize::from(id.0)]
    }
}

impl std::ops::IndexMut<TenantId> for Tenants {
    fn index_mut(&mut self, id: TenantId) -> &mut Tenant {
        &mut self.0[usize::from(id.0)]
    }
}

/// One tenant's wish for more pages.
#[derive(Clone, Copy)]
pub struct Demand {
    pub tenant: TenantId,
    pub pages: u64,
    quota: Option<u32>,
}

impl Demand {
    /// Whether it would take a tenant that has this many pages past its quota.
    pub fn exceeds_quota(self, used: u64) -> bool {
        self.quota.is_some_and(|quota| used.saturating_add(self.pages) > quota.into())
    }
}

impl<M: Memory> Store<M> {
    /// Takes the place of all earlier quotas, which are in bytes, and evicts what is past them.
    pub fn set_quotas(&mut self, quotas: &BTreeMap<String, u64>) {
        let geometry = self.geometry();
        let pages = |bytes: u64| (bytes / geometry.page_bytes()).min(geometry.pages().into()) as u32;
        self.quotas = quotas.iter().map(|(name, &bytes)| (name.clone(), pages(bytes))).collect();
        for slot in self.namespaces.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            let quota = self.quotas.get(&self.namespaces.name(slot).tenant).copied();
            self.change_namespace(slot, |entry| entry.quota = quota);
            self.meet_quota(self.demand(slot, 0));
        }
    }

    /// Those with a quota, and those with pages.
    pub fn tenant_statistics(&self) -> Vec<TenantStatistics> {
        let geometry = self.geometry();
        let blank = |name: &String| TenantStatistics {
            name: name.clone(),
            quota_bytes: self.quotas.get(name).map(|&pages| geometry.bytes(pages)),
            ..TenantStatistics::default()
        };
        let mut rows: BTreeMap<_, _> = self.quotas.keys().map(|name| (name, blank(name))).collect();
        for (_, record) in self.namespaces.iter().filter(|(_, record)| record.pages > 0) {
            let row = rows.entry(&record.entry.name.tenant).or_insert_with_key(|name| blank(name));
            row.used_bytes += geometry.bytes(record.pages);
            row.chunks += record.chunks;
        }
        rows.into_values().collect()
    }

    /// Whether it matters who makes the room for this request: it would evict, and there are tenants.
    pub fn is_contested(&self, request: &Reserve) -> bool {
        self.namespaces.tenants.has_named_one() && self.shortfall(request) > 0
    }

    /// Whether a tenant would have to evict its own chunks for one with parts of these lengths.
    pub fn exceeds_quota(&self, tenant: &str, lengths: &[u64]) -> bool {
        let Some(&quota) = self.quotas.get(tenant) else { return false };
        let used = self.namespaces.tenants.find(tenant).map_or(0, |id| self.pages_of(id));
        let wanted: u64 = lengths.iter().map(|&length| self.geometry().pages_for(length)).sum();
        used + wanted > quota.into()
    }

    pub(super) fn demand(&self, slot: NamespaceSlot, pages: u64) -> Demand {
        let record = &self.namespaces[slot];
        Demand { tenant: record.tenant, pages, quota: record.entry.quota }
    }

    pub(super) fn pages_of(&self, tenant: TenantId) -> u64 {
        self.namespaces.tenants[tenant].pages.into()
    }

    /// Evicts the tenant's own chunks until the demand is within its quota, and returns whether it is.
    pub(super) fn meet_quota(&mut self, demand: Demand) -> bool {
        while demand.exceeds_quota(self.pages_of(demand.tenant)) {
            if !self.evict_from(demand.tenant) {
                return false;
            }
        }
        true
    }

    /// The tenant that loses a chunk for this demand, or for a smaller pool if there is no demand.
    pub(super) fn next_donor(&self, demand: Option<Demand>) -> Option<TenantId> {
        self.choose_donor(
            demand,
            self.free.count().into(),
            |tenant| self.pages_of(tenant),
            |tenant| self.index.oldest_leaf(tenant).is_some(),
        )
    }

    /// The same, if `free` pages were free, and tenants had other pages and other chunks to evict than they do.
    pub(super) fn choose_donor(
        &self,
        demand: Option<Demand>,
        free: u64,
        pages_of: impl Fn(TenantId) -> u64,
        can_give: impl Fn(TenantId) -> bool,
    ) -> Option<TenantId> {
        let asker = demand.map(|demand| demand.tenant);
        if demand.is_some_and(|demand| demand.exceeds_quota(pages_of(demand.tenant))) {
            return asker.filter(|&tenant| can_give(tenant));
        }
        // To free one run may take far more pages than it has, and they all count as the asker's.
        let least = demand.map_or(0, |demand| pages_of(demand.tenant).saturating_add(demand.pages.max(free)));
        let rank = |tenant: TenantId| {
            let used_at = self.namespaces.tenants[tenant].used_at;
            if Some(tenant) == asker {
                return Some((false, 0, Reverse(used_at)));
            }
            let is_idle = self.time.0.saturating_sub(used_at.max(self.started_at).0) >= IDLE_AFTER;
            (is_idle || pages_of(tenant) >= least).then_some((is_idle, pages_of(tenant), Reverse(used_at)))
        };
        let able = self.namespaces.tenants.ids().filter(|&tenant| can_give(tenant));
        able.filter_map(|tenant| Some((rank(tenant)?, tenant)))
            .max_by_key(|&(rank, _)| rank)
            .map(|(_, tenant)| tenant)
    }
}
