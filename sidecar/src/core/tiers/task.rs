//! A task is one call on one tier. The core starts and cancels tasks, and whoever carries them out reports events.

use std::sync::Arc;

use kvsidecar_protocol::{Extent, HoldId, Key};

use super::purge::{Purge, Purged};
use crate::core::scopes::{Erasure, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TaskId(pub u64);

/// Its text reaches logs and statistics, so it must hold no secret.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// The tier is left alone until a probe succeeds, and writes are tried again then.
    #[error("{0}")]
    Unreachable(String),
    /// Only this call has failed, as a write does on a store that is full or read-only.
    #[error("{0}")]
    Refused(String),
    /// The tier is well, and wants fewer calls. This one is made again later.
    #[error("{0}")]
    Throttled(String),
    /// The call was ended, or never made, because of another's failure.
    #[error("it is down")]
    Down,
}

/// How a tier is best called, and what it can do.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    /// The most that one read or write is given, though always one chunk.
    pub chunks: usize,
    pub bytes: u64,
    /// How many calls run at once, and how many reads may when the link is long enough to need them.
    pub parallel: usize,
    pub most_parallel: usize,
    /// The most keys that one call asks for.
    pub asked_keys: usize,
    /// Whether reads report their progress, and so are sent again when they fall silent.
    pub is_streamed: bool,
    pub is_read_only: bool,
    /// The most bytes a second that it is to be given, on average.
    pub write_rate: Option<u64>,
    /// Whether other sidecars may be using the same objects.
    pub is_shared: bool,
    /// Whether it can carry erasures to those, and whether its objects can be listed.
    pub has_notes: bool,
    pub can_list: bool,
}

impl Traits {
    /// For a tier that is near, or that has timeouts of its own.
    pub(crate) fn local(chunks: usize, bytes: u64, parallel: usize) -> Self {
        Self {
            chunks,
            bytes,
            parallel,
            most_parallel: parallel,
            asked_keys: 64,
            is_streamed: false,
            is_read_only: false,
            write_rate: None,
            is_shared: true,
            has_notes: false,
            can_list: false,
        }
    }
}

/// What a tier's object says of its chunk.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub key: Key,
    pub origin: Origin,
    /// Of each part.
    pub lengths: Vec<u64>,
}

impl Header {
    /// A chunk with more is written to no tier.
    pub(crate) const MAX_PARTS: usize = 440;

    pub(crate) fn payload_bytes(&self) -> u64 {
        self.lengths.iter().sum()
    }
}

/// One chunk's pages. Its holds come back in `Event::Released`, however its task ends.
#[derive(Clone, Debug)]
pub(crate) struct Held {
    pub holds: Vec<HoldId>,
    pub extents: Vec<Extent>,
}

#[derive(Clone, Debug)]
pub(crate) struct Removal {
    pub keys: Vec<Key>,
    /// If given, an object whose header names another tenant stays.
    pub tenant: Option<String>,
}

/// The server puts mapped pages in place of the holds.
#[derive(Debug)]
pub(crate) enum Work<Filled = Held, Empty = (Key, Held)> {
    Contains(Vec<Key>),
    /// Reads the headers of the leading keys that have an object.
    Peek(Vec<Key>),
    Read(Vec<Empty>),
    /// Afterwards the keys in `touch` are marked as used, in order. Either list may be empty.
    Write {
        chunks: Vec<(Header, Filled)>,
        touch: Vec<Key>,
    },
    Remove(Removal),
    Purge(Arc<Purge>),
    ReadErasures,
    WriteErasures(Vec<Erasure>),
}

#[derive(Debug)]
pub(crate) enum Command {
    Start {
        task: TaskId,
        tier: usize,
        work: Work,
    },
    /// Its end need not be reported. A stall also casts doubt on the tier and its idle connections.
    Cancel {
        task: TaskId,
        tier: usize,
        is_stalled: bool,
    },
}

#[derive(Debug)]
pub(crate) enum Received {
    /// The pages hold this object, and its checksum is right.
    Intact(Header),
    Absent,
    /// It has another length, or fails its checks.
    Wrong,
}

#[derive(Debug)]
pub(crate) enum Answer {
    Contains(Vec<bool>),
    /// `None` for one that fails its checks.
    Headers(Vec<Option<Header>>),
    Read(Vec<Received>),
    /// `lacking` is what the tier turned out not to have of the keys to touch.
    Written {
        lacking: Vec<Key>,
        /// With the headers, and after compression.
        stored_bytes: u64,
    },
    Purged(Purged),
    /// Each once.
    Erasures(Vec<Erasure>),
    Done,
}

pub(crate) enum Event {
    Health {
        tier: usize,
        is_up: bool,
    },
    /// A read has `bytes` in all so far.
    Progress {
        task: TaskId,
        bytes: u64,
    },
    /// If it brings chunks, it must come before the release of their holds.
    Ended {
        task: TaskId,
        tier: usize,
        outcome: Result<Answer, Fault>,
    },
    /// Nothing touches these holds' pages any more.
    Released(Vec<HoldId>),
}
