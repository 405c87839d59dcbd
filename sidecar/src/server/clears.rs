//! A clear, whoever has asked for it: first the pool in steps, then the tiers, the record and the reply.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvsidecar_protocol::codec;
use kvsidecar_protocol::messages::{Code, Erased, Refusal, Selection};
use tracing::info;

use super::{Caller, Service};
use crate::cutoffs::Cutoff;
use crate::fleet::Announced;
use crate::store::Clearing;
use crate::tiering::{Erasure, Mark};

/// Between two steps, the loop only serves requests.
const PAUSE: Duration = Duration::from_micros(500);
const QUEUED: usize = 4096;

pub enum Asker {
    /// Other sidecars, through a shared tier's note.
    Peers { is_first_reading: bool },
    /// A `Clear`, whose reply waits for the tiers up to the deadline.
    Client { caller: Caller, seq: Option<u64>, deadline: Instant },
    /// An `Erase`.
    Command { caller: Caller, seq: Option<u64>, everywhere: bool },
}

pub struct Clears {
    /// One for each of the store's clears, in their order.
    askers: VecDeque<Asker>,
    next_step: Instant,
}

impl Clears {
    pub fn new() -> Self {
        Self { askers: VecDeque::new(), next_step: Instant::now() }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        (!self.askers.is_empty()).then_some(self.next_step)
    }
}

impl Service {
    /// Begins to clear all that this sidecar has of a selection, whatever its birth.
    pub(super) fn clear(&mut self, selection: Selection, asker: Asker) -> Result<(), Refusal> {
        if self.clears.askers.len() >= QUEUED {
            return Err(Code::Exhausted.because(format!("the limit of {QUEUED} waiting clears is reached")));
        }
        let new = self.store.cutoff_now(selection.clone());
        self.begin_clear(vec![Cutoff::at_any_time(selection)], vec![new], asker);
        Ok(())
    }

    /// Begins to clear what a shared tier says has been erased.
    pub(super) fn follow_peers(&mut self, Announced { cutoffs, is_first_reading }: Announced) {
        let is_new = |cutoff: &&Cutoff| cutoff.time > self.store.time_of_clear(&cutoff.selection);
        let new = cutoffs.iter().filter(is_new).cloned().collect();
        // A full table of namespaces records one name's clear for all names, so an old cutoff may still cover chunks.
        self.begin_clear(cutoffs, new, Asker::Peers { is_first_reading });
    }

    /// Takes a step if one is due, and returns the reply if a clear has ended that has one now.
    pub(super) fn continue_clear(&mut self, now: Instant) -> Option<(Caller, Vec<u8>)> {
        self.clears.next_deadline().filter(|&due| now >= due)?;
        let Some(clear) = self.store.continue_clear() else {
            self.clears.next_step = Instant::now() + PAUSE;
            return None;
        };
        let mark = self.end_clear(&clear);
        let count = clear.chunks;
        match self.clears.askers.pop_front().expect("each clear has an asker") {
            Asker::Peers { .. } => None,
            Asker::Client { caller, seq, deadline } => {
                let reply = self.reply_after_tiers(&caller, seq, mark, count, deadline)?;
                Some((caller, reply))
            }
            Asker::Command { caller, seq, everywhere } => {
                if let Some(carrier) = self.carrier.as_ref().filter(|_| everywhere) {
                    clear.new.iter().for_each(|cutoff| carrier.announce(cutoff));
                }
                let fates = self.carrier.iter().flat_map(|carrier| carrier.fates(everywhere)).collect();
                Some((caller, codec::encode(&Erased { count, fates }, seq)))
            }
        }
    }

    fn begin_clear(&mut self, covering: Vec<Cutoff>, new: Vec<Cutoff>, asker: Asker) {
        // A new pod reads all earlier erasures, which must not keep it cold.
        let is_old = new.is_empty() || matches!(asker, Asker::Peers { is_first_reading: true });
        if let Some(carrier) = self.carrier.as_mut().filter(|_| !is_old) {
            carrier.tiering.stop_warming();
        }
        self.store.begin_clear(covering, new);
        self.clears.askers.push_back(asker);
    }

    /// The cutoffs are recorded last, so that a crash has those of peers carried out again.
    fn end_clear(&mut self, clear: &Clearing) -> Option<Mark> {
        if clear.is_repetition() {
            return None;
        }
        let mark = self.erase_in_tiers(&Erasure::Clear(clear.covering.clone()));
        for cutoff in &clear.new {
            self.store.lift_stops(&cutoff.selection);
            self.audit_breaker.forget(&cutoff.selection);
            // A name's time takes an entry in the table of namespaces, so it is kept only if there is a use for it.
            if cutoff.selection == Selection::All || self.carrier.is_some() {
                self.store.record_clear(cutoff);
            }
        }
        let selections: Vec<_> = clear.new.iter().map(|cutoff| &cutoff.selection).collect();
        info!(?selections, chunks = clear.chunks, "cleared");
        mark
    }
}
