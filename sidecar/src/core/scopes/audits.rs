//! Decides when to stop the hits of a model whose audits keep failing. One mismatch may be one bad chunk, which the
//! engine removes. Several in a short run mean that something is still storing wrong ones.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use kvsidecar_protocol::messages::Tally;
use tracing::warn;

use super::name::ScopeName;

/// A model is stopped by this many mismatches within `AUDITS` audits.
const MISMATCHES: usize = 3;
const AUDITS: u64 = 100;

/// One model's audits since its first mismatch.
#[derive(Default)]
struct Record {
    audits: u64,
    /// The numbers of the latest audits that failed.
    mismatches: VecDeque<u64>,
}

#[derive(Default)]
pub(crate) struct Audits(HashMap<Arc<ScopeName>, Record>);

impl Audits {
    /// Returns whether the model is to be stopped.
    pub(crate) fn note(&mut self, model: &Arc<ScopeName>, tally: &Tally) -> bool {
        if tally.audit_mismatches > 0 {
            warn!(model = ?model.model(), mismatches = tally.audit_mismatches, "a hit differed from its recomputation");
            self.0.entry(model.clone()).or_default();
        }
        let Some(record) = self.0.get_mut(model) else { return false };
        record.audits = record.audits.saturating_add(tally.audits);
        record.mismatches.retain(|&audit| record.audits - audit < AUDITS);
        let new = tally.audit_mismatches.min(MISMATCHES as u64) as usize;
        record.mismatches.extend(std::iter::repeat_n(record.audits, new));
        let is_tripped = record.mismatches.len() >= MISMATCHES;
        if is_tripped {
            self.0.remove(model);
        }
        is_tripped
    }

    /// For the models of which nothing is left.
    pub(crate) fn forget(&mut self, is_erased: impl Fn(&ScopeName) -> bool) {
        self.0.retain(|model, _| !is_erased(model));
    }
}
