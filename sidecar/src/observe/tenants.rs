//! The counts of each tenant's lookups. Clients choose the names, so only so many get a row, and fewer a label.

use hashbrown::HashMap;
use kvsidecar_protocol::messages::TenantStatistics;

use super::traffic::OTHER;
use crate::core::TenantUsage;

const ROWS: usize = 1024;
const LABELS: usize = 64;

/// The rows keep their order, so that a tenant keeps its label.
#[derive(Default)]
pub(crate) struct TenantRows {
    rows: Vec<TenantStatistics>,
    by_name: HashMap<String, usize>,
}

impl TenantRows {
    pub(crate) fn add_lookup(&mut self, tenant: &str, asked_chunks: u64, hit_chunks: u64) {
        let index = self.index_of(tenant);
        self.rows[index].asked_chunks += asked_chunks;
        self.rows[index].hit_chunks += hit_chunks;
    }

    /// Joins the counts with what the pool has of each tenant.
    pub(crate) fn statistics(&mut self, usage: &TenantUsage<'_>) -> Vec<TenantStatistics> {
        usage.names().take(ROWS + 1).for_each(|name| _ = self.index_of(name));
        if self.rows.iter().all(|row| row.name.is_empty()) {
            return Vec::new();
        }
        let with_usage = |row: &TenantStatistics| TenantStatistics {
            asked_chunks: row.asked_chunks,
            hit_chunks: row.hit_chunks,
            ..usage.of(&row.name)
        };
        let mut rows: Vec<TenantStatistics> = self.rows.iter().map(with_usage).collect();
        if let Some(&other) = self.by_name.get(OTHER) {
            let (bytes, chunks) = usage.total();
            rows[other].used_bytes += bytes - rows.iter().map(|row| row.used_bytes).sum::<u64>();
            rows[other].chunks += chunks - rows.iter().map(|row| row.chunks).sum::<u64>();
        }
        rows
    }

    fn index_of(&mut self, tenant: &str) -> usize {
        if let Some(&index) = self.by_name.get(tenant) {
            return index;
        }
        if self.rows.len() >= ROWS && tenant != OTHER {
            return self.index_of(OTHER);
        }
        self.by_name.insert(tenant.to_owned(), self.rows.len());
        self.rows.push(TenantStatistics { name: tenant.to_owned(), ..TenantStatistics::default() });
        self.rows.len() - 1
    }
}

/// The rows that get a label of their own, and one for the rest.
pub(crate) fn labelled(tenants: &[TenantStatistics]) -> Vec<TenantStatistics> {
    let mut rows = Vec::new();
    let mut other = None;
    for tenant in tenants {
        if rows.len() < LABELS && tenant.name != OTHER {
            rows.push(tenant.clone());
        } else {
            add(
                other.get_or_insert_with(|| TenantStatistics {
                    name: OTHER.into(),
                    ..TenantStatistics::default()
                }),
                tenant,
            );
        }
    }
    rows.extend(other);
    rows
}

fn add(sum: &mut TenantStatistics, more: &TenantStatistics) {
    sum.used_bytes += more.used_bytes;
    sum.chunks += more.chunks;
    sum.asked_chunks += more.asked_chunks;
    sum.hit_chunks += more.hit_chunks;
}
