//! When to tell a tier that a chain is in use, which also shows what it lacks of that.
//!
//! A tier sees none of the pool's hits, so its own LRU would evict a popular prefix first. But telling it at each
//! write would cost as much as the chain is long. So each written chunk pays for a few touches, and a chain is swept
//! when those cover it, or else once a minute while it grows or is hit.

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
    /// When a chunk last came from the tier or reached it.
    seen: Recent<Key, Instant, REMEMBERED>,
    /// When the chain that it ends was last put down to be asked for.
    doubted: Recent<Key, Instant, REMEMBERED>,
    credit: usize,
}

impl Freshness {
    pub(crate) fn note_seen(&mut self, key: Key, now: Instant) {
        self.seen.insert(key, now);
    }

    pub(crate) fn is_seen_after(&self, key: &Key, moment: Instant) -> bool {
        self.seen.get(key).is_some_and(|&seen| seen > moment)
    }

    /// Whether the chain that ends with this chunk is due for a sweep. It then is not for a while.
    pub(crate) fn take_doubt(&mut self, key: Key, now: Instant) -> bool {
        let swept = self.sweeps.get(&key).map(|sweep| &sweep.swept);
        let last = swept.max(self.seen.get(&key)).max(self.doubted.get(&key));
        let is_due = last.is_none_or(|&last| now >= last + STALE_AFTER);
        if is_due {
            self.doubted.insert(key, now);
        }
        is_due
    }

    /// Returns what to touch after writing these chunks, as `sweep` does.
    pub(crate) fn write(
        &mut self,
        store: &Store,
        keys: &[Key],
        is_coming: impl Fn(&Key) -> bool,
        now: Instant,
    ) -> Vec<Key> {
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
        let touched = self.sweep(store, keys, is_coming, now);
        self.credit = self.credit.saturating_sub(touched.len());
        touched
    }

    /// Returns these chunks and their ancestors, each before its parent, but for those that are on their way.
    pub(crate) fn sweep(
        &mut self,
        store: &Store,
        keys: &[Key],
        is_coming: impl Fn(&Key) -> bool,
        now: Instant,
    ) -> Vec<Key> {
        let mut swept = with_ancestors(store, keys);
        for key in swept.iter().rev().chain(keys) {
            let depth = parent_of(store, key)
                .map_or(0, |parent| self.sweeps.get(&parent).copied().map_or(SWEPT_KEYS, |it| it.depth));
            self.sweeps.insert(*key, Sweep { swept: now, depth: depth + 1 });
        }
        swept.retain(|key| !is_coming(key));
        swept
    }
}

fn parent_of(store: &Store, key: &Key) -> Option<Key> {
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
