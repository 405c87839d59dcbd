//! A tier as the rest of the sidecar sees it: chunks go in and come out, whatever their objects' format.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::TierStatistics;
use tracing::warn;

use super::format::{self, Decoded, HEADER_BYTES, Keyring};
use super::monitor::Monitored;
use super::notes::Notebook;
use super::object::Object;
use super::outgoing::Outgoing;
use super::plan::Planned;
use super::staging::Staging;
use super::tier::Arrival;
use crate::config::CommonOptions;
use crate::core::{Fault, Header, Received, Traits};
use crate::pool::{Access, Pages};

/// By default the tiers stage this much together, and this fraction of the pool's size.
const STAGING_BYTES: u64 = 256 << 20;
const STAGING_SHARE: u64 = 512;
/// A write is a batch of small chunks, and at most one more.
const LARGEST_WRITE: u64 = 2 * format::MOST_BYTES;

/// What all of a sidecar's tiers are opened with.
pub(crate) struct Surroundings {
    pub pool: Arc<Access>,
    pub keys: Keyring,
    pub max_age: Option<Duration>,
    /// How many of the tiers may compress or encrypt.
    pub staging_tiers: usize,
}

pub(crate) struct Opened {
    pub monitored: Arc<Monitored>,
    pub traits: Traits,
    pub keys: Keyring,
    outgoing: Outgoing,
    unreadable: AtomicU64,
}

impl Opened {
    /// `on_change` is called each time that the tier goes down or becomes usable.
    pub(crate) fn start(
        planned: &Planned,
        surroundings: &Surroundings,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let Surroundings { pool, keys, max_age, staging_tiers } = surroundings;
        let CommonOptions { is_read_only, compresses, staging_bytes, write_rate } = planned.options;
        // It comes first, since a helper process inherits it.
        let staging = planned.stages(keys).then(|| {
            let share = (STAGING_BYTES + pool.size_bytes / STAGING_SHARE) / *staging_tiers as u64;
            Staging::new(staging_bytes.unwrap_or(share), pool.size_bytes.min(LARGEST_WRITE))
        });
        let staging = staging.transpose().context("cannot map memory to compress or encrypt in")?;
        let mut tier = planned.plan.open(pool)?;
        if let Some(max_age) = *max_age {
            tier.set_max_age(max_age);
        }
        let (has_notes, can_list) =
            (tier.notes().is_some() && tier.traits().is_shared, tier.list().is_some());
        Ok(Self {
            traits: Traits { is_read_only, write_rate, has_notes, can_list, ..tier.traits() },
            monitored: Monitored::start(planned.name.clone(), tier, on_change),
            keys: keys.clone(),
            outgoing: Outgoing::new(keys.clone(), compresses, staging),
            unreadable: AtomicU64::new(0),
        })
    }

    /// Adds to the core's counts what only this side knows.
    pub(crate) fn describe(&self, counts: TierStatistics) -> TierStatistics {
        TierStatistics {
            compressing: self.outgoing.compresses(),
            encrypted: !self.keys.is_empty(),
            unreadable_chunks: self.unreadable.load(Ordering::Relaxed),
            ..self.monitored.describe(counts)
        }
    }

    /// Comes last, after the drain.
    pub(crate) async fn close(&self) {
        self.outgoing.close();
        self.monitored.tier.close().await;
    }

    /// For a tier that can store notes.
    pub(crate) fn notebook(&self) -> Notebook<'_> {
        Notebook::new(
            self.monitored.tier.notes().expect("only a tier with notes is asked for them"),
            &self.keys,
        )
    }

    /// The headers of the leading keys that have an object for this sidecar. `None` for one that is damaged.
    pub(crate) async fn peek(&self, keys: &[Key]) -> Result<Vec<Option<Header>>, Fault> {
        let found = self.monitored.run(self.monitored.tier.find(keys)).await?;
        let mut headers = Vec::new();
        for (bytes, key) in found.iter().zip(keys) {
            match self.judge(format::decode_header(bytes, key, &self.keys)) {
                Received::Intact(header) => headers.push(Some(header)),
                Received::Wrong => headers.push(None),
                Received::Absent => break,
            }
        }
        Ok(headers)
    }

    /// What was read is left in `filled`.
    pub(crate) async fn read(
        &self,
        objects: Vec<Object>,
        filled: &mut Vec<Object>,
    ) -> Result<Vec<Received>, Fault> {
        let mut answers = Vec::new();
        for (mut object, arrival) in self.monitored.run(self.monitored.tier.read(objects)).await? {
            answers.push(match arrival {
                Arrival::Absent => Received::Absent,
                Arrival::Damaged => Received::Wrong,
                Arrival::Filled(length) => self.decode(&mut object, length).await,
            });
            filled.push(object);
        }
        Ok(answers)
    }

    /// Returns the bytes that it has stored.
    pub(crate) async fn write(&self, chunks: Vec<(Header, Pages)>) -> Result<u64, Fault> {
        self.outgoing.write(&self.monitored, chunks).await
    }

    async fn decode(&self, Object { key, header, body, .. }: &mut Object, length: u64) -> Received {
        let (mut pages, length) = (body.slices_mut(), length - HEADER_BYTES as u64);
        let received = self.judge(format::decode(header, key, &self.keys, &mut pages, length).await);
        // The pool takes the pages of an absent chunk for unwritten, so no erasure would overwrite them.
        if matches!(received, Received::Absent) {
            pages.iter_mut().for_each(|slice| slice.fill(0));
        }
        received
    }

    /// An object that only other sidecars can use counts as absent, so it is never removed.
    fn judge(&self, decoded: Decoded) -> Received {
        let reason = match decoded {
            Decoded::Intact(header) => return Received::Intact(header),
            Decoded::Damaged => return Received::Wrong,
            Decoded::Plain(_) => "it is not encrypted, and this sidecar has a --tier-key-file",
            Decoded::Locked { .. } => "it needs a key that is not in --tier-key-file, or a later release",
        };
        let so_far = self.unreadable.fetch_add(1, Ordering::Relaxed) + 1;
        if so_far.is_power_of_two() {
            warn!(tier = ?self.monitored.name, reason, so_far, "passing over an object");
        }
        Received::Absent
    }
}
