//! What the store and the tiers' state add up to.

use kvsidecar_protocol::control::{Header, HoldKind};
use kvsidecar_protocol::messages::{Statistics, TenantStatistics, TierStatistics};

use super::store::Store;
use super::tiers::Tier;

/// It has no rows for tenants, of which there may be too many.
pub(super) fn of_store(store: &Store) -> Statistics {
    let (geometry, totals, pages) = (store.geometry(), store.index().totals(), &store.pages);
    let (erased_chunks, erased_pages) = store.scopes.erased();
    let used = pages.usable() - pages.free().count();
    // A page that a chunk fills only in part is in both counts.
    let erasing = pages.to_overwrite() + if erased_chunks > 0 { erased_pages } else { 0 };
    let mut stopped_models: Vec<String> = store.scopes.stopped_models().map(str::to_owned).collect();
    stopped_models.sort_unstable();
    Statistics {
        epoch: store.control.get(Header::Epoch),
        size_bytes: geometry.data_bytes(),
        capacity_bytes: geometry.bytes(pages.usable()),
        page_bytes: geometry.page_bytes(),
        used_bytes: geometry.bytes(used),
        held_bytes: geometry.bytes(used - totals.pages - pages.set_aside()),
        free_bytes: geometry.bytes(pages.free().count()),
        erasing_bytes: geometry.bytes(erasing.min(pages.usable())),
        chunks: totals.whole_chunks.saturating_sub(erased_chunks),
        pinned_chunks: totals.pinned_chunks,
        kept_bytes: geometry.bytes(store.kept.pages()),
        kept_limit_bytes: geometry.bytes(store.kept.limit()),
        kept_missing_chunks: store.kept.missing() as u64,
        clients: store.clients.iter().count() as u64,
        reservations: store.clients.count_holds(HoldKind::Reservation),
        views: store.clients.count_holds(HoldKind::View),
        models: store.scopes.model_statistics(),
        stopped_models,
        ..store.counters.clone()
    }
}

/// Without the name and the errors, which are the server's.
pub(super) fn of_tier(tier: &Tier) -> TierStatistics {
    TierStatistics {
        up: tier.is_ready(),
        shared: tier.traits.is_shared || tier.traits.is_read_only,
        latency_seconds: tier.link.latency().map(|latency| latency.as_secs_f64()),
        bytes_per_second: tier.link.bandwidth().map(|bandwidth| bandwidth as u64),
        ..tier.counts.clone()
    }
}

/// What the pool has of its tenants.
pub(crate) struct TenantUsage<'a>(pub &'a Store);

impl TenantUsage<'_> {
    /// Those with a quota, and then those with pages, the largest first.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let tenants = self.0.scopes.tenants();
        tenants.quotas().keys().chain(tenants.iter().map(|tenant| &tenant.name)).map(String::as_str)
    }

    pub(crate) fn of(&self, name: &str) -> TenantStatistics {
        let (tenants, geometry) = (self.0.scopes.tenants(), self.0.geometry());
        let (pages, chunks) = tenants.find(name).map_or((0, 0), |id| (tenants[id].pages, tenants[id].chunks));
        let quota_bytes = tenants.quotas().get(name).map(|&pages| geometry.bytes(pages));
        TenantStatistics {
            name: name.to_owned(),
            used_bytes: geometry.bytes(pages),
            quota_bytes,
            chunks,
            ..Default::default()
        }
    }

    /// The bytes and the chunks of all together.
    pub(crate) fn total(&self) -> (u64, u64) {
        let pages = &self.0.pages;
        (
            self.0.geometry().bytes(pages.usable() - pages.free().count() - pages.set_aside()),
            self.0.index().len() as u64,
        )
    }
}
