//! The requests that ask for a prefix of a chain, and so may have to wait for the tiers.

use std::time::{Duration, Instant};

use kvsidecar_protocol::Namespace;
use kvsidecar_protocol::codec::{self, Envelope};
use kvsidecar_protocol::lookup::LookupResponseMsg;
use kvsidecar_protocol::messages::{Acquire, Count, Matched, Refusal};

use super::{Caller, Service};
use crate::observe::{Timed, Timing};
use crate::store::{Pin, PinOwner, Query};
use crate::tiering::{Provenance, Request};

/// A request without its keys.
pub struct Question {
    pub caller: Caller,
    pub seq: Option<u64>,
    pub arrived: Instant,
    pub owner: PinOwner,
    /// Taken away if the pin is ended or replaced before there is an answer.
    pub pin: Option<String>,
    pub form: Form,
    /// What computing the whole chain would take.
    pub recompute: Option<Duration>,
    /// Whether it leaves no trace in the store or the statistics.
    pub is_peek: bool,
    pub tenant: String,
}

pub enum Form {
    Chunks,
    Match,
    Tokens { lookup_id: String, offsets: Vec<u32> },
    Acquire(Acquire),
}

impl Form {
    pub fn timed(&self) -> Timed {
        if matches!(self, Self::Acquire(_)) { Timed::Acquire } else { Timed::Lookup }
    }

    fn lookup_id(&self) -> Option<&str> {
        if let Self::Tokens { lookup_id, .. } = self { Some(lookup_id) } else { None }
    }
}

fn of_run(hits: usize) -> Matched {
    Matched { count: hits as u64, leading: hits as u64, shorter: Vec::new() }
}

impl Service {
    /// Returns the reply, unless it has to wait.
    pub(super) fn ask(&mut self, question: Question, query: Query, wait_ms: Option<u32>) -> Option<Vec<u8>> {
        if let Some(pin) = &question.pin {
            self.cancel_pin(&question.owner, pin);
        }
        let deadline = match question.recompute {
            Some(_) => wait_ms.map(|wait| question.arrived + Duration::from_millis(wait.into())),
            None => Some(self.deadline(wait_ms)),
        };
        let is_stopped = self.is_stopped(&question.owner);
        let Some(carrier) = self.carrier.as_mut().filter(|_| !is_stopped) else {
            return Some(self.answer(question, query, Provenance::default()));
        };
        if let Some(provenance) = carrier.tiering.answer_now(&self.store, &query) {
            return Some(self.answer(question, query, provenance));
        }
        let model =
            question.owner.client().and_then(|client| self.store.model_of(client)).unwrap_or_default();
        let namespace = Namespace::new(model, &question.tenant);
        let request = Request { query, namespace, deadline, recompute: question.recompute };
        let arrived = question.arrived;
        carrier.tiering.fetch(&mut self.store, question, request, arrived);
        None
    }

    pub(super) fn unpin(&mut self, owner: &PinOwner, pin: &str) {
        self.cancel_pin(owner, pin);
        self.store.unpin(owner, pin);
        self.observer.repeats.end(owner, pin);
    }

    pub(super) fn answer(&mut self, question: Question, query: Query, provenance: Provenance) -> Vec<u8> {
        // An acquire that passes over gaps stands for a lookup and a read, and counts as both.
        let is_lookup = !matches!(&question.form, Form::Acquire(request) if !request.skip_missing);
        let matched = match is_lookup.then(|| self.look_up(&question, &query, &provenance)).transpose() {
            Ok(matched) => matched.unwrap_or_else(|| of_run(0)),
            Err(refusal) => {
                let lookup_id = question.form.lookup_id();
                return self
                    .refuse(&refusal, Envelope { seq: question.seq, lookup_id, ..Envelope::default() });
            }
        };
        let seq = question.seq;
        match question.form {
            Form::Chunks => codec::encode(&Count { count: matched.count }, seq),
            Form::Match => codec::encode(&matched, seq),
            Form::Tokens { lookup_id, offsets } => {
                let num_hit_tokens = offsets[..matched.count as usize].iter().copied().map(u64::from).sum();
                codec::encode(&LookupResponseMsg { lookup_id, num_hit_tokens }, seq)
            }
            Form::Acquire(request) => {
                self.acquire(&Acquire { keys: query.keys, ..request }, seq, &provenance)
            }
        }
    }

    fn look_up(
        &mut self,
        question: &Question,
        query: &Query,
        provenance: &Provenance,
    ) -> Result<Matched, Refusal> {
        let Question { owner, pin, form, .. } = question;
        let is_stopped = self.is_stopped(owner);
        let expires = || Instant::now() + self.pin_ttl;
        let pinning = pin.clone().map(|id| Pin { owner: owner.clone(), id, expires: expires() });
        let mut matched = match form {
            _ if question.is_peek && is_stopped => of_run(0),
            _ if question.is_peek => self.store.peek(query),
            _ if is_stopped => of_run(self.store.lookup(&[], pinning)?),
            Form::Match => self.store.match_groups(query, pinning)?,
            _ => of_run(self.store.lookup(&query.keys, pinning)?),
        };
        matched.leading = matched.leading.max(provenance.leading as u64);
        if question.is_peek {
            return Ok(matched);
        }
        self.observer.tenants.add_lookup(&question.tenant, query.keys.len() as u64, matched.count);
        let offsets = if let Form::Tokens { offsets, .. } = form { Some(offsets.as_slice()) } else { None };
        let waited = question.arrived.elapsed();
        let timing = question.recompute.map(|recompute| Timing { recompute, waited });
        self.note_lookup((owner, pin.as_deref()), (&query.keys, offsets), &matched, provenance, timing);
        Ok(matched)
    }

    fn acquire(&mut self, request: &Acquire, seq: Option<u64>, provenance: &Provenance) -> Vec<u8> {
        match self.store.acquire(request) {
            Ok(acquired) => {
                let model = self.store.model_of(request.client).unwrap_or_default();
                self.observer.read(model, acquired.parts.len(), &provenance.from_tiers);
                codec::encode(&acquired, seq)
            }
            Err(refusal) => self.refuse(&refusal, Envelope { seq, ..Envelope::default() }),
        }
    }

    fn cancel_pin(&mut self, owner: &PinOwner, pin: &str) {
        for question in self.carrier.iter_mut().flat_map(|carrier| carrier.tiering.askers()) {
            question.pin.take_if(|id| id == pin && question.owner == *owner);
        }
    }
}
