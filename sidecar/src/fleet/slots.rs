//! Where sidecars leave their pools' lists. A group has a fixed number of slots, since not every tier can list its
//! keys. A slot has a card, which says who wrote it and which engines it served, and that pool's list. In a larger
//! fleet the sidecars take turns.

use std::time::Duration;

use futures_util::future::try_join_all;
use kvsidecar_protocol::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::{ChunkList, Fault};
use crate::observe::Description;
use crate::tiers::{Note, Notebook};

const SLOTS: usize = 16;
/// An older card's engines are taken to be gone.
const CURRENT: Duration = Duration::from_secs(3600);
/// A sidecar that has stopped this recently is probably the one that a new sidecar replaces.
const HANDOVER: Duration = Duration::from_secs(600);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Card {
    /// Tells a sidecar its own card, also after a restart.
    pub pool: u64,
    pub time: Timestamp,
    pub has_stopped: bool,
    pub engines: Vec<Description>,
}

impl Card {
    /// Whether one of these engines may be able to read its pool's chunks. That is assumed while either is unknown.
    pub(crate) fn is_of_use_to(&self, engines: &[Description]) -> bool {
        let is_read = |writer| engines.iter().any(|engine| engine.may_read(writer));
        engines.is_empty() || self.engines.is_empty() || self.engines.iter().any(is_read)
    }

    fn is_younger_than(&self, age: Duration, now: Timestamp) -> bool {
        now.0.saturating_sub(self.time.0) < age.as_nanos() as u64
    }
}

/// One group's slots in one tier, as they were when they were read.
pub(crate) struct Slots<'a> {
    notes: Notebook<'a>,
    group: &'a str,
    cards: Vec<Option<Card>>,
}

impl<'a> Slots<'a> {
    pub(crate) async fn read(notes: Notebook<'a>, group: &'a str) -> Result<Self, Fault> {
        let card = |slot| async move { notes.read(note(&format!("{group}/{slot}-card"))).await };
        Ok(Self { notes, group, cards: try_join_all((0..SLOTS).map(card)).await? })
    }

    /// The engines of every pool but this one, each once.
    pub(crate) fn engines(&self, except: Option<u64>, now: Timestamp) -> Vec<Description> {
        let cards = self.cards.iter().flatten();
        let others = cards.filter(|card| Some(card.pool) != except && card.is_younger_than(CURRENT, now));
        let mut engines: Vec<Description> = others.flat_map(|card| card.engines.clone()).collect();
        engines.sort_by_key(|engine| engine.root);
        engines.dedup_by_key(|engine| engine.root);
        engines
    }

    /// The slots that were written after a time, in the order in which a new pool should fill from them.
    pub(crate) fn by_priority(&self, after: Timestamp, now: Timestamp) -> Vec<(usize, &Card)> {
        let cards = self.cards.iter().enumerate().filter_map(|(slot, card)| Some((slot, card.as_ref()?)));
        let mut cards: Vec<_> = cards.filter(|(_, card)| card.time > after).collect();
        cards.sort_by_key(|(_, card)| (card.has_stopped && card.is_younger_than(HANDOVER, now), card.time));
        cards.into_iter().rev().collect()
    }

    pub(crate) async fn list(&self, slot: usize) -> Result<Option<ChunkList>, Fault> {
        self.notes.read(note(&format!("{}/{slot}-outline", self.group))).await
    }

    /// For a pool whose list is as it was: keeps its card from going out of date, if it still has one.
    pub(crate) async fn renew(&self, card: &Card) -> Result<(), Fault> {
        let is_due = |old: &Card| old.pool == card.pool && !old.is_younger_than(CURRENT / 2, card.time);
        let Some(slot) = self.cards.iter().position(|old| old.as_ref().is_some_and(is_due)) else {
            return Ok(());
        };
        self.notes.write(note(&format!("{}/{slot}-card", self.group)), card).await
    }

    /// Takes the pool's own slot, or else an empty one, or else the oldest.
    pub(crate) async fn write(&self, card: &Card, list: &ChunkList) -> Result<(), Fault> {
        // Sidecars that start together then seldom pick the same empty slot.
        let slots = (0..SLOTS).map(|step| (card.pool as usize % SLOTS + step) % SLOTS);
        let claim = |&slot: &usize| match &self.cards[slot] {
            Some(other) => (other.pool != card.pool, Some(other.time)),
            None => (true, None),
        };
        let slot = slots.min_by_key(claim).expect("there are slots");
        self.notes.write(note(&format!("{}/{slot}-outline", self.group)), list).await?;
        self.notes.write(note(&format!("{}/{slot}-card", self.group)), card).await
    }
}

fn note(name: &str) -> Note<'_> {
    Note { format: 1, name }
}
