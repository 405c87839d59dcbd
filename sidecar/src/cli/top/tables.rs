//! The parts of the screen that take its whole width: a heading, and a line for each model, tenant, tier or mismatch.

use std::cmp::Reverse;

use bytesize::ByteSize;
use kvsidecar_protocol::messages::{Statistics, TenantStatistics, Traffic, Unshared};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::panels::{Lines, title};
use crate::cli::show::{count, difference, printable, share};

pub(crate) fn models(stats: &Statistics, width: usize) -> Lines {
    // After a restart, a model has chunks and no traffic yet.
    let is_idle = |name: &String| stats.traffic.iter().all(|traffic| traffic.model != *name);
    let idle = stats.models.iter().map(|model| model.name.clone()).filter(is_idle);
    let mut models = stats.traffic.clone();
    models.extend(idle.map(|model| Traffic { model, ..Traffic::default() }));
    models.sort_by_key(|traffic| Reverse(traffic.lookups));

    let columns =
        [("chunks", 8), ("lookups", 9), ("tokens", 8), ("hit", 8), ("in pool", 9), ("in tiers", 10)];
    let row = |traffic: &Traffic| {
        let stored =
            stats.models.iter().find(|model| model.name == traffic.model).map_or(0, |model| model.chunks);
        let from_tiers: u64 = traffic.sources.iter().skip(1).map(|source| source.hit_chunks).sum();
        let hits = [traffic.hit_chunks, traffic.hit_chunks.saturating_sub(from_tiers), from_tiers];
        let counts = [stored, traffic.lookups, traffic.asked_tokens].map(count);
        let cells = counts.into_iter().chain(hits.map(|hits| share(hits, traffic.asked_chunks)));
        row(
            name(traffic.served_name.as_ref().unwrap_or(&traffic.model)),
            cells.map(Span::from),
            &columns,
            width,
        )
    };
    headed(heading("Models", &columns, width), models.iter().map(row).collect())
}

pub(crate) fn tenants(stats: &Statistics, width: usize) -> Lines {
    let mut tenants: Vec<_> = stats.tenants.iter().collect();
    tenants.sort_by_key(|tenant| Reverse(tenant.used_bytes));
    let columns = [("used", 11), ("quota", 11), ("chunks", 8), ("asked", 8), ("hit", 8)];
    let row = |tenant: &TenantStatistics| {
        let cells = [
            ByteSize(tenant.used_bytes).to_string(),
            tenant.quota_bytes.map_or("none".into(), |bytes| ByteSize(bytes).to_string()),
            count(tenant.chunks),
            count(tenant.asked_chunks),
            share(tenant.hit_chunks, tenant.asked_chunks),
        ];
        row(name(&tenant.name), cells.map(Span::from), &columns, width)
    };
    headed(heading("Tenants", &columns, width), tenants.into_iter().map(row).collect())
}

pub(crate) fn tiers(stats: &Statistics, width: usize) -> Lines {
    let columns = [
        ("state", 6),
        ("hit", 7),
        ("queued", 7),
        ("read", 11),
        ("write/day", 11),
        ("dropped", 8),
        ("errors", 7),
    ];
    let mut rows = Vec::new();
    for (index, tier) in stats.tiers.iter().enumerate() {
        // The pool is each model's first source.
        let hits = stats.traffic.iter().filter_map(|traffic| traffic.sources.get(1 + index));
        let alarming = |number: u64| if number > 0 { count(number).red() } else { count(number).into() };
        let cells = [
            if tier.up { "up".green() } else { "down".red().bold() },
            share(hits.map(|source| source.hit_chunks).sum(), stats.asked_chunks).into(),
            count(tier.queued_chunks).into(),
            ByteSize(tier.read_bytes).to_string().into(),
            ByteSize(tier.daily_bytes).to_string().into(),
            alarming(tier.dropped_chunks),
            alarming(tier.errors + tier.corrupt_chunks),
        ];
        rows.push(row(&tier.name, cells, &columns, width));
        let error = tier.last_error.as_ref().filter(|_| !tier.up);
        rows.extend(error.map(|error| Line::from(format!("  {}", printable(error)).red())));
    }
    headed(heading("Tiers", &columns, width), rows)
}

pub(crate) fn mismatches(stats: &Statistics, width: usize) -> Lines {
    let rows = stats.mismatches.iter().map(|mismatch| {
        let difference = difference(mismatch);
        let model =
            fit(name(&mismatch.model), width.saturating_sub(difference.chars().count() + 2).max(width / 4));
        Line::from(vec![format!("{model}: ").into(), difference.yellow()])
    });
    headed(title("Engines that differ, and so share no chunks", width), rows.collect())
}

/// A reason names two engines and ends with what matters most, so it takes as many lines as it needs.
pub(crate) fn unshared(stats: &Statistics, width: usize) -> Lines {
    let mut rows = Lines::new();
    for Unshared { model, reason } in &stats.unshared {
        rows.push(Line::from(format!("{}:", fit(name(model), width / 4))));
        for word in printable(reason).split(' ') {
            let word = format!(" {word}").yellow();
            match rows.last_mut() {
                Some(row) if row.width() + word.width() <= width => row.push_span(word),
                _ => rows.push(Line::from(vec![" ".into(), word])),
            }
        }
    }
    headed(title("What engines do not share", width), rows)
}

fn name(model: &str) -> &str {
    if model.is_empty() { "(no name)" } else { model }
}

fn headed(heading: Line<'static>, mut rows: Lines) -> Lines {
    if !rows.is_empty() {
        rows.insert(0, heading);
    }
    rows
}

fn first_column(columns: &[(&str, usize)], width: usize) -> usize {
    width.saturating_sub(columns.iter().map(|&(_, width)| width).sum())
}

fn heading(text: &str, columns: &[(&str, usize)], width: usize) -> Line<'static> {
    let mut line = title(text, first_column(columns, width));
    line.extend(columns.iter().map(|(name, width)| format!("{name:>width$}").cyan()));
    line
}

fn row(
    name: &str,
    cells: impl IntoIterator<Item = Span<'static>>,
    columns: &[(&str, usize)],
    width: usize,
) -> Line<'static> {
    let room = first_column(columns, width);
    let name = Span::from(fit(name, room));
    let mut line = Line::from(vec![name.clone(), " ".repeat(room.saturating_sub(name.width())).into()]);
    let aligned = |(cell, (_, width)): (Span, &(&str, usize))| {
        Span::styled(format!("{:>width$}", cell.content), cell.style)
    };
    line.extend(cells.into_iter().zip(columns).map(aligned));
    line
}

/// Cuts the middle, since names and URLs differ at either end.
pub(crate) fn fit(name: &str, width: usize) -> String {
    let name = printable(name);
    let letters: Vec<char> = name.chars().collect();
    let shortened = (0..width.min(letters.len())).rev().map(|kept| {
        let (head, tail) = (&letters[..kept / 3], &letters[letters.len() - (kept - kept / 3)..]);
        head.iter().chain(&['…']).chain(tail).collect()
    });
    [name]
        .into_iter()
        .chain(shortened)
        .find(|text: &String| Span::raw(text).width() <= width)
        .unwrap_or_default()
}
