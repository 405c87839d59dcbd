use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use kvsidecar_protocol::messages::{KeptName, ListKept, Stats};

use super::remote::Remote;
use super::show::{self, printable};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    remote: Remote,
    /// Print one JSON list
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let names = options.remote.call(&ListKept {}, TIMEOUT)?.names;
    let mut out = std::io::stdout().lock();
    if options.json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&names)?)?);
    }
    if !names.is_empty() {
        let heading = ["NAME", "MODEL", "TENANT", "CHUNKS HELD", "SIZE", "ENDS"];
        show::table(&mut out, heading, names.iter().map(row).collect())?;
    }
    let stats = options.remote.call(&Stats {}, TIMEOUT)?.stats;
    let (kept, limit) = (ByteSize(stats.kept_bytes), ByteSize(stats.kept_limit_bytes));
    Ok(writeln!(out, "{kept} are kept, of at most {limit}")?)
}

fn row(kept: &KeptName) -> [String; 6] {
    let text = |text: &str| if text.is_empty() { "-".into() } else { printable(text) };
    let left = |seconds: f64| humantime::format_duration(Duration::from_secs(seconds.ceil() as u64));
    [
        text(&kept.name),
        text(&kept.model),
        text(&kept.tenant),
        if kept.is_wanted {
            format!("{} of {}", kept.held_chunks, kept.chunks)
        } else {
            "in other pods".into()
        },
        ByteSize(kept.held_bytes).to_string(),
        kept.seconds_left.map_or("when released".into(), |seconds| format!("in {}", left(seconds))),
    ]
}
