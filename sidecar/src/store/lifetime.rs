//! When chunks were first stored, and their end by a clear or by their age. A chunk keeps its birth through every
//! tier, so that the same times decide for the pool and for the tiers' objects.

use std::collections::BTreeSet;
use std::time::Duration;

use kvsidecar_protocol::control::{Header, Memory, NamespaceSlot};
use kvsidecar_protocol::messages::Selection;
use kvsidecar_protocol::{Namespace, Timestamp};

use super::index::ChunkId;
use super::{Departure, Store};
use crate::cutoffs::Cutoff;

pub struct Expiry {
    max_age: Duration,
    pub by_birth: BTreeSet<(Timestamp, ChunkId)>,
}

impl<M: Memory> Store<M> {
    /// Call it before each request. It removes what has become too old.
    pub fn set_time(&mut self, time: Timestamp) {
        self.time = time;
        if self.started_at == Timestamp(0) {
            self.started_at = time;
        }
        while let Some(&(birth, id)) = self.expiry.as_ref().and_then(|expiry| expiry.by_birth.first())
            && birth <= self.expired_at()
        {
            self.remove_chunk(id, Departure::Expired);
        }
    }

    /// From now on, the bytes of evicted chunks are overwritten too, since they would outlast the limit.
    pub fn set_max_age(&mut self, max_age: Duration) {
        let by_birth = self.index.iter().map(|(id, _)| (self.birth_of(id), id)).collect();
        self.expiry = Some(Expiry { max_age, by_birth });
        self.condemn_leftovers();
    }

    /// What was born at this time or before is too old. It is zero if there is no limit.
    pub fn expired_at(&self) -> Timestamp {
        let max_age = self.expiry.as_ref().map_or(u64::MAX, |expiry| expiry.max_age.as_nanos() as u64);
        Timestamp(self.time.0.saturating_sub(max_age))
    }

    /// What was born at this time or before has been cleared.
    pub fn cleared_at(&self, namespace: &Namespace) -> Timestamp {
        let of_model = self.time_of_clear(&Selection::Model(namespace.model.clone()));
        if namespace.tenant.is_empty() {
            return of_model;
        }
        of_model.max(self.time_of_clear(&Selection::Tenant(namespace.tenant.clone())))
    }

    /// When all of a selection was last cleared. A clear counts from its beginning.
    pub fn time_of_clear(&self, selection: &Selection) -> Timestamp {
        let slot = namespace_for(selection).and_then(|name| self.namespaces.find(&name));
        let own = slot.map(|slot| self.namespaces[slot].entry.cleared_at);
        let recorded = Timestamp(self.control.get(Header::ClearedAt)).max(own.unwrap_or_default());
        let begun = self.clears.iter().flat_map(|clear| &clear.new);
        let covering =
            begun.filter(|cutoff| cutoff.selection == Selection::All || cutoff.selection == *selection);
        covering.map(|cutoff| cutoff.time).fold(recorded, Timestamp::max)
    }

    /// Every clear that is on record.
    pub fn cutoffs(&self) -> Vec<Cutoff> {
        let all = Cutoff { selection: Selection::All, time: self.time_of_clear(&Selection::All) };
        let mut cutoffs = vec![all.clone()];
        for (_, record) in self.namespaces.iter().filter(|(_, record)| record.entry.cleared_at > all.time) {
            let Namespace { model, tenant } = record.entry.name.clone();
            let selection =
                if tenant.is_empty() { Selection::Model(model) } else { Selection::Tenant(tenant) };
            cutoffs.push(Cutoff { selection, time: record.entry.cleared_at });
        }
        cutoffs
    }

    /// A cutoff for all that has been stored so far, even if the clock has been set back.
    pub fn cutoff_now(&self, selection: Selection) -> Cutoff {
        let time = self.time.max(self.newest_birth).max(self.time_of_clear(&selection));
        Cutoff { selection, time }
    }

    /// From now on, what a tier has from before the cutoff is ignored. If the table of namespaces has no room for
    /// its selection, that holds for all chunks.
    pub fn record_clear(&mut self, Cutoff { selection, time }: &Cutoff) {
        match namespace_for(selection).and_then(|name| self.namespace_named(&name).ok()) {
            Some(slot) => self.change_namespace(slot, |entry| entry.cleared_at = entry.cleared_at.max(*time)),
            None => self.control.set(Header::ClearedAt, self.control.get(Header::ClearedAt).max(time.0)),
        }
    }

    /// For a chunk that is stored now. It is after the last clear, even if the clock has been set back since.
    pub(super) fn birth_in(&self, slot: NamespaceSlot) -> Timestamp {
        let cleared_at = self.cleared_at(self.namespaces.name(slot));
        self.time.max(Timestamp(cleared_at.0.saturating_add(1)))
    }

    pub(super) fn birth_of(&self, id: ChunkId) -> Timestamp {
        self.control.birth(self.index[id].home)
    }

    /// Format 1 has no births, so its chunks become as old as they can be. A crash just has it done again.
    pub(super) fn migrate_births(&self) {
        for part in self.parts.values().filter(|part| part.chunk.is_some()) {
            if self.control.birth(part.head()) == Timestamp(0) {
                self.control.set_birth(part.head(), self.birth_in(part.namespace));
            }
        }
    }
}

/// The namespace whose entry has the time of a selection's last clear. The header has that of everything.
fn namespace_for(selection: &Selection) -> Option<Namespace> {
    match selection {
        Selection::All => None,
        Selection::Model(model) => Some(Namespace::new(model, "")),
        Selection::Tenant(tenant) => Some(Namespace::new("", tenant)),
    }
}
