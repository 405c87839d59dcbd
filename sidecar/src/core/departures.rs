//! The keys that have lately left the pool, for clients that tell a router what is cached.

use std::collections::VecDeque;

use kvsidecar_protocol::messages::{Departed, Departures};
use kvsidecar_protocol::{Key, limits};

#[derive(Default)]
pub(super) struct DepartureLog {
    keys: VecDeque<Key>,
    /// How many there have been in this epoch.
    end: u64,
}

impl DepartureLog {
    pub(super) fn push(&mut self, key: Key) {
        if self.keys.len() == limits::BATCH {
            self.keys.pop_front();
        }
        self.keys.push_back(key);
        self.end += 1;
    }

    /// `is_back` leaves out the keys that have been stored again.
    pub(super) fn since(&self, request: &Departures, epoch: u64, is_back: impl Fn(&Key) -> bool) -> Departed {
        let behind = request
            .after
            .filter(|&(asked, _)| asked == epoch)
            .and_then(|(_, seen)| self.end.checked_sub(seen));
        let skipped = behind.and_then(|behind| self.keys.len().checked_sub(behind as usize));
        let keys =
            skipped.map(|skipped| self.keys.range(skipped..).filter(|key| !is_back(key)).copied().collect());
        Departed { keys, position: (epoch, self.end) }
    }
}
