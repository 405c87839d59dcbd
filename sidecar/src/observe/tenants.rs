//! The counts of each tenant's lookups. Clients choose the names, so only so many get a row, and fewer a label.

use hashbrown::HashMap;
use kvsidecar_protocol::limits;
use kvsidecar_protocol::messages::TenantStatistics;

use super::traffic::OTHER;

const LABELS: usize = 64;

/// The rows keep their order, so that a tenant keeps its label.
#[derive(Default)]
pub struct TenantRows {
    rows: Vec<TenantStatistics>,
    by_name: HashMap<String, usize>,
}

impl TenantRows {
    pub fn add_lookup(&mut self, tenant: &str, asked_chunks: u64, hit_chunks: u64) {
        let index = self.index_of(tenant);
        self.rows[index].asked_chunks += asked_chunks;
        self.rows[index].hit_chunks += hit_chunks;
    }

    /// Joins the counts with what the store says of each tenant.
    pub fn statistics(&mut self, stored: &[TenantStatistics]) -> Vec<TenantStatistics> {
        let indices: Vec<usize> = stored.iter().map(|tenant| self.index_of(&tenant.name)).collect();
        if self.rows.iter().all(|row| row.name.is_empty()) {
            return Vec::new();
        }
        let mut rows = self.rows.clone();
        for (index, tenant) in indices.into_iter().zip(stored) {
            add(&mut rows[index], tenant);
            rows[index].quota_bytes = tenant.quota_bytes.filter(|_| tenant.name == rows[index].name);
        }
        rows
    }

    fn index_of(&mut self, tenant: &str) -> usize {
        if let Some(&index) = self.by_name.get(tenant) {
            return index;
        }
        if self.rows.len() >= limits::NAMESPACES && tenant != OTHER {
            return self.index_of(OTHER);
        }
        self.by_name.insert(tenant.to_owned(), self.rows.len());
        self.rows.push(TenantStatistics { name: tenant.to_owned(), ..TenantStatistics::default() });
        self.rows.len() - 1
    }
}

/// The rows that get a label of their own, and one for the rest.
pub fn labelled(tenants: &[TenantStatistics]) -> Vec<TenantStatistics> {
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
