//! What has been erased, and when. A cutoff covers the chunks of its selection that were stored at or before its time.

use kvsidecar_protocol::messages::Selection;
use kvsidecar_protocol::{Namespace, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cutoff {
    pub selection: Selection,
    pub time: Timestamp,
}

impl Cutoff {
    /// For what is cleared on the spot, whatever its birth.
    pub fn at_any_time(selection: Selection) -> Self {
        Self { selection, time: Timestamp(u64::MAX) }
    }

    pub fn covers(&self, namespace: &Namespace, birth: Timestamp) -> bool {
        birth <= self.time && self.selection.covers(namespace)
    }

    /// Whether it covers all that another does.
    pub fn includes(&self, other: &Self) -> bool {
        other.time <= self.time && (self.selection == Selection::All || self.selection == other.selection)
    }
}
