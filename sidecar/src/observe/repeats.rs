//! Tells when a scheduler asks again for a request that is still waiting, which is no reuse of its chunks.

use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;
use kvsidecar_protocol::Key;

use crate::core::Asker;
use crate::recent::Recent;

/// At least this many of the latest pins are known, and at most twice as many.
const PINS: usize = 14_000;

/// A chain, by its length and the hash of its last key.
type Chain = (usize, u64);

#[derive(Default)]
pub(crate) struct Repeats {
    chains: Recent<u64, Chain, PINS>,
    hasher: DefaultHashBuilder,
}

impl Repeats {
    /// Whether the last lookup under this pin, which has not been ended, was for these keys or a prefix of them.
    pub(crate) fn note(&mut self, asker: &Asker, pin: &str, keys: &[Key]) -> bool {
        let Some(last) = keys.last() else { return false };
        let id = self.hasher.hash_one((asker, pin));
        let earlier = self.chains.insert(id, (keys.len(), self.hasher.hash_one(last)));
        earlier.is_some_and(|(length, last)| {
            keys.get(length - 1).is_some_and(|key| self.hasher.hash_one(key) == last)
        })
    }

    pub(crate) fn end(&mut self, asker: &Asker, pin: &str) {
        let id = self.hasher.hash_one((asker, pin));
        self.chains.remove(&id);
    }
}
