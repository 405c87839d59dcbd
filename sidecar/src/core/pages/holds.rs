//! Attached clients and their holds, which are reservations and views. Each is in the control segment before its
//! client hears of it, and ends only when the client says so or dies.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::control::{ClientEntry, ClientSlot, HoldEntry, HoldKind, HoldSlot, Page, ScopeId};
use kvsidecar_protocol::messages::{Code, Declare, Refusal};
use kvsidecar_protocol::{ClientId, HoldId, limits};

use crate::core::host::Control;
use crate::core::ids::PartId;
use crate::core::scopes::{ScopeName, Selector};

#[derive(Clone, Copy)]
pub(crate) struct Hold {
    pub slot: HoldSlot,
    pub part: PartId,
    pub kind: HoldKind,
}

pub(crate) struct Client {
    pub entry: ClientEntry,
    /// What its chunks are filed under, unless they have a tenant.
    pub name: Arc<ScopeName>,
    /// A scope that is kept open for it, so that the next sidecar finds its weights there.
    pub weights_scope: Option<ScopeId>,
    slot: ClientSlot,
    /// The number of its latest description.
    described: Option<u64>,
    holds: HashMap<HoldId, Hold>,
    /// Numbers below this can no longer become holds, except those in `awaited`: their requests were given up.
    floor: HoldId,
    awaited: HashSet<HoldId>,
}

impl Client {
    pub(crate) fn hold(&self, id: HoldId) -> Option<Hold> {
        self.holds.get(&id).copied()
    }

    /// In rising order.
    pub(crate) fn hold_ids(&self) -> Vec<HoldId> {
        let mut ids: Vec<HoldId> = self.holds.keys().copied().collect();
        ids.sort_unstable();
        ids
    }
}

pub(crate) struct Clients {
    control: Control,
    by_id: BTreeMap<ClientId, Client>,
    /// The vacant entries of the table of holds.
    returned: Vec<HoldSlot>,
    never_used: std::ops::Range<u32>,
}

impl Clients {
    pub(crate) fn new(control: Control, taken: impl Iterator<Item = HoldSlot>) -> Self {
        let taken: HashSet<u32> = taken.map(|slot| slot.0).collect();
        let end = taken.iter().max().map_or(0, |last| last + 1);
        let returned = (0..end).filter(|slot| !taken.contains(slot)).map(HoldSlot).collect();
        Self { control, by_id: BTreeMap::new(), returned, never_used: end..limits::HOLDS as u32 }
    }

    pub(crate) fn get(&self, id: ClientId) -> Result<&Client, Refusal> {
        self.by_id.get(&id).ok_or_else(|| not_attached(id))
    }

