//! The reply to `Stats`. `docs/configuration.md` and `docs/observing.md` say what each field means.
#![allow(missing_docs, reason = "the manual defines these names, which users see as they are")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($fields:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct $name { $($fields)* }
    )*};
}

records! {
    Statistics {
        pub version: String,
        pub epoch: u64,
        /// Why the latest settings are not in force.
        pub refused_settings: Option<String>,
        pub size_bytes: u64,
        pub capacity_bytes: u64,
        pub page_bytes: u64,
        pub used_bytes: u64,
        pub held_bytes: u64,
        pub free_bytes: u64,
        /// Pages with erased bytes that have yet to be overwritten.
        pub erasing_bytes: u64,
        pub chunks: u64,
        pub pinned_chunks: u64,
        pub kept_bytes: u64,
        pub kept_limit_bytes: u64,
        /// Chunks of kept prefixes that the pool lacks, or that are past the limit.
        pub kept_missing_chunks: u64,
        pub refused_keeps: u64,
        pub clients: u64,
        pub reservations: u64,
        pub views: u64,
        pub pins: u64,
        pub waiting_lookups: u64,
        pub lookups: u64,
        pub asked_chunks: u64,
        pub hit_chunks: u64,
        pub read_bytes: u64,
        pub written_bytes: u64,
        pub evictions: u64,
        pub expired_chunks: u64,
        pub refused_chunks: u64,
        pub declined_chunks: u64,
        pub bad_requests: u64,
        pub engine_errors: u64,
        pub audits: u64,
        pub audit_mismatches: u64,
        /// The models whose lookups all miss, since their audits have failed repeatedly.
        pub stopped_models: Vec<String>,
        /// Chunks that were fetched from other sidecars' lists, and those on the lists that are still to be tried.
        pub warmed_chunks: u64,
        pub warming_chunks: u64,
        pub models: Vec<ModelStatistics>,
        /// Empty until a request has named a tenant.
        pub tenants: Vec<TenantStatistics>,
        pub tiers: Vec<TierStatistics>,
        pub asked_tokens: u64,
        pub hit_tokens: u64,
        /// Tokens that engines found in their own caches, and so never asked for.
        pub engine_hit_tokens: u64,
        /// Computing that hits have spared, less the waiting for tiers, as far as lookups say what it costs.
        pub saved_seconds: f64,
        /// Lookups that ended short, by the reason.
        pub misses: BTreeMap<String, u64>,
        pub traffic: Vec<Traffic>,
        pub latencies: Vec<Latency>,
        pub mismatches: Vec<Mismatch>,
        #[serde(default)]
        pub unshared: Vec<Unshared>,
        pub reuse: ReuseStatistics,
        pub curve: Vec<CurvePoint>,
    }

    TierStatistics {
        /// The URL without its credentials and options.
        pub name: String,
        pub up: bool,
        /// Whether other sidecars may be using its objects.
        #[serde(default)]
        pub shared: bool,
        /// Whether what is written to it now is compressed where it packs, and whether it is encrypted.
        #[serde(default)]
        pub compressing: bool,
        #[serde(default)]
        pub encrypted: bool,
        pub queued_chunks: u64,
        pub written_chunks: u64,
        pub written_bytes: u64,
        /// The same as objects, with their headers and after compression, and how many that makes a day.
        #[serde(default)]
        pub stored_bytes: u64,
        #[serde(default)]
        pub daily_bytes: u64,
        pub read_chunks: u64,
        pub read_bytes: u64,
        pub dropped_chunks: u64,
        pub corrupt_chunks: u64,
        /// The objects that were passed over, since they need another key or are not encrypted.
        #[serde(default)]
        pub unreadable_chunks: u64,
        pub stalled_requests: u64,
        pub throttled_requests: u64,
        /// Removals and clears that the tier has yet to finish, and those that were given up.
        pub pending_erasures: u64,
        pub failed_erasures: u64,
        pub cleared_models: Vec<String>,
        /// Whether it has yet to hear of a change in what is kept.
        pub unsent_keeps: bool,
        /// As measured by reads. Nil until there has been enough of them.
        pub latency_seconds: Option<f64>,
        pub bytes_per_second: Option<u64>,
        pub errors: u64,
        pub last_error: Option<String>,
    }

    ModelStatistics {
        pub name: String,
        pub chunks: u64,
    }

    TenantStatistics {
        /// Empty for what names no tenant.
        pub name: String,
        /// With its reservations.
        pub used_bytes: u64,
        pub quota_bytes: Option<u64>,
        pub chunks: u64,
        pub asked_chunks: u64,
        pub hit_chunks: u64,
    }

    /// What one model's clients have asked for.
    Traffic {
        pub model: String,
        /// What its engine's users call it, if that is another name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub served_name: Option<String>,
        pub lookups: u64,
        pub asked_chunks: u64,
        pub hit_chunks: u64,
        pub asked_tokens: u64,
        pub hit_tokens: u64,
        pub engine_hit_tokens: u64,
        pub saved_seconds: f64,
        pub engine_errors: u64,
        pub audits: u64,
        pub audit_mismatches: u64,
        pub misses: BTreeMap<String, u64>,
        /// The pool, and then each tier.
        pub sources: Vec<Source>,
    }

    /// Where chunks were when they were asked for.
    Source {
        pub tier: String,
        pub hit_chunks: u64,
        pub hit_tokens: u64,
        pub read_chunks: u64,
    }

    Latency {
        pub request: String,
        pub count: u64,
        pub sum_seconds: f64,
        /// Each bound in seconds, with the requests between it and the bound before. The rest were slower.
        pub buckets: Vec<(f64, u64)>,
    }

    /// One way in which two engines with the same model name or weights differ, so that they share no chunks.
    Mismatch {
        pub model: String,
        pub field: String,
        /// Nil if that engine has no such field.
        pub earlier: Option<String>,
        pub later: Option<String>,
        /// False if the earlier engine has gone, or is another sidecar's.
        pub both_attached: bool,
        /// The tier through which the earlier engine is known, if it is another sidecar's.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tier: Option<String>,
    }

    /// What an engine says of the other kinds of engine whose chunks it does not read.
    Unshared {
        pub model: String,
        pub reason: String,
    }

    ReuseStatistics {
        pub running: bool,
        pub lookups: u64,
        pub total_chunks: u64,
        pub unique_chunks: u64,
        pub duplicate_chunks: u64,
        pub reuse_rate: f64,
        pub filter_bytes: u64,
        pub filter_chunks: u64,
        pub filter_error_rate: f64,
        pub filter_rotations: u64,
        pub queued_lookups: u64,
        pub dropped_lookups: u64,
        pub written_lookups: u64,
        pub unwritten_lookups: u64,
    }

    CurvePoint {
        pub size_bytes: u64,
        pub hit_rate: f64,
    }
}
