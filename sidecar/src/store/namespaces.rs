//! The pairs of a model and a tenant that chunks are filed under. An entry outlives its parts and clients.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::control::{Header, Memory, NamespaceEntry, NamespaceSlot};
use kvsidecar_protocol::messages::{Code, ModelStatistics, Refusal};
use kvsidecar_protocol::{Namespace, Timestamp, codec, limits};

use super::Store;
use super::tenants::{TenantId, Tenants};

pub struct Record {
    pub entry: NamespaceEntry,
    pub tenant: TenantId,
    pub chunks: u64,
    /// Those of its chunks, reservations and views.
    pub pages: u32,
}

pub struct Namespaces {
    slots: Vec<Option<Record>>,
    by_name: HashMap<Namespace, NamespaceSlot>,
    pub tenants: Tenants,
}

impl Namespaces {
    pub fn new(entries: Vec<Option<NamespaceEntry>>) -> Self {
        let slots = (0..limits::NAMESPACES).map(|_| None).collect();
        let mut namespaces = Self { slots, by_name: HashMap::new(), tenants: Tenants::default() };
        for (slot, entry) in (0..).map(NamespaceSlot).zip(entries) {
            if let Some(entry) = entry {
                namespaces.set(slot, entry);
            }
        }
        namespaces
    }

    pub fn find(&self, name: &Namespace) -> Option<NamespaceSlot> {
        self.by_name.get(name).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (NamespaceSlot, &Record)> {
        (0..).map(NamespaceSlot).zip(&self.slots).filter_map(|(slot, record)| Some((slot, record.as_ref()?)))
    }

    pub fn name(&self, slot: NamespaceSlot) -> &Namespace {
        &self[slot].entry.name
    }

    pub fn charge(&mut self, slot: NamespaceSlot, pages: u32) {
        self[slot].pages += pages;
        let tenant = self[slot].tenant;
        self.tenants[tenant].pages += pages;
    }

    pub fn refund(&mut self, slot: NamespaceSlot, pages: u32) {
        self[slot].pages -= pages;
        let tenant = self[slot].tenant;
        self.tenants[tenant].pages -= pages;
    }

    pub fn model_statistics(&self) -> Vec<ModelStatistics> {
        let mut models: BTreeMap<&str, u64> = BTreeMap::new();
        for (_, record) in self.iter().filter(|(_, record)| record.chunks > 0) {
            *models.entry(&record.entry.name.model).or_default() += record.chunks;
        }
        models.into_iter().map(|(name, chunks)| ModelStatistics { name: name.to_owned(), chunks }).collect()
    }

    fn vacant(&self) -> Option<NamespaceSlot> {
        self.slots.iter().position(Option::is_none).map(|slot| NamespaceSlot(slot as u16))
    }

    fn set(&mut self, slot: NamespaceSlot, entry: NamespaceEntry) {
        if let Some(old) = self.slots[usize::from(slot.0)].take() {
            self.by_name.remove(&old.entry.name);
            self.tenants.leave(old.tenant);
        }
        self.by_name.insert(entry.name.clone(), slot);
        let tenant = self.tenants.join(&entry.name.tenant);
        self.slots[usize::from(slot.0)] = Some(Record { entry, tenant, chunks: 0, pages: 0 });
    }
}

impl std::ops::Index<NamespaceSlot> for Namespaces {
    type Output = Record;

    fn index(&self, slot: NamespaceSlot) -> &Record {
        self.slots[usize::from(slot.0)].as_ref().expect("an entry outlives its parts and clients")
    }
}

impl std::ops::IndexMut<NamespaceSlot> for Namespaces {
    fn index_mut(&mut self, slot: NamespaceSlot) -> &mut Record {
        self.slots[usize::from(slot.0)].as_mut().expect("an entry outlives its parts and clients")
    }
}

impl<M: Memory> Store<M> {
    /// Makes the entry if there is none, which may evict. It stays only until the next call, unless it is used.
    pub(super) fn namespace_named(&mut self, name: &Namespace) -> Result<NamespaceSlot, Refusal> {
        if let Some(slot) = self.namespaces.find(name) {
            return Ok(slot);
        }
        codec::check_names(&name.model, &name.tenant)?;
        let slot = self.namespaces.vacant().or_else(|| self.vacate()).ok_or_else(|| {
            let most = limits::NAMESPACES;
            Code::Exhausted.because(format!("the limit of {most} model names and tenants is reached"))
        })?;
        let quota = self.quotas.get(&name.tenant).copied();
        let entry = NamespaceEntry { name: name.clone(), quota, is_stopped: false, cleared_at: Timestamp(0) };
        self.control.set_namespace(slot, Some(&entry));
        self.namespaces.set(slot, entry);
        Ok(slot)
    }

    pub(super) fn change_namespace(&mut self, slot: NamespaceSlot, change: impl FnOnce(&mut NamespaceEntry)) {
        let entry = &mut self.namespaces[slot].entry;
        change(entry);
        self.control.update_namespace(slot, entry);
    }

    /// Frees an entry of a full table, in the way that loses least. A stop is never forgotten, nor is a clear.
    fn vacate(&mut self) -> Option<NamespaceSlot> {
        let attached: HashSet<NamespaceSlot> = self.clients.namespaces().collect();
        let all_cleared_at = Timestamp(self.control.get(Header::ClearedAt));
        let mut candidates = Vec::new();
        for (slot, Record { entry, pages, tenant, .. }) in self.namespaces.iter() {
            let may_evict = *pages == 0 || !entry.name.tenant.is_empty();
            if may_evict && !entry.is_stopped && !attached.contains(&slot) {
                // To empty it may take all that its tenant has, of any model.
                let cost = if *pages == 0 { 0 } else { self.pages_of(*tenant) };
                candidates.push((cost, entry.cleared_at.max(all_cleared_at), slot.0));
            }
        }
        candidates.sort_unstable();
        let (_, cleared_at, slot) =
            candidates.into_iter().find(|&(_, _, slot)| self.evict_namespace(NamespaceSlot(slot)))?;
        // All that the tiers have from before that clear is ignored from now on, whoever it belongs to.
        self.control.set(Header::ClearedAt, cleared_at.0);
        Some(NamespaceSlot(slot))
    }

    /// Evicts its tenant's chunks until it has no page left, and returns whether that has worked.
    fn evict_namespace(&mut self, slot: NamespaceSlot) -> bool {
        while self.namespaces[slot].pages > 0 {
            if !self.evict_from(self.namespaces[slot].tenant) {
                return false;
            }
        }
        true
    }
}
