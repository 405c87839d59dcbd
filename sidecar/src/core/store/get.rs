//! Matches, reads and removals by key. Only a chunk that has all its parts is a hit.

use std::borrow::Cow;

use kvsidecar_protocol::control::HoldKind;
use kvsidecar_protocol::messages::{Acquire, Acquired, Found, Matched, Refusal};
use kvsidecar_protocol::{HoldId, Key};

use super::state::Store;
use crate::core::ids::ChunkId;
use crate::core::index::Tick;
use crate::core::miss::Miss;
use crate::core::policy::{Call, Event, Use};
use crate::core::query::Query;

/// What the pool has of one chain.
pub(crate) struct Hit {
    pub matched: Matched,
    /// The leading chunks of the chain. Only those that the asker holds can be absent.
    run: Vec<Option<ChunkId>>,
    held: usize,
    /// The groups' chunks that the matched prefix needs.
    anchored: Vec<ChunkId>,
}

impl Hit {
    /// It is no use of any chunk.
    pub(crate) fn of(store: &Store, query: &Query) -> Self {
        let run = leading_run(store, &query.keys, query.held);
        let matched = query.matched(run.len(), |key| store.has(key));
        let anchored = query.anchored(matched.count as usize).filter_map(|(key, _)| store.whole(&key));
        Self { anchored: anchored.collect(), run, held: query.held, matched }
    }

    /// All that the matched prefix needs.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = ChunkId> {
        self.run[self.held..self.matched.count as usize].iter().flatten().chain(&self.anchored).copied()
    }
}

/// It counts as one lookup, of the first chain. Of the others, eviction hears only what the pool has.
///
/// The whole run counts as used, even past the hit: the engine will store what that part lacks.
pub(crate) fn note_lookup(store: &mut Store, queries: &[Query], hits: &[Hit], holds_pin: bool) {
    for (number, (query, hit)) in queries.iter().zip(hits).enumerate() {
        if number > 0 && hit.run.is_empty() {
            continue;
        }
        let keys = if number == 0 { &query.keys } else { &query.keys[..hit.run.len()] };
        touch_chain(store, &hit.run);
        store.chains.note_lookup(keys, hit.run.len());
        store.tell_policy(Event::Used(Use {
            call: Call::Lookup,
            holds_pin,
            parent: None,
            keys,
            found: &hit.run,
        }));
        hit.anchored.iter().for_each(|&id| store.touch_anchored(id));
        hit.run
            .iter()
            .flatten()
            .next_back()
            .into_iter()
            .chain(&hit.anchored)
            .for_each(|&id| store.note_hit(id));
    }
    let asked = queries[0].wanted() as u64;
    let found = hits.iter().map(|hit| hit.matched.count - hit.held as u64).max().unwrap_or(0);
    store.counters.lookups += 1;
    store.counters.asked_chunks += asked;
    store.counters.hit_chunks += found.min(asked);
}

/// For a lookup that is about to wait for the tiers. Eviction hears of it now, so that it makes room for the
/// fetched chunks with what it would know if they were put. Its answer then counts as the same lookup again.
pub(crate) fn announce_lookup(store: &mut Store, query: &Query, holds_pin: bool) {
    let found = leading_run(store, &query.keys, query.held);
    let call = Use { call: Call::Lookup, holds_pin, parent: None, keys: &query.keys, found: &found };
    store.tell_policy(Event::Used(call));
}

pub(crate) fn acquire(store: &mut Store, request: &Acquire) -> Result<Acquired, Refusal> {
    store.clients.check_layout(request.client)?;
    let (mut positions, mut keys) = (Vec::new(), Cow::from(&request.keys));
    if request.skip_missing {
        (positions, *keys.to_mut()) = (0..).zip(&request.keys).filter(|(_, key)| store.has(key)).unzip();
    }
    let run = leading_run(store, &keys, 0);
    let parts: Vec<_> = run.iter().flatten().map_while(|&id| store.index()[id].part(request.part)).collect();
    if let Some(first) = request.first_hold {
        store.clients.check_new_holds(request.client, first, parts.len())?;
        for (id, &part) in (first.0..).map(HoldId).zip(&parts) {
            store.hold(request.client, id, part, HoldKind::View);
        }
    }
    touch_chain(store, &run[..parts.len()]);
    // Eviction learns from chains alone.
    if !run.iter().flatten().next().is_some_and(|&first| store.index()[first].is_anchored) {
        store.chains.note_lookup(&keys, run.len());
        let call = Use { call: Call::Get, holds_pin: false, parent: None, keys: &keys, found: &run };
        store.tell_policy(Event::Used(call));
    }
    run.iter().flatten().next_back().inspect(|&&id| store.note_hit(id));
    store.counters.read_bytes += parts.iter().map(|&part| store.pages[part].length).sum::<u64>();
    let found = |id| Found {
        extents: store.pages.extents(id),
        word: store.control.generation_offset(store.pages[id].head()),
        generation: store.pages[id].generation,
    };
    positions.truncate(parts.len());
    Ok(Acquired { parts: parts.into_iter().map(found).collect(), positions })
}

/// Returns how many of these the pool had, and the keys of what was anchored to them, which goes too.
pub(crate) fn remove(store: &mut Store, keys: &[Key]) -> (u64, Vec<Key>) {
    let mut named: Vec<ChunkId> = keys.iter().filter_map(|key| store.find(key)).collect();
    named.sort_unstable();
    named.dedup();
    let anchored: Vec<ChunkId> =
        keys.iter().flat_map(|key| store.index().anchors().anchored_to(key)).collect();
    let anchored_keys = anchored.iter().map(|&id| store.index()[id].key).collect();
    for &id in anchored.iter().chain(&named) {
        if store.index().get(id).is_some() {
            store.remove(id, Miss::Cleared);
        }
    }
    (named.len() as u64, anchored_keys)
}

/// It goes on past any gap in the first `held`.
fn leading_run(store: &Store, keys: &[Key], held: usize) -> Vec<Option<ChunkId>> {
    let mut run = Vec::with_capacity(keys.len());
    run.extend(keys[..held].iter().map(|key| store.whole(key)));
    run.extend(keys[held..].iter().map(|key| store.whole(key)).take_while(Option::is_some));
    run
}

fn touch_chain(store: &mut Store, chain: &[Option<ChunkId>]) {
    store.tick(Tick(0));
    let mut parent = None;
    for &chunk in chain {
        if let Some(chunk) = chunk {
            store.touch(chunk, parent);
        }
        parent = chunk;
    }
}
