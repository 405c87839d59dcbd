//! The statistics in Prometheus's text format. `docs/observing.md` lists the metrics for users.

use std::collections::BTreeSet;
use std::fmt::Result;
use std::sync::Arc;

use kvsidecar_protocol::messages::{Source, Statistics, TenantStatistics, TierStatistics, Traffic};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;

use super::board::Posted;
use super::tenants::labelled;

/// A metric's type, name and help, and where its value is in a `T`.
type Metric<T> = (MetricType, &'static str, &'static str, fn(&T) -> u64);

#[rustfmt::skip]
const TOTALS: &[Metric<Statistics>] = &[
    (Gauge, "epoch", "Rises with each start on this pool.", |s| s.epoch),
    (Gauge, "reload_failed", "Whether the latest settings were refused.", |s| s.refused_settings.is_some().into()),
    (Gauge, "size_bytes", "The pool's configured size.", |s| s.size_bytes),
    (Gauge, "capacity_bytes", "How much of the pool is usable so far.", |s| s.capacity_bytes),
    (Gauge, "used_bytes", "Pages that are in use.", |s| s.used_bytes),
    (Gauge, "held_bytes", "Pages that only reservations and views keep.", |s| s.held_bytes),
    (Gauge, "erasing_bytes", "Pages with erased bytes that have yet to be overwritten.", |s| s.erasing_bytes),
    (Gauge, "chunks", "Chunks in the pool that have all their parts.", |s| s.chunks),
    (Gauge, "pinned_chunks", "Chunks that a pin or a view keeps from eviction.", |s| s.pinned_chunks),
    (Gauge, "kept_bytes", "Pages that kept prefixes hold.", |s| s.kept_bytes),
    (Gauge, "kept_limit_bytes", "The most that they may hold.", |s| s.kept_limit_bytes),
    (Gauge, "kept_missing_chunks", "Chunks of kept prefixes that are not held.", |s| s.kept_missing_chunks),
    (Counter, "refused_keeps", "Requests to keep a prefix that did not fit.", |s| s.refused_keeps),
    (Gauge, "clients", "Attached clients.", |s| s.clients),
    (Gauge, "reservations", "Parts that are being written.", |s| s.reservations),
    (Gauge, "views", "Parts that are held for reading.", |s| s.views),
    (Gauge, "pins", "Lookups whose hits are pinned.", |s| s.pins),
    (Gauge, "waiting_lookups", "Lookups and reads that are waiting for tiers.", |s| s.waiting_lookups),
    (Gauge, "warming_chunks", "Chunks on other sidecars' lists that are still to be tried.", |s| s.warming_chunks),
    (Counter, "warmed_chunks", "Chunks fetched from those lists.", |s| s.warmed_chunks),
    (Counter, "read_bytes", "Bytes that clients were given to read.", |s| s.read_bytes),
    (Counter, "written_bytes", "Bytes stored in the pool.", |s| s.written_bytes),
    (Counter, "evictions", "Chunks evicted from the pool.", |s| s.evictions),
    (Counter, "expired_chunks", "Chunks that left the pool for their age.", |s| s.expired_chunks),
    (Counter, "refused_chunks", "Chunks that found no room.", |s| s.refused_chunks),
    (Counter, "declined_chunks", "Chunks of optional puts that were not worth their room.", |s| s.declined_chunks),
    (Counter, "bad_requests", "Error replies.", |s| s.bad_requests),
    (Gauge, "reuse_running", "Whether reuse statistics are running.", |s| s.reuse.running.into()),
    (Counter, "reuse_unique_chunks", "Chunks looked up for the first time.", |s| s.reuse.unique_chunks),
    (Counter, "reuse_duplicate_chunks", "Chunks looked up again.", |s| s.reuse.duplicate_chunks),
    (Gauge, "reuse_filter_bytes", "The memory of the Bloom filters.", |s| s.reuse.filter_bytes),
    (Counter, "reuse_filter_rotations", "Times that a Bloom filter was full.", |s| s.reuse.filter_rotations),
    (Gauge, "reuse_queued_lookups", "Lookups that are waiting to be recorded.", |s| s.reuse.queued_lookups),
    (Counter, "reuse_dropped_lookups", "Lookups that found that queue full.", |s| s.reuse.dropped_lookups),
    (Counter, "reuse_written_lookups", "Lookups written to files.", |s| s.reuse.written_lookups),
    (Counter, "reuse_unwritten_lookups", "Lookups that could not be written.", |s| s.reuse.unwritten_lookups),
];

const BY_MODEL: &[Metric<Traffic>] = &[
    (Counter, "lookups", "Lookups answered.", |t| t.lookups),
    (Counter, "asked_chunks", "Chunks that lookups asked for.", |t| t.asked_chunks),
    (Counter, "asked_tokens", "Tokens that lookups asked for.", |t| t.asked_tokens),
    (Counter, "engine_hit_tokens", "Tokens that the engine had in its own cache.", |t| t.engine_hit_tokens),
    (Counter, "engine_errors", "Exceptions in the engine's module.", |t| t.engine_errors),
    (Counter, "audits", "Hits that the engine checked by computing a part again.", |t| t.audits),
    (Counter, "audit_mismatches", "Audits in which the stored part differed.", |t| t.audit_mismatches),
];

