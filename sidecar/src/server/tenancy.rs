//! Keeps tenants apart, for the clients whose keys do not. A tenant's chunk is stored under a hash of its key and the
//! tenant's name, so the store and the tiers never see two tenants' chunks under one key.
//!
//! Release 0.1 stored it under the key as given. Such a chunk is moved to its tenant's key before any request that
//! gives the old one is carried out, whoever asks. A tenant's lookup asks the tiers for both at once.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Refusal;

use super::Service;
use crate::store::{PinOwner, Query};

impl Service {
    /// Whether it is the sidecar that keeps this asker's tenants apart.
    pub(super) fn is_scoped(&self, owner: &PinOwner) -> Result<bool, Refusal> {
        owner.client().map_or(Ok(true), |client| Ok(!self.store.keys_name_tenant(client)?))
    }

    /// Turns the keys that a client gave into those that the tenant's chunks are stored under.
    pub(super) fn scope(&mut self, tenant: &str, keys: &mut [Key]) {
        self.rekey(keys);
        if !tenant.is_empty() {
            keys.iter_mut().for_each(|key| *key = key.of_tenant(tenant));
        }
    }

    /// The same for the keys of a reservation or a commit: its own, its parent and its anchors.
    pub(super) fn scope_write(
        &mut self,
        owner: &PinOwner,
        tenant: &str,
        lists: [&mut [Key]; 3],
    ) -> Result<(), Refusal> {
        if self.is_scoped(owner)? {
            lists.into_iter().for_each(|keys| self.scope(tenant, keys));
        }
        Ok(())
    }

    pub(super) fn scope_queries(&mut self, tenant: &str, queries: &mut [Query]) {
        queries.iter_mut().flat_map(Query::key_lists).for_each(|keys| self.scope(tenant, keys));
    }

    /// A query for what the tiers may have under the keys as given. It goes on from what the pool has, and leaves
    /// out the keys that are known to be somebody else's.
    pub(super) fn unscoped_rest(&self, tenant: &str, mut given: Query) -> Query {
        for key in given.key_lists().flatten() {
            let scoped = key.of_tenant(tenant);
            if self.store.has(&scoped) || self.store.has(key) {
                *key = scoped;
            }
        }
        given
    }

    /// Moves the tenants' chunks that the pool has under these keys, which are as a client gave them.
    pub(super) fn rekey(&mut self, given: &[Key]) {
        let moved = self.store.rekey_for_tenants(given);
        if let Some(carrier) = self.carrier.as_mut().filter(|_| !moved.is_empty()) {
            carrier.tiering.note_rekeyed(&self.store, moved);
        }
    }
}
