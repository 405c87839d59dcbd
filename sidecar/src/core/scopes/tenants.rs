//! Who has how much of the pool, and who gives way when it is full.
//!
//! The largest tenant gives way, and only to one that is smaller, so none is pushed below an equal share. Before
//! it come the tenants that have long been idle. What names no tenant counts as one tenant.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, btree_set};
use std::iter::{Peekable, Rev};
use std::time::Instant;

use hashbrown::HashMap;

use crate::core::ids::TenantId;

/// In milliseconds. It is measured by the clock, since a flood could make any number of requests or writes pass.
const IDLE_AFTER: u64 = 3_600_000;

/// Of two tenants with as many pages, the one that was used less recently counts as the larger.
type Size = (u32, Reverse<u64>, TenantId);

#[derive(Default)]
pub(crate) struct Tenant {
    pub name: String,
    pub pages: u32,
    pub chunks: u64,
    quota: Option<u32>,
    scopes: u32,
    used_at: u64,
}

#[derive(Default)]
pub(crate) struct Tenants {
    slots: Vec<Tenant>,
    vacant: Vec<TenantId>,
    by_name: HashMap<String, TenantId>,
    /// These two have the tenants with pages.
    by_size: BTreeSet<Size>,
    by_use: BTreeSet<(u64, TenantId)>,
    /// In pages.
    quotas: BTreeMap<String, u32>,
    started: Option<Instant>,
    /// In milliseconds since then.
    now: u64,
}

impl Tenants {
    pub(crate) fn find(&self, name: &str) -> Option<TenantId> {
        self.by_name.get(name).copied()
    }

    /// Those with pages, the largest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Tenant> {
        self.by_size.iter().rev().map(|&(_, _, id)| &self[id])
    }

    pub(crate) fn quotas(&self) -> &BTreeMap<String, u32> {
        &self.quotas
    }

    /// In pages.
    pub(crate) fn quota(&self, tenant: TenantId) -> Option<u32> {
        self[tenant].quota
    }

    pub(crate) fn has_named_one(&self) -> bool {
        self.iter().any(|tenant| !tenant.name.is_empty())
    }

    pub(crate) fn demand(&self, tenant: TenantId, pages: u64) -> Demand {
        Demand { tenant, pages, quota: self[tenant].quota }
    }

    pub(crate) fn donors(&self, asker: Option<TenantId>) -> Donors<'_> {
        let idle_before = (self.now + 1).saturating_sub(IDLE_AFTER);
        Donors {
            asker,
            idle: self.by_use.range(..(idle_before, TenantId(0))).peekable(),
            largest: self.by_size.iter().rev().peekable(),
            shrunk: BinaryHeap::new(),
        }
    }

    /// They take the place of all earlier ones.
    pub(crate) fn set_quotas(&mut self, quotas: BTreeMap<String, u32>) {
        self.slots.iter_mut().for_each(|tenant| tenant.quota = quotas.get(&tenant.name).copied());
        self.quotas = quotas;
    }

    pub(crate) fn set_time(&mut self, now: Instant) {
        self.now = (now - *self.started.get_or_insert(now)).as_millis() as u64;
    }

    pub(crate) fn note_use(&mut self, id: TenantId) {
        let now = self.now;
        if self[id].used_at != now {
            self.change(id, |tenant| tenant.used_at = now);
        }
    }

    /// Counts one more scope of this tenant.
    pub(super) fn join(&mut self, name: &str) -> TenantId {
        let id = self.find(name).unwrap_or_else(|| self.add(name));
        self.slots[id.0].scopes += 1;
        id
    }

    pub(super) fn leave(&mut self, id: TenantId) {
        self.slots[id.0].scopes -= 1;
        if self[id].scopes == 0 {
            let tenant = std::mem::take(&mut self.slots[id.0]);
            assert_eq!(tenant.pages, 0, "a tenant's pages are its scopes'");
            self.by_name.remove(&tenant.name);
            self.vacant.push(id);
        }
    }

    pub(super) fn charge(&mut self, id: TenantId, pages: i32, chunks: i64) {
        self.slots[id.0].chunks =
            self[id].chunks.checked_add_signed(chunks).expect("no count falls below zero");
        if pages != 0 {
            self.change(id, |tenant| {
                tenant.pages = tenant.pages.checked_add_signed(pages).expect("no count falls below zero")
            });
        }
    }

    fn add(&mut self, name: &str) -> TenantId {
        let id = self.vacant.pop().unwrap_or(TenantId(self.slots.len()));
        self.slots.resize_with(self.slots.len().max(id.0 + 1), Tenant::default);
        let quota = self.quotas.get(name).copied();
        self.slots[id.0] = Tenant { name: name.to_owned(), quota, used_at: self.now, ..Tenant::default() };
        self.by_name.insert(name.to_owned(), id);
        id
    }

    fn change(&mut self, id: TenantId, change: impl FnOnce(&mut Tenant)) {
        let tenant = &mut self.slots[id.0];
        let by_use = |tenant: &Tenant| (tenant.pages > 0).then_some((tenant.used_at, id));
        let old_use = by_use(tenant);
        self.by_size.remove(&(tenant.pages, Reverse(tenant.used_at), id));
        change(tenant);
        if tenant.pages > 0 {
            self.by_size.insert((tenant.pages, Reverse(tenant.used_at), id));
        }
        if old_use != by_use(tenant) {
            old_use.inspect(|old| _ = self.by_use.remove(old));
            self.by_use.extend(by_use(tenant));
        }
    }
}

