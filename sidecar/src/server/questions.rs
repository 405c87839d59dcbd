//! The requests that ask for the leading run of a chain, and so may have to wait for the tiers.

use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;
use kvsidecar_protocol::codec::{self, Envelope};
use kvsidecar_protocol::lookup::LookupResponseMsg;
use kvsidecar_protocol::messages::{Acquire, Count, Refusal};

use super::tiering::Provenance;
use super::{Caller, Service};
use crate::store::{Pin, PinOwner};

/// A request without its keys.
pub struct Question {
    pub caller: Caller,
    pub seq: Option<u64>,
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
        let Some(tiering) = &mut self.tiering else {
            return Some(self.answer(question, keys, Provenance::default()));
        };
        if let Some(provenance) = tiering.answer_now(&self.store, &keys) {
            return Some(self.answer(question, keys, provenance));
        }
        let patience = wait_ms.map_or(Duration::MAX, |wait| Duration::from_millis(wait.into()));
        tiering.fetch(&mut self.store, question, keys, Instant::now() + patience.min(self.tier_deadline));
        None
    }

    pub(super) fn unpin(&mut self, owner: &PinOwner, pin: &str) {
        self.cancel_pin(owner, pin);
        self.store.unpin(owner, pin);
    }

    pub(super) fn answer(&mut self, question: Question, keys: Vec<Key>, _provenance: Provenance) -> Vec<u8> {
        let Question { seq, owner, pin, form, .. } = question;
        let pin = pin.map(|id| Pin { owner, id, expires: Instant::now() + self.pin_ttl });
        let refused = |this: &mut Self, refusal: Refusal, lookup_id: Option<&str>| {
            this.refuse(&refusal, Envelope { seq, lookup_id, ..Envelope::default() })
        };
        match form {
            Form::Chunks => match self.store.lookup(&keys, pin) {
                Ok(hits) => codec::encode(&Count { count: hits as u64 }, seq),
                Err(refusal) => refused(self, refusal, None),
            },
            Form::Tokens { lookup_id, offsets } => match self.store.lookup(&keys, pin) {
                Ok(hits) => {
                    let num_hit_tokens = offsets[..hits].iter().copied().map(u64::from).sum();
                    codec::encode(&LookupResponseMsg { lookup_id, num_hit_tokens }, seq)
                }
                Err(refusal) => refused(self, refusal, Some(&lookup_id)),
            },
            Form::Acquire(request) => match self.store.acquire(&Acquire { keys, ..request }) {
                Ok(acquired) => codec::encode(&acquired, seq),
                Err(refusal) => refused(self, refusal, None),
            },
        }
    }

    fn cancel_pin(&mut self, owner: &PinOwner, pin: &str) {
        for question in self.tiering.iter_mut().flat_map(|tiering| tiering.askers()) {
            question.pin.take_if(|id| id == pin && question.owner == *owner);
        }
    }
}
