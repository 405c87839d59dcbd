//! What the machine says and hears, and the numbers of its flights and holds.

use hashbrown::HashSet;
use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::messages::Release;
use kvsidecar_protocol::{ClientId, Extent, Generation, HoldId, Key};

use super::Removal;
use crate::cutoffs::Cutoff;
use crate::store::Store;
use crate::tiers::{Fault, Header};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlightId(pub u64);

/// One chunk's pages. Its holds come back in `Event::Released`, however its flight ends.
#[derive(Clone, Debug)]
pub struct Loan {
    pub holds: Vec<HoldId>,
    pub extents: Vec<Extent>,
}

/// The carrier puts its own kinds of pages in place of the loans.
#[derive(Debug)]
pub enum Work<Lent = Loan, Empty = (Key, Loan)> {
    Contains(Vec<Key>),
    /// Reads the headers of the leading keys that have an object.
    Peek(Vec<Key>),
    Read(Vec<Empty>),
    /// Afterwards the keys in `touch` are marked as used, in order.
    Write {
        chunks: Vec<(Header, Lent)>,
        touch: Vec<Key>,
    },
    Remove(Removal),
    /// It spares what later flights write.
    Clear(Vec<Cutoff>),
}

#[derive(Debug)]
pub enum Command {
    Start {
        flight: FlightId,
        tier: usize,
        work: Work,
    },
    /// Its end need not be reported. A stall also casts doubt on the tier and its idle connections.
    Cancel {
        flight: FlightId,
        tier: usize,
        is_stalled: bool,
    },
}

#[derive(Debug)]
pub enum Received {
    /// The pages hold this object, and its checksum is right.
    Intact(Header),
    Absent,
    /// It has another length, or fails its checks.
    Wrong,
}

#[derive(Debug)]
pub enum Answer {
    Contains(Vec<bool>),
    /// `None` for one that fails its checks.
    Headers(Vec<Option<Header>>),
    Read(Vec<Received>),
    /// `lacking` is what the tier turned out not to have of the keys to touch.
    Written {
        lacking: Vec<Key>,
    },
    Removed,
    /// How many objects it has deleted.
    Cleared(u64),
}

pub enum Event {
    Health {
        tier: usize,
        is_up: bool,
    },
    /// A read has `bytes` in all so far.
    Progress {
        flight: FlightId,
        bytes: u64,
    },
    /// If it brings chunks, it must come before the release of their loans.
    Ended {
        flight: FlightId,
        tier: usize,
        outcome: Result<Answer, Fault>,
    },
    Released(Vec<HoldId>),
}

pub struct Port {
    pub client: ClientId,
    next_hold: u64,
    next_flight: u64,
    reserved: HashSet<HoldId>,
    /// Those of `reserved` to which a tier may have written.
    written: HashSet<HoldId>,
    commands: Vec<Command>,
}

impl Port {
    pub fn new(client: ClientId) -> Self {
        Self {
            client,
            next_hold: 0,
            next_flight: 0,
            reserved: HashSet::new(),
            written: HashSet::new(),
            commands: Vec::new(),
        }
    }

    pub fn start(&mut self, tier: usize, work: Work) -> FlightId {
        let flight = FlightId(self.next_flight);
        self.next_flight += 1;
        self.commands.push(Command::Start { flight, tier, work });
        flight
    }

    pub fn cancel(&mut self, flight: FlightId, tier: usize, is_stalled: bool) {
        self.commands.push(Command::Cancel { flight, tier, is_stalled });
    }

    pub fn take_commands(&mut self) -> Vec<Command> {
        std::mem::take(&mut self.commands)
    }

    /// Pages for a chunk with parts of these lengths, if eviction can make room for all of them.
    pub fn reserve(&mut self, store: &mut Store<impl Memory>, tenant: &str, lengths: &[u64]) -> Option<Loan> {
        let extents = store.reserve_chunk(self.client, HoldId(self.next_hold), tenant, lengths)?;
        let loan = self.loan(lengths.len(), extents);
        self.reserved.extend(&loan.holds);
        self.written.extend(&loan.holds);
        Some(loan)
    }

    /// For the pages of a chunk that the tier turned out not to have.
    pub fn note_unwritten(&mut self, holds: &[HoldId]) {
        for hold in holds {
            self.written.remove(hold);
        }
    }

    /// Whether pages that were reserved for reads have yet to come back.
    pub fn has_reservations(&self) -> bool {
        !self.reserved.is_empty()
    }

    /// A view of a chunk, with its header and its generation. `None` if it is gone.
    pub fn lend(&mut self, store: &mut Store<impl Memory>, key: &Key) -> Option<(Loan, Header, Generation)> {
        let lent = store.lend(self.client, HoldId(self.next_hold), key).ok()??;
        let loan = self.loan(lent.lengths.len(), lent.extents);
        let header =
            Header { key: *key, birth: lent.birth, namespace: lent.namespace, lengths: lent.lengths };
        Some((loan, header, lent.generation))
    }

    pub fn release(&mut self, store: &mut Store<impl Memory>, holds: Vec<HoldId>) {
        for hold in &holds {
            self.reserved.remove(hold);
            if self.written.remove(hold) {
                store.condemn_unless_committed(self.client, *hold);
            }
        }
        store.release(&Release { client: self.client, holds }).expect("our own client never dies");
    }

    fn loan(&mut self, parts: usize, extents: Vec<Extent>) -> Loan {
        let holds = (self.next_hold..).map(HoldId).take(parts).collect();
        self.next_hold += parts as u64;
        Loan { holds, extents }
    }
}
