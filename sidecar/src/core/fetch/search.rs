//! Finds out what the tiers have of a query that is no plain chain, before any of it is fetched.

use std::ops::Range;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Group;

use super::missing::{Item, Missing};
use super::tasks::Reads;
use crate::core::context::Context;
use crate::core::ids::TierSet;
use crate::core::query::{Place, Query};
use crate::core::store::Store;

/// What a search has settled on.
pub(crate) struct Plan {
    pub items: Vec<(Item, Place)>,
    /// How far the chain goes, and the prefix that the items make whole.
    pub leading: usize,
    pub prefix: usize,
}

/// What is stored of a chain.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stock {
    /// Its leading chunks.
    pub leading: usize,
    /// The longest prefix that could be served.
    pub prefix: usize,
}

impl Stock {
    pub(crate) fn in_pool(store: &Store, query: &Query) -> Self {
        Self { leading: query.leading(|key| store.has(key)), prefix: query.longest(|key| store.has(key)) }
    }

    pub(super) fn all_of(query: &Query) -> Self {
        Self { leading: query.keys.len(), prefix: query.keys.len() }
    }
}

/// Every key that a prefix longer than `in_pool` could need.
pub(crate) fn possible(query: &Query, in_pool: usize) -> Vec<(Item, Place)> {
    items(query, query.keys.len(), |group| query.needed(group, in_pool + 1).start..query.keys.len())
}

/// Asks the allowed tiers for what is not known yet of the possible keys. Returns the plan once all is.
pub(crate) fn advance(
    cx: &mut Context,
    reads: &mut Reads,
    allowed: TierSet,
    query: &Query,
    in_pool: usize,
) -> Option<Plan> {
    let has = |key: &Key| {
        let is_offered = |missing: &Missing| {
            missing.candidates(key, allowed, &cx.tiers).iter().any(|tier| missing.offered_by().has(tier))
        };
        cx.store.has(key) || reads.keys.get(key).is_some_and(is_offered)
    };
    let leading = query.leading(has);
    // Past the pool's part of the chain only the next key is asked for at first, so that a miss costs little.
    let is_open = query.is_scattered || leading > query.leading(|key| cx.store.has(key));
    let end = if is_open { query.keys.len() } else { leading };
    let groups = query
        .groups
        .iter()
        .flat_map(|group| group.keys[..end].iter().skip(query.needed(group, in_pool + 1).start));
    let unknown: Vec<Key> = query
        .keys
        .iter()
        .take(end + 1)
        .skip(query.held)
        .chain(groups)
        .filter(|key| !has(key))
        .copied()
        .collect();

    let prefix = query.longest(has);
    let length = if query.is_scattered { query.keys.len() } else { prefix };
    let mut items = items(query, length, |group| query.needed(group, prefix));
    items.retain(|((key, _), _)| has(key));
    (!ask(cx, reads, allowed, &unknown)).then_some(Plan { items, leading, prefix })
}

/// So many leading chunks of the chain, and then a range of each group's.
fn items(query: &Query, length: usize, range: impl Fn(&Group) -> Range<usize>) -> Vec<(Item, Place)> {
    let mut items: Vec<_> =
        (query.held..length).map(|index| ((query.keys[index], 0), query.place(index))).collect();
    for (number, group) in query.groups.iter().enumerate() {
        items.extend(
            range(group).map(|index| ((group.keys[index], number + 1), Place::Anchored(query.keys[index]))),
        );
    }
    items
}

/// Asks every tier at once. Returns whether any has yet to answer for one of the keys.
fn ask(cx: &mut Context, reads: &mut Reads, allowed: TierSet, keys: &[Key]) -> bool {
    let mut is_awaited = false;
    for tier in allowed.iter() {
        let mut unasked = Vec::new();
        for key in keys {
            let Some(missing) = reads.keys.get(key) else { continue };
            if missing.candidates(key, allowed, &cx.tiers).has(tier) {
                is_awaited = true;
                unasked.extend((!missing.is_asked(tier)).then_some(*key));
            }
        }
        for keys in unasked.chunks(cx.tiers[tier].traits.asked_keys) {
            if !cx.tiers[tier].has_room(true, cx.now) {
                break;
            }
            reads.ask(cx, tier, keys.to_vec());
        }
    }
    is_awaited
}
