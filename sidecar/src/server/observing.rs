//! Tells the observer what has happened, with what only the store and the tiers know about it.

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{Commit, Describe, Matched, Refusal, Tally};
use tracing::error;

use super::Service;
use crate::observe::{Answered, Miss, Timing};
use crate::store::PinOwner;
use crate::tiering::{Provenance, Shortfall};

impl Service {
    /// `offsets` has each chunk's tokens, if the request gave them.
    pub(super) fn note_lookup(
        &mut self,
        (owner, pin): (&PinOwner, Option<&str>),
        (keys, offsets): (&[Key], Option<&[u32]>),
        matched: &Matched,
        provenance: &Provenance,
        timing: Option<Timing>,
    ) {
        // Fetching for this very lookup may have evicted chunks.
        self.note_departures();
        let client = owner.client();
        let model = client.and_then(|client| self.store.model_of(client)).unwrap_or_default();
        let hits = matched.count as usize;
        let miss = keys.get(hits).and_then(|next| match provenance.shortfall {
            _ if self.is_stopped(owner) => Some(Miss::Stopped),
            _ if self.store.lacks_parts(next) => Some(Miss::RankMissing),
            None | Some(Shortfall::Absent) => (matched.leading > matched.count).then_some(Miss::StateMissing),
            Some(Shortfall::Expired) => Some(Miss::Expired),
            Some(Shortfall::Cleared) => Some(Miss::Cleared),
            Some(Shortfall::Declined) => Some(Miss::Declined),
            Some(Shortfall::NoRoom) => Some(Miss::NoRoom),
            Some(Shortfall::TooSlow) => Some(Miss::TierSlow),
            Some(Shortfall::Unreachable) => Some(Miss::TierDown),
            Some(Shortfall::Corrupt) => Some(Miss::TierCorrupt),
        });
        let is_repeat = pin.is_some_and(|pin| self.observer.repeats.note(owner, pin, keys));
        let from_tiers = &provenance.from_tiers;
        let answered = Answered { client, model, keys, offsets, hits, from_tiers, miss, is_repeat, timing };
        self.observer.looked_up(&answered, || self.store.chunk_bytes(keys[..hits].first()?));
    }

    pub(super) fn note_commit(&mut self, request: &Commit) {
        // The first, since the last of a chain may be cut short.
        let whole = request.keys.first().filter(|key| request.anchors.is_empty() && self.store.has(key));
        let bytes = whole.and_then(|key| self.store.chunk_bytes(key));
        if let Some((model, bytes)) = self.store.model_of(request.client).zip(bytes) {
            self.observer.stored(model, bytes);
        }
    }

    pub(super) fn describe(&mut self, request: Describe) -> Result<(), Refusal> {
        self.store.identity(request.client)?;
        let model = self.store.model_of(request.client).unwrap_or_default();
        self.observer.describe(model, request);
        Ok(())
    }

    pub(super) fn tally(&mut self, request: &Tally) -> Result<(), Refusal> {
        self.store.identity(request.client)?;
        let model = self.store.model_of(request.client).unwrap_or_default();
        self.observer.tally(model, request);
        if self.audit_breaker.note(model, request) && !self.store.is_stopped(request.client) {
            error!(?model, "this model's audits keep failing, so it misses until it is cleared");
            self.store.stop_model_of(request.client)?;
        }
        Ok(())
    }

    /// Whether this asker's lookups and reads must miss.
    pub(super) fn is_stopped(&self, owner: &PinOwner) -> bool {
        owner.client().is_some_and(|client| self.store.is_stopped(client))
    }

    pub(super) fn post_statistics(&mut self) {
        if self.observer.board.take_request() {
            let statistics = self.statistics();
            self.observer.board.post(statistics);
        }
    }
}
