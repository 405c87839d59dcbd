//! Attached clients: their arrival, their model, and their end.

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::control::{ClientEntry, ClientSlot, HoldKind, Memory, NamespaceSlot};
use kvsidecar_protocol::messages::{Attach, Attached, Code, Refusal};
use kvsidecar_protocol::{ClientId, HoldId, Key, Namespace, limits};

use super::holds::{Hold, HoldSlots};
use super::{PinOwner, Store};

pub struct Client {
    pub slot: ClientSlot,
    pub entry: ClientEntry,
    pub holds: HashMap<HoldId, Hold>,
    /// Numbers below this can no longer become holds, except those in `awaited`: their requests were given up.
    pub floor: HoldId,
    pub awaited: HashSet<HoldId>,
}

pub struct Clients {
    by_id: HashMap<ClientId, Client>,
    pub hold_slots: HoldSlots,
}

impl Clients {
    pub fn new(hold_slots: HoldSlots) -> Self {
        Self { by_id: HashMap::new(), hold_slots }
    }

    pub fn add(&mut self, slot: ClientSlot, entry: ClientEntry) {
        let client = Client { slot, entry, holds: HashMap::new(), floor: HoldId(0), awaited: HashSet::new() };
        self.by_id.insert(entry.id, client);
    }

    pub fn get(&self, id: ClientId) -> Result<&Client, Refusal> {
        self.by_id.get(&id).ok_or_else(|| not_attached(id))
    }

    pub fn get_mut(&mut self, id: ClientId) -> Result<&mut Client, Refusal> {
        self.by_id.get_mut(&id).ok_or_else(|| not_attached(id))
    }

    /// Reservations, and views.
    pub fn count_holds(&self) -> (u64, u64) {
        let holds = || self.by_id.values().flat_map(|client| client.holds.values());
        let count = |kind| holds().filter(|hold| hold.kind == kind).count() as u64;
        (count(HoldKind::Reservation), count(HoldKind::View))
    }

    pub fn namespaces(&self) -> impl Iterator<Item = NamespaceSlot> {
        self.by_id.values().map(|client| client.entry.namespace)
    }

    fn spare_slot(&self) -> Option<ClientSlot> {
        let taken: HashSet<_> = self.by_id.values().map(|client| client.slot).collect();
        (0..limits::CLIENTS as u16).map(ClientSlot).find(|slot| !taken.contains(slot))
    }
}

fn not_attached(id: ClientId) -> Refusal {
    Code::NotAttached.because(format!("client {} is not attached", id.0))
}

impl<M: Memory> Store<M> {
    pub fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.clients.by_id.keys().copied()
    }

    pub fn identity(&self, client: ClientId) -> Result<Option<Key>, Refusal> {
        Ok(self.clients.get(client)?.entry.identity)
    }

    pub fn keys_name_tenant(&self, client: ClientId) -> Result<bool, Refusal> {
        Ok(self.clients.get(client)?.entry.keys_name_tenant)
    }

    pub fn model_of(&self, client: ClientId) -> Option<&str> {
        Some(&self.namespaces.name(self.clients.get(client).ok()?.entry.namespace).model)
    }

    /// The caller has seen that the client's lock is held. Attaching twice is attaching once.
    pub fn attach(&mut self, request: &Attach) -> Result<Attached, Refusal> {
        if request.layout != self.control.layout() {
            return Err(Code::NotAttached.because("layout: the pool has changed since Hello"));
        }
        if self.clients.get(request.client).is_err() {
            let slot = self.clients.spare_slot().ok_or_else(|| {
                Code::Exhausted.because(format!("the limit of {} clients is reached", limits::CLIENTS))
            })?;
            let namespace = self.namespace_named(&Namespace::new(&request.model, ""))?;
            let entry = ClientEntry {
                id: request.client,
                layout: request.layout,
                namespace,
                identity: request.identity,
                keys_name_tenant: request.keys_name_tenant,
            };
            self.control.set_client(slot, Some(&entry));
            self.clients.add(slot, entry);
        }
        Ok(Attached {})
    }

    /// Frees all that a client held. Call it only once the client can no longer touch the pool.
    pub fn detach(&mut self, id: ClientId) {
        let Some(client) = self.clients.by_id.remove(&id) else { return };
        client.holds.into_values().for_each(|hold| self.end_hold(hold));
        self.unpin_all(&PinOwner::Client(id));
        self.control.set_client(client.slot, None);
    }

    /// A client that mapped an earlier layout may finish what it holds, but is given no new offsets.
    pub(super) fn check_layout(&self, id: ClientId) -> Result<(), Refusal> {
        if self.clients.get(id)?.entry.layout != self.control.layout() {
            return Err(Code::NotAttached.because("the pool has been resized: map it and attach anew"));
        }
        Ok(())
    }
}
