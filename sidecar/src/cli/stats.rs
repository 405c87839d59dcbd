use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use kvsidecar_protocol::messages::{Statistics, Stats};
use serde_json::{Value, json};

use super::remote::Remote;
use super::show;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    remote: Remote,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let stats = options.remote.call(&Stats {}, Duration::from_secs(2))?.stats;
    let mut out = std::io::stdout().lock();
    if options.json {
        return Ok(writeln!(out, "{}", serde_json::to_value(stats)?)?);
    }
    print(&mut out, &for_people(&stats)?, "")
}

/// With quantiles for buckets, and no reason for a miss that has not happened.
fn for_people(stats: &Statistics) -> Result<Value> {
    let mut brief = stats.clone();
    brief.traffic.iter_mut().for_each(|traffic| traffic.misses.retain(|_, count| *count > 0));
    let mut value = serde_json::to_value(brief)?;
    value["latencies"] = (stats.latencies.iter())
        .map(|latency| {
            let [median, p99] = [0.5, 0.99].map(|share| show::quantile(latency, share));
            json!({"request": latency.request, "count": latency.count, "median": median, "p99": p99})
        })
        .collect();
    Ok(value)
}

/// A line for each field of an object, and for each row of a list. What a row has in turn is indented below it.
pub(crate) fn print(out: &mut impl Write, object: &Value, indent: &str) -> Result<()> {
    let fields = || object.as_object().into_iter().flatten();
    let width = fields().map(|(name, _)| name.len()).fold(16 - indent.len(), usize::max);
    for (name, value) in fields() {
        let label = format!("{indent}{:<width$}", show::printable(name));
        match value {
            Value::Object(_) if indent.is_empty() => {
                writeln!(out, "{}", label.trim_end())?;
                print(out, value, "  ")?;
            }
            Value::Object(_) => print_row(out, &label, value)?,
            Value::Array(rows) => rows.iter().try_for_each(|row| print_row(out, &label, row))?,
            _ => writeln!(out, "{label} {}", scalar(name, value))?,
        }
    }
    Ok(())
}

fn print_row(out: &mut impl Write, label: &str, row: &Value) -> Result<()> {
    let Some(fields) = row.as_object().map(|fields| fields.clone().into_iter()) else {
        return Ok(writeln!(out, "{label} {}", scalar("", row))?);
    };
    let (nested, flat): (Vec<_>, Vec<_>) =
        fields.partition(|(_, value)| value.is_array() || value.is_object());
    let field =
        |(name, value): &(String, Value)| format!("{}={}", show::printable(name), scalar(name, value));
    if !flat.is_empty() {
        writeln!(out, "{label} {}", flat.iter().map(field).collect::<Vec<_>>().join(" "))?;
    }
    print(out, &nested.into_iter().collect(), "  ")
}

/// Text stays quoted and escaped, since it may be a client's.
fn scalar(name: &str, value: &Value) -> String {
    match value {
        Value::Number(bytes) if name.ends_with("_bytes") => ByteSize(bytes.as_u64().unwrap_or(0)).to_string(),
        Value::Number(rate) if name.ends_with("_rate") => {
            format!("{}%", (rate.as_f64().unwrap_or(0.0) * 1e6).round() / 1e4)
        }
        Value::String(text) => format!("{text:?}"),
        _ => value.to_string(),
    }
}
