//! Reservations and views as values, which are struck from the ledger when they are dropped.

use std::sync::Arc;

use kvsidecar_protocol::{Extent, HoldId};

use crate::attachment::Attachment;
use crate::error::Result;
use crate::ledger::Standing;
use crate::piece::Piece;

/// Holds that are given back when this is dropped.
pub(crate) struct Holds {
    pub(crate) attachment: Arc<Attachment>,
    ids: Vec<HoldId>,
    standing: Standing,
}

impl Holds {
    /// Takes `count` consecutive numbers, and returns the first too.
    pub(crate) fn number(attachment: &Arc<Attachment>, count: usize) -> Result<(Self, HoldId)> {
        let (ids, first) = attachment.ledger.enter(count)?;
        Ok((Self { attachment: attachment.clone(), ids, standing: Standing::Asked }, first))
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
        if !self.ids.is_empty() {
            self.attachment.ledger.strike(&self.ids, self.standing);
        }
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
