//! A chunk's life, from its first part to its removal, with each part of the core told at each step.

use kvsidecar_protocol::control::{ClientEntry, Geometry, Header, HoldKind, Name, ParentLink, ScopeId};
use kvsidecar_protocol::messages::{Attach, Code, Describe, Refusal, Statistics};
use kvsidecar_protocol::{ClientId, HoldId, Key, Timestamp};
use smallvec::SmallVec;

use super::kept::Kept;
use crate::core::host::{Control, Now};
use crate::core::ids::{ChunkId, PartId, TenantId, TierSet};
use crate::core::index::{Ages, Chains, Index, Tick};
use crate::core::miss::Miss;
use crate::core::pages::{Clients, Hold, Pages};
use crate::core::policy::{Event, Policy};
use crate::core::scopes::{ScopeName, Scopes, Selector};

/// A step of `reclaim` ends when it has looked at this many chunks, or removed this many.
const SCANNED: usize = 1 << 14;
const REMOVED: usize = 1 << 10;

/// Chunks that are kept from eviction until this is given to `unpin`.
#[derive(Default)]
pub(crate) struct Pinned(SmallVec<[ChunkId; 1]>);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Client,
    Tier { birth: Timestamp },
}

/// What the rest of the core must hear of.
pub(crate) enum Change {
    Removed(Key, Miss),
    Renamed {
        old: Key,
        new: Key,
    },
    /// It is the last chunk of a hit. Only a store that has tiers says so.
    Used(Key),
    Puts {
        may_decline: bool,
    },
}

/// Each public field keeps its own rules. What changes several of them at once is a method here.
pub(crate) struct Store {
    pub control: Control,
    pub pages: Pages,
    pub clients: Clients,
    pub scopes: Scopes,
    pub ages: Ages,
    pub chains: Chains,
    pub kept: Kept,
    /// Only the running totals in here are kept up to date.
    pub counters: Statistics,
    /// The tiers that each new chunk is owed to.
    pub tiers: TierSet,
    /// Those whose budgets are spent. No chunk stays in the pool for their sake.
    pub rationed_tiers: TierSet,
    index: Index,
    policy: Box<dyn Policy>,
    changes: Vec<Change>,
    tick: Tick,
    /// Whether the last put could have been declined.
    may_decline: bool,
    /// Where `reclaim` goes on.
    next_slot: usize,
}

impl Store {
    pub(super) fn new(
        control: Control,
        pages: Pages,
        clients: Clients,
        scopes: Scopes,
        index: Index,
        policy: Box<dyn Policy>,
    ) -> Self {
        let tick = index.iter().map(|(_, chunk)| chunk.last_use).max().unwrap_or_default();
        let (ages, chains, counters, tiers, changes) = Default::default();
        Self {
            control,
            pages,
            clients,
            scopes,
            ages,
            chains,
            kept: Kept::default(),
            counters,
            tiers,
            rationed_tiers: TierSet::default(),
            index,
            policy,
            changes,
            tick,
            may_decline: false,
            next_slot: 0,
        }
    }

