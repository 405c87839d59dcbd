//! Builds a store from a survey, and erases from the control segment whatever the survey left out.

use hashbrown::HashSet;
use kvsidecar_protocol::control::{
    ClientSlot, Control, Header, HoldKind, HoldSlot, Memory, NamespaceSlot, ParentLink,
};
use kvsidecar_protocol::{Timestamp, limits};
use slotmap::SlotMap;

use super::clients::Clients;
use super::eviction::{Learner, Standing, Usage};
use super::holds::{Hold, HoldSlots};
use super::index::{Index, Tick};
use super::namespaces::Namespaces;
use super::pages::FreePages;
use super::survey::{FoundPart, Survey};
use super::{PartId, Store};
use crate::config::Eviction;

/// A counter at or past this has been damaged: no pool lives that long.
const IMPLAUSIBLE: u64 = 1 << 62;

impl<M: Memory> Store<M> {
    /// The store starts with just the pages up to the last one in use: see `grow_to`.
    pub fn restore(control: Control<M>, survey: Survey) -> Self {
        erase_the_rest(&control, &survey);
        let usable_pages = survey.end();
        let mut store = Self {
            usable_pages,
            free: FreePages::none(control.geometry()),
            is_first_page_aside: false,
            has_been_full: false,
            clears: Default::default(),
            parts: SlotMap::with_capacity_and_key(survey.parts.len()),
            index: Index::new(control.geometry().pages() as usize, survey.parts.len()),
            clients: Clients::new(HoldSlots::except(survey.holds.iter().map(|&(slot, _)| slot))),
            namespaces: Namespaces::new(survey.namespaces),
            quotas: Default::default(),
            expiry: None,
            scrub: Default::default(),
            anchors: Default::default(),
            pins: Default::default(),
            cuts: Default::default(),
            underway: Default::default(),
            expected: Default::default(),
            learner: None,
            tiers: Default::default(),
            departures: None,
            now: Tick(0),
            time: Timestamp(0),
            started_at: Timestamp(0),
            newest_birth: Timestamp(0),
            counters: Default::default(),
            control,
        };

        let mut by_head = vec![None; usable_pages as usize];
        for found in survey.parts {
            let head = found.head();
            by_head[head.0 as usize] = Some(store.restore_part(found));
        }
        store.restore_parents(&by_head);
        store.index.finish_arrivals();

        survey.clients.iter().for_each(|(&slot, &entry)| store.clients.add(slot, entry));
        for (slot, entry) in survey.holds {
            let part = by_head[entry.head.0 as usize].expect("the survey has each hold's part");
            // A commit that was cut short has published its part, which must not be bound again.
            let kind = if store.parts[part].chunk.is_some() { HoldKind::View } else { entry.kind };
            store.count_hold(part);
            store.record_hold(survey.clients[&entry.client].id, entry.id, Hold { slot, part, kind });
        }

        store.parts.retain(|_, part| {
            let is_used = part.chunk.is_some() || part.holds > 0;
            if !is_used {
                store.namespaces.refund(part.namespace, part.pages());
            }
            is_used
        });
        let mut taken = vec![false; usable_pages as usize];
        for run in store.parts.values().flat_map(|part| &part.runs) {
            taken[run.start.0 as usize..][..run.pages as usize].fill(true);
        }
        store.free = FreePages::except(store.geometry(), &taken);
        store.restore_anchors();
        store.migrate_births();
        store.migrate_policy();
        store.set_eviction(Eviction::Learned);
        store.begin_epoch();
        store
    }

    fn restore_part(&mut self, found: FoundPart) -> PartId {
        let head = found.head();
        let FoundPart { runs, length, namespace, commit } = found;
        let id = self.add_part(runs, length, namespace);
        let Some((name, generation)) = commit else { return id };
        let last_use = Tick(self.control.last_use(head) % IMPLAUSIBLE);
        match self.chunk_lacking(&name, head, last_use) {
            Some(chunk) => {
                self.join_chunk(id, chunk, name.part, generation);
                self.index.touch(chunk, last_use.max(self.index[chunk].last_use()));
                let usage = Usage::from_word(self.control.usage(head), Learner::saved_time(&self.control));
                if usage.request > self.index[chunk].standing().usage.request {
                    self.index.set_standing(chunk, Standing { usage, rests_until: 0 });
                }
                self.now = self.now.max(last_use);
            }
            None => self.control.withdraw(head),
        }
        id
    }

    fn restore_parents(&mut self, by_head: &[Option<PartId>]) {
        for part in self.parts.values() {
            let Some((chunk, link)) = part.chunk.zip(self.control.parent(part.head())) else { continue };
            let Some(&Some(parent)) = by_head.get(link.head.0 as usize) else { continue };
            let parent = &self.parts[parent];
            if let Some(parent_chunk) = parent.chunk
                && ParentLink::new(parent.head(), parent.generation) == link
            {
                self.index.link(chunk, parent_chunk);
            }
        }
    }

    fn begin_epoch(&self) {
        let newest = self.parts.values().map(|part| part.generation.0 % IMPLAUSIBLE).max().unwrap_or(0);
        let recorded = self.control.get(Header::LastGeneration) % IMPLAUSIBLE;
        self.control.set(Header::LastGeneration, newest.max(recorded));
        self.control.set(Header::UsableBytes, self.usable_bytes());
        self.control.set(Header::Epoch, self.control.get(Header::Epoch).wrapping_add(1));
    }
}

/// Whatever refers to a thing is erased before the thing.
fn erase_the_rest<M: Memory>(control: &Control<M>, survey: &Survey) {
    let held: HashSet<u32> = survey.holds.iter().map(|(slot, _)| slot.0).collect();
    for slot in (0..limits::HOLDS as u32).map(HoldSlot) {
        if control.hold(slot) != Ok(None) && !held.contains(&slot.0) {
            control.set_hold(slot, None);
        }
    }
    survey.dropped.iter().for_each(|&head| control.withdraw(head));
    for slot in (0..limits::CLIENTS as u16).map(ClientSlot) {
        if control.client(slot) != Ok(None) && !survey.clients.contains_key(&slot) {
            control.set_client(slot, None);
        }
    }
    for (slot, entry) in (0..).map(NamespaceSlot).zip(&survey.namespaces) {
        if entry.is_none() && control.namespace(slot) != Ok(None) {
            control.set_namespace(slot, None);
        }
    }
}
