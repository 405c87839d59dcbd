//! Finds out what the tiers have of a query that is no plain chain, before any of it is fetched.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::Memory;

use super::fetch::{Fetch, Item};
use super::flights::Dispatcher;
use crate::store::{Place, Query, Store};

/// What a search has settled on.
pub struct Plan {
    pub items: Vec<(Item, Place)>,
    /// How far the chain goes, and the prefix that the items make whole.
    pub leading: usize,
    pub prefix: usize,
}

/// Every key that a prefix longer than `in_pool` could need.
pub fn possible(query: &Query, in_pool: usize) -> Vec<(Item, Place)> {
    let mut items = of_chain(query, query.keys.len());
    for (role, group) in (1..).zip(&query.groups) {
        let chunks = group.needed(in_pool + 1).start..query.keys.len();
        items.extend(chunks.map(|chunk| ((group.keys[chunk], role), Place::Anchored(query.keys[chunk]))));
    }
    items
}

/// Asks for what is not known yet of `fetch`, which has the possible keys. Returns the plan once all is.
pub fn advance(
    store: &Store<impl Memory>,
    dispatcher: &mut Dispatcher<'_>,
    fetch: &Fetch,
    query: &Query,
    in_pool: usize,
) -> Option<Plan> {
    let has = |key: &Key| {
        let offered =
            |want| fetch.candidates(dispatcher.states, key, want).iter().any(|tier| want.has.has(tier));
        store.has(key) || dispatcher.wants.get(key).is_some_and(offered)
    };
    let leading = query.leading(has);
    // Past the pool's part of the chain only the next key is asked for at first, so that a miss costs little.
    let is_open = query.is_scattered || leading > query.leading(|key| store.has(key));
    let end = if is_open { query.keys.len() } else { leading };
    let groups =
        query.groups.iter().flat_map(|group| group.keys[..end].iter().skip(group.needed(in_pool + 1).start));
    let unknown: Vec<Key> =
        query.keys.iter().take(end + 1).chain(groups).filter(|key| !has(key)).copied().collect();

    let prefix = query.longest(has);
    let mut items = of_chain(query, if query.is_scattered { query.keys.len() } else { prefix });
    items.retain(|((key, _), _)| has(key));
    for (role, group) in (1..).zip(&query.groups) {
        items.extend(
            group.needed(prefix).map(|chunk| ((group.keys[chunk], role), Place::Anchored(query.keys[chunk]))),
        );
    }
    (!ask(dispatcher, fetch, &unknown)).then_some(Plan { items, leading, prefix })
}

pub fn of_chain(query: &Query, length: usize) -> Vec<(Item, Place)> {
    let before = |index: usize| index.checked_sub(1).map(|before| query.keys[before]);
    (0..length).map(|index| ((query.keys[index], 0), Place::After(before(index)))).collect()
}

/// Asks every tier at once. Returns whether any has yet to answer for one of the keys.
fn ask(dispatcher: &mut Dispatcher<'_>, fetch: &Fetch, keys: &[Key]) -> bool {
    let mut is_awaited = false;
    for tier in fetch.tiers.iter() {
        let mut unasked = Vec::new();
        for key in keys {
            let Some(want) = dispatcher.wants.get(key) else { continue };
            if fetch.candidates(dispatcher.states, key, want).has(tier) {
                is_awaited = true;
                unasked.extend((!want.asking.has(tier)).then_some(*key));
            }
        }
        for keys in unasked.chunks(dispatcher.states[tier].traits.asked_keys) {
            if !dispatcher.has_room(tier, true) {
                break;
            }
            dispatcher.ask(tier, keys.to_vec());
        }
    }
    is_awaited
}