impl std::ops::Index<TenantId> for Tenants {
    type Output = Tenant;

    fn index(&self, id: TenantId) -> &Tenant {
        &self.slots[id.0]
    }
}

/// One tenant's wish for more pages.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub tenant: TenantId,
    pub pages: u64,
    quota: Option<u32>,
}

impl Demand {
    /// Whether it would take a tenant that has this many pages past its quota.
    pub(crate) fn exceeds_quota(self, used: u64) -> bool {
        self.quota.is_some_and(|quota| used.saturating_add(self.pages) > quota.into())
    }

    /// The pages that another tenant must have to give way. To free one run may take far more pages than it has,
    /// so all that are `free` count as the asker's.
    pub(crate) fn least_donor(self, used: u64, free: u64) -> u64 {
        used.saturating_add(self.pages.max(free))
    }
}

/// The order in which tenants give way to one of them. Its cost does not grow with their number.
pub(crate) struct Donors<'a> {
    asker: Option<TenantId>,
    idle: Peekable<btree_set::Range<'a, (u64, TenantId)>>,
    largest: Peekable<Rev<btree_set::Iter<'a, Size>>>,
    /// Those that have given a chunk already.
    shrunk: BinaryHeap<Size>,
}

impl Donors<'_> {
    /// The next to give up a chunk. `take` returns the pages of a tenant's next chunk, if it has one to give.
    pub(crate) fn next(
        &mut self,
        least: u64,
        mut take: impl FnMut(TenantId) -> Option<u32>,
    ) -> Option<TenantId> {
        while let Some(&&(_, tenant)) = self.idle.peek() {
            if Some(tenant) != self.asker && take(tenant).is_some() {
                return Some(tenant);
            }
            self.idle.next();
        }
        while let Some((pages, used_at, tenant)) = self.pop_largest(least) {
            if Some(tenant) != self.asker
                && let Some(taken) = take(tenant)
            {
                self.shrunk.push((pages - taken, used_at, tenant));
                return Some(tenant);
            }
        }
        self.asker.filter(|&asker| take(asker).is_some())
    }

    fn pop_largest(&mut self, least: u64) -> Option<Size> {
        let untouched = self.largest.peek().map(|&&size| size);
        let largest = untouched.max(self.shrunk.peek().copied()).filter(|size| u64::from(size.0) >= least)?;
        if Some(largest) == untouched { self.largest.next().copied() } else { self.shrunk.pop() }
    }
}
