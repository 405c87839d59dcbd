//! The order in which one tier gets its chunks: those most likely to be used again go first, and none goes before
//! its parent. So when writes outrun the tier or its budget, it lacks the tails of the least promising chains.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hashbrown::HashMap;
use kvsidecar_protocol::Key;

use crate::core::store::{Cached, Store};

/// Chances that differ by less than one of this many steps count as equal, and their chunks go in order of arrival.
const STEPS: f32 = 64.0;

/// It numbers the work in the order in which it was asked for, so that a flush can wait for what came before it.
pub(super) type Ticket = u64;

#[derive(Default)]
pub(super) struct Tickets {
    last: Ticket,
    /// How many pieces of work have each.
    open: BTreeMap<Ticket, u32>,
}

impl Tickets {
    pub(super) fn last(&self) -> Ticket {
        self.last
    }

    /// Work that follows from earlier work shares its ticket.
    pub(super) fn open(&mut self, shared: Option<Ticket>) -> Ticket {
        self.last += u64::from(shared.is_none());
        let ticket = shared.unwrap_or(self.last);
        *self.open.entry(ticket).or_default() += 1;
        ticket
    }

    pub(super) fn close(&mut self, ticket: Ticket) {
        let count = self.open.get_mut(&ticket).expect("a ticket is closed as often as it was opened");
        *count -= 1;
        if *count == 0 {
            self.open.remove(&ticket);
        }
    }

    pub(super) fn has_passed(&self, ticket: Ticket) -> bool {
        self.open.first_key_value().is_none_or(|(&first, _)| first > ticket)
    }
}

pub(super) struct Entry {
    pub ticket: Ticket,
    /// Whether it is written only because the tier has turned out to lack it.
    pub is_repair: bool,
    pub attempts: u8,
    promise: u8,
    /// Rises with each entry.
    turn: u64,
}

impl Entry {
    fn order(&self) -> (Reverse<u8>, u64) {
        (Reverse(self.promise), self.turn)
    }
}

#[derive(Default)]
pub(super) struct Queue {
    /// Those that wait, and those that are being written.
    entries: HashMap<Key, Entry>,
    waiting: BTreeMap<(Reverse<u8>, u64), Key>,
    turns: u64,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn is_waiting(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| self.waiting.contains_key(&entry.order()))
    }

    /// For a key that it has.
    pub(super) fn entry(&mut self, key: &Key) -> &mut Entry {
        self.entries.get_mut(key).expect("it is queued")
    }

    /// For a key that it lacks.
    pub(super) fn push(&mut self, store: &Store, key: Key, ticket: Ticket, is_repair: bool) {
        self.turns += 1;
        let promise = promise(store, &key);
        let entry = Entry { ticket, is_repair, attempts: 0, promise, turn: self.turns };
        self.waiting.insert(entry.order(), key);
        self.entries.insert(key, entry);
        for ancestor in lineage(store, &key).skip(1) {
            if !self.raise(&ancestor, promise) {
                break;
            }
        }
    }

    /// For a chunk that has been used again, and so have its ancestors.
    pub(super) fn note_use(&mut self, store: &Store, key: &Key) {
        let mut least = 1;
        for key in lineage(store, key) {
            if !self.has(&key) {
                break;
            }
            least = least.max(promise(store, &key));
            self.raise(&key, least);
        }
    }

    /// The next to be written. It keeps its entry until `remove` or `put_back`.
    pub(super) fn take_first(&mut self) -> Option<Key> {
        self.waiting.pop_first().map(|(_, key)| key)
    }

    pub(super) fn last(&self) -> Option<Key> {
        self.waiting.last_key_value().map(|(_, &key)| key)
    }

    pub(super) fn put_back(&mut self, key: Key) {
        self.waiting.insert(self.entries[&key].order(), key);
    }

    pub(super) fn remove(&mut self, key: &Key) -> Option<Ticket> {
        let entry = self.entries.remove(key)?;
        self.waiting.remove(&entry.order());
        Some(entry.ticket)
    }

    /// Returns whether it was lower.
    fn raise(&mut self, key: &Key, promise: u8) -> bool {
        let Some(entry) = self.entries.get_mut(key).filter(|entry| entry.promise < promise) else {
            return false;
        };
        let was_waiting = self.waiting.remove(&entry.order()).is_some();
        entry.promise = promise;
        if was_waiting {
            self.waiting.insert(entry.order(), *key);
        }
        true
    }
}

/// Until the policy can tell a chunk's chance, its uses so far stand for that.
fn promise(store: &Store, key: &Key) -> u8 {
    let Some(chunk) = Cached::find(store, key) else { return 0 };
    chunk.chance_of_reuse().map_or(chunk.reuses(), |chance| (chance * STEPS) as u8)
}

fn lineage<'a>(store: &'a Store, key: &Key) -> impl Iterator<Item = Key> + use<'a> {
    store.index().lineage(store.find(key)).map(|id| store.index()[id].key)
}
