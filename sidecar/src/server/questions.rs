//! The requests that ask for the leading run of a chain, and so may have to wait for the tiers.

use std::time::Instant;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::codec::{self, Envelope};
use kvsidecar_protocol::lookup::LookupResponseMsg;
use kvsidecar_protocol::messages::{Acquire, Count};

use super::tiering::Provenance;
use super::{Caller, Service};
use crate::observe::Timed;
use crate::store::{Pin, PinOwner};

/// A request without its keys.
pub struct Question {
    pub caller: Caller,
    pub seq: Option<u64>,
    pub arrived: Instant,
    pub owner: PinOwner,
    /// Taken away if the pin is ended or replaced before there is an answer.
    pub pin: Option<String>,
    pub form: Form,
}

pub enum Form {
    Chunks,
    Tokens { lookup_id: String, offsets: Vec<u32> },
    Acquire(Acquire),
}

impl Form {
    pub fn timed(&self) -> Timed {
        if matches!(self, Self::Acquire(_)) { Timed::Acquire } else { Timed::Lookup }
    }
}

impl Service {
    /// Returns the reply, unless it has to wait.
    pub(super) fn ask(
        &mut self,
        question: Question,
        keys: Vec<Key>,
        wait_ms: Option<u32>,
    ) -> Option<Vec<u8>> {
        if let Some(pin) = &question.pin {
            self.cancel_pin(&question.owner, pin);
        }
        let deadline = self.deadline(wait_ms);
        let Some(tiering) = &mut self.tiering else {
            return Some(self.answer(question, keys, Provenance::default()));
        };
        if let Some(provenance) = tiering.answer_now(&self.store, &keys) {
            return Some(self.answer(question, keys, provenance));
        }
        tiering.fetch(&mut self.store, question, keys, deadline);
        None
    }

    pub(super) fn unpin(&mut self, owner: &PinOwner, pin: &str) {
        self.cancel_pin(owner, pin);
        self.store.unpin(owner, pin);
        self.observer.repeats.end(owner, pin);
    }

    pub(super) fn answer(&mut self, question: Question, keys: Vec<Key>, provenance: Provenance) -> Vec<u8> {
        let Question { seq, owner, pin, form, .. } = question;
        let (lookup_id, offsets) = match form {
            Form::Chunks => (None, None),
            Form::Tokens { lookup_id, offsets } => (Some(lookup_id), Some(offsets)),
            Form::Acquire(request) => return self.acquire(&Acquire { keys, ..request }, seq, &provenance),
        };
        let expires = || Instant::now() + self.pin_ttl;
        let pinning = pin.clone().map(|id| Pin { owner: owner.clone(), id, expires: expires() });
        let hits = match self.store.lookup(&keys, pinning) {
            Ok(hits) => hits,
            Err(refusal) => {
                let lookup_id = lookup_id.as_deref();
                return self.refuse(&refusal, Envelope { seq, lookup_id, ..Envelope::default() });
            }
        };
        self.note_lookup(&owner, pin.as_deref(), &keys, offsets.as_deref(), hits, &provenance);
        match lookup_id.zip(offsets) {
            None => codec::encode(&Count { count: hits as u64 }, seq),
            Some((lookup_id, offsets)) => {
                let num_hit_tokens = offsets[..hits].iter().copied().map(u64::from).sum();
                codec::encode(&LookupResponseMsg { lookup_id, num_hit_tokens }, seq)
            }
        }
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
        for question in self.tiering.iter_mut().flat_map(|tiering| tiering.askers()) {
            question.pin.take_if(|id| id == pin && question.owner == *owner);
        }
    }
}