    /// A client that has mapped an earlier layout may finish what it holds, but is given no new offsets.
    pub(crate) fn check_layout(&self, id: ClientId) -> Result<(), Refusal> {
        if self.get(id)?.entry.layout != self.control.layout() {
            return Err(Code::NotAttached.because("the pool has been resized: map it and attach anew"));
        }
        Ok(())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Client> {
        self.by_id.values()
    }

    pub(crate) fn count_holds(&self, kind: HoldKind) -> u64 {
        self.iter().flat_map(|client| client.holds.values()).filter(|hold| hold.kind == kind).count() as u64
    }

    pub(crate) fn spare_slot(&self) -> Result<ClientSlot, Refusal> {
        let taken: HashSet<ClientSlot> = self.iter().map(|client| client.slot).collect();
        let spare = (0..limits::CLIENTS as u16).map(ClientSlot).find(|slot| !taken.contains(slot));
        spare.ok_or_else(|| {
            Code::Exhausted.because(format!("the limit of {} clients is reached", limits::CLIENTS))
        })
    }

    /// For a client that the control segment has already. It takes the weights of others with its model's name.
    pub(crate) fn add(&mut self, slot: ClientSlot, entry: ClientEntry, name: Arc<ScopeName>) {
        let sibling =
            self.iter().find(|other| other.described.is_some() && other.name.model() == name.model());
        let name = sibling.map_or(name, |sibling| sibling.name.clone());
        let (holds, awaited) = Default::default();
        let client = Client {
            entry,
            name,
            weights_scope: None,
            slot,
            described: None,
            holds,
            floor: HoldId(0),
            awaited,
        };
        self.by_id.insert(entry.id, client);
    }

    /// Whether the client has given a later description than the one of this number.
    pub(crate) fn is_outdated(&self, id: ClientId, number: u64) -> bool {
        self.by_id.get(&id).is_some_and(|client| client.described > Some(number))
    }

    /// An engine's scheduler describes the weights, but its workers store the chunks. So the weights also hold for
    /// the clients of the same model name that describe nothing.
    pub(crate) fn set_weights(
        &mut self,
        id: ClientId,
        number: u64,
        weights: Option<Selector>,
        files: Option<Selector>,
    ) -> Result<(), Refusal> {
        let client = self.by_id.get_mut(&id).ok_or_else(|| not_attached(id))?;
        let name = Arc::new(ScopeName::new(client.name.model(), weights, "").with_files(files));
        client.described = Some(number);
        client.name = name.clone();
        let silent = self.by_id.values_mut().filter(|other| other.described.is_none());
        silent.filter(|other| other.name.model() == name.model()).for_each(|other| other.name = name.clone());
        Ok(())
    }

    /// Returns the scope that was kept open before.
    pub(crate) fn keep_open(&mut self, id: ClientId, scope: ScopeId) -> Option<ScopeId> {
        self.by_id.get_mut(&id)?.weights_scope.replace(scope)
    }

    pub(crate) fn remove(&mut self, id: ClientId) {
        let Some(client) = self.by_id.remove(&id) else { return };
        assert!(client.holds.is_empty(), "a client's holds end before it does");
        self.control.set_client(client.slot, None);
    }

    /// Returns what the client was given but never heard of. Declarations may arrive in any order: a number that
    /// a client has given up never comes back.
    pub(crate) fn declare(&mut self, request: &Declare) -> Result<Vec<HoldId>, Refusal> {
        let client = self.by_id.get_mut(&request.client).ok_or_else(|| not_attached(request.client))?;
        let kept: HashSet<HoldId> = request.holds.iter().copied().collect();
        let mut lost = client.hold_ids();
        lost.retain(|id| *id < request.below && !kept.contains(id));
        if request.below > client.floor {
            let was_open = |id: &HoldId| *id >= client.floor || client.awaited.contains(id);
            client.awaited =
                kept.into_iter().filter(|id| was_open(id) && !client.holds.contains_key(id)).collect();
            client.floor = request.below;
        } else {
            client.awaited.retain(|id| *id >= request.below || kept.contains(id));
        }
        Ok(lost)
    }

    /// Checks that `count` numbers from `first` can become holds.
    pub(crate) fn check_new_holds(&self, id: ClientId, first: HoldId, count: usize) -> Result<(), Refusal> {
        let client = self.get(id)?;
        for hold in (first.0..).map(HoldId).take(count) {
            if client.holds.contains_key(&hold) || (hold < client.floor && !client.awaited.contains(&hold)) {
                return Err(
                    Code::BadField.because(format!("first_hold: {} has been used or given up", hold.0))
                );
            }
        }
        let full = |most, whose| {
            Code::Exhausted.because(format!("the limit of {most} reservations and views {whose} is reached"))
        };
        if client.holds.len() + count > limits::HOLDS_PER_CLIENT {
            return Err(full(limits::HOLDS_PER_CLIENT, "per client"));
        }
        if count > self.returned.len() + self.never_used.len() {
            return Err(full(limits::HOLDS, "in all"));
        }
        Ok(())
    }

    pub(crate) fn take_slot(&mut self) -> HoldSlot {
        self.returned.pop().or_else(|| self.never_used.next().map(HoldSlot)).expect("room was checked")
    }

    /// Records a new hold, or another kind for one that there is. `head` is that of its part.
    pub(crate) fn set_hold(&mut self, client: ClientId, id: HoldId, hold: Hold, head: Page) {
        let client = self.by_id.get_mut(&client).expect("the client was checked");
        self.control.set_hold(hold.slot, Some(&HoldEntry { id, client: client.slot, kind: hold.kind, head }));
        client.holds.insert(id, hold);
    }

    /// Returns the part that was held.
    pub(crate) fn end_hold(&mut self, client: ClientId, id: HoldId) -> Option<PartId> {
        let hold = self.by_id.get_mut(&client)?.holds.remove(&id)?;
        self.control.set_hold(hold.slot, None);
        self.returned.push(hold.slot);
        Some(hold.part)
    }
}

fn not_attached(id: ClientId) -> Refusal {
    Code::NotAttached.because(format!("client {} is not attached", id.0))
}
