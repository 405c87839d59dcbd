//! The pool's scopes. One is opened when something is first filed under its name, and closed once nothing is.
//!
//! An erasure marks the scopes that it covers, which hides all their chunks at once. What is stored afterwards
//! goes to a new scope of the same name.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::control::{Header, ScopeId};
use kvsidecar_protocol::messages::{Code, ModelStatistics, Refusal, Selection, Tally};
use kvsidecar_protocol::{Namespace, Timestamp, codec, limits};

use super::audits::Audits;
use super::erasures::Erasures;
use super::models::Models;
use super::name::{Erasure, Reach, ScopeName, Selector};
use super::records::{SCOPE_BYTES, decode_scope, encode_scope};
use super::tenants::Tenants;
use crate::core::host::{Control, Table};
use crate::core::ids::TenantId;
use crate::recent::Recent;

pub(crate) struct Scope {
    pub name: Arc<ScopeName>,
    pub tenant: TenantId,
    /// Later scopes have higher numbers.
    pub number: u64,
    pub is_erased: bool,
    pub chunks: u64,
    /// Those of its chunks, reservations and views.
    pub pages: u32,
    clients: u32,
}

pub(crate) struct Scopes {
    table: Box<dyn Table>,
    slots: Vec<Option<Scope>>,
    vacant: Vec<ScopeId>,
    /// Those that are not erased.
    by_name: HashMap<Arc<ScopeName>, ScopeId>,
    /// Those that may have nothing left.
    idle: Vec<ScopeId>,
    /// Those whose models' hits are stopped. Only an erasure ends a stop.
    stopped: Vec<ScopeId>,
    /// The models of scopes that have been closed, or that only a tier has had.
    former: Recent<Arc<ScopeName>, (), 1024>,
    last_number: u64,
    /// The chunks and the pages that erased scopes still have.
    erased: (u64, u32),
    tenants: Tenants,
    erasures: Erasures,
    audits: Audits,
}

impl Scopes {
    /// Reads the tables, and moves into them what a pool of an earlier format has in its control segment.
    pub(crate) fn load(
        control: &Control,
        scopes: Box<dyn Table>,
        erasures: Box<dyn Table>,
    ) -> io::Result<Self> {
        let (mut erasures, is_damaged) = Erasures::load(erasures)?;
        migrate(control, scopes.as_ref(), &mut erasures)?;
        let bytes = scopes.read()?;
        let mut this = Self {
            table: scopes,
            slots: Vec::new(),
            vacant: Vec::new(),
            by_name: HashMap::new(),
            idle: Vec::new(),
            stopped: Vec::new(),
            former: Recent::default(),
            last_number: erasures.last_number(),
            erased: (0, 0),
            tenants: Tenants::default(),
            erasures,
            audits: Audits::default(),
        };
        for (id, entry) in (0..).map(ScopeId).zip(bytes.as_chunks().0) {
            this.slots.push(None);
            let Some(record) = decode_scope(entry) else {
                this.vacant.push(id);
                continue;
            };
            this.last_number = this.last_number.max(record.number);
            this.insert(id, Arc::new(record.name), record.number);
            if record.is_stopped && !this[id].is_erased {
                this.stopped.push(id);
            }
        }
        this.vacant.reverse();
        if is_damaged {
            this.erase(vec![Erasure::new(Selector::ALL, Timestamp(0), Reach::Local, 0)], Timestamp(0)).1?;
        }
        Ok(this)
    }

    pub(crate) fn get(&self, id: ScopeId) -> Option<&Scope> {
        self.slots.get(id.0 as usize)?.as_ref()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Scope> {
        self.slots.iter().flatten()
    }

    pub(crate) fn models(&self) -> Models<'_> {
        Models::new(self.iter().map(|scope| &scope.name).chain(self.former.keys()))
    }

    /// Keeps a name among the `models`, without its tenant.
    pub(crate) fn remember(&mut self, name: &ScopeName) {
        if name.weights().is_some() {
            self.former.insert(Arc::new(name.with_tenant("")), ());
        }
    }

    pub(crate) fn latest_with_weights(&self, model: &str) -> Option<ScopeId> {
        let all = (0..).map(ScopeId).zip(&self.slots).filter_map(|(id, scope)| Some((id, scope.as_ref()?)));
        let described =
            all.filter(|(_, scope)| scope.name.weights().is_some() && scope.name.model() == model);
        described.max_by_key(|(_, scope)| scope.number).map(|(id, _)| id)
    }

    pub(crate) fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    pub(crate) fn tenants_mut(&mut self) -> &mut Tenants {
        &mut self.tenants
    }

