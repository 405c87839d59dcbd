//! This client's side of its reservations and views. A hold's number is in the ledger from before it is asked
//! for until this process can no longer touch its pages, so declaring the ledger never frees too much.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread::Thread;

use kvsidecar_protocol::messages::{Code, Declare};
use kvsidecar_protocol::{ClientId, HoldId, limits};

use crate::error::Result;

/// What the sidecar has said of a hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    Asked,
    Granted,
    /// The sidecar is known not to hold them.
    Ended,
}

#[derive(Default)]
struct Entries {
    next: u64,
    live: BTreeSet<HoldId>,
    unsent: Unsent,
}

/// What the sidecar has yet to be told.
#[derive(Default)]
pub(crate) struct Unsent {
    pub(crate) released: Vec<HoldId>,
    pub(crate) unpinned: Vec<String>,
    /// A request got no reply, so the sidecar may hold more for us than we know of.
    pub(crate) in_doubt: bool,
}

pub(crate) struct Ledger {
    entries: Mutex<Entries>,
    keeper: Thread,
}

impl Ledger {
    pub(crate) fn new() -> Self {
        Self { entries: Mutex::default(), keeper: std::thread::current() }
    }

    /// Takes `count` consecutive numbers, and returns the first too.
    pub(crate) fn enter(&self, count: usize) -> Result<(Vec<HoldId>, HoldId)> {
        let mut entries = self.entries.lock().unwrap();
        if entries.live.len() + count > limits::HOLDS_PER_CLIENT {
            let most = limits::HOLDS_PER_CLIENT;
            return Err(Code::Exhausted
                .because(format!("the limit of {most} reservations and views per client is reached"))
                .into());
        }
        let first = entries.next;
        entries.next += count as u64;
        let ids: Vec<_> = (first..entries.next).map(HoldId).collect();
        entries.live.extend(&ids);
        Ok((ids, HoldId(first)))
    }

    /// Takes holds out of the ledger, and wakes the keeper if the sidecar may still have them.
    pub(crate) fn strike(&self, ids: &[HoldId], standing: Standing) {
        let mut entries = self.entries.lock().unwrap();
        for id in ids {
            entries.live.remove(id);
        }
        match standing {
            Standing::Ended => return,
            Standing::Granted => entries.unsent.released.extend_from_slice(ids),
            Standing::Asked => entries.unsent.in_doubt = true,
        }
        self.keeper.unpark();
    }

    pub(crate) fn take_unsent(&self) -> Unsent {
        std::mem::take(&mut self.entries.lock().unwrap().unsent)
    }

    pub(crate) fn declaration(&self, client: ClientId) -> Declare {
        let entries = self.entries.lock().unwrap();
        Declare { client, below: HoldId(entries.next), holds: entries.live.iter().copied().collect() }
    }

    pub(crate) fn doubt(&self) {
        self.entries.lock().unwrap().unsent.in_doubt = true;
    }

    /// Past the limit a pin is left to expire.
    pub(crate) fn unpin_later(&self, pin: String) {
        let unpinned = &mut self.entries.lock().unwrap().unsent.unpinned;
        if unpinned.len() < limits::PINS_PER_CLIENT {
            unpinned.push(pin);
        }
    }
}
