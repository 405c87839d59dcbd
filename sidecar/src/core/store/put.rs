//! Reserving pages and binding them to keys, for a client or for what comes from a tier.

use kvsidecar_protocol::control::{HoldKind, Name, ScopeId};
use kvsidecar_protocol::messages::{Code, Commit, Refusal, Reserve, Reserved};
use kvsidecar_protocol::{ClientId, Extent, HoldId, Key};

use super::room;
use super::state::{Pinned, Source, Store};
use crate::core::ids::ChunkId;
use crate::core::index::Tick;
use crate::core::policy::{Call, Event, Use};
use crate::core::query::Place;
use crate::core::scopes::{Origin, ScopeName};

pub(crate) fn reserve(store: &mut Store, request: &Reserve) -> Result<Reserved, Refusal> {
    store.clients.check_layout(request.client)?;
    let first = request.first_item as usize;
    store.clients.check_new_holds(request.client, request.first_hold, request.sizes.len() - first)?;
    let scope = store.scope_for(request.client, &request.tenant)?;
    // Nothing that is still of use should make way while stale chunks take room.
    store.reclaim();
    store.tick(Tick(0));
    store.set_may_decline(may_decline(store, request));

    let is_chain = request.anchors.is_empty();
    let parent_key = store.chains.parent(request.parent, &request.keys).filter(|_| is_chain);
    let parent = parent_key.and_then(|key| store.find(&key));
    let tip = parent.or_else(|| store.find(&store.chains.last_stored(&parent_key?)?));
    let cached: Vec<Option<ChunkId>> = request.keys.iter().map(|key| store.find(key)).collect();
    let anchors: Vec<ChunkId> = request.anchors.iter().filter_map(|key| store.find(key)).collect();
    // A chain never evicts itself.
    let mut own_chain = Pinned::default();
    store.pin(&mut own_chain, cached.iter().flatten().copied().chain(anchors).chain(tip));
    if is_chain {
        note_put(store, parent_key, &request.keys, &cached);
    }

    let slice_end = room::slice_end(store, request, &cached);
    let fitting = room::count_fitting(store, request, scope, tip, &cached);
    let mut extents = Vec::with_capacity(fitting);
    let mut previous = parent;
    let mut is_declined = false;
    for (item, &length) in request.sizes[..fitting].iter().enumerate() {
        let chunk = cached.get(item).copied().flatten();
        touch(store, chunk, std::mem::replace(&mut previous, chunk), is_chain);
        if item < first {
            continue;
        }
        if room::has_part(store, chunk, request.part) {
            extents.push(None);
            continue;
        }
        is_declined = !is_worth_its_room(store, request, scope, item, parent_key);
        if is_declined {
            break;
        }
        let key = request.keys.get(item).copied().filter(|_| request.parts > 1);
        let Some(part) = room::make_part(store, scope, length, request.contiguous, key) else { break };
        let id = HoldId(request.first_hold.0 + (item - first) as u64);
        store.hold(request.client, id, part, HoldKind::Reservation);
        extents.push(Some(store.pages.extents(part)));
    }
    store.unpin(own_chain);

    // A put of what the pool has is a use of that.
    if let Some(&Some(last)) = cached.last().filter(|_| extents.iter().all(Option::is_none)) {
        store.note_hit(last);
    }

    let end = first + extents.len();
    if is_declined {
        let last = cached[..end].iter().rev().flatten().next().copied().or(tip);
        store.counters.declined_chunks += (request.keys.len() - end) as u64;
        store.tell_policy(Event::Declined { keys: &request.keys[end..], last });
    } else if end < slice_end {
        store.counters.refused_chunks += (request.sizes.len() - end) as u64;
        let stored = request.keys.iter().take(end).next_back().copied();
        let stored = stored.or(tip.map(|chunk| store.index()[chunk].key));
        if let Some((&asked, stored)) = request.keys.last().zip(stored).filter(|_| is_chain) {
            store.chains.note_cut(asked, stored);
        }
    }
    Ok(Reserved { extents, growing: false, more: end == slice_end && end < request.sizes.len() })
}

/// Returns how many leading keys now have this part. Committing twice is committing once.
pub(crate) fn commit(store: &mut Store, request: &Commit) -> Result<u64, Refusal> {
    let &Commit { client, part, parts, .. } = request;
    store.clients.get(client)?;
    store.tick(Tick(0));
    let parent = store.chains.parent(request.parent, &request.keys);
    let mut previous = parent.and_then(|key| store.find(&key));
    let mut chunks = Vec::with_capacity(request.keys.len());
    let is_chain = request.anchors.is_empty();
    for (item, (&key, &id)) in request.keys.iter().zip(&request.holds).enumerate() {
        if let Some((id, hold)) = id.and_then(|id| Some((id, store.clients.get(client).ok()?.hold(id)?))) {
            // It is a view already if a sidecar died in this very commit, after it had bound the part.
            if hold.kind == HoldKind::Reservation {
                let name =
                    Name { key, part, parts, scope: store.pages[hold.part].scope, is_anchored: !is_chain };
                store.bind(hold.part, &name, request.anchors.get(item).copied(), Source::Client);
            }
            if request.keep {
                store.keep_as_view(client, id, hold);
            } else {
                store.release(client, &[id]);
            }
        }
        let chunk = store.find(&key);
        touch(store, chunk, std::mem::replace(&mut previous, chunk), is_chain);
        chunks.push(chunk);
    }
    // A stale chunk that was replaced has taken along what was anchored to it.
    chunks.iter_mut().for_each(|chunk| _ = chunk.take_if(|id| store.index().get(*id).is_none()));
    if is_chain {
        note_put(store, parent, &request.keys, &chunks);
    }
    store.finish_binding();
    Ok(chunks.iter().take_while(|&&chunk| room::has_part(store, chunk, part)).count() as u64)
}

