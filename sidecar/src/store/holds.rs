//! Reservations and views. Each is in the control segment before its client hears of it, and ends only when
//! the client says so or dies.

use hashbrown::HashSet;
use kvsidecar_protocol::control::{HoldEntry, HoldKind, HoldSlot, Memory};
use kvsidecar_protocol::messages::{Code, Declare, Refusal, Release};
use kvsidecar_protocol::{ClientId, HoldId, limits};

use super::{PartId, Store};

#[derive(Clone, Copy)]
pub struct Hold {
    pub slot: HoldSlot,
    pub part: PartId,
    pub kind: HoldKind,
}

/// The vacant entries of the table of holds.
pub struct HoldSlots {
    returned: Vec<HoldSlot>,
    never_used: std::ops::Range<u32>,
}

impl HoldSlots {
    pub fn except(taken: impl Iterator<Item = HoldSlot>) -> Self {
        let taken: HashSet<u32> = taken.map(|slot| slot.0).collect();
        let end = taken.iter().max().map_or(0, |last| last + 1);
        let returned = (0..end).filter(|slot| !taken.contains(slot)).map(HoldSlot).collect();
        Self { returned, never_used: end..limits::HOLDS as u32 }
    }

    fn len(&self) -> usize {
        self.returned.len() + self.never_used.len()
    }

    fn take(&mut self) -> HoldSlot {
        self.returned.pop().or_else(|| self.never_used.next().map(HoldSlot)).expect("room was checked")
    }
}

impl<M: Memory> Store<M> {
    pub fn release(&mut self, request: &Release) -> Result<(), Refusal> {
        self.clients.get(request.client)?;
        request.holds.iter().for_each(|&id| self.release_one(request.client, id));
        Ok(())
    }

    /// Frees what a client was given but never heard of. Declarations may arrive in any order: a number that
    /// a client has given up never comes back.
    pub fn declare(&mut self, request: &Declare) -> Result<(), Refusal> {
        let client = self.clients.get_mut(request.client)?;
        let kept: HashSet<HoldId> = request.holds.iter().copied().collect();
        let mut lost: Vec<HoldId> =
            client.holds.keys().copied().filter(|id| *id < request.below && !kept.contains(id)).collect();
        lost.sort_unstable();
        if request.below > client.floor {
            let was_open = |id: &HoldId| *id >= client.floor || client.awaited.contains(id);
            client.awaited =
                kept.into_iter().filter(|id| was_open(id) && !client.holds.contains_key(id)).collect();
            client.floor = request.below;
        } else {
            client.awaited.retain(|id| *id >= request.below || kept.contains(id));
        }
        lost.into_iter().for_each(|id| self.release_one(request.client, id));
        Ok(())
    }

    /// Checks that `count` numbers from `first` can become holds.
    pub(super) fn check_new_holds(&self, id: ClientId, first: HoldId, count: usize) -> Result<(), Refusal> {
        let client = self.clients.get(id)?;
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
        if count > self.clients.hold_slots.len() {
            return Err(full(limits::HOLDS, "in all"));
        }
        Ok(())
    }

    pub(super) fn new_hold(&mut self, client: ClientId, id: HoldId, part: PartId, kind: HoldKind) {
        let hold = Hold { slot: self.clients.hold_slots.take(), part, kind };
        self.count_hold(part);
        self.record_hold(client, id, hold);
    }

    pub(super) fn count_hold(&mut self, part: PartId) {
        self.parts[part].holds += 1;
        if let Some(chunk) = self.parts[part].chunk {
            self.index.guard(chunk);
        }
    }

    pub(super) fn record_hold(&mut self, client: ClientId, id: HoldId, hold: Hold) {
        let client = self.clients.get_mut(client).expect("the client was checked");
        let entry =
            HoldEntry { id, client: client.slot, kind: hold.kind, head: self.parts[hold.part].head() };
        self.control.set_hold(hold.slot, Some(&entry));
        client.holds.insert(id, hold);
    }

    pub(super) fn release_one(&mut self, client: ClientId, id: HoldId) {
        if let Some(hold) = self.clients.get_mut(client).ok().and_then(|client| client.holds.remove(&id)) {
            self.end_hold(hold);
        }
    }

    pub(super) fn end_hold(&mut self, hold: Hold) {
        self.control.set_hold(hold.slot, None);
        self.clients.hold_slots.returned.push(hold.slot);
        self.parts[hold.part].holds -= 1;
        if let Some(chunk) = self.parts[hold.part].chunk {
            self.index.unguard(chunk);
        }
        self.free_if_unused(hold.part);
    }
}
