//! One job, from the keys that the pool lacks to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::limits;

use super::missing::{Item, MissingKeys};
use super::route::{Route, Sizes};
use super::search::{self, Stock};
use super::tasks::Reads;
use super::warming::Batch;
use super::worth::Load;
use crate::core::context::Context;
use crate::core::ids::{LookupId, TierSet};
use crate::core::miss::Miss;
use crate::core::query::{Place, Query};
use crate::core::scopes::ScopeName;
use crate::core::store::{Cached, PastUse, Pinned, Store};

/// What is left of a lookup is given up once nothing has arrived for this long.
const ABANDON_AFTER: Duration = Duration::from_secs(60);
/// How many chunks of a declined lookup are fetched now and then, to measure the tier again.
const RETRIAL_CHUNKS: usize = 16;
const RETRIAL_BYTES: u64 = 16 << 20;
/// How often warming sends failed reads again with no chunk arriving in between.
const RETRIES: u32 = 8;

/// What a lookup asks of the tiers, beside its chains.
pub(crate) struct Terms {
    pub lookup: LookupId,
    /// Its chunks are taken to be as large as this model's last, and a tenant that it names makes room for them.
    pub scope: Arc<ScopeName>,
    /// Whether a chain ends at a chunk of any other tenant.
    pub is_exclusive: bool,
    pub deadline: Option<Instant>,
    /// What computing all that the asker lacks would take. The lookup then waits only while loading is quicker.
    pub recompute: Option<Duration>,
}

/// What the tiers did for one chain of a lookup.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Provenance {
    /// How many of its hits came from each.
    pub from_tiers: [u32; limits::TIERS],
    /// Why they did not supply its next chunk.
    pub shortfall: Option<Miss>,
    /// For a query with groups: how many leading chunks of its chain were in the pool or a tier.
    pub leading: usize,
    /// What is stored of the chunks that the asker holds, if the tiers were asked.
    pub stock: Option<Stock>,
}

/// A chain that its lookup need wait for no longer. Its hit stays pinned until the others have ended too.
pub(crate) struct ChainEnd {
    pub lookup: LookupId,
    pub chain: usize,
    pub provenance: Provenance,
    pub pinned: Pinned,
}

/// What the pool lacks of a kept prefix.
pub(crate) struct KeptRun {
    pub scope: Arc<ScopeName>,
    /// Each after its parent.
    pub items: Vec<(Item, Place)>,
}

enum Priority {
    Awaited(LookupId),
    /// It goes on for the next lookup's sake, but keeps nothing from eviction.
    Background,
    /// The same for a kept prefix, whose chunks the store holds as they arrive. Warming waits for it.
    Kept,
    /// It is sent only while no lookup waits, and passes over what cannot be had.
    Warming {
        tier: usize,
        past_uses: Vec<PastUse>,
        retries: u32,
    },
}

/// What the jobs of one round share.
#[derive(Default)]
pub(super) struct Round {
    /// Whether there is a job that warming must wait for.
    pub has_urgent: bool,
    /// The bytes that are left of the jobs that have gone before.
    pub ahead: u64,
    pub ends: Vec<ChainEnd>,
    pub warmed: u64,
}

pub(super) struct Job {
    priority: Priority,
    query: Query,
    /// Its place among its lookup's chains.
    chain: usize,
    scope: Arc<ScopeName>,
    is_exclusive: bool,
    /// What the whole chain would spare in computing.
    recompute: Option<Duration>,
    deadline: Option<Instant>,
    route: Route,
    is_searching: bool,
    /// What the pool had of it when it came, and how long a prefix that was.
    pinned: Pinned,
    in_pool: usize,
    /// For a query with groups, the prefix that is being fetched and how far the chain goes.
    prefix: usize,
    leading: usize,
}

