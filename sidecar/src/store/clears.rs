//! Clears go through the pool in steps, one clear after another, so that requests are served in between.
//!
//! A crash forgets a clear that has not ended. Nobody has been told by then that it is done, and it is not on record.

use hashbrown::HashMap;
use kvsidecar_protocol::control::Memory;

use super::{Departure, Store};
use crate::cutoffs::Cutoff;

/// A step ends when it has looked at this many chunks, or removed this many.
const SCANNED: usize = 1 << 14;
const REMOVED: usize = 1 << 10;

pub struct Clearing {
    /// The chunks that these cover are removed.
    pub covering: Vec<Cutoff>,
    /// What it adds to the record. These keep a tier's objects out of the pool from its beginning.
    pub new: Vec<Cutoff>,
    /// How many it has removed.
    pub chunks: u64,
    next_slot: usize,
}

impl Clearing {
    /// Whether all of it had been done before.
    pub fn is_repetition(&self) -> bool {
        self.new.is_empty() && self.chunks == 0
    }
}

impl<M: Memory> Store<M> {
    pub fn begin_clear(&mut self, covering: Vec<Cutoff>, new: Vec<Cutoff>) {
        self.clears.push_back(Clearing { covering, new, chunks: 0, next_slot: 0 });
    }

    /// Takes one step of the oldest clear, and returns it if that was its last. Views keep their bytes.
    pub fn continue_clear(&mut self) -> Option<Clearing> {
        let mut clear = self.clears.pop_front()?;
        self.remove_covered(&mut clear);
        if clear.next_slot < self.index.slots() {
            self.clears.push_front(clear);
            return None;
        }
        if !clear.is_repetition() {
            // What was evicted earlier has left bytes behind too.
            self.condemn_leftovers();
        }
        Some(clear)
    }

    fn remove_covered(&mut self, clear: &mut Clearing) {
        let before = self.index.len();
        let end = self.index.slots().min(clear.next_slot + SCANNED);
        let mut times = HashMap::new();
        while clear.next_slot < end && before - self.index.len() < REMOVED {
            let id = self.index.in_slot(clear.next_slot);
            clear.next_slot += 1;
            let Some(id) = id else { continue };
            let namespace = self.index[id].namespace;
            let time = *times.entry(namespace).or_insert_with(|| {
                let name = self.namespaces.name(namespace);
                clear
                    .covering
                    .iter()
                    .filter(|cutoff| cutoff.selection.covers(name))
                    .map(|cutoff| cutoff.time)
                    .max()
            });
            if time.is_some_and(|time| self.birth_of(id) <= time) {
                self.remove_chunk(id, Departure::Removed);
            }
        }
        clear.chunks += (before - self.index.len()) as u64;
    }
}