    pub(crate) fn geometry(&self) -> Geometry {
        self.control.geometry()
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    pub(crate) fn policy(&self) -> &dyn Policy {
        self.policy.as_ref()
    }

    /// The policy, which has by then heard of every change among the leaves.
    pub(crate) fn policy_mut(&mut self) -> (&mut dyn Policy, &Index) {
        while let Some(id) = self.index.take_flipped() {
            self.policy.note(&self.index, Event::Flipped(id));
        }
        (self.policy.as_mut(), &self.index)
    }

    pub(crate) fn tell_policy(&mut self, event: Event<'_>) {
        let (policy, index) = self.policy_mut();
        policy.note(index, event);
    }

    pub(crate) fn set_time(&mut self, now: Now) {
        self.ages.set_time(now.time);
        self.scopes.tenants_mut().set_time(now.instant);
    }

    /// Takes the pool's first `bytes` into use.
    pub(crate) fn grow_to(&mut self, bytes: u64) {
        let pages = (bytes / self.geometry().page_bytes()) as u32;
        if pages > self.pages.usable() {
            self.pages.grow_to(pages);
            self.tell_policy(Event::Grown(pages));
        }
    }

    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// The chunk under a key, unless it is erased or too old, and only waits for `reclaim`.
    pub(crate) fn find(&self, key: &Key) -> Option<ChunkId> {
        self.index.find(key).filter(|&id| self.why_stale(id).is_none())
    }

    pub(crate) fn whole(&self, key: &Key) -> Option<ChunkId> {
        self.find(key).filter(|&id| self.index[id].is_whole())
    }

    pub(crate) fn has(&self, key: &Key) -> bool {
        self.whole(key).is_some()
    }

    pub(crate) fn why_stale(&self, id: ChunkId) -> Option<Miss> {
        let chunk = &self.index[id];
        if self.scopes.erased().0 > 0 && self.scopes[chunk.scope].is_erased {
            return Some(Miss::Cleared);
        }
        let is_expired =
            self.ages.expired_at().is_some() && self.ages.is_expired(self.control.birth(chunk.home));
        is_expired.then_some(Miss::Expired)
    }

    pub(crate) fn has_stale_chunks(&self) -> bool {
        self.scopes.erased().0 > 0 || self.ages.next_expired().is_some()
    }

    /// Removes some of the chunks that are erased or too old. Views keep their bytes.
    pub(crate) fn reclaim(&mut self) {
        let enough = self.index.len().saturating_sub(REMOVED);
        while let Some(id) = self.ages.next_expired().filter(|_| self.index.len() > enough) {
            self.remove(id, Miss::Expired);
        }
        for _ in 0..SCANNED {
            if self.scopes.erased().0 == 0 || self.index.len() <= enough {
                break;
            }
            self.next_slot = (self.next_slot + 1) % self.index.slots();
            if let Some(id) = self.index.in_slot(self.next_slot).filter(|&id| self.why_stale(id).is_some()) {
                self.remove(id, Miss::Cleared);
            }
        }
    }

    /// The caller has seen that the client's lock is held. Attaching twice is attaching once.
    pub(crate) fn attach(&mut self, request: &Attach) -> Result<(), Refusal> {
        let &Attach { client: id, layout, identity, keys_name_tenant, .. } = request;
        if layout != self.control.layout() {
            return Err(Code::NotAttached.because("layout: the pool has changed since Hello"));
        }
        if self.clients.get(id).is_err() {
            let slot = self.clients.spare_slot()?;
            let scope = self.scopes.open(&ScopeName::new(&request.model, None, ""))?;
            let entry = ClientEntry { id, layout, scope, identity, keys_name_tenant };
            self.scopes.count_client(scope, 1);
            self.control.set_client(slot, Some(&entry));
            self.clients.add(slot, entry, self.scopes[scope].name.clone());
        }
        Ok(())
    }

    pub(crate) fn describe(&mut self, request: &Describe) -> Result<(), Refusal> {
        let client = request.client;
        let weights = request.fields.get("weights").map(|checksum| Selector::of_weights(checksum));
        let files = request.fields.get("files").map(|hash| Selector::of_files(hash));
        self.clients.set_weights(client, request.number, weights, files)?;
        let scope = self.scope_for(client, "")?;
        self.scopes.count_client(scope, 1);
        self.clients.keep_open(client, scope).inspect(|&old| self.scopes.count_client(old, -1));
        Ok(())
    }

    /// Frees all that a client held. Call it only once the client can no longer touch the pool.
    pub(crate) fn detach(&mut self, id: ClientId) {
        let Ok(client) = self.clients.get(id) else { return };
        let scopes = [Some(client.entry.scope), client.weights_scope];
        self.release(id, &client.hold_ids());
        self.clients.remove(id);
        scopes.into_iter().flatten().for_each(|scope| self.scopes.count_client(scope, -1));
    }

    /// That of a client's model and this tenant.
    pub(crate) fn scope_for(&mut self, client: ClientId, tenant: &str) -> Result<ScopeId, Refusal> {
        let name = &self.clients.get(client)?.name;
        if tenant.is_empty() { self.scopes.open(name) } else { self.scopes.open(&name.with_tenant(tenant)) }
    }

    /// A part in free pages. It lasts only if it is held next.
    pub(crate) fn allocate(
        &mut self,
        length: u64,
        contiguous: bool,
        scope: ScopeId,
        key: Option<Key>,
    ) -> Option<PartId> {
        let part = self.pages.allocate(length, contiguous, scope, key)?;
        self.scopes.charge(scope, self.pages[part].pages() as i32, 0);
        Some(part)
    }

    pub(crate) fn recharge(&mut self, part: PartId, scope: ScopeId) {
        let (old, pages) = (self.pages[part].scope, self.pages[part].pages() as i32);
        if old != scope {
            self.scopes.charge(old, -pages, 0);
            self.scopes.charge(scope, pages, 0);
            self.pages.set_scope(part, scope);
        }
    }

    /// `Clients::check_new_holds` must have passed it.
    pub(crate) fn hold(&mut self, client: ClientId, id: HoldId, part: PartId, kind: HoldKind) {
        let hold = Hold { slot: self.clients.take_slot(), part, kind };
        self.pages.add_hold(part);
        self.pages[part].chunk.inspect(|&chunk| self.index.pin(chunk));
        self.clients.set_hold(client, id, hold, self.pages[part].head());
    }

    pub(crate) fn keep_as_view(&mut self, client: ClientId, id: HoldId, hold: Hold) {
        self.clients.set_hold(
            client,
            id,
            Hold { kind: HoldKind::View, ..hold },
            self.pages[hold.part].head(),
        );
    }

    /// Numbers that are no holds are passed over.
    pub(crate) fn release(&mut self, client: ClientId, holds: &[HoldId]) {
        for &id in holds {
            let Some(part) = self.clients.end_hold(client, id) else { continue };
            self.pages.drop_hold(part);
            self.pages[part].chunk.inspect(|&chunk| self.index.unpin(chunk));
            self.free_if_unused(part);
        }
    }

    pub(crate) fn pin(&mut self, pinned: &mut Pinned, chunks: impl IntoIterator<Item = ChunkId>) {
        for id in chunks {
            self.index.pin(id);
            pinned.0.push(id);
        }
    }

    /// Returns whether the pool has the chunk.
    pub(crate) fn pin_key(&mut self, pinned: &mut Pinned, key: &Key) -> bool {
        let id = self.whole(key);
        self.pin(pinned, id);
        id.is_some()
    }

    pub(crate) fn unpin(&mut self, pinned: Pinned) {
        pinned.0.into_iter().for_each(|id| self.index.unpin(id));
    }

    /// These keys, each with its parent, take the place of all that were kept.
    pub(crate) fn keep_only(&mut self, keys: impl Iterator<Item = (Key, Option<Key>)>) {
        self.kept.let_go(&mut self.index);
        self.kept.replace(keys);
        self.hold_kept();
    }

    /// Decides anew which kept chunks are within the limits.
    pub(crate) fn hold_kept(&mut self) {
        self.kept.let_go(&mut self.index);
        let present: Vec<ChunkId> = self.kept.order().iter().filter_map(|key| self.whole(key)).collect();
        present.into_iter().for_each(|id| self.hold_if_kept(id));
    }

    /// How many leading ones of these keys would be within the limits. One that the pool lacks is taken to be as large
    /// as the one before it.
    pub(crate) fn count_keepable(&self, tenant: &str, keys: impl Iterator<Item = Key>) -> usize {
        let tenants = self.scopes.tenants();
        let mut room = Some(self.kept.room(tenants.find(tenant), tenants.quotas().get(tenant).copied()));
        let mut pages = self.kept.usual_pages();
        let fits = |key: &Key| {
            pages = self.whole(key).map_or(pages, |id| self.index[id].pages);
            room = room.and_then(|room| room.checked_sub(if self.kept.is_held(key) { 0 } else { pages }));
            room.is_some()
        };
        keys.take_while(fits).count()
    }

    /// Commits a reservation. If another writer was first, or its scope has been erased since it was made, it stays
    /// nameless and goes with its hold. Call `finish_binding` after the last.
    pub(crate) fn bind(&mut self, part: PartId, name: &Name, anchor: Option<Key>, source: Source) {
        if self.scopes[name.scope].is_erased {
            return;
        }
        if let Some(stale) = self.index.find(&name.key).filter(|&id| self.why_stale(id).is_some()) {
            self.remove(stale, Miss::Cleared);
        }
        let head = self.pages[part].head();
        let Some(id) = self.index.chunk_for(name, self.scopes[name.scope].tenant, head, self.tick) else {
            return;
        };
        // The first part decides these for the chunk.
        let (scope, is_anchored, home) =
            (self.index[id].scope, self.index[id].is_anchored, self.index[id].home);
        let is_new = home == head;
        let birth = match source {
            Source::Client => self.ages.now(),
            Source::Tier { birth } => birth,
        };
        let birth = if is_new { birth } else { self.backdate(id, birth) };
        if let Some(anchor) = anchor.filter(|_| is_anchored) {
            self.index.anchor(id, anchor);
        }
        self.control.set_parent(head, self.parent_link(id).filter(|_| is_anchored));
        self.control.set_last_use(head, self.tick.0);
        self.control.set_usage(head, 0);
        self.control.set_owed(head, if source == Source::Client { self.tiers.0 } else { 0 });
        self.control.set_birth(head, birth);
        self.recharge(part, scope);
        self.pages.commit(part, id, &Name { scope, is_anchored, ..*name });

        let pages = self.pages[part].pages();
        self.index.add_part(id, name.part, part, pages);
        (0..self.pages[part].holds).for_each(|_| self.index.pin(id));
        self.tell_policy(Event::Stored { id, pages, is_fetched: source != Source::Client });
        self.counters.written_bytes += self.pages[part].length;
        if is_new {
            self.scopes.charge(scope, 0, 1);
            self.ages.add(id, self.control.birth(head));
            self.adopt_early_arrivals(id);
        }
        if self.index[id].is_whole() {
            self.hold_if_kept(id);
        }
    }

    pub(crate) fn finish_binding(&mut self) {
        self.index.finish_arrivals();
    }

    /// Moves a chunk to a key that none has, and under which the tiers are owed it. Its bytes stay, and so its
    /// generations do. A crash loses at most this chunk and what is anchored to it.
    pub(crate) fn rekey(&mut self, id: ChunkId, key: Key) {
        for part in self.index[id].parts() {
            let (head, generation) = (self.pages[part].head(), self.pages[part].generation);
            let name = self.control.name(head, generation);
            self.control.withdraw(head);
            self.control.set_owed(head, self.tiers.0);
            if let Ok(name) = name {
                self.control.publish(head, &Name { key, ..name }, generation);
            }
        }
        self.changes.push(Change::Renamed { old: self.index[id].key, new: key });
        self.kept.give_up(&mut self.index, id);
        self.index.rekey(id, key);
        self.adopt_early_arrivals(id);
        if self.index[id].is_whole() {
            self.hold_if_kept(id);
        }
    }

    /// It is the same for as long as no chunk has been used, stored or removed.
    pub(crate) fn activity(&self) -> (u64, usize) {
        (self.tick.0, self.index.len())
    }

    /// Later uses count as more recent than all so far, and at least as this.
    pub(crate) fn tick(&mut self, least: Tick) -> Tick {
        self.tick = least.max(Tick(self.tick.0 + 1));
        self.tick
    }

    /// Records a use of a chunk, and the hint that it follows `parent`.
    pub(crate) fn touch(&mut self, id: ChunkId, parent: Option<ChunkId>) {
        if parent.is_some_and(|parent| !self.index[id].is_anchored && self.index.link(id, parent)) {
            self.control.set_parent(self.index[id].home, self.parent_link(id));
        }
        self.set_last_use(id, self.tick);
        self.scopes.tenants_mut().note_use(self.index[id].tenant);
    }

    pub(crate) fn touch_anchored(&mut self, id: ChunkId) {
        self.touch(id, None);
        self.tell_policy(Event::UsedWithAnchor(id));
    }

    /// Call it before room is made for a put.
    pub(crate) fn set_may_decline(&mut self, may_decline: bool) {
        if std::mem::replace(&mut self.may_decline, may_decline) != may_decline {
            self.tell_policy(Event::Puts { may_decline });
            self.changes.push(Change::Puts { may_decline });
        }
    }

    /// For the last chunk of a hit, once the policy has heard of that.
    pub(crate) fn note_hit(&mut self, id: ChunkId) {
        if !self.tiers.is_empty() {
            self.changes.push(Change::Used(self.index[id].key));
        }
    }

    pub(crate) fn set_last_use(&mut self, id: ChunkId, tick: Tick) {
        self.index.touch(id, tick);
        self.control.set_last_use(self.index[id].home, tick.0);
    }

    /// Evicts the chunk that the policy picks, unless the tenant has no leaf.
    pub(crate) fn evict_from(&mut self, tenant: TenantId) -> bool {
        self.policy_mut();
        let Self { control, pages, index, tiers, rationed_tiers, policy, .. } = self;
        let is_owed_to = |id: ChunkId, tiers: u64| {
            index[id].parts().any(|part| control.owed(pages[part].head()) & tiers != 0)
        };
        let is_awaited = |id| is_owed_to(id, tiers.0 & !rationed_tiers.0);
        let Some(victim) = policy.victim(index, tenant, &is_awaited) else { return false };
        if is_owed_to(victim, tiers.0) && self.why_stale(victim).is_none() {
            self.count_loss();
        }
        self.remove(victim, Miss::Evicted);
        self.counters.evictions += 1;
        true
    }

    /// For a chunk that some tier will never get.
    pub(crate) fn count_loss(&self) {
        self.control.set(Header::Losses, self.control.get(Header::Losses).wrapping_add(1));
    }

    /// What is anchored to it goes first, so that no crash leaves that behind.
    pub(crate) fn remove(&mut self, id: ChunkId, why: Miss) {
        let why = self.why_stale(id).unwrap_or(why);
        if !self.index[id].is_anchored {
            for anchored in self.index.anchors().anchored_to(&self.index[id].key) {
                self.remove(anchored, why);
            }
        }
        self.kept.give_up(&mut self.index, id);
        self.tell_policy(Event::Removed { id, is_evicted: why == Miss::Evicted });
        let chunk = self.index.remove(id);
        self.ages.remove(id, self.control.birth(chunk.home));
        self.scopes.charge(chunk.scope, 0, -1);
        self.counters.expired_chunks += u64::from(why == Miss::Expired);
        self.changes.push(Change::Removed(chunk.key, why));
        for part in chunk.parts() {
            self.pages.withdraw(part, why == Miss::Cleared);
            self.free_if_unused(part);
        }
    }

    /// A chunk is as old as its oldest part, which may come last if it is from a tier. Returns its birth.
    fn backdate(&mut self, id: ChunkId, birth: Timestamp) -> Timestamp {
        let so_far = self.control.birth(self.index[id].home);
        if birth < so_far {
            self.ages.remove(id, so_far);
            self.index[id].parts().for_each(|part| self.control.set_birth(self.pages[part].head(), birth));
            self.ages.add(id, self.control.birth(self.index[id].home));
        }
        birth.min(so_far)
    }

    /// An anchored chunk may come before its anchor, which another rank may be writing.
    fn adopt_early_arrivals(&mut self, anchor: ChunkId) {
        if self.index[anchor].is_anchored {
            return;
        }
        for id in self.index.anchors().anchored_to(&self.index[anchor].key) {
            self.index.link(id, anchor);
            self.control.set_parent(self.index[id].home, self.parent_link(id));
            self.touch_anchored(id);
        }
    }

    fn hold_if_kept(&mut self, id: ChunkId) {
        let quota = self.scopes.tenants().quota(self.index[id].tenant);
        self.kept.offer(&mut self.index, id, quota);
    }

    fn parent_link(&self, id: ChunkId) -> Option<ParentLink> {
        let part = self.index[self.index.parent(id)?].parts().next()?;
        Some(self.pages[part].link())
    }

    fn free_if_unused(&mut self, part: PartId) {
        if let Some(part) = self.pages.free_if_unused(part) {
            self.scopes.charge(part.scope, -(part.pages() as i32), 0);
        }
    }
}
