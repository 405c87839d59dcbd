//! What the request loop and the recorder's thread hand to each other.

use std::sync::Arc;
use std::time::SystemTime;

use hashbrown::HashMap;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{CurvePoint, ReuseStatistics};

/// A lookup that would take a batch past either is dropped.
pub(crate) const BATCH_KEYS: usize = 1 << 18;
pub(crate) const BATCH_LOOKUPS: usize = 1 << 15;
/// A batch that is this part full is handed over without waiting for the loop's upkeep.
const EARLY: usize = 16;

pub(crate) struct Lookup {
    pub model: Arc<str>,
    pub keys: usize,
    /// `None` while reuse statistics are stopped: only the curve takes it then.
    pub counted_at: Option<SystemTime>,
}

#[derive(Default)]
pub(crate) struct Batch {
    pub lookups: Vec<Lookup>,
    /// Those of all the lookups, end to end.
    pub keys: Vec<Key>,
    /// The models whose chunks' size has changed.
    pub chunk_bytes: HashMap<Arc<str>, u64>,
    /// Whether puts may be declined, if that has changed.
    pub may_decline: Option<bool>,
    /// After how many of the lookups to start afresh.
    pub reset: Option<usize>,
}

impl Batch {
    pub(crate) fn is_empty(&self) -> bool {
        self.lookups.is_empty() && self.chunk_bytes.is_empty() && self.reset.is_none()
    }

    pub(crate) fn is_filling(&self) -> bool {
        self.keys.len() >= BATCH_KEYS / EARLY || self.lookups.len() >= BATCH_LOOKUPS / EARLY
    }
}

/// The worker locks it only to swap things in and out.
#[derive(Default)]
pub(crate) struct Shared {
    pub batch: Batch,
    /// The lookups of the batch that the worker has.
    pub in_progress: usize,
    pub reuse: ReuseStatistics,
    pub curve: Vec<CurvePoint>,
}