impl Job {
    /// `sizes` are those that such a chain had last.
    pub(super) fn for_lookup(
        cx: &mut Context,
        keys: &mut MissingKeys,
        terms: &Terms,
        (queries, chain): (&[Query], usize),
        mut sizes: Sizes,
    ) -> Self {
        let (store, query) = (&mut cx.store, queries[chain].clone());
        let in_pool = query.longest(|key| store.has(key));
        let mut pinned = Pinned::default();
        query.anchored(in_pool).for_each(|(key, _)| _ = store.pin_key(&mut pinned, &key));
        let mut items = search::possible(&query, in_pool);
        items.retain(|((key, _), _)| !store.pin_key(&mut pinned, key));

        let last =
            query.keys[..query.leading(|key| store.has(key))].last().and_then(|key| Cached::find(store, key));
        sizes.resize(1 + query.groups.len(), None);
        sizes[0] = last.map(Cached::lengths).or(sizes[0].take());
        // An asker that names no tenant may still give the keys of one.
        let names_tenant = !terms.scope.tenant().is_empty();
        let owner = last.filter(|_| !names_tenant).map_or(&terms.scope, Cached::scope).clone();

        // Another chain spares no more computing than the asker's own has left to do.
        let (missing, own_missing) = (missing_share(store, &query), missing_share(store, &queries[0]));
        let spared = if own_missing > 0.0 { missing.min(own_missing) } else { missing };
        // However it goes, waiting for longer than computing takes cannot pay.
        let pays_until = terms.recompute.map(|whole| cx.now + whole.mul_f64(spared));
        Self {
            priority: Priority::Awaited(terms.lookup),
            chain,
            scope: terms.scope.clone(),
            is_exclusive: terms.is_exclusive,
            recompute: terms.recompute.map(|whole| whole.mul_f64(spared / missing)),
            deadline: Some(terms.deadline.into_iter().chain(pays_until).min().unwrap_or(cx.now)),
            route: Route::new(keys.add(items, true), sizes, None, (owner, names_tenant || last.is_some())),
            is_searching: query.is_scattered || !query.groups.is_empty(),
            pinned,
            in_pool,
            prefix: query.keys.len(),
            leading: 0,
            query,
        }
    }

    pub(super) fn for_warming(
        keys: &mut MissingKeys,
        Batch { tier, items, sizes, past_uses }: Batch,
    ) -> Self {
        // A batch has the chunks of many tenants, and each is charged to its own when it arrives.
        let scope = Arc::new(ScopeName::new("", None, ""));
        let route = Route::new(keys.add(items, false), sizes, Some(tier), (scope.clone(), true));
        let job = Self::unawaited(Priority::Warming { tier, past_uses, retries: 0 }, scope, route);
        Self { query: Query { is_scattered: true, ..Query::default() }, ..job }
    }

    pub(super) fn for_kept(keys: &mut MissingKeys, KeptRun { scope, items }: KeptRun, now: Instant) -> Self {
        let sizes = vec![None; items.iter().map(|((_, role), _)| role + 1).max().unwrap_or(1)];
        let route = Route::new(keys.add(items, true), sizes, None, (scope.clone(), true));
        Self { deadline: Some(now + ABANDON_AFTER), ..Self::unawaited(Priority::Kept, scope, route) }
    }

    fn unawaited(priority: Priority, scope: Arc<ScopeName>, route: Route) -> Self {
        Self {
            priority,
            query: Query::default(),
            chain: 0,
            scope,
            is_exclusive: false,
            recompute: None,
            deadline: None,
            route,
            is_searching: false,
            pinned: Pinned::default(),
            in_pool: 0,
            prefix: 0,
            leading: 0,
        }
    }

    pub(super) fn is_kept(&self) -> bool {
        matches!(self.priority, Priority::Kept)
    }

    pub(super) fn is_awaited(&self) -> bool {
        matches!(self.priority, Priority::Awaited(_))
    }

