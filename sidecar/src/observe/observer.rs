//! All that the request loop counts. It runs on that thread, so it takes no more than a few hash lookups a
//! request, and leaves whatever needs each key to the recorder's thread.

use std::sync::Arc;

use anyhow::Result;
use kvsidecar_protocol::messages::{Describe, Statistics, Tally};
use tracing::debug;

use super::board::Board;
use super::identities::{Identities, Scale};
use super::latency::Latencies;
use super::misses::Absences;
use super::recording::Recorder;
use super::repeats::Repeats;
use super::requests::Requests;
use super::tenants::TenantRows;
use super::traffic::{Amount, Rows};
use crate::config::Config;
use crate::core::{Answered, Miss, Observation, TenantUsage};

pub(crate) struct Observer {
    pub board: Arc<Board>,
    absences: Absences,
    pub identities: Identities,
    pub latencies: Latencies,
    pub recorder: Recorder,
    repeats: Repeats,
    pub requests: Requests,
    tenants: TenantRows,
    rows: Rows,
}

impl Observer {
    pub(crate) fn start(config: &Config, board: Arc<Board>) -> Result<Self> {
        Ok(Self {
            board,
            absences: Absences::new(config.geometry.pages() as usize),
            identities: Identities::default(),
            latencies: Latencies::default(),
            recorder: Recorder::start(config)?,
            repeats: Repeats::default(),
            requests: Requests::default(),
            tenants: TenantRows::default(),
            rows: Rows::default(),
        })
    }

    pub(crate) fn note(&mut self, observation: Observation) {
        match observation {
            Observation::Lookup(lookup) => self.looked_up(&lookup),
            Observation::Read { name, chunks, from_tiers } => {
                self.rows.of(name.model()).add_read(chunks as u64, &from_tiers)
            }
            Observation::Stored { name, bytes } => self.stored(name.model(), bytes),
            Observation::Puts { may_decline } => self.recorder.set_puts(may_decline),
            Observation::Absent(key, why) => self.absences.remember(&key, why),
            Observation::Unpinned(asker, pin) => self.repeats.end(&asker, &pin),
            Observation::Described(name, request) => self.describe(name.model(), request),
            Observation::Tallied(name, tally) => self.tally(name.model(), tally),
            Observation::Detached(client) => self.identities.forget(client),
        }
    }

    fn looked_up(&mut self, lookup: &Answered) {
        let (model, keys, hits) = (lookup.name.model(), &lookup.keys, lookup.hits);
        self.tenants.add_lookup(&lookup.tenant, keys.len() as u64, hits as u64);
        let is_repeat = lookup.pin.as_ref().is_some_and(|pin| self.repeats.note(&lookup.asker, pin, keys));
        let scale = lookup.asker.client().and_then(|client| self.identities.scale(client));
        let Scale { chunk_tokens, keys_per_chunk, tallies_loads } = scale.unwrap_or(Scale::UNKNOWN);
        let amount = |count: usize| Amount {
            chunks: count as u64,
            tokens: match &lookup.offsets {
                Some(offsets) => offsets[..count].iter().copied().map(u64::from).sum(),
                None => (count / keys_per_chunk) as u64 * chunk_tokens,
            },
        };
        let miss = keys.get(hits).map(|next| match (lookup.miss, self.absences.recall(next)) {
            // What was cleared would not have come from a tier, however well that was.
            (Some(Miss::TierSlow | Miss::TierDown | Miss::Declined), Miss::Cleared) => Miss::Cleared,
            (None, Miss::NeverSeen) if hits % keys_per_chunk != 0 => Miss::RankMissing,
            (known, remembered) => known.unwrap_or(remembered),
        });
        if let Some(miss) = miss {
            debug!(?model, asked = keys.len(), hits, key = ?keys[hits], reason = miss.name(), "a lookup missed");
        }

        let row = self.rows.of(model);
        row.add_lookup(amount(keys.len()), miss);
        row.add_hits(amount(hits), &lookup.from_tiers, tallies_loads);
        self.requests.add_lookup(&row.model, lookup, miss, |count| amount(count).tokens);
        if let Some(recompute) = lookup.recompute {
            row.add_timing((recompute, lookup.waited), amount(keys.len()), hits, tallies_loads || is_repeat);
        }
        if !is_repeat {
            self.recorder.add(&row.model, keys);
        }
        if let Some(bytes) = lookup.hit_bytes.filter(|_| row.chunk_bytes.is_none()) {
            self.stored(model, bytes);
        }
    }

    fn describe(&mut self, model: &str, request: Describe) {
        if !request.served_name.is_empty() {
            let row = self.rows.of(model);
            let is_another = *row.model == *model && request.served_name != model;
            row.served_name = is_another.then(|| request.served_name.clone());
        }
        self.identities.describe(model, request);
    }

    fn tally(&mut self, model: &str, tally: Tally) {
        let row = self.rows.of(model);
        for account in tally.accounts {
            row.engine_hit_tokens = row.engine_hit_tokens.saturating_add(account.engine_tokens);
            account.seconds_per_token.inspect(|&seconds| row.set_price(seconds));
            self.requests.add_account(&row.model, tally.client, account);
        }
        row.add_loaded(tally.loaded_tokens);
        row.engine_errors = row.engine_errors.saturating_add(tally.errors);
        row.audits = row.audits.saturating_add(tally.audits);
        row.audit_mismatches = row.audit_mismatches.saturating_add(tally.audit_mismatches);
    }

    /// One of the model's chunks takes this much room.
    fn stored(&mut self, model: &str, bytes: u64) {
        let row = self.rows.of(model);
        let mean = row.chunk_bytes.map_or(bytes as f64, |mean| mean + (bytes as f64 - mean) / 16.0);
        if row.chunk_bytes.replace(mean) != Some(mean) {
            self.recorder.set_chunk_bytes(&row.model, mean);
        }
    }

    /// Adds to statistics that have their tiers already.
    pub(crate) fn report(&mut self, statistics: &mut Statistics, usage: &TenantUsage<'_>) {
        statistics.tenants = self.tenants.statistics(usage);
        let tiers: Vec<_> = statistics.tiers.iter().map(|tier| tier.name.as_str()).collect();
        statistics.traffic = self.rows.statistics(&tiers);
        statistics.misses = Miss::NAMES.map(|name| (name.to_owned(), 0)).into();
        for traffic in &statistics.traffic {
            statistics.asked_tokens = statistics.asked_tokens.saturating_add(traffic.asked_tokens);
            statistics.hit_tokens = statistics.hit_tokens.saturating_add(traffic.hit_tokens);
            statistics.engine_hit_tokens =
                statistics.engine_hit_tokens.saturating_add(traffic.engine_hit_tokens);
            statistics.saved_seconds += traffic.saved_seconds;
            statistics.engine_errors = statistics.engine_errors.saturating_add(traffic.engine_errors);
            statistics.audits = statistics.audits.saturating_add(traffic.audits);
            statistics.audit_mismatches =
                statistics.audit_mismatches.saturating_add(traffic.audit_mismatches);
            statistics.misses.iter_mut().for_each(|(reason, count)| *count += traffic.misses[reason]);
        }
        statistics.latencies = self.latencies.statistics();
        statistics.mismatches = self.identities.mismatches();
        statistics.unshared = self.identities.unshared();
        (statistics.reuse, statistics.curve) = self.recorder.statistics();
    }
}
