//! When to tell a tier that a written chunk's ancestors are in use.
//!
//! A tier sees none of the pool's hits, so its own LRU would evict a popular prefix first. But telling it at each
//! write would cost as much as the chain is long. So each written chunk pays for a few touches, and a chain is swept
//! when those cover it, or else once a minute.

use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::Memory;

use crate::recent::Recent;
use crate::store::Store;

const TOUCHES_PER_WRITE: usize = 3;
/// The most keys in a sweep, from the chain's head on.
const SWEPT_KEYS: usize = 4096;
const STALE_AFTER: Duration = Duration::from_secs(60);
const REMEMBERED: usize = 1 << 15;

#[derive(Clone, Copy)]
struct Stamp {
    /// When the chunk's ancestors were last swept, and how many they are with it.
    swept: Instant,
    depth: usize,
}

#[derive(Default)]
pub struct Freshness {
    stamps: Recent<Key, Stamp, REMEMBERED>,
    credit: usize,
}

impl Freshness {
    /// Returns what to touch after writing these chunks, each before its parent.
    pub fn write(&mut self, store: &Store<impl Memory>, keys: &[Key], now: Instant) -> Vec<Key> {
        self.credit = (self.credit + TOUCHES_PER_WRITE * keys.len()).min(2 * SWEPT_KEYS);
        let (mut is_stale, mut cost) = (false, 0);
        for key in keys {
            let parent = store.parent(key);
            let before = parent
                .map_or(Some(Stamp { swept: now, depth: 0 }), |parent| self.stamps.get(&parent).copied());
            let stamp = before.filter(|stamp| now < stamp.swept + STALE_AFTER);
            is_stale |= stamp.is_none();
            if parent.is_some_and(|parent| !keys.contains(&parent)) {
                cost += stamp.map_or(0, |stamp| stamp.depth.min(SWEPT_KEYS));
            }
            let stamp = stamp.unwrap_or(Stamp { swept: now, depth: 0 });
            self.stamps.insert(*key, Stamp { depth: stamp.depth + 1, ..stamp });
        }
        if !is_stale && (cost == 0 || cost + keys.len() > self.credit) {
            return Vec::new();
        }
        let swept = store.with_ancestors(keys, SWEPT_KEYS);
        self.credit = self.credit.saturating_sub(swept.len());
        for key in swept.iter().rev().chain(keys) {
            let depth = store
                .parent(key)
                .map_or(0, |parent| self.stamps.get(&parent).copied().map_or(SWEPT_KEYS, |it| it.depth));
            self.stamps.insert(*key, Stamp { swept: now, depth: depth + 1 });
        }
        swept
    }
}
