//! What every step of the core works on: the store, the tiers, the time, and the outputs so far.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::codec::{self, Envelope};
use kvsidecar_protocol::messages::{Refusal, Reserve};
use serde::Serialize;
use tracing::warn;

use super::host::Host;
use super::output::{Asker, Observation, Output, ReplyTo};
use super::pages::Client;
use super::scopes::ScopeName;
use super::store::{Store, room};
use super::tiers::Tiers;

/// How often a write that waits for the pool to grow is looked at.
pub(super) const GROWTH_POLL: Duration = Duration::from_millis(2);
/// How long such a write waits before growth is hurried for it.
const HURRY_AFTER: Duration = Duration::from_millis(125);

pub(super) struct Context {
    pub store: Store,
    pub tiers: Tiers,
    pub host: Box<dyn Host>,
    pub now: Instant,
    pub outputs: Vec<Output>,
}

impl Context {
    pub(super) fn reply(&mut self, to: ReplyTo, message: &impl Serialize) {
        let bytes = codec::encode(message, to.seq);
        self.outputs.push(Output::Reply(to, bytes));
    }

    pub(super) fn refuse(&mut self, to: ReplyTo, refusal: &Refusal, lookup_id: Option<&str>) {
        let so_far = &mut self.store.counters.bad_requests;
        *so_far += 1;
        // Ever more rarely, so that a flood cannot fill the log.
        if so_far.is_power_of_two() {
            warn!(code = ?refusal.code, reason = ?refusal.message, so_far, "refused a request");
        }
        let bytes =
            codec::encode_refusal(refusal, Envelope { seq: to.seq, lookup_id, ..Envelope::default() });
        self.outputs.push(Output::Reply(to, bytes));
    }

    pub(super) fn observe(&mut self, observation: Observation) {
        self.outputs.push(Output::Observed(observation));
    }

    /// That of the asker's model, which is empty for one that never attached.
    pub(super) fn name_of(&self, asker: &Asker) -> Arc<ScopeName> {
        let client = asker.client().and_then(|client| self.store.clients.get(client).ok());
        client.map_or_else(|| Arc::new(ScopeName::new("", None, "")), |client| client.name.clone())
    }

    /// All clients but the one as which the tiers hold pages.
    pub(super) fn engines(&self) -> impl Iterator<Item = &Client> {
        self.store.clients.iter().filter(|client| client.entry.id != self.tiers.client())
    }

    /// The pool grows before it evicts. Returns whether a request that has waited this long should go on waiting.
    pub(super) fn is_growing_for(&mut self, request: &Reserve, waited: Duration) -> bool {
        if self.store.pages.usable() == self.store.geometry().pages() {
            return false;
        }
        let ready = self.host.ready_bytes();
        self.store.grow_to(ready);
        let shortfall = room::shortfall(&self.store, request);
        if waited >= HURRY_AFTER {
            self.host.hurry_to(ready + shortfall);
        }
        shortfall > 0 && self.host.grows_past(ready)
    }
}
