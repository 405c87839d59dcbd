//! Stops the hits of a model whose audits keep failing. One mismatch may be one bad chunk, which the engine
//! removes. Several in a short run mean that something is still storing wrong ones.

use std::collections::{BTreeMap, VecDeque};

use kvsidecar_protocol::Namespace;
use kvsidecar_protocol::messages::{Selection, Tally};
use tracing::{error, warn};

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

impl Record {
    fn is_stopped(&self) -> bool {
        self.mismatches.len() == MISMATCHES
    }
}

#[derive(Default)]
pub struct AuditBreaker(BTreeMap<String, Record>);

impl AuditBreaker {
    pub fn note(&mut self, model: &str, tally: &Tally) {
        if tally.audit_mismatches > 0 {
            warn!(?model, mismatches = tally.audit_mismatches, "a hit differed from its recomputation");
            self.0.entry(model.to_owned()).or_default();
        }
        let Some(record) = self.0.get_mut(model).filter(|record| !record.is_stopped()) else { return };
        record.audits = record.audits.saturating_add(tally.audits);
        record.mismatches.retain(|&audit| record.audits - audit < AUDITS);
        for _ in 0..tally.audit_mismatches {
            record.mismatches.push_back(record.audits);
            if record.is_stopped() {
                error!(?model, "this model's audits keep failing, so its lookups miss until it is cleared");
                return;
            }
        }
    }

    pub fn is_stopped(&self, model: &str) -> bool {
        self.0.get(model).is_some_and(Record::is_stopped)
    }

    pub fn stopped(&self) -> Vec<String> {
        self.0.keys().filter(|model| self.is_stopped(model)).cloned().collect()
    }

    /// For the models of which nothing is left.
    pub fn forget(&mut self, cleared: &Selection) {
        self.0.retain(|model, _| !cleared.covers(&Namespace::new(model, "")));
    }
}
