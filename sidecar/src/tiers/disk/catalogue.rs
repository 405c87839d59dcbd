//! Which files there are, how large, and in what order they were last used.

use std::collections::BTreeMap;
use std::time::Instant;

use hashbrown::HashMap;
use kvsidecar_protocol::{Key, Timestamp};

struct Entry {
    bytes: u64,
    turn: u64,
    /// Not known of a file that was there at the start, until its header has been read.
    birth: Option<Timestamp>,
    /// Not known of a file that was there at the start.
    written: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Catalogue {
    entries: HashMap<Key, Entry>,
    by_turn: BTreeMap<u64, Key>,
    turns: u64,
    bytes: u64,
}

impl Catalogue {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    /// Least recently used first.
    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.by_turn.values()
    }

    pub(super) fn insert(&mut self, key: Key, bytes: u64) {
        self.remove(&key);
        self.turns += 1;
        self.entries.insert(key, Entry { bytes, turn: self.turns, birth: None, written: None });
        self.by_turn.insert(self.turns, key);
        self.bytes += bytes;
    }

    /// For a file that has just been written.
    pub(super) fn insert_new(&mut self, key: Key, bytes: u64, birth: Timestamp) {
        self.insert(key, bytes);
        self.entries
            .entry(key)
            .and_modify(|entry| (entry.birth, entry.written) = (Some(birth), Some(Instant::now())));
    }

    pub(super) fn has_from_before(&self, key: &Key, moment: Instant) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.written <= Some(moment))
    }

    pub(super) fn remove(&mut self, key: &Key) -> Option<u64> {
        let entry = self.entries.remove(key)?;
        self.by_turn.remove(&entry.turn);
        self.bytes -= entry.bytes;
        Some(entry.bytes)
    }

    pub(super) fn touch(&mut self, key: &Key) -> bool {
        let Some(entry) = self.entries.get_mut(key) else { return false };
        self.by_turn.remove(&entry.turn);
        self.turns += 1;
        entry.turn = self.turns;
        self.by_turn.insert(self.turns, *key);
        true
    }

    /// A birth that is known stays, since the file may have been replaced while its header was read.
    pub(super) fn set_birth(&mut self, key: &Key, birth: Timestamp) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.birth.get_or_insert(birth);
        }
    }

    /// All but those whose births are known, and spared.
    pub(super) fn except_births(&self, is_spared: impl Fn(Timestamp) -> bool) -> Vec<Key> {
        let others = self.entries.iter().filter(|(_, entry)| !entry.birth.is_some_and(&is_spared));
        others.map(|(&key, _)| key).collect()
    }
}
