//! Keeps tenants apart, for the clients whose keys do not. A tenant's chunk is stored under a hash of its key and the
//! tenant's name, so the store and the tiers never see two tenants' chunks under one key.
//!
//! Release 0.1 stored it under the key as given. Nothing in a chunk says which kind of key it has, so such a chunk is
//! moved to its tenant's key when any request gives the old one. A tenant's lookup asks the tiers for both at once.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Refusal;

use super::miss::Miss;
use super::output::Asker;
use super::query::Query;
use super::store::Store;

/// Whether it is the sidecar that keeps this asker's tenants apart.
pub(crate) fn applies_to(store: &Store, asker: &Asker) -> Result<bool, Refusal> {
    asker.client().map_or(Ok(true), |client| Ok(!store.clients.get(client)?.entry.keys_name_tenant))
}

/// Turns the keys that a client gave into those that the tenant's chunks are stored under.
pub(crate) fn translate(store: &mut Store, tenant: &str, keys: &mut [Key]) {
    move_chunks(store, keys);
    if !tenant.is_empty() {
        keys.iter_mut().for_each(|key| *key = key.of_tenant(tenant));
    }
}

/// The same for each list of a request's keys, if it applies to the asker. Returns whether it does.
pub(crate) fn translate_all<'a>(
    store: &mut Store,
    asker: &Asker,
    tenant: &str,
    lists: impl IntoIterator<Item = &'a mut [Key]>,
) -> Result<bool, Refusal> {
    let applies = applies_to(store, asker)?;
    if applies {
        lists.into_iter().for_each(|keys| translate(store, tenant, keys));
    }
    Ok(applies)
}

/// A query for what the tiers may have under the keys as given. It goes on from what the pool has, and leaves
/// out the keys that are known to be somebody else's.
pub(crate) fn untranslated_rest(store: &Store, tenant: &str, mut given: Query) -> Query {
    for key in given.key_lists().flatten() {
        let translated = key.of_tenant(tenant);
        if store.has(&translated) || store.has(key) {
            *key = translated;
        }
    }
    given
}

/// Afterwards, no tenant has a chunk under any of these keys, which are as a client gave them.
pub(crate) fn move_chunks(store: &mut Store, given: &[Key]) {
    if !store.scopes.tenants().has_named_one() {
        return;
    }
    for old in given {
        let Some(id) = store.find(old) else { continue };
        let new = old.of_tenant(store.scopes[store.index()[id].scope].name.tenant());
        if new == *old {
            continue;
        }
        if store.find(&new).is_some() {
            store.remove(id, Miss::Evicted);
            continue;
        }
        store.index().find(&new).inspect(|&stale| store.remove(stale, Miss::Cleared));
        if store.index().get(id).is_some() {
            store.rekey(id, new);
        }
    }
}