    pub(crate) fn erasures(&self) -> &Erasures {
        &self.erasures
    }

    /// The chunks and the pages that erased scopes still have.
    pub(crate) fn erased(&self) -> (u64, u32) {
        self.erased
    }

    pub(crate) fn model_statistics(&self) -> Vec<ModelStatistics> {
        let mut models: BTreeMap<&str, u64> = BTreeMap::new();
        for scope in self.iter().filter(|scope| scope.chunks > 0 && !scope.is_erased) {
            *models.entry(scope.name.model()).or_default() += scope.chunks;
        }
        models.into_iter().map(|(name, chunks)| ModelStatistics { name: name.to_owned(), chunks }).collect()
    }

    /// A new scope lasts until `close_idle`, unless something is filed under it.
    pub(crate) fn open(&mut self, name: &ScopeName) -> Result<ScopeId, Refusal> {
        if let Some(&id) = self.by_name.get(name) {
            return Ok(id);
        }
        codec::check_names(name.model(), name.tenant())?;
        let id = self.vacant.last().copied().unwrap_or(ScopeId(self.slots.len() as u32));
        self.last_number += 1;
        self.record(id, &encode_scope(name, self.last_number, false))?;
        if self.vacant.pop().is_none() {
            self.slots.push(None);
        }
        self.insert(id, Arc::new(name.clone()), self.last_number);
        Ok(id)
    }

    /// Closes up to this many scopes that have nothing left, which overwrites their names.
    pub(crate) fn close_idle(&mut self, most: usize) {
        for id in self.idle.split_off(self.idle.len().saturating_sub(most)) {
            let is_idle =
                |scope: &mut Scope| scope.pages == 0 && scope.clients == 0 && !self.stopped.contains(&id);
            let Some(scope) = self.slots[id.0 as usize].take_if(is_idle) else { continue };
            if !scope.is_erased {
                self.by_name.remove(&scope.name);
            }
            self.remember(&scope.name);
            self.tenants.leave(scope.tenant);
            self.vacant.push(id);
            // An entry that stays is only an empty scope for the next sidecar.
            let _ = self.record(id, &[0; SCOPE_BYTES]);
        }
    }

    pub(crate) fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Changes what a scope has by these numbers of pages and chunks.
    pub(crate) fn charge(&mut self, id: ScopeId, pages: i32, chunks: i64) {
        let scope = self.slots[id.0 as usize].as_mut().expect("a scope outlives its parts");
        scope.pages = scope.pages.checked_add_signed(pages).expect("no count falls below zero");
        scope.chunks = scope.chunks.checked_add_signed(chunks).expect("no count falls below zero");
        self.tenants.charge(scope.tenant, pages, chunks);
        if scope.is_erased {
            self.erased = (
                self.erased.0.checked_add_signed(chunks).expect("no count falls below zero"),
                self.erased.1.checked_add_signed(pages).expect("no count falls below zero"),
            );
        }
        if scope.pages == 0 {
            self.idle.push(id);
        }
    }

    /// For a restored pool: each part's pages, and each chunk.
    pub(crate) fn charge_all(
        &mut self,
        parts: impl Iterator<Item = (ScopeId, u32)>,
        chunks: impl Iterator<Item = ScopeId>,
    ) {
        let mut sums = vec![(0, 0); self.slots.len()];
        parts.for_each(|(id, pages)| sums[id.0 as usize].0 += pages as i32);
        chunks.for_each(|id| sums[id.0 as usize].1 += 1);
        for (id, (pages, chunks)) in (0..).map(ScopeId).zip(sums).filter(|&(_, (pages, _))| pages > 0) {
            self.charge(id, pages, chunks);
        }
    }

    /// For a client whose entry names this scope, or no longer does.
    pub(crate) fn count_client(&mut self, id: ScopeId, change: i32) {
        let scope = self.slots[id.0 as usize].as_mut().expect("a scope outlives its clients");
        scope.clients = scope.clients.checked_add_signed(change).expect("no count falls below zero");
        self.idle.push(id);
    }

    /// Returns whether the model's hits are stopped from now on.
    pub(crate) fn note_audits(&mut self, name: &Arc<ScopeName>, tally: &Tally) -> Result<bool, Refusal> {
        if !self.audits.note(name, tally) || self.is_stopped(name.model()) {
            return Ok(false);
        }
        let id = self.open(name)?;
        self.stopped.push(id);
        self.record(id, &encode_scope(name, self[id].number, true))?;
        Ok(true)
    }

