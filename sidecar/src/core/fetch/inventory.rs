//! Finds out how much of what an asker holds itself is stored already, so that it is not written twice. It asks
//! the tiers, and fetches nothing.

use std::time::Instant;

use super::job::{ChainEnd, Provenance, Terms};
use super::missing::{Item, MissingKeys};
use super::search::{self, Stock};
use super::tasks::Reads;
use super::worth::Load;
use crate::core::context::Context;
use crate::core::ids::{LookupId, TierSet};
use crate::core::query::Query;
use crate::core::store::Pinned;

pub(super) struct Inventory {
    lookup: LookupId,
    query: Query,
    in_pool: usize,
    items: Vec<Item>,
    /// How many seconds the asker can spare.
    patience: f64,
    deadline: Instant,
}

impl Inventory {
    pub(super) fn new(cx: &Context, keys: &mut MissingKeys, terms: &Terms, query: Query) -> Self {
        let in_pool = Stock::in_pool(&cx.store, &query).prefix;
        let mut items = search::possible(&query, in_pool);
        items.retain(|((key, _), _)| !cx.store.has(key));
        let pays_until = terms.recompute.map(|whole| cx.now + whole);
        Self {
            lookup: terms.lookup,
            query,
            in_pool,
            items: keys.add(items, false),
            patience: terms.recompute.map_or(f64::INFINITY, |whole| whole.as_secs_f64()),
            deadline: terms.deadline.into_iter().chain(pays_until).min().unwrap_or(cx.now),
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Returns its end once it has one.
    pub(super) fn advance(&self, cx: &mut Context, reads: &mut Reads) -> Option<ChainEnd> {
        let stock = self.take_stock(cx, reads)?;
        reads.keys.release(&mut cx.store, &self.items);
        let provenance = Provenance { stock: Some(stock), ..Provenance::default() };
        Some(ChainEnd { lookup: self.lookup, chain: 0, provenance, pinned: Pinned::default() })
    }

    /// Whatever is put is written to the tiers, so one that cannot say so in time is taken to have it all.
    fn take_stock(&self, cx: &mut Context, reads: &mut Reads) -> Option<Stock> {
        let quick = Load::of_search().quicker_tiers(&cx.tiers, self.patience);
        let is_slow = |tier: usize| !quick.has(tier) && !cx.tiers[tier].is_down();
        if cx.store.tiers.iter().any(is_slow) {
            return Some(Stock::all_of(&self.query));
        }
        let is_late = cx.now >= self.deadline;
        self.search(cx, reads, quick).or(is_late.then(|| Stock::all_of(&self.query)))
    }

    /// A tier gets a chain from its head, and loses it from its end. So the last key is asked for first, alone.
    fn search(&self, cx: &mut Context, reads: &mut Reads, tiers: TierSet) -> Option<Stock> {
        if let Some(&(last, _)) = self.items.last().filter(|_| self.query.groups.is_empty()) {
            let last = search::advance(cx, reads, tiers, &Query::of_chain(vec![last]), 0)?;
            if last.prefix == 1 {
                return Some(Stock::all_of(&self.query));
            }
        }
        let plan = search::advance(cx, reads, tiers, &self.query, self.in_pool)?;
        Some(Stock { leading: plan.leading, prefix: plan.prefix })
    }
}
