//! The parts of the screen that stand side by side. Each is a title and some lines, for a given width.

use std::cmp::Reverse;

use bytesize::ByteSize;
use kvsidecar_protocol::messages::Statistics;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::watch::Watch;
use crate::cli::show::{count, percent, printable, quantile, share};

pub(crate) type Lines = Vec<Line<'static>>;

pub(crate) fn title(text: &str, width: usize) -> Line<'static> {
    let rule = "─".repeat(width.saturating_sub(Span::raw(text).width() + 1));
    Line::from(vec![format!("{text} ").bold().cyan(), rule.dark_gray()])
}

pub(crate) fn pool(watch: &Watch, width: usize) -> Lines {
    let stats = &watch.stats;
    let used = stats.used_bytes as f64 / stats.size_bytes.max(1) as f64;
    let fill = format!("{} of {}", ByteSize(stats.used_bytes), ByteSize(stats.size_bytes));
    let bytes = |label, total: fn(&Statistics) -> u64| {
        let rate = watch.rate(total).map(|rate| format!("{}/s", ByteSize(rate as u64)));
        fact(label, ByteSize(total(stats)).to_string(), rate.unwrap_or_default())
    };
    vec![
        title("Pool", width),
        bar(format!("{fill:<23}"), used, String::new(), Color::Blue, width),
        fact("chunks", count(stats.chunks), format!("{} pinned", count(stats.pinned_chunks))),
        fact(
            "kept",
            ByteSize(stats.kept_bytes).to_string(),
            format!("of {}", ByteSize(stats.kept_limit_bytes)),
        ),
        counter(watch, "evicted", |stats| stats.evictions),
        bytes("read", |stats| stats.read_bytes),
        bytes("written", |stats| stats.written_bytes),
    ]
}

pub(crate) fn lookups(watch: &Watch, width: usize) -> Lines {
    let (stats, reuse) = (&watch.stats, &watch.stats.reuse);
    let latency =
        stats.latencies.iter().find(|latency| latency.request == "lookup").cloned().unwrap_or_default();
    let lately = watch.history.front().copied().flatten().map(|rate| format!("{} now", percent(rate)));
    let mut answered = counter(watch, "answered", |stats| stats.lookups);
    if stats.waiting_lookups > 0 {
        answered.push_span(format!(" {} waiting", count(stats.waiting_lookups)).yellow());
    }
    let reuse_note = match (reuse.running, reuse.dropped_lookups + reuse.unwritten_lookups) {
        (false, _) => "stopped".into(),
        (true, 0) => format!("{} unique", count(reuse.unique_chunks)),
        (true, lost) => format!("{} not recorded", count(lost)),
    };
    let declined = stats.misses.get("declined").copied().unwrap_or(0);
    vec![
        title("Lookups", width),
        answered,
        fact("chunks hit", share(stats.hit_chunks, stats.asked_chunks), lately.unwrap_or_default()),
        fact(
            "tokens hit",
            share(stats.hit_tokens, stats.asked_tokens),
            format!("of {}", count(stats.asked_tokens)),
        ),
        fact("in engine", count(stats.engine_hit_tokens), "tokens not asked".into()),
        fact("saved", format!("{:.1} s", stats.saved_seconds), format!("{} loads declined", count(declined))),
        fact("reuse", share(reuse.duplicate_chunks, reuse.total_chunks), reuse_note),
        fact("latency", quantile(&latency, 0.5), format!("p99 {}", quantile(&latency, 0.99))),
    ]
}

pub(crate) fn misses(watch: &Watch, width: usize) -> Lines {
    let mut reasons: Vec<_> = watch.stats.misses.iter().filter(|&(_, &lookups)| lookups > 0).collect();
    reasons.sort_by_key(|&(_, &lookups)| Reverse(lookups));
    let all: u64 = reasons.iter().map(|&(_, lookups)| lookups).sum();
    let row = |&(reason, &lookups): &(&String, &u64)| {
        // No cache could have helped with a new prompt.
        let colour = if reason == "never_seen" { Color::Gray } else { Color::Yellow };
        let label = format!("{:<13}", printable(reason).replace('_', " "));
        bar(label, lookups as f64 / all as f64, format!(" {:>6}", count(lookups)), colour, width)
    };
    section(title("Why lookups missed", width), reasons.iter().map(row).collect(), "none has")
}

pub(crate) fn curve(watch: &Watch, width: usize) -> Lines {
    let rows = watch.stats.curve.iter().map(|point| {
        let is_own = point.size_bytes == watch.stats.size_bytes;
        let label =
            format!("{:>10} {:<4}", ByteSize(point.size_bytes).to_string(), if is_own { "now" } else { "" });
        let line =
            bar(label, point.hit_rate, format!(" {:>6}", percent(point.hit_rate)), Color::Green, width);
        if is_own { line.bold() } else { line }
    });
    section(title("Hit rate by pool size", width), rows.collect(), "no estimate")
}

fn section(title: Line<'static>, mut rows: Lines, if_none: &'static str) -> Lines {
    if rows.is_empty() {
        rows.push(if_none.dim().into());
    }
    rows.insert(0, title);
    rows
}

fn fact(label: &str, value: String, note: String) -> Line<'static> {
    Line::from(vec![format!("{label:<10}").into(), format!("{value:>10}   ").bold(), note.dim()])
}

fn counter(watch: &Watch, label: &str, total: fn(&Statistics) -> u64) -> Line<'static> {
    let rate = watch.rate(total).map(|rate| format!("{}/s", count(rate.round() as u64)));
    fact(label, count(total(&watch.stats)), rate.unwrap_or_default())
}

fn bar(label: String, share: f64, figure: String, colour: Color, width: usize) -> Line<'static> {
    let room = width.saturating_sub(label.chars().count() + figure.chars().count());
    let filled = ((share * room as f64).round() as usize).max((share > 0.0).into()).min(room);
    let (done, rest) = ("■".repeat(filled).fg(colour), "·".repeat(room - filled).dark_gray());
    Line::from(vec![label.into(), done, rest, figure.into()])
}
