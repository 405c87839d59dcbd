//! The keys that a write stores its chunks under.

use kvsidecar_protocol::messages::Commit;
use kvsidecar_protocol::{HoldId, Key};

use crate::attachment::Attachment;

/// Where a write goes.
pub struct Chain {
    /// One for each chunk, in order.
    pub keys: Vec<Key>,
    /// The key before the first.
    pub parent: Option<Key>,
    /// For a group's chunks, which are no chain: the chunk of the chain that each belongs to.
    pub anchors: Vec<Key>,
    /// Which part of each chunk is written.
    pub part: u16,
    /// How many parts each chunk has.
    pub parts: u16,
    /// Whether the sidecar may decline chunks that are worth less than what they would evict.
    pub optional: bool,
    /// Whose chunks they are, or empty.
    pub tenant: String,
}

impl Chain {
    /// The commit of the chunks from `first` on that there are holds for.
    pub(crate) fn commit(
        &self,
        attachment: &Attachment,
        first: usize,
        holds: Vec<Option<HoldId>>,
        keep: bool,
    ) -> Commit {
        Commit {
            client: attachment.id,
            keys: self.keys[first..first + holds.len()].to_vec(),
            parent: self.keys[..first].last().copied().or(self.parent).filter(|_| self.anchors.is_empty()),
            anchors: self.anchors.iter().skip(first).take(holds.len()).copied().collect(),
            holds,
            part: self.part,
            parts: self.parts,
            keep,
            tenant: self.tenant.clone(),
        }
    }
}
