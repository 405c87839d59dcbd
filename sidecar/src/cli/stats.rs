use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use kvsidecar_protocol::messages::Stats;
use serde_json::Value;

use super::remote::Remote;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    remote: Remote,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let stats = serde_json::to_value(options.remote.call(&Stats {}, Duration::from_secs(2))?.stats)?;
    let mut out = std::io::stdout().lock();
    if options.json {
        return Ok(writeln!(out, "{stats}")?);
    }
    for (name, value) in stats.as_object().into_iter().flatten() {
        match value {
            Value::Array(rows) => {
                rows.iter().try_for_each(|row| writeln!(out, "{name:<16} {}", fields(row)))?
            }
            _ => writeln!(out, "{name:<16} {}", show(name, value))?,
        }
    }
    Ok(())
}

fn fields(row: &Value) -> String {
    let fields =
        row.as_object().into_iter().flatten().map(|(name, value)| format!("{name}={}", show(name, value)));
    fields.collect::<Vec<_>>().join(" ")
}

/// Text stays quoted and escaped, since it may be a client's.
fn show(name: &str, value: &Value) -> String {
    match value {
        Value::Number(bytes) if name.ends_with("_bytes") => ByteSize(bytes.as_u64().unwrap_or(0)).to_string(),
        Value::String(text) => format!("{text:?}"),
        _ => value.to_string(),
    }
}