    pub(super) fn is_warming(&self) -> bool {
        matches!(self.priority, Priority::Warming { .. })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn route(&self) -> &Route {
        &self.route
    }

    /// Whose sizes it has to teach: a model's name, and a place among a lookup's chains.
    pub(super) fn subject(&self) -> (String, usize) {
        (self.scope.model().to_owned(), self.chain)
    }

    /// Returns whether it goes on.
    pub(super) fn advance(&mut self, cx: &mut Context, reads: &mut Reads, round: &mut Round) -> bool {
        let end = self.fetch(cx, reads, round);
        let is_late = self.deadline.is_some_and(|deadline| cx.now >= deadline);
        if end.is_none() && !is_late {
            return true;
        }
        let Priority::Awaited(lookup) = self.priority else { return false };
        let shortfall = end.unwrap_or(Some(Miss::TierSlow));
        let mut from_tiers = [0; limits::TIERS];
        let of_chain = self.route.done().iter().filter(|&&(_, role)| role == 0);
        of_chain.filter_map(|(key, _)| reads.keys.of(key).source()).for_each(|tier| from_tiers[tier] += 1);
        let provenance = Provenance { from_tiers, shortfall, leading: self.leading, stock: None };
        round.ends.push(ChainEnd {
            lookup,
            chain: self.chain,
            provenance,
            pinned: pin_hit(&mut cx.store, &self.query),
        });
        self.go_to_background(cx, &mut reads.keys, shortfall)
    }

    /// Lets eviction have what has arrived, and what the pool had already. While any job `is_awaited`, that may
    /// need the chunks that it shares with this one.
    pub(super) fn give_way(&mut self, store: &mut Store, keys: &mut MissingKeys, is_awaited: bool) {
        self.route.release_done(store, keys);
        store.unpin(std::mem::take(&mut self.pinned));
        for (key, _) in self.route.left() {
            let missing = keys.of(key);
            if !(is_awaited && missing.is_shared()) {
                missing.unpin(store);
            }
        }
    }

    /// Returns the sizes that its chunks had, if any came.
    pub(super) fn end(mut self, store: &mut Store, keys: &mut MissingKeys) -> Option<Sizes> {
        let mut sizes = self.route.sizes().clone();
        // The first of each kind, since the last chunk of a chain may be short.
        for &(key, role) in self.route.done().iter().rev() {
            sizes[role] = Cached::find(store, &key).map(Cached::lengths).or(sizes[role].take());
        }
        let has_learned = !self.route.done().is_empty() && !self.is_warming();
        self.route.replace(store, keys, Vec::new());
        store.unpin(self.pinned);
        has_learned.then_some(sizes)
    }

    /// Returns its end once it has one: why it fell short, if it did.
    fn fetch(&mut self, cx: &mut Context, reads: &mut Reads, round: &mut Round) -> Option<Option<Miss>> {
        if self.is_searching
            && let Some(why) = self.search(cx, reads)?
        {
            return Some(Some(why));
        }
        if !self.is_awaited() && !self.pin_prefix(&mut cx.store, &mut reads.keys) {
            return Some(Some(Miss::NoRoom));
        }
        loop {
            if !self.catch_up(cx, &mut reads.keys, round) {
                return Some(Some(Miss::NeverSeen));
            }
            if self.route.left().is_empty() {
                return Some(None);
            }
            if matches!(self.priority, Priority::Warming { tier, .. } if round.has_urgent || cx.tiers[tier].is_down())
            {
                return None;
            }
            let load = Load::of(&self.route, &reads.keys, round.ahead);
            let allowed = self.allowed_tiers(cx, &load);
            if allowed.is_empty() {
                return Some(Some(Miss::Declined));
            }
            let outcome = self.route.send(cx, reads, allowed);
            // One that has yet to find anything is most likely a miss.
            round.ahead += if self.route.has_source() { load.bytes } else { 0 };
            if outcome.is_ok() || !self.pass_over(&mut reads.keys) {
                return outcome.err().map(Some);
            }
        }
    }

    /// `None` while it goes on. Then it gives the reason if the tiers have nothing to add.
    fn search(&mut self, cx: &mut Context, reads: &mut Reads) -> Option<Option<Miss>> {
        let allowed = self.allowed_tiers(cx, &Load::of_search());
        let plan = search::advance(cx, reads, allowed, &self.query, self.in_pool)?;
        let next =
            self.route.left().first().filter(|_| plan.prefix == self.in_pool && !self.query.is_scattered);
        let why = next.map(|(key, _)| reads.keys.of(key).why_not(key, allowed, &cx.tiers));
        (self.is_searching, self.prefix, self.leading) = (false, plan.prefix, plan.leading);
        self.fetch_only(&mut cx.store, &mut reads.keys, plan.items);
        Some(why)
    }

    /// Takes in what has arrived. Returns false if the chain has ended at another tenant's chunk, or at a kept one
    /// that is not held.
    fn catch_up(&mut self, cx: &mut Context, keys: &mut MissingKeys, round: &mut Round) -> bool {
        let first = self.route.done().len();
        self.route.catch_up(&mut cx.store, keys);
        for at in first..self.route.done().len() {
            let (key, _) = self.route.done()[at];
            if self.is_exclusive
                && Cached::find(&cx.store, &key).is_none_or(|it| it.scope().tenant() != self.scope.tenant())
            {
                self.route.set_done(at);
                self.leading = 0;
                return false;
            }
            match &mut self.priority {
                Priority::Awaited(_) => {}
                Priority::Kept if !cx.store.kept.is_held(&key) => return false,
                Priority::Background | Priority::Kept => self.deadline = Some(cx.now + ABANDON_AFTER),
                Priority::Warming { past_uses, retries, .. } => {
                    *retries = 0;
                    // A chunk that a request has wanted too keeps that use.
                    if keys.of(&key).source().is_some() && !keys.of(&key).is_shared() {
                        past_uses[at].apply(&mut cx.store, &key);
                        round.warmed += 1;
                    }
                }
            }
        }
        true
    }

    /// Returns whether the job goes on although its next chunk cannot be had. After a failed read it tries again,
    /// since without that chunk the rest of its chain would be of no use.
    fn pass_over(&mut self, keys: &mut MissingKeys) -> bool {
        let Priority::Warming { retries, .. } = &mut self.priority else { return false };
        if *retries < RETRIES && keys.of(&self.route.left()[0].0).forget_failures() {
            *retries += 1;
            self.route.left().iter().for_each(|(key, _)| _ = keys.of(key).forget_failures());
        } else {
            self.route.set_done(self.route.done().len() + 1);
        }
        true
    }

    /// Keeps the job from evicting what its next chunk follows. Returns false if that has left the pool, which
    /// makes the rest useless.
    fn pin_prefix(&mut self, store: &mut Store, keys: &mut MissingKeys) -> bool {
        let parent = self.route.left().first().and_then(|(key, _)| keys.of(key).place().parent());
        let is_held = parent.as_ref() == self.query.keys[..self.query.held].last();
        parent.is_none_or(|parent| store.pin_key(&mut self.pinned, &parent))
            || is_held
            || self.query.is_scattered
    }

    fn allowed_tiers(&self, cx: &Context, load: &Load) -> TierSet {
        // A prefix with groups is of no use until all of it is there.
        let has_groups = !self.query.groups.is_empty();
        let chunks =
            if has_groups { self.prefix.saturating_sub(self.in_pool) } else { self.route.left().len() };
        let whole = self.recompute.filter(|_| self.is_awaited());
        let computing = whole.map(|whole| whole.as_secs_f64() * chunks as f64 / self.query.wanted() as f64);
        load.quicker_tiers(&cx.tiers, computing.unwrap_or(f64::INFINITY))
    }

    /// An asker that has said what computing costs will compute the rest, so only a retrial goes on for it.
    fn go_to_background(&mut self, cx: &mut Context, keys: &mut MissingKeys, why: Option<Miss>) -> bool {
        self.priority = Priority::Background;
        self.deadline = Some(cx.now + ABANDON_AFTER);
        if self.recompute.is_none() {
            return why == Some(Miss::TierSlow);
        }
        if why != Some(Miss::Declined) || !cx.tiers.iter_mut().any(|tier| tier.link.take_retrial(cx.now)) {
            return false;
        }
        let each = self.route.sizes()[0].iter().flatten().sum::<u64>().max(1);
        let count = RETRIAL_CHUNKS.min(RETRIAL_BYTES.div_ceil(each) as usize);
        let trial =
            self.route.left().iter().take(count).map(|&item| (item, keys.of(&item.0).place())).collect();
        self.fetch_only(&mut cx.store, keys, trial);
        true
    }

    fn fetch_only(&mut self, store: &mut Store, keys: &mut MissingKeys, mut items: Vec<(Item, Place)>) {
        items.retain(|((key, _), _)| !store.pin_key(&mut self.pinned, key));
        let items = keys.add(items, true);
        self.route.replace(store, keys, items);
    }
}

/// The share of what the asker lacks that the pool cannot serve.
pub(super) fn missing_share(store: &Store, query: &Query) -> f64 {
    (query.keys.len() - query.longest(|key| store.has(key))) as f64 / query.wanted().max(1) as f64
}

/// All that the longest prefix in the pool needs.
pub(super) fn pin_hit(store: &mut Store, query: &Query) -> Pinned {
    let mut pinned = Pinned::default();
    for (key, _) in query.needs(query.longest(|key| store.has(key))) {
        store.pin_key(&mut pinned, &key);
    }
    pinned
}
