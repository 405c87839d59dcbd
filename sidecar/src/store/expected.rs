//! The parents of keys that a lookup has just missed, for the puts that follow it and name none.

use hashbrown::HashMap;
use kvsidecar_protocol::Key;

use super::eviction::Fingerprint;

/// In each of two generations. The older is dropped when the newer is full.
const REMEMBERED: usize = 14_000;

#[derive(Default)]
pub struct Expected {
    newer: HashMap<Fingerprint, Key>,
    older: HashMap<Fingerprint, Key>,
}

impl Expected {
    pub fn note(&mut self, keys: &[Key], hits: usize) {
        for pair in keys[hits.saturating_sub(1)..].windows(2).take(REMEMBERED) {
            if self.newer.len() == REMEMBERED {
                std::mem::swap(&mut self.newer, &mut self.older);
                self.newer.clear();
            }
            self.newer.insert(Fingerprint::of(&pair[1]), pair[0]);
        }
    }

    /// The key before a put's first: the one that it names, or else the one that a lookup had there.
    pub fn parent(&self, named: Option<Key>, keys: &[Key]) -> Option<Key> {
        named.or_else(|| {
            let first = Fingerprint::of(keys.first()?);
            self.newer.get(&first).or_else(|| self.older.get(&first)).copied()
        })
    }
}