    pub(crate) fn stopped_models(&self) -> impl Iterator<Item = &str> {
        self.stopped.iter().map(|&id| self[id].name.model())
    }

    pub(crate) fn is_stopped(&self, model: &str) -> bool {
        self.stopped_models().any(|stopped| stopped == model)
    }

    /// For erasures that are not known yet. Returns what they select, and whether they will outlast a restart.
    pub(crate) fn erase(
        &mut self,
        mut new: Vec<Erasure>,
        now: Timestamp,
    ) -> (HashSet<Selector>, io::Result<()>) {
        self.erasures.make_room(&mut new, now);
        // Release 0.1 has carried out those of its note that are no later than the times which it left in the pool.
        let set = self.erasures.set();
        let done_until = |selector| set.migrated_time(selector).max(set.migrated_time(Selector::ALL));
        let is_done = |it: &Erasure| it.reach == Reach::Timed && it.time <= done_until(it.selector);
        let (done, new): (Vec<Erasure>, Vec<Erasure>) = new.into_iter().partition(is_done);
        let selectors: HashSet<Selector> = new.iter().map(|erasure| erasure.selector).collect();
        self.mark_erased(&selectors);
        self.last_number += 1;
        (selectors, self.erasures.add(&new, self.last_number).and(self.erasures.add(&done, 0)))
    }

    fn mark_erased(&mut self, selectors: &HashSet<Selector>) {
        let is_selected = |name: &ScopeName| name.selectors().any(|it| selectors.contains(&it));
        self.audits.forget(is_selected);
        for (_, id) in self.by_name.extract_if(|name, _| is_selected(name)) {
            let scope = self.slots[id.0 as usize].as_mut().expect("a name has a scope");
            scope.is_erased = true;
            self.erased = (self.erased.0 + scope.chunks, self.erased.1 + scope.pages);
        }
        let slots = &self.slots;
        let is_erased = |id: &mut ScopeId| slots[id.0 as usize].as_ref().is_some_and(|scope| scope.is_erased);
        self.idle.extend(self.stopped.extract_if(.., is_erased));
    }

    fn insert(&mut self, id: ScopeId, name: Arc<ScopeName>, number: u64) {
        // Only damage can have left two of one name that no erasure tells apart.
        let is_erased = self.erasures.set().covers_scope(&name, number)
            || self.by_name.try_insert(name.clone(), id).is_err();
        let tenant = self.tenants.join(name.tenant());
        self.slots[id.0 as usize] =
            Some(Scope { name, tenant, number, is_erased, chunks: 0, pages: 0, clients: 0 });
        self.idle.push(id);
    }

    fn record(&self, id: ScopeId, bytes: &[u8; SCOPE_BYTES]) -> Result<(), Refusal> {
        self.table.write(id.0 as usize * SCOPE_BYTES, bytes).map_err(|error| {
            Code::Exhausted
                .because(format!("cannot record one more model or tenant beside the pool: {error}"))
        })
    }
}

impl std::ops::Index<ScopeId> for Scopes {
    type Output = Scope;

    fn index(&self, id: ScopeId) -> &Scope {
        self.get(id).expect("a scope outlives its parts and clients")
    }
}

/// Each namespace becomes the scope in the same slot, and each time of a clear a local erasure that is over for
/// the pool. An entry is vacated last, so a crash only has this done again.
fn migrate(control: &Control, scopes: &dyn Table, erasures: &mut Erasures) -> io::Result<()> {
    let entry = |id| Some((id, control.namespace(id).ok()??));
    let entries: Vec<_> = (0..limits::NAMESPACES as u32).map(ScopeId).filter_map(entry).collect();
    let mut clears = vec![(Selection::All, Timestamp(control.get(Header::ClearedAt)))];
    for (id, entry) in &entries {
        let Namespace { model, tenant } = entry.name.clone();
        scopes.write(
            id.0 as usize * SCOPE_BYTES,
            &encode_scope(&ScopeName::new(&model, None, &tenant), 0, false),
        )?;
        let selection = if tenant.is_empty() { Selection::Model(model) } else { Selection::Tenant(tenant) };
        clears.push((selection, entry.cleared_at));
    }
    for (selection, time) in clears.into_iter().filter(|&(_, time)| time > Timestamp(0)) {
        erasures.add(&[Erasure::new(Selector::of(&selection), time, Reach::Local, 0)], 0)?;
    }
    // No earlier release may open the pool once its names are gone.
    control.write_version();
    control.set(Header::ClearedAt, 0);
    entries.iter().for_each(|&(id, _)| control.set_namespace(id, None));
    Ok(())
}
