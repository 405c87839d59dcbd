//! What is remembered of chains for the puts that do not say enough of their own.

use std::collections::VecDeque;

use kvsidecar_protocol::Key;

use crate::recent::Recent;

const PARENTS: usize = 14_000;
const CUTS: usize = 256;

#[derive(Default)]
pub(crate) struct Chains {
    /// The parents of keys that a lookup has just missed, for a put that follows it and names none.
    parents: Recent<Key, Key, PARENTS>,
    /// Chains that were lately cut short for lack of room: the last key that was asked for, and the last that was
    /// stored. A put that continues such a chain would otherwise evict the chain's head to store its tail.
    cuts: VecDeque<(Key, Key)>,
}

impl Chains {
    pub(crate) fn note_lookup(&mut self, keys: &[Key], hits: usize) {
        for pair in keys[hits.saturating_sub(1)..].windows(2).take(PARENTS) {
            self.parents.insert(pair[1], pair[0]);
        }
    }

    /// The key before a put's first: the one that it names, or else the one that a lookup had there.
    pub(crate) fn parent(&self, named: Option<Key>, keys: &[Key]) -> Option<Key> {
        named.or_else(|| self.parents.get(keys.first()?).copied())
    }

    pub(crate) fn note_cut(&mut self, asked: Key, stored: Key) {
        if self.cuts.len() == CUTS {
            self.cuts.pop_front();
        }
        self.cuts.push_back((asked, stored));
    }

    pub(crate) fn last_stored(&self, asked: &Key) -> Option<Key> {
        self.cuts.iter().rev().find(|(key, _)| key == asked).map(|&(_, stored)| stored)
    }
}
