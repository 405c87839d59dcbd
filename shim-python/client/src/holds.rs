//! This client's side of its reservations and views. A hold's number is in the ledger from before it is asked
//! for until this process can no longer touch its pages, so declaring the ledger never frees too much.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::Thread;

use kvsidecar_protocol::messages::{Code, Declare};
use kvsidecar_protocol::{ClientId, Extent, HoldId, limits};

use crate::attachment::Attachment;
use crate::buffer::Piece;
use crate::error::Result;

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

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Asked,
    Granted,
    /// The sidecar is known not to hold them.
    Ended,
}

/// Holds that are given back when this is dropped.
pub(crate) struct Holds {
    pub(crate) attachment: Arc<Attachment>,
    ids: Vec<HoldId>,
    standing: Standing,
}

impl Holds {
    /// Takes `count` consecutive numbers, and returns the first too.
    pub(crate) fn number(attachment: &Arc<Attachment>, count: usize) -> Result<(Self, HoldId)> {
        let mut entries = attachment.ledger.entries.lock().unwrap();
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
        Ok((Self { attachment: attachment.clone(), ids, standing: Standing::Asked }, HoldId(first)))
    }

    pub(crate) fn ids(&self) -> &[HoldId] {
        &self.ids
    }

    /// The sidecar has answered, and granted just the first `count`.
    pub(crate) fn granted(&mut self, count: usize) {
        self.standing = Standing::Granted;
        let ids = self.ids.split_off(count.min(self.ids.len()));
        drop(Self { attachment: self.attachment.clone(), ids, standing: Standing::Ended });
    }

    pub(crate) fn ended(mut self) {
        self.standing = Standing::Ended;
    }

    pub(crate) fn one_by_one(mut self) -> Vec<Self> {
        let one = |id| Self { attachment: self.attachment.clone(), ids: vec![id], standing: self.standing };
        std::mem::take(&mut self.ids).into_iter().map(one).collect()
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        if self.ids.is_empty() {
            return;
        }
        let ledger = &self.attachment.ledger;
        let mut entries = ledger.entries.lock().unwrap();
        for id in &self.ids {
            entries.live.remove(id);
        }
        match self.standing {
            Standing::Ended => return,
            Standing::Granted => entries.unsent.released.append(&mut self.ids),
            Standing::Asked => entries.unsent.in_doubt = true,
        }
        ledger.keeper.unpark();
    }
}

/// Pages that stay this client's until this is dropped.
pub struct Lease {
    pub(crate) hold: Holds,
    pub(crate) extents: Vec<Extent>,
    pub(crate) tenant: String,
}

impl Lease {
    /// The tenant that it was reserved or viewed for.
    pub fn tenant(&self) -> &str {
        &self.tenant
    }

    /// In bytes.
    pub fn length(&self) -> u64 {
        total_length(&self.extents)
    }

    /// Where its bytes are in this process.
    pub fn pieces(&self) -> Result<Vec<Piece>> {
        self.hold.attachment.pieces(&self.extents)
    }

    pub(crate) fn shares_mapping_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.hold.attachment, &other.hold.attachment)
    }
}

pub(crate) fn total_length(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.length).sum()
}
