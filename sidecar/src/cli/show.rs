//! Numbers and clients' text as the commands show them.

use std::io::{self, Write};

use kvsidecar_protocol::messages::{Latency, Mismatch};

/// Whatever a terminal would act on, or not show, becomes an escape such as `\u{1b}`.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for letter in text.chars() {
        match letter {
            '"' | '\'' | '\\' => shown.push(letter),
            _ => shown.extend(letter.escape_debug()),
        }
    }
    shown
}

/// Each column is as wide as its widest cell.
pub(super) fn table<const COLUMNS: usize>(
    out: &mut impl Write,
    heading: [&str; COLUMNS],
    mut rows: Vec<[String; COLUMNS]>,
) -> io::Result<()> {
    rows.insert(0, heading.map(str::to_owned));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    for row in &rows {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

/// At most five characters.
pub(super) fn count(number: u64) -> String {
    let (mut scaled, mut units) = (number as f64, "kMGTPE".chars());
    let mut unit = None;
    while number >= 100_000 && scaled >= 999.5 {
        (scaled, unit) = (scaled / 1000.0, units.next());
    }
    let decimals = usize::from(scaled < 99.95);
    unit.map_or_else(|| number.to_string(), |unit| format!("{scaled:.decimals$}{unit}"))
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(super) fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { percent(part as f64 / whole as f64) }
}

/// The bound of the bucket that this share of the requests is within.
pub(super) fn quantile(latency: &Latency, share: f64) -> String {
    let duration = |seconds: f64| match seconds {
        ..0.001 => format!("{}µs", (seconds * 1e6).round()),
        ..1.0 => format!("{}ms", (seconds * 1e6).round() / 1e3),
        _ => format!("{seconds}s"),
    };
    let mut within = 0;
    let reaches = |&&(_, count): &&(f64, u64)| {
        within += count;
        within as f64 >= share * latency.count as f64
    };
    match (latency.buckets.iter().find(reaches), latency.buckets.last()) {
        (Some(&(bound, _)), _) if latency.count > 0 => format!("<{}", duration(bound)),
        (None, Some(&(bound, _))) => format!(">{}", duration(bound)),
        _ => "-".into(),
    }
}

/// What differs, without the model.
pub(super) fn difference(mismatch: &Mismatch) -> String {
    let [earlier, later] = crate::observe::mismatch_values(mismatch);
    let field = &mismatch.field;
    printable(&match (&mismatch.tier, mismatch.both_attached) {
        (Some(tier), _) => format!("{field} is {later} here, and {earlier} in another pod of {tier}"),
        (None, true) => format!("{field} is {earlier} in one, {later} in another"),
        (None, false) => format!("{field} is {later}, and was {earlier} in one that has gone"),
    })
}
