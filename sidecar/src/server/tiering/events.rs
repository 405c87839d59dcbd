//! What the tiers' tasks tell the thread that owns the store, and how that thread lends them pages.

use std::sync::{Arc, mpsc};
use std::time::{Instant, SystemTime};

use kvsidecar_protocol::{Extent, Generation, HoldId, Key, Timestamp};
use tokio::sync::oneshot;

use super::Shortfall;
use crate::pool::{Access, Pages};
use crate::server::Doorbell;
use crate::store::Place;
use crate::tiers::{Fault, Header};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct JobId(pub u64);

/// A chunk to fetch.
pub type Wanted = (Key, Place);

/// Reserved pages, and the hold of each part.
pub type Room = (Pages, Vec<HoldId>);

/// Asks for room for the leading chunks, and else for the reason.
pub struct RoomRequest {
    pub parent: Option<Key>,
    pub headers: Vec<Header>,
    pub since: Instant,
    pub reply: oneshot::Sender<(Vec<Room>, Option<Shortfall>)>,
}

pub enum Event {
    /// A tier has become usable.
    Up,
    Release(Vec<HoldId>),
    Reserve(RoomRequest),
    /// These chunks are in their pages, and right.
    Arrived {
        job: JobId,
        tier: usize,
        chunks: Vec<(Wanted, Header, Vec<HoldId>)>,
    },
    /// Where a query's chain ends, and its longest prefix, in the pool and the tiers together.
    Searched {
        job: JobId,
        leading: usize,
        longest: usize,
    },
    Fetched {
        job: JobId,
        stopped_at: Option<(Key, Shortfall)>,
    },
    /// `lacking` is what the tier turned out not to have of the batch's ancestors.
    Written {
        tier: usize,
        batch: u64,
        chunks: Vec<(Key, Generation)>,
        outcome: Result<(), Fault>,
        lacking: Vec<Key>,
    },
}

#[derive(Clone)]
pub struct Events {
    sender: mpsc::Sender<Event>,
    doorbell: Arc<Doorbell>,
}

impl Events {
    pub fn channel(doorbell: Arc<Doorbell>) -> (Self, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, doorbell }, receiver)
    }

    pub fn send(&self, event: Event) {
        // Nobody listens once the sidecar is stopping.
        let _ = self.sender.send(event);
        self.ring();
    }

    pub fn ring(&self) {
        self.doorbell.ring();
    }
}

/// Numbers the tiers' holds, and ties each to the `Pages` that it covers.
pub struct Lender {
    pub access: Arc<Access>,
    pub events: Events,
    next_hold: u64,
}

impl Lender {
    pub fn new(access: Arc<Access>, events: Events) -> Self {
        Self { access, events, next_hold: 0 }
    }

    pub fn next_hold(&self) -> HoldId {
        HoldId(self.next_hold)
    }

    /// Takes the next `parts` numbers, which the store has just made holds of.
    pub fn pages(&mut self, parts: usize, extents: Vec<Extent>, is_reservation: bool) -> Room {
        let holds: Vec<HoldId> = (self.next_hold..).map(HoldId).take(parts).collect();
        self.next_hold += parts as u64;
        let loan = Loan { holds: holds.clone(), events: self.events.clone() };
        (Pages::new(self.access.clone(), extents, is_reservation, loan), holds)
    }
}

struct Loan {
    holds: Vec<HoldId>,
    events: Events,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.events.send(Event::Release(std::mem::take(&mut self.holds)));
    }
}

pub fn now() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64))
}