/// Reserves all the parts of a chunk that a tier is to fill, from `first_hold` on, or else evicts nothing.
pub(crate) fn reserve_whole(
    store: &mut Store,
    (client, first_hold): (ClientId, HoldId),
    owner: &ScopeName,
    lengths: &[u64],
) -> Option<Vec<Extent>> {
    store.clients.check_new_holds(client, first_hold, lengths.len()).ok()?;
    let scope = store.scopes.open(owner).ok()?;
    store.reclaim();
    store.tick(Tick(0));
    let request = Reserve::new(client, first_hold, lengths.to_vec());
    if room::count_fitting(store, &request, scope, None, &[]) < lengths.len() {
        return None;
    }
    let holds: Vec<HoldId> = (first_hold.0..).map(HoldId).take(lengths.len()).collect();
    let mut extents = Vec::new();
    for (&id, &length) in holds.iter().zip(lengths) {
        // Among tenants, the count can be a chunk too high.
        let Some(part) = room::make_part(store, scope, length, false, None) else {
            store.release(client, &holds);
            return None;
        };
        store.hold(client, id, part, HoldKind::Reservation);
        extents.extend(store.pages.extents(part));
    }
    Some(extents)
}

/// Commits a chunk that has come from a tier, from one reservation for each part. They live on as views.
pub(crate) fn admit(
    store: &mut Store,
    (client, ids): (ClientId, &[HoldId]),
    (key, place): (Key, Place),
    origin: &Origin,
) -> Result<(), Refusal> {
    let scope = store.scopes.open(&origin.scope)?;
    let holder = store.clients.get(client)?;
    let holds: Vec<_> = ids.iter().filter_map(|&id| holder.hold(id)).collect();
    // The chunk may be another tenant's than the one that made the room.
    for hold in &holds {
        let part = &store.pages[hold.part];
        let demand = room::demand(store, scope, part.pages().into());
        if store.scopes[part.scope].tenant != demand.tenant && !room::meet_quota(store, demand) {
            return Err(Code::Exhausted.because("the tenant's quota is reached"));
        }
        store.recharge(hold.part, scope);
    }
    let anchor = place.parent().filter(|_| matches!(place, Place::Anchored(_)));
    for (part, (&id, &hold)) in (0..).zip(ids.iter().zip(&holds)) {
        let name = Name { key, part, parts: ids.len() as u16, scope, is_anchored: anchor.is_some() };
        store.bind(hold.part, &name, anchor, Source::Tier { birth: origin.birth });
        store.keep_as_view(client, id, hold);
    }
    follow(store, &key, place);
    store.finish_binding();
    Ok(())
}

/// Records a use of a chunk, and what it comes after.
pub(crate) fn follow(store: &mut Store, key: &Key, place: Place) {
    if let Some(chunk) = store.find(key) {
        store.touch(chunk, place.parent().and_then(|parent| store.find(&parent)));
    }
}

/// A tier gets only what the pool has taken, so beside one every put passes through the pool.
fn may_decline(store: &Store, request: &Reserve) -> bool {
    request.optional && store.tiers.is_empty()
}

/// `parent` is the key before its first.
fn is_worth_its_room(
    store: &mut Store,
    request: &Reserve,
    scope: ScopeId,
    item: usize,
    parent: Option<Key>,
) -> bool {
    let Some(key) = request.keys.get(item).filter(|key| may_decline(store, request) && !store.kept.has(key))
    else {
        return true;
    };
    let was_declined = |key: &Key| store.policy().was_declined(store.index(), key);
    if let Some(anchor) = request.anchors.get(item) {
        return !was_declined(anchor);
    }
    if store.find(key).is_some() || store.pages.reserved_parts(key) > 0 {
        return true;
    }
    if was_declined(key) || parent.is_some_and(|parent| item == 0 && was_declined(&parent)) {
        return false;
    }
    let pages = store.geometry().pages_for(request.sizes[item]).saturating_mul(request.parts.into());
    let demand = room::demand(store, scope, pages);
    // A tenant is entitled to what another must give up, whatever that is worth.
    if room::has_room(store, demand) || room::next_donor(store, demand) != Some(demand.tenant) {
        return true;
    }
    let (policy, index) = store.policy_mut();
    !policy.is_worth_less(index, key, demand.tenant)
}

fn touch(store: &mut Store, chunk: Option<ChunkId>, previous: Option<ChunkId>, is_chain: bool) {
    match chunk {
        Some(chunk) if is_chain => store.touch(chunk, previous.filter(|&id| store.index().get(id).is_some())),
        Some(chunk) => store.touch_anchored(chunk),
        None => {}
    }
}

fn note_put(store: &mut Store, parent: Option<Key>, keys: &[Key], found: &[Option<ChunkId>]) {
    store.tell_policy(Event::Used(Use { call: Call::Put, holds_pin: false, parent, keys, found }));
}
