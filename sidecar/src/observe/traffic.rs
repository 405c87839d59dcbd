//! The counts of each model's lookups and reads. Clients choose the names, so only so many get a row.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use kvsidecar_protocol::limits;
use kvsidecar_protocol::messages::{Source, Traffic};

use crate::core::Miss;

const MODELS: usize = 64;
/// The row of all models, or tenants, that came after the table was full.
pub(crate) const OTHER: &str = "(other)";

#[derive(Clone, Copy, Default)]
struct Supplied {
    hit_chunks: u64,
    hit_tokens: u64,
    /// Tokens that lookups found here, and that no engine has loaded yet.
    offered_tokens: u64,
    read_chunks: u64,
}

/// Chunks and their tokens.
#[derive(Clone, Copy)]
pub(crate) struct Amount {
    pub chunks: u64,
    pub tokens: u64,
}

#[derive(Default)]
pub(crate) struct Row {
    pub model: Arc<str>,
    pub served_name: Option<String>,
    /// The room that its chunks take: a moving average, since a chain's last chunk may be short.
    pub chunk_bytes: Option<f64>,
    pub engine_hit_tokens: u64,
    pub engine_errors: u64,
    pub audits: u64,
    pub audit_mismatches: u64,
    saved_seconds: f64,
    /// Waiting that no hit has paid for yet. It is kept apart, so that the saving never falls.
    owed_seconds: f64,
    seconds_per_token: Option<f64>,
    /// Tokens that were loaded before any engine had said what computing them costs.
    unpriced_tokens: u64,
    lookups: u64,
    asked_chunks: u64,
    asked_tokens: u64,
    misses: [u64; Miss::NAMES.len()],
    pool: Supplied,
    tiers: [Supplied; limits::TIERS],
}

impl Row {
    pub(crate) fn add_lookup(&mut self, asked: Amount, miss: Option<Miss>) {
        self.lookups += 1;
        self.asked_chunks += asked.chunks;
        self.asked_tokens = self.asked_tokens.saturating_add(asked.tokens);
        if let Some(miss) = miss {
            self.misses[miss as usize] += 1;
        }
    }

    /// If the client `tallies_loads`, the tokens count only with `add_loaded`.
    pub(crate) fn add_hits(&mut self, hit: Amount, from_tiers: &[u32], tallies_loads: bool) {
        let mut left = hit;
        self.share_out(hit.chunks, from_tiers, |source, chunks| {
            let tokens = (u128::from(left.tokens) * u128::from(chunks) / u128::from(left.chunks)) as u64;
            left = Amount { chunks: left.chunks - chunks, tokens: left.tokens - tokens };
            source.hit_chunks += chunks;
            let total = if tallies_loads { &mut source.offered_tokens } else { &mut source.hit_tokens };
            *total = total.saturating_add(tokens);
        });
    }

    /// If the hits `count_later`, they do so with `add_loaded`, or have done so already.
    pub(crate) fn add_timing(
        &mut self,
        (recompute, waited): (Duration, Duration),
        asked: Amount,
        hits: usize,
        count_later: bool,
    ) {
        self.owed_seconds += waited.as_secs_f64();
        if asked.tokens > 0 {
            self.set_price(recompute.as_secs_f64() / asked.tokens as f64);
        }
        if hits > 0 && !count_later {
            self.save(recompute.as_secs_f64() * hits as f64 / asked.chunks as f64);
        }
    }

    pub(crate) fn set_price(&mut self, seconds_per_token: f64) {
        self.seconds_per_token = Some(seconds_per_token);
        self.save_tokens(0);
    }

    fn save_tokens(&mut self, tokens: u64) {
        self.unpriced_tokens = self.unpriced_tokens.saturating_add(tokens);
        if let Some(seconds) = self.seconds_per_token {
            let tokens = std::mem::take(&mut self.unpriced_tokens);
            self.save(tokens as f64 * seconds);
        }
    }

    fn save(&mut self, seconds: f64) {
        let repaid = seconds.min(self.owed_seconds);
        self.owed_seconds -= repaid;
        self.saved_seconds += seconds - repaid;
    }

    /// Credits each tier with as many as it has offered, and the pool with the rest.
    pub(crate) fn add_loaded(&mut self, mut tokens: u64) {
        self.save_tokens(tokens);
        for tier in &mut self.tiers {
            let share = tokens.min(tier.offered_tokens);
            tier.offered_tokens -= share;
            tier.hit_tokens = tier.hit_tokens.saturating_add(share);
            tokens -= share;
        }
        self.pool.hit_tokens = self.pool.hit_tokens.saturating_add(tokens);
    }

    pub(crate) fn add_read(&mut self, chunks: u64, from_tiers: &[u32]) {
        self.share_out(chunks, from_tiers, |source, chunks| source.read_chunks += chunks);
    }

    /// What no tier supplied was in the pool. A chunk that a tier did supply may have been removed since.
    fn share_out(&mut self, mut chunks: u64, from_tiers: &[u32], mut give: impl FnMut(&mut Supplied, u64)) {
        let tiers = self.tiers.iter_mut().zip(from_tiers.iter().copied().map(u64::from));
        for (source, most) in tiers.chain([(&mut self.pool, u64::MAX)]) {
            let share = most.min(chunks);
            if share > 0 {
                chunks -= share;
                give(source, share);
            }
        }
    }

    fn statistics(&self, tiers: &[&str]) -> Traffic {
        let supplies = [("pool", &self.pool)].into_iter().chain(tiers.iter().copied().zip(&self.tiers));
        let sources: Vec<_> = supplies
            .map(|(tier, &Supplied { hit_chunks, hit_tokens, read_chunks, .. })| Source {
                tier: tier.to_owned(),
                hit_chunks,
                hit_tokens,
                read_chunks,
            })
            .collect();
        Traffic {
            model: self.model.to_string(),
            served_name: self.served_name.clone(),
            lookups: self.lookups,
            asked_chunks: self.asked_chunks,
            hit_chunks: sources.iter().map(|source| source.hit_chunks).sum(),
            asked_tokens: self.asked_tokens,
            hit_tokens: sources.iter().map(|source| source.hit_tokens).fold(0, u64::saturating_add),
            engine_hit_tokens: self.engine_hit_tokens,
            saved_seconds: self.saved_seconds,
            engine_errors: self.engine_errors,
            audits: self.audits,
            audit_mismatches: self.audit_mismatches,
            misses: Miss::NAMES.map(str::to_owned).into_iter().zip(self.misses).collect(),
            sources,
        }
    }
}

#[derive(Default)]
pub(crate) struct Rows {
    rows: Vec<Row>,
    by_model: HashMap<Arc<str>, usize>,
}

impl Rows {
    pub(crate) fn of(&mut self, model: &str) -> &mut Row {
        if let Some(&index) = self.by_model.get(model) {
            return &mut self.rows[index];
        }
        if self.rows.len() >= MODELS && model != OTHER {
            return self.of(OTHER);
        }
        self.by_model.insert(model.into(), self.rows.len());
        self.rows.push(Row { model: model.into(), ..Row::default() });
        self.rows.last_mut().expect("one was just added")
    }

    pub(crate) fn statistics(&self, tiers: &[&str]) -> Vec<Traffic> {
        self.rows.iter().map(|row| row.statistics(tiers)).collect()
    }
}
