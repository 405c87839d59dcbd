//! What a policy hears and what it is asked. The answers that are given here are those of LRU.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Header, POLICY_ROWS};
use kvsidecar_protocol::messages::Hint;

use super::snapshot::Snapshot;
use super::usage::{Call, Usage};
use crate::core::host::Control;
use crate::core::ids::{ChunkId, TenantId};
use crate::core::index::Index;

/// One call for the keys of a chain.
pub(crate) struct Use<'a> {
    pub call: Call,
    /// Whether it is a lookup that is known to be repeated, as one under a pin that its client has already.
    pub holds_pin: bool,
    /// The key that a put goes on from.
    pub parent: Option<Key>,
    pub keys: &'a [Key],
    /// The chunks of as many leading keys as the caller has looked for.
    pub found: &'a [Option<ChunkId>],
}

pub(crate) enum Event<'a> {
    /// A chunk has been given a part of this many pages.
    Stored {
        id: ChunkId,
        pages: u32,
        is_fetched: bool,
    },
    Used(Use<'a>),
    /// An anchored chunk has been used.
    UsedWithAnchor(ChunkId),
    /// It comes while the index still has the chunk.
    Removed {
        id: ChunkId,
        is_evicted: bool,
    },
    /// A chunk has become a leaf, or has ceased to be one.
    Flipped(ChunkId),
    Hinted(&'a Hint),
    /// A put of these keys was not worth its room. `last` is the deepest chunk that the pool has of their chain.
    Declined {
        keys: &'a [Key],
        last: Option<ChunkId>,
    },
    /// Another pool's chunks are about to come, with what its policy had learned.
    Adopted(&'a Snapshot),
    /// Such a chunk had this use, so many requests ago.
    Inherited {
        id: ChunkId,
        usage: Usage,
        age: u32,
    },
    /// From now on puts may be declined, or may not, as at the start.
    Puts {
        may_decline: bool,
    },
    /// The pool now has this many pages.
    Grown(u32),
}

pub(crate) trait Policy: Send {
    fn note(&mut self, _: &Index, _: Event<'_>) {}

    /// `is_owed` says whether a tier has yet to get a chunk.
    fn victim(
        &mut self,
        index: &Index,
        tenant: TenantId,
        _is_owed: &dyn Fn(ChunkId) -> bool,
    ) -> Option<ChunkId> {
        index.leaves(tenant).next()
    }

    /// Whether an earlier put of this key was declined, so that nothing which depends on it is worth storing.
    fn was_declined(&self, _: &Index, _: &Key) -> bool {
        false
    }

    /// Whether a new chunk is clearly worth less than the one that its tenant would give up for it.
    fn is_worth_less(&mut self, _: &Index, _: &Key, _: TenantId) -> bool {
        false
    }

    fn usage(&self, _: ChunkId) -> Usage {
        Usage::default()
    }

    /// The hits that a chunk promises for each request that it is held, if that is known.
    fn worth(&mut self, _: ChunkId) -> Option<f32> {
        None
    }

    /// That a chunk is ever used again, however long that takes, if it is known.
    fn chance_of_reuse(&self, _: ChunkId) -> Option<f32> {
        None
    }

    fn snapshot(&self) -> Option<Snapshot> {
        None
    }

    /// How many leaves it knows of, if it keeps them itself.
    #[cfg(any(test, feature = "fuzz"))]
    fn count_leaves(&self) -> Option<usize> {
        None
    }
}

pub(crate) struct Lru;

impl Lru {
    /// What another policy has learned would be out of date by the time that it is wanted again.
    pub(crate) fn new(control: &Control) -> Self {
        forget_counts(control);
        Self
    }
}

impl Policy for Lru {}

pub(crate) fn forget_counts(control: &Control) {
    (0..POLICY_ROWS).for_each(|row| control.set_policy_row(row, None));
    control.set(Header::Lead, 0);
}
