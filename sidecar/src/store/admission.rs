//! Declines an optional put where it is worth less than what it would evict.
//!
//! The keys remember it, so that the other ranks and the later pieces of the request are declined too.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Memory, NamespaceSlot};
use kvsidecar_protocol::messages::Reserve;

use super::Store;
use super::evict::REST;
use super::eviction::{Flag, Standing};
use super::index::ChunkId;

impl<M: Memory> Store<M> {
    /// Whether the request may be declined at all. A tier gets only what the pool has taken.
    pub(super) fn is_optional(&self, request: &Reserve) -> bool {
        request.optional && !request.keys.is_empty() && self.tiers.is_empty() && self.learner.is_some()
    }

    /// Whether an optional request's item is worth its room. `parent` is the key before the request's first.
    pub(super) fn admits(
        &mut self,
        request: &Reserve,
        namespace: NamespaceSlot,
        item: usize,
        parent: Option<Key>,
    ) -> bool {
        let key = request.keys[item];
        if let Some(anchor) = request.anchors.get(item) {
            return !self.was_declined(anchor);
        }
        if self.index.find(&key).is_some() || self.underway.count(&key) > 0 {
            return true;
        }
        if self.was_declined(&key) || parent.is_some_and(|parent| item == 0 && self.was_declined(&parent)) {
            return false;
        }
        let pages = self.geometry().pages_for(request.sizes[item]).saturating_mul(request.parts.into());
        let demand = self.demand(namespace, pages);
        let has_room =
            pages <= self.free.count().into() && !demand.exceeds_quota(self.pages_of(demand.tenant));
        // A tenant is entitled to what another must give up, whatever that is worth.
        if has_room || self.next_donor(Some(demand)) != Some(demand.tenant) {
            return true;
        }
        // A put in pieces ends many times, so a last chunk is judged as one that will be followed.
        let usage = self.link(&key).usage.with(Flag::End, false);
        let victim = self.next_victim(demand.tenant).map(|victim| self.index[victim].standing().usage);
        !self
            .learner
            .as_mut()
            .zip(victim)
            .is_some_and(|(learner, victim)| learner.is_worth_less(usage, victim))
    }

    /// `last` is the deepest chunk that the pool has of their chain, which now waits for no more.
    pub(super) fn decline(&mut self, keys: &[Key], last: Option<ChunkId>) {
        self.counters.declined_chunks += keys.len() as u64;
        let pool = self.pool();
        for key in keys {
            let mut link = self.link(key);
            link.usage = link.usage.with(Flag::Declined, true).with(Flag::Open, false);
            self.record(&link, 0, pool);
        }
        if let Some(id) = last {
            self.set_standing(id, Standing { rests_until: self.rest(REST), ..self.index[id].standing() });
        }
    }

    fn was_declined(&self, key: &Key) -> bool {
        let link = self.link(key);
        link.chunk.is_none() && link.usage.is(Flag::Declined)
    }
}