const BY_TENANT: &[Metric<TenantStatistics>] = &[
    (Gauge, "tenant_used_bytes", "Pages that are charged to the tenant.", |t| t.used_bytes),
    (Counter, "tenant_asked_chunks", "Chunks that the tenant's lookups asked for.", |t| t.asked_chunks),
    (Counter, "tenant_hit_chunks", "Chunks that the tenant's lookups found.", |t| t.hit_chunks),
];

const BY_SOURCE: &[Metric<Source>] = &[
    (Counter, "hit_chunks", "Chunks that lookups found, by where they were.", |s| s.hit_chunks),
    (Counter, "hit_tokens", "Tokens that engines loaded, by where they were.", |s| s.hit_tokens),
    (Counter, "read_chunks", "Chunks that reads found, by where they were.", |s| s.read_chunks),
];

const BY_TIER: &[Metric<TierStatistics>] = &[
    (Gauge, "tier_up", "Whether the tier is usable.", |t| t.up.into()),
    (Gauge, "tier_queued_chunks", "Chunks that are waiting to be written.", |t| t.queued_chunks),
    (Counter, "tier_written_chunks", "Chunks written to the tier.", |t| t.written_chunks),
    (Counter, "tier_written_bytes", "Bytes written to the tier.", |t| t.written_bytes),
    (Counter, "tier_stored_bytes", "The bytes of their objects, after compression.", |t| t.stored_bytes),
    (Gauge, "tier_daily_bytes", "Those bytes a day, at the pace of the last day.", |t| t.daily_bytes),
    (Counter, "tier_read_chunks", "Chunks read from the tier.", |t| t.read_chunks),
    (Counter, "tier_read_bytes", "Bytes read from the tier.", |t| t.read_bytes),
    (Counter, "tier_dropped_chunks", "Chunks that never reached the tier.", |t| t.dropped_chunks),
    (Counter, "tier_corrupt_chunks", "Chunks that came back damaged.", |t| t.corrupt_chunks),
    (Counter, "tier_unreadable_chunks", "Objects that need another key, or are plain.", |t| {
        t.unreadable_chunks
    }),
    (Counter, "tier_stalled_requests", "Requests that fell silent, and were sent again.", |t| {
        t.stalled_requests
    }),
    (Counter, "tier_throttled_requests", "Requests that the tier told to slow down.", |t| {
        t.throttled_requests
    }),
    (Gauge, "tier_pending_erasures", "Removals and clears that are under way.", |t| t.pending_erasures),
    (Counter, "tier_failed_erasures", "Removals and clears that were given up.", |t| t.failed_erasures),
    (Counter, "tier_errors", "Calls and probes that failed.", |t| t.errors),
];

type Labels<'a> = Vec<(&'a str, &'a str)>;

pub(crate) fn render(posted: Arc<Posted>) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("kvsidecar"), String::new());
    registry.register_collector(Box::new(Scrape(posted)));
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Scrape(Arc<Posted>);

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder) -> Result {
        let (out, stats) = (&mut out, &self.0.statistics);
        let models = || stats.traffic.iter().map(|traffic| (("model", &*traffic.model), traffic));
        table(out, TOTALS, [(vec![], stats)])?;
        table(out, BY_MODEL, models().map(|(model, traffic)| (vec![model], traffic)))?;
        let sources = models().flat_map(|(model, traffic)| {
            traffic.sources.iter().map(move |source| (vec![model, ("tier", &source.tier)], source))
        });
        table(out, BY_SOURCE, sources)?;
        table(out, BY_TIER, stats.tiers.iter().map(|tier| (vec![("tier", &*tier.name)], tier)))?;

        let misses = models().flat_map(|(model, traffic)| {
            traffic.misses.iter().map(move |(reason, count)| (vec![model, ("reason", reason)], count))
        });
        table(
            out,
            &[(Counter, "misses", "Lookups that ended short, by the reason.", |&count| count)],
            misses,
        )?;
        let stored = stats.models.iter().map(|model| (vec![("model", &*model.name)], &model.chunks));
        table(out, &[(Gauge, "model_chunks", "Chunks in the pool, whole or not.", |&count| count)], stored)?;

        let stopped = stats.stopped_models.iter().map(|model| (vec![("model", &**model)], 1.0));
        gauges(out, "model_stopped", "A model whose lookups miss, since its audits keep failing.", stopped)?;

        let version = [(vec![("version", &*stats.version)], 1.0)];
        gauges(out, "build_info", "The release.", version)?;
        let age = [(vec![], self.0.at.elapsed().as_secs_f64())];
        gauges(
            out,
            "statistics_age_seconds",
            "Above 1 if the request loop did not answer this scrape.",
            age,
        )?;
        let reuse = [(vec![], stats.reuse.reuse_rate)];
        gauges(out, "reuse_ratio", "The share of looked-up chunks that were looked up before.", reuse)?;
        tenants(out, stats)?;
        savings(out, stats)?;
        links(out, stats)?;
        mismatches(out, stats)?;
        curve(out, stats)?;
        latencies(out, stats)
    }
}

