//! What comes out of the core: replies, commands for the tiers, and what is worth counting.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::codec::Request;
use kvsidecar_protocol::messages::{Describe, Explain, ReuseAction, Tally};
use kvsidecar_protocol::{ClientId, Key, limits};
use smallvec::SmallVec;

use super::miss::Miss;
use super::scopes::ScopeName;
use super::tiers::Command;

/// A connection to the socket.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Caller {
    pub peer: SmallVec<[u8; 8]>,
    /// A REQ socket puts an empty frame first, and expects one back.
    pub is_delimited: bool,
}

/// Who asks: an attached client, or a peer that never attached. The ids of pins are each asker's own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Asker {
    Client(ClientId),
    Connection(Caller),
}

impl Asker {
    pub(crate) fn client(&self) -> Option<ClientId> {
        match *self {
            Self::Client(client) => Some(client),
            Self::Connection(_) => None,
        }
    }
}

/// The requests that an engine waits for.
#[derive(Clone, Copy)]
pub(crate) enum Timed {
    Lookup,
    Acquire,
    Reserve,
    Commit,
}

impl Timed {
    pub(crate) fn of(request: &Request) -> Option<Self> {
        match request {
            Request::Lookup(_) | Request::Match(_) | Request::LookupRequestMsg(_) => Some(Self::Lookup),
            Request::Acquire(_) => Some(Self::Acquire),
            Request::Reserve(_) => Some(Self::Reserve),
            Request::Commit(_) => Some(Self::Commit),
            _ => None,
        }
    }
}

/// Where a request's reply goes.
#[derive(Clone)]
pub(crate) struct ReplyTo {
    pub caller: Caller,
    pub seq: Option<u64>,
    pub arrived: Instant,
    pub timed: Option<Timed>,
}

pub(crate) enum Output {
    Reply(ReplyTo, Vec<u8>),
    /// The reply is the statistics, of which the core has only a part.
    Report(ReplyTo, Option<ReuseAction>),
    /// The core knows nothing of the reply.
    Explain(ReplyTo, Explain),
    Command(Command),
    Observed(Observation),
}

/// Each name is that of the asker's model.
pub(crate) enum Observation {
    Lookup(Box<Answered>),
    Read {
        name: Arc<ScopeName>,
        chunks: usize,
        from_tiers: [u32; limits::TIERS],
    },
    /// One of the model's chunks takes this much room.
    Stored {
        name: Arc<ScopeName>,
        bytes: u64,
    },
    /// The puts have changed from those that may be declined to those that may not, or back.
    Puts {
        may_decline: bool,
    },
    /// The pool has lost this key, or had no room for it.
    Absent(Key, Miss),
    Unpinned(Asker, String),
    Described(Arc<ScopeName>, Describe),
    Tallied(Arc<ScopeName>, Tally),
    Detached(ClientId),
}

/// A lookup and its answer.
pub(crate) struct Answered {
    pub asker: Asker,
    pub pin: Option<String>,
    pub name: Arc<ScopeName>,
    pub tenant: String,
    pub keys: Vec<Key>,
    /// Each chunk's tokens, if the request gave them.
    pub offsets: Option<Vec<u32>>,
    pub hits: usize,
    /// The room that the first hit takes.
    pub hit_bytes: Option<u64>,
    pub from_tiers: [u32; limits::TIERS],
    /// Why the hits ended, if the store or the tiers can tell.
    pub miss: Option<Miss>,
    /// What it said that computing all that it asked for would take.
    pub recompute: Option<Duration>,
    pub waited: Duration,
}
