//! This sidecar's part in its fleet: when it leaves its pool's list in the shared tiers, and which of the others'
//! lists it fills a new pool from.

use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::Timestamp;
use tracing::info;

use super::exchange::{Exchange, News};
use super::slots::Card;
use crate::core::{Input, ListDraft, Selector, Store};
use crate::observe::{Description, Identities};
use crate::tiers::time;

const REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct Membership {
    exchange: Exchange,
    due: Instant,
    draft: Option<ListDraft>,
    /// The store's activity at the last list, unless that must be written again.
    listed: Option<(u64, usize)>,
    /// The engines that are attached, or else the last that were, since an engine stops before its sidecar.
    engines: Vec<Description>,
    has_stopped: bool,
    /// `None` unless the pool was empty at the start.
    warming: Option<Warming>,
}

struct Warming {
    /// Older lists are not wanted.
    after: Timestamp,
    /// The cards of the lists that the core has been given, by their pools.
    cards: HashMap<u64, Card>,
    /// The tiers and pools of those that it need not be given again.
    given: HashSet<(usize, u64)>,
}

impl Membership {
    pub(crate) fn new(exchange: Exchange, store: &Store) -> Self {
        let after = store.scopes.erasures().set().time_of(Selector::ALL);
        let warming = (store.index().len() == 0).then(|| Warming {
            after,
            cards: HashMap::new(),
            given: HashSet::new(),
        });
        let (due, engines) = (Instant::now() + REFRESH, Vec::new());
        let membership =
            Self { exchange, due, draft: None, listed: None, engines, has_stopped: false, warming };
        membership.gather(store);
        membership
    }

    pub(crate) fn is_drafting(&self) -> bool {
        self.draft.is_some()
    }

    pub(crate) fn is_publishing(&self) -> bool {
        self.is_drafting() || self.exchange.is_publishing()
    }

    /// Begins the last list, which `is_publishing` then waits for.
    pub(crate) fn leave(&mut self, store: &mut Store) {
        self.has_stopped = true;
        self.draft = (store.index().len() > 0).then(|| ListDraft::begin(store));
    }

    /// Call it in each turn of the loop. It returns what the core must hear of other pools' lists.
    pub(crate) fn advance(
        &mut self,
        store: &mut Store,
        identities: &mut Identities,
        now: Instant,
    ) -> Vec<Input<'static>> {
        let mut inputs = Vec::new();
        if identities.take_change() && identities.in_use().next().is_some() {
            let engines: Vec<Description> = identities.in_use().cloned().collect();
            if engines != self.engines {
                self.engines = engines;
                // Other pods should be compared with an engine as soon as it has come.
                (self.due, self.listed) = (now, None);
                inputs.extend(self.withdraw_unreadable());
                self.gather(store);
            }
        }
        self.publish(store, now);
        while let Ok(news) = self.exchange.news.try_recv() {
            match news {
                News::Engines(tier, engines) => identities.compare(&tier, &engines),
                News::Unpublished => self.listed = None,
                News::List(tier, name, card, list) => {
                    if self.take_source(tier, card) {
                        info!(tier = ?name, chunks = list.count(), "warming from another pool's list");
                        inputs.push(Input::List(tier, list));
                    }
                }
            }
        }
        inputs
    }

    fn publish(&mut self, store: &mut Store, now: Instant) {
        if now >= self.due && !self.has_stopped && !self.is_publishing() {
            self.due = now + REFRESH;
            if self.listed == Some(store.activity()) {
                return self.exchange.publish(self.card(store), None);
            }
            self.draft = Some(ListDraft::begin(store));
            self.listed = Some(store.activity());
        }
        if let Some(draft) = self.draft.take_if(|draft| draft.extend(store)) {
            self.exchange.publish(self.card(store), Some(draft));
        }
    }

    fn card(&self, store: &Store) -> Card {
        let (pool, engines) = (store.control.layout().0, self.engines.clone());
        Card { pool, time: time(), has_stopped: self.has_stopped, engines }
    }

    /// Sends for the lists that are of use to the engines, and that the core does not have.
    fn gather(&self, store: &Store) {
        let Some(warming) = self.warming.as_ref().filter(|_| !store.pages.has_been_full()) else { return };
        let mut known: Vec<u64> = warming.given.iter().map(|&(_, pool)| pool).collect();
        known.push(store.control.layout().0);
        let engines = self.engines.clone();
        self.exchange
            .gather(warming.after, move |card| !known.contains(&card.pool) && card.is_of_use_to(&engines));
    }

    /// Returns whether the core is to have the list. The engines may have changed while it was on its way.
    fn take_source(&mut self, tier: usize, card: Card) -> bool {
        let Some(Warming { cards, given, .. }) = &mut self.warming else { return false };
        let is_wanted = card.is_of_use_to(&self.engines) && given.insert((tier, card.pool));
        if is_wanted {
            cards.insert(card.pool, card);
        }
        is_wanted
    }

    fn withdraw_unreadable(&mut self) -> Vec<Input<'static>> {
        let Some(Warming { cards, given, .. }) = &mut self.warming else { return Vec::new() };
        let unreadable = cards.extract_if(|_, card| !card.is_of_use_to(&self.engines));
        let inputs: Vec<_> = unreadable.map(|(pool, _)| Input::Unreadable(pool)).collect();
        if !inputs.is_empty() {
            // The other lists may have found no room.
            given.clear();
            info!(
                lists = inputs.len(),
                "no engine here can read what these lists have brought, so that is evicted"
            );
        }
        inputs
    }
}