fn tenants(out: &mut DescriptorEncoder, stats: &Statistics) -> Result {
    let tenants = labelled(&stats.tenants);
    let rows = || tenants.iter().map(|tenant| (vec![("tenant", &*tenant.name)], tenant));
    table(out, BY_TENANT, rows())?;
    let quotas = rows().filter_map(|(labels, tenant)| Some((labels, tenant.quota_bytes? as f64)));
    gauges(out, "tenant_quota_bytes", "The most that the tenant may use.", quotas)
}

fn savings(out: &mut DescriptorEncoder, stats: &Statistics) -> Result {
    let help = "Computing that hits have spared, less the waiting for tiers.";
    let mut family = out.encode_descriptor("saved_seconds", help, None, Counter)?;
    stats.traffic.iter().try_for_each(|traffic| {
        let labels = [("model", &*traffic.model)];
        family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&traffic.saved_seconds, None)
    })
}

fn links(out: &mut DescriptorEncoder, stats: &Statistics) -> Result {
    let rows = |value: fn(&TierStatistics) -> Option<f64>| {
        stats.tiers.iter().filter_map(move |tier| Some((vec![("tier", &*tier.name)], value(tier)?)))
    };
    gauges(
        out,
        "tier_latency_seconds",
        "The tier's measured round trip.",
        rows(|tier| tier.latency_seconds),
    )?;
    let bandwidths = rows(|tier| tier.bytes_per_second.map(|bytes| bytes as f64));
    gauges(out, "tier_bandwidth_bytes_per_second", "The measured speed of reads from the tier.", bandwidths)
}

fn mismatches(out: &mut DescriptorEncoder, stats: &Statistics) -> Result {
    let live = stats.mismatches.iter().filter(|mismatch| mismatch.both_attached || mismatch.tier.is_some());
    let fields: BTreeSet<_> = live.map(|one| vec![("model", &*one.model), ("field", &*one.field)]).collect();
    let help = "A field in which engines of one model differ, here or across a tier.";
    gauges(out, "identity_mismatch", help, fields.into_iter().map(|labels| (labels, 1.0)))?;
    let by_model = stats.unshared.chunk_by(|one, next| one.model == next.model);
    let rows = by_model.map(|reasons| (vec![("model", &*reasons[0].model)], reasons.len() as f64));
    gauges(
        out,
        "unshared_reasons",
        "How many reasons a model's engines give for not reading other kinds.",
        rows,
    )
}

fn curve(out: &mut DescriptorEncoder, stats: &Statistics) -> Result {
    // Rounded, so that pools of different sizes have the same scales although each is in whole pages.
    let scale = |bytes: u64| ((bytes as f64 / stats.size_bytes as f64 * 1e3).round() / 1e3).to_string();
    let points: Vec<_> = (stats.curve.iter())
        .map(|point| (scale(point.size_bytes), point.size_bytes.to_string(), point.hit_rate))
        .collect();
    let rows =
        points.iter().map(|(scale, size, rate)| (vec![("scale", &**scale), ("size_bytes", size)], *rate));
    gauges(out, "curve_hit_ratio", "The estimated hit rate of a pool that is scale times as large.", rows)
}

fn latencies(out: &mut DescriptorEncoder, stats: &Statistics) -> Result {
    let help = "The time that the sidecar took over a request, with any wait for tiers.";
    let mut family = out.encode_descriptor("request_duration_seconds", help, None, Histogram)?;
    for latency in &stats.latencies {
        let bounded: u64 = latency.buckets.iter().map(|&(_, count)| count).sum();
        let buckets = [&latency.buckets[..], &[(f64::INFINITY, latency.count - bounded)]].concat();
        let labels = [("request", &*latency.request)];
        let mut series = family.encode_family(&labels)?;
        series.encode_histogram::<NoLabelSet>(latency.sum_seconds, latency.count, &buckets, None)?;
    }
    Ok(())
}

fn table<'a, T: 'a>(
    out: &mut DescriptorEncoder,
    metrics: &[Metric<T>],
    rows: impl IntoIterator<Item = (Labels<'a>, &'a T)>,
) -> Result {
    let rows: Vec<_> = rows.into_iter().collect();
    for &(kind, name, help, value) in metrics {
        let mut family = out.encode_descriptor(name, help, None, kind)?;
        for (labels, row) in &rows {
            let mut series = family.encode_family(labels)?;
            match kind {
                Counter => series.encode_counter::<NoLabelSet, _, u64>(&value(row), None)?,
                _ => series.encode_gauge(&value(row))?,
            }
        }
    }
    Ok(())
}

fn gauges<'a>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    rows: impl IntoIterator<Item = (Labels<'a>, f64)>,
) -> Result {
    let mut family = out.encode_descriptor(name, help, None, Gauge)?;
    rows.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
}
