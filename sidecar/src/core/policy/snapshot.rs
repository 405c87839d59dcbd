//! What a learner has recorded in the control segment, in a form that another sidecar can take over.

use kvsidecar_protocol::control::{Header, POLICY_ROWS};
use serde::{Deserialize, Serialize};

use super::usage::Usage;
use crate::core::host::Control;

#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    requests: u32,
    lead: u64,
    rows: Vec<Option<Vec<u64>>>,
}

impl Snapshot {
    pub(crate) fn of(control: &Control) -> Self {
        Self {
            requests: control.get(Header::Requests) as u32,
            lead: control.get(Header::Lead),
            rows: (0..POLICY_ROWS).map(|row| control.policy_row(row).map(Vec::from)).collect(),
        }
    }

    /// Leaves it for `Learner::load`.
    pub(crate) fn record(&self, control: &Control) {
        for (row, words) in self.rows.iter().take(POLICY_ROWS).enumerate() {
            control.set_policy_row(row, words.as_deref().and_then(|words| words.try_into().ok()));
        }
        control.set(Header::Lead, self.lead);
        control.set(Header::Requests, self.requests.into());
    }

    /// A usage of the same learner, with its age.
    pub(crate) fn usage(&self, word: u64) -> Option<(Usage, u32)> {
        let usage = Usage::from_word(word, u32::MAX);
        usage.is_known().then_some((usage, self.requests.saturating_sub(usage.request)))
    }
}
