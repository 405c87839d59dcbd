//! The requests that ask for a prefix of a chain, and so may have to wait for the tiers.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use kvsidecar_protocol::Namespace;
use kvsidecar_protocol::codec::{self, Envelope};
use kvsidecar_protocol::lookup::LookupResponseMsg;
use kvsidecar_protocol::messages::{Acquire, Count, Matched, Matches, Refusal};

use super::{Caller, Service};
use crate::observe::{Timed, Timing};
use crate::store::{Pin, PinOwner, Query};
use crate::tiering::{Provenance, Ready, Request};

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
    /// While it waits for the tiers, its chains with the keys as given, if the sidecar keeps its tenants apart.
    pub given: Vec<Query>,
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

impl Service {
    /// Returns the reply, unless it has to wait.
    pub(super) fn ask(
        &mut self,
        mut question: Question,
        mut queries: Vec<Query>,
        wait_ms: Option<u32>,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let is_scoped = self.is_scoped(&question.owner)?;
        let mut given = None;
        if is_scoped {
            given = (!question.tenant.is_empty() && self.carrier.is_some()).then(|| queries.clone());
            self.scope_queries(&question.tenant, &mut queries);
        }
        if let Some(pin) = &question.pin {
            self.cancel_pin(&question.owner, pin);
        }
        let deadline = match question.recompute {
            Some(_) => wait_ms.map(|wait| question.arrived + Duration::from_millis(wait.into())),
            None => Some(self.deadline(wait_ms)),
        };
        let is_stopped = self.is_stopped(&question.owner);
        let at_once = match self.carrier.as_mut().filter(|_| !is_stopped) {
            Some(carrier) => carrier.tiering.answer_now(&self.store, &queries),
            None => Some(Provenance::default()),
        };
        if let Some(provenance) = at_once {
            let provenances = vec![provenance; queries.len()];
            return Ok(Some(self.answer(question, queries, &provenances)));
        }

        if is_scoped {
            question.given = given.clone().unwrap_or_else(|| queries.clone());
        }
        queries.extend(given.into_iter().flatten().map(|given| self.unscoped_rest(&question.tenant, given)));
        let model =
            question.owner.client().and_then(|client| self.store.model_of(client)).unwrap_or_default();
        let namespace = Namespace::new(model, &question.tenant);
        let request = Request { queries, namespace, is_scoped, deadline, recompute: question.recompute };
        let arrived = question.arrived;
        let carrier = self.carrier.as_mut().expect("a question waits only for tiers");
        carrier.tiering.fetch(&mut self.store, question, request, arrived);
        Ok(None)
    }

    /// The reply to a question that has waited. The tiers may have brought chunks under the keys as given.
    pub(super) fn answer_fetched(
        &mut self,
        Ready { mut asker, mut queries, mut provenances }: Ready<Question>,
    ) -> Vec<u8> {
        let mut given = std::mem::take(&mut asker.given);
        if !given.is_empty() {
            given.iter_mut().flat_map(Query::key_lists).for_each(|keys| self.rekey(keys));
            queries.truncate(given.len());
            let unscoped = provenances.split_off(given.len());
            provenances.iter_mut().zip(unscoped).for_each(|(own, other)| own.add(&other));
        }
        self.answer(asker, queries, &provenances)
    }

    pub(super) fn unpin(&mut self, owner: &PinOwner, pin: &str) {
        self.cancel_pin(owner, pin);
        self.store.unpin(owner, pin);
        self.observer.repeats.end(owner, pin);
    }

    fn answer(&mut self, question: Question, mut queries: Vec<Query>, provenances: &[Provenance]) -> Vec<u8> {
        // An acquire that passes over gaps stands for a lookup and a read, and counts as both.
        let is_lookup = !matches!(&question.form, Form::Acquire(request) if !request.skip_missing);
        let chains = match is_lookup.then(|| self.look_up(&question, &queries, provenances)).transpose() {
            Ok(chains) => chains.unwrap_or_default(),
            Err(refusal) => {
                let lookup_id = question.form.lookup_id();
                return self
                    .refuse(&refusal, Envelope { seq: question.seq, lookup_id, ..Envelope::default() });
            }
        };
        let seq = question.seq;
        match question.form {
            Form::Chunks => codec::encode(&Count { count: chains[0].count }, seq),
            Form::Match => codec::encode(&Matches { chains }, seq),
            Form::Tokens { lookup_id, offsets } => {
                let num_hit_tokens = offsets[..chains[0].count as usize].iter().copied().map(u64::from).sum();
                codec::encode(&LookupResponseMsg { lookup_id, num_hit_tokens }, seq)
            }
            Form::Acquire(request) => {
                let is_stopped = self.store.is_stopped(request.client);
                let keys = if is_stopped { Vec::new() } else { queries.swap_remove(0).keys };
                self.acquire(&Acquire { keys, ..request }, seq, &provenances[0])
            }
        }
    }

    fn look_up(
        &mut self,
        question: &Question,
        queries: &[Query],
        provenances: &[Provenance],
    ) -> Result<Vec<Matched>, Refusal> {
        let Question { owner, pin, form, .. } = question;
        let is_stopped = self.is_stopped(owner);
        let expires = || Instant::now() + self.pin_ttl;
        let pinning = pin.clone().map(|id| Pin { owner: owner.clone(), id, expires: expires() });
        let mut chains = match (question.is_peek, is_stopped) {
            (true, true) => vec![Matched::default(); queries.len()],
            (true, false) => queries.iter().map(|query| self.store.peek(query)).collect(),
            (false, true) => self.store.match_chains(&vec![Query::default(); queries.len()], pinning)?,
            (false, false) => self.store.match_chains(queries, pinning)?,
        };
        for (matched, provenance) in chains.iter_mut().zip(provenances).filter(|_| !is_stopped) {
            matched.leading = matched.leading.max(provenance.leading as u64);
        }
        if question.is_peek {
            return Ok(chains);
        }

        // It counts as a lookup of the first chain, which has hit as far as the longest match goes.
        let keys = &queries[0].keys;
        let best = (0..chains.len()).min_by_key(|&chain| Reverse(chains[chain].count)).unwrap_or(0);
        let count = chains[best].count.min(keys.len() as u64);
        let matched = Matched { count, leading: chains[best].leading, shorter: Vec::new() };
        self.observer.tenants.add_lookup(&question.tenant, keys.len() as u64, count);
        let offsets = if let Form::Tokens { offsets, .. } = form { Some(offsets.as_slice()) } else { None };
        let waited = question.arrived.elapsed();
        let timing = question.recompute.map(|recompute| Timing { recompute, waited });
        self.note_lookup((owner, pin.as_deref()), (keys, offsets), &matched, &provenances[best], timing);
        Ok(chains)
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
