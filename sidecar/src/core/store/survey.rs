//! Reads a control segment without changing or trusting it. Whatever its bytes are, the result is consistent:
//! its parts lie in the pool and share no page, and everything that is referred to exists.

use std::collections::BTreeMap;

use hashbrown::HashSet;
use kvsidecar_protocol::control::{
    ClientEntry, ClientSlot, Control, Damaged, HoldEntry, HoldSlot, Memory, Name, Page, ScopeId,
};
use kvsidecar_protocol::{ClientId, Generation, limits};

use crate::core::pages::Runs;
use crate::core::scopes::{Scope, Scopes};

pub(crate) struct FoundPart {
    pub runs: Runs,
    pub length: u64,
    /// What its pages are charged to.
    pub scope: ScopeId,
    /// `None` for a part that only a hold keeps.
    pub commit: Option<(Name, Generation)>,
}

impl FoundPart {
    pub(crate) fn head(&self) -> Page {
        self.runs[0].start
    }
}

#[derive(Default)]
pub(crate) struct Survey {
    pub(super) clients: BTreeMap<ClientSlot, ClientEntry>,
    pub(super) holds: Vec<(HoldSlot, HoldEntry)>,
    pub(super) parts: Vec<FoundPart>,
    /// The heads of committed parts that cannot be served.
    pub(super) dropped: Vec<Page>,
    /// The entries of holds that are not among `holds`.
    pub(super) dropped_holds: Vec<HoldSlot>,
    damaged_entries: usize,
}

impl Survey {
    /// Only the first `data_bytes` of the data segment exist. What dead clients held is left out.
    pub(crate) fn take<M: Memory>(
        control: &Control<M>,
        scopes: &Scopes,
        data_bytes: u64,
        is_alive: impl Fn(ClientId) -> bool,
    ) -> Self {
        let mut survey = Self::default();
        let data_pages = data_bytes / control.geometry().page_bytes();
        survey.read_clients(control, scopes, is_alive);
        survey.read_commits(control, scopes, data_pages);
        survey.read_holds(control, scopes, data_pages);
        survey.drop_overlaps(control.geometry().pages());
        survey
    }

    /// If so, living clients may hold pages that this survey does not know of.
    pub(crate) fn found_damage(&self) -> bool {
        self.damaged_entries > 0 || !self.dropped.is_empty()
    }

    pub(crate) fn dropped_parts(&self) -> usize {
        self.dropped.len()
    }

    pub(crate) fn damaged_entries(&self) -> usize {
        self.damaged_entries
    }

    /// One past the last page that is in use.
    pub(crate) fn end(&self) -> u32 {
        self.parts.iter().flat_map(|part| &part.runs).map(|run| run.range().end).max().unwrap_or(0)
    }

    fn intact<T>(&mut self, entry: Result<Option<T>, Damaged>) -> Option<T> {
        self.damaged_entries += usize::from(entry.is_err());
        entry.ok().flatten()
    }

    fn read_clients<M: Memory>(
        &mut self,
        control: &Control<M>,
        scopes: &Scopes,
        is_alive: impl Fn(ClientId) -> bool,
    ) {
        let mut ids = HashSet::new();
        for slot in (0..limits::CLIENTS as u16).map(ClientSlot) {
            let Some(client) = self.intact(control.client(slot)) else { continue };
            if scopes.get(client.scope).is_none() || !ids.insert(client.id) {
                self.damaged_entries += 1;
            } else if is_alive(client.id) {
                self.clients.insert(slot, client);
            }
        }
    }

    fn read_commits<M: Memory>(&mut self, control: &Control<M>, scopes: &Scopes, data_pages: u64) {
        for head in (0..control.geometry().pages()).map(Page) {
            let Some(generation) = control.generation(head) else { continue };
            let name = control.name(head, generation).ok().filter(|name| {
                scopes.get(name.scope).is_some() && name.part < name.parts && name.parts <= limits::PARTS
            });
            match name
                .and_then(|name| read_part(control, head, data_pages, name.scope, Some((name, generation))))
            {
                Some(part) => self.parts.push(part),
                None => self.dropped.push(head),
            }
        }
    }

    fn read_holds<M: Memory>(&mut self, control: &Control<M>, scopes: &Scopes, data_pages: u64) {
        let committed = self.parts.len();
        let (mut ids, mut uncommitted) = (HashSet::new(), HashSet::new());
        for slot in (0..limits::HOLDS as u32).map(HoldSlot) {
            let entry = control.hold(slot);
            if entry == Ok(None) {
                continue;
            }
            let Some(hold) = self.intact(entry).filter(|hold| self.clients.contains_key(&hold.client)) else {
                self.dropped_holds.push(slot);
                continue;
            };
            let mut has_part = uncommitted.contains(&hold.head)
                || self.parts[..committed].binary_search_by_key(&hold.head, FoundPart::head).is_ok();
            if !has_part
                && let Some(part) =
                    read_part(control, hold.head, data_pages, self.owner(control, scopes, &hold), None)
            {
                self.parts.push(part);
                has_part = uncommitted.insert(hold.head);
            }
            if has_part && ids.insert((hold.client, hold.id)) {
                self.holds.push((slot, hold));
            } else {
                self.dropped_holds.push(slot);
                self.damaged_entries += 1;
            }
        }
    }

    /// Format 1 records no owner for a reservation, but has no tenants either.
    fn owner<M: Memory>(&self, control: &Control<M>, scopes: &Scopes, hold: &HoldEntry) -> ScopeId {
        let client = self.clients[&hold.client].scope;
        if hold.head.0 >= control.geometry().pages() {
            return client;
        }
        let recorded = control.owner(hold.head);
        let is_possible = |scope: &Scope| {
            !scope.name.tenant().is_empty() || scope.name.model() == scopes[client].name.model()
        };
        if scopes.get(recorded).is_some_and(is_possible) { recorded } else { client }
    }

    /// Nothing says which of two claims on a page is right, so both go.
    fn drop_overlaps(&mut self, pages: u32) {
        let pages_of = |part: &FoundPart| part.runs.clone().into_iter().flat_map(|run| run.range());
        let mut claims = vec![0u8; pages as usize];
        for page in self.parts.iter().flat_map(pages_of) {
            claims[page as usize] = claims[page as usize].saturating_add(1);
        }
        let overlaps = |part: &mut FoundPart| pages_of(part).any(|page| claims[page as usize] > 1);
        let heads: HashSet<Page> = self.parts.extract_if(.., overlaps).map(|part| part.head()).collect();
        let lost = self.holds.extract_if(.., |(_, hold)| heads.contains(&hold.head));
        self.dropped_holds.extend(lost.map(|(slot, _)| slot));
        self.dropped.extend(heads);
    }
}

fn read_part<M: Memory>(
    control: &Control<M>,
    head: Page,
    data_pages: u64,
    scope: ScopeId,
    commit: Option<(Name, Generation)>,
) -> Option<FoundPart> {
    let mut runs = Runs::new();
    let length = control.shape(head, &mut runs).ok()?;
    let exists = runs.iter().all(|run| u64::from(run.range().end) <= data_pages);
    exists.then_some(FoundPart { runs, length, scope, commit })
}
