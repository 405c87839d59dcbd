//! This sidecar's part in its fleet: when it leaves its outline in the shared tiers, and what it does with others'.

use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;
use tracing::info;

use super::Service;
use crate::fleet::{Card, Exchange, News};
use crate::store::OutlineDraft;
use crate::tiers::time;

const REFRESH: Duration = Duration::from_secs(60);

pub struct Membership {
    exchange: Exchange,
    due: Instant,
    draft: Option<OutlineDraft>,
    /// The engines on the last card.
    engines: Vec<Key>,
    has_stopped: bool,
}

impl Membership {
    pub fn new(exchange: Exchange) -> Self {
        let due = Instant::now() + REFRESH;
        Self { exchange, due, draft: None, engines: Vec::new(), has_stopped: false }
    }

    pub fn is_drafting(&self) -> bool {
        self.draft.is_some()
    }
}

impl Service {
    /// Begins the last outline, which `is_publishing` then waits for.
    pub fn begin_last_outline(&mut self) {
        let Some(membership) = &mut self.membership else { return };
        membership.has_stopped = true;
        membership.draft = (self.store.statistics().chunks > 0).then(|| self.store.begin_outline());
    }

    pub fn is_publishing(&self) -> bool {
        self.membership.as_ref().is_some_and(|it| it.is_drafting() || it.exchange.is_publishing())
    }

    /// Begins an outline when the last is old, or an engine has come that other pods should be compared with.
    pub(super) fn refresh_outline(&mut self, now: Instant) {
        if self.is_publishing() {
            return;
        }
        let Some(membership) = self.membership.as_mut().filter(|it| !it.has_stopped) else { return };
        let has_new_engine =
            self.observer.identities.in_use().any(|it| !membership.engines.contains(&it.root));
        if has_new_engine || now >= membership.due {
            membership.due = now + REFRESH;
            membership.draft = Some(self.store.begin_outline());
        }
    }

    /// Call it in each turn of the loop, before the tiering advances.
    pub(super) fn tend_membership(&mut self) {
        let Some((membership, carrier)) = self.membership.as_mut().zip(self.carrier.as_mut()) else { return };
        for news in membership.exchange.news.try_iter() {
            match news {
                News::Engines(tier, engines) => self.observer.identities.compare(&tier, &engines),
                News::Outline(tier, outline) => {
                    info!(tier = ?carrier.tiers[tier].name, chunks = outline.count(), "warming from another pool's list");
                    carrier.tiering.warm(&mut self.store, tier, outline);
                }
            }
        }
        if let Some(draft) = membership.draft.take_if(|draft| self.store.add_to_outline(draft)) {
            let card = Card {
                pool: self.store.control().layout().0,
                time: time(),
                has_stopped: membership.has_stopped,
                engines: self.observer.identities.in_use().cloned().collect(),
            };
            membership.engines = card.engines.iter().map(|engine| engine.root).collect();
            membership.exchange.publish(card, draft);
        }
    }
}
