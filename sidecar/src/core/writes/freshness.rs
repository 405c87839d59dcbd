//! When to tell a tier that a written chunk's ancestors are in use.
//!
//! A tier sees none of the pool's hits, so its own LRU would evict a popular prefix first. But telling it at each
//! write would cost as much as the chain is long. So each written chunk pays for a few touches, and a chain is swept
//! when those cover it, or else once a minute.

use std::time::{Duration, Instant};

use hashbrown::HashSet;
use kvsidecar_protocol::Key;

use crate::core::store::{Cached, Store};
use crate::recent::Recent;

const TOUCHES_PER_WRITE: usize = 3;
/// The most keys in a sweep, from the chain's head on.
const SWEPT_KEYS: usize = 4096;
const STALE_AFTER: Duration = Duration::from_secs(60);
const REMEMBERED: usize = 1 << 15;

#[derive(Clone, Copy)]
struct Sweep {
    /// When the chunk's ancestors were last swept, and how many they are with it.
    swept: Instant,
    depth: usize,
}

#[derive(Default)]
pub(crate) struct Freshness {
    sweeps: Recent<Key, Sweep, REMEMBERED>,
    credit: usize,
}

impl Freshness {
    /// Returns what to touch after writing these chunks, each before its parent.
    pub(crate) fn write(&mut self, store: &Store, keys: &[Key], now: Instant) -> Vec<Key> {
        self.credit = (self.credit + TOUCHES_PER_WRITE * keys.len()).min(2 * SWEPT_KEYS);
        let (mut is_stale, mut cost) = (false, 0);
        for key in keys {
            let parent = parent_of(store, key);
            let before = parent
                .map_or(Some(Sweep { swept: now, depth: 0 }), |parent| self.sweeps.get(&parent).copied());
            let sweep = before.filter(|sweep| now < sweep.swept + STALE_AFTER);
            is_stale |= sweep.is_none();
            if parent.is_some_and(|parent| !keys.contains(&parent)) {
                cost += sweep.map_or(0, |sweep| sweep.depth.min(SWEPT_KEYS));
            }
            let sweep = sweep.unwrap_or(Sweep { swept: now, depth: 0 });
            self.sweeps.insert(*key, Sweep { depth: sweep.depth + 1, ..sweep });
        }
        if !is_stale && (cost == 0 || cost + keys.len() > self.credit) {
            return Vec::new();
        }
        let swept = with_ancestors(store, keys);
        self.credit = self.credit.saturating_sub(swept.len());
        for key in swept.iter().rev().chain(keys) {
            let depth = parent_of(store, key)
                .map_or(0, |parent| self.sweeps.get(&parent).copied().map_or(SWEPT_KEYS, |it| it.depth));
            self.sweeps.insert(*key, Sweep { swept: now, depth: depth + 1 });
        }
        swept
    }
}

pub(crate) fn parent_of(store: &Store, key: &Key) -> Option<Key> {
    Cached::find(store, key)?.parent()
}

/// The keys and their ancestors, each once, and each before its parent.
fn with_ancestors(store: &Store, keys: &[Key]) -> Vec<Key> {
    let (mut seen, mut listed) = (HashSet::new(), Vec::new());
    for key in keys {
        let start = listed.len();
        let line = store.index().lineage(store.find(key)).take_while(|&id| seen.insert(id));
        listed.extend(line.map(|id| store.index()[id].key));
        listed[start..].reverse();
    }
    listed.truncate(SWEPT_KEYS);
    listed.reverse();
    listed
}
