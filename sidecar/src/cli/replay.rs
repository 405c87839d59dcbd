use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};

use crate::config::values;
use crate::replay::plot;
use crate::replay::report::{self, Behaviour, HitRates, Report, Size};
use crate::replay::trace::Trace;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// JSONL files, gzipped or not, in Mooncake's or AIPerf's format or as the sidecar records them, or directories of them
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// Pool sizes, each a number of chunks or a size with a unit [default: seven, up to half the trace's chunks]
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = pool_size)]
    sizes: Vec<Size>,
    /// The bytes of one chunk, for a trace that does not say
    #[arg(long, value_name = "SIZE", value_parser = positive_size)]
    chunk_size: Option<u64>,
    /// Ignore each request's `stop` and `session_id`
    #[arg(long)]
    no_hints: bool,
    /// Let every request pass through the pool, as beside a tier, or for SGLang and LMCache on several ranks
    #[arg(long)]
    with_tier: bool,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    /// Also plot the result in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

fn positive_size(text: &str) -> Result<u64> {
    let size = values::size(text.trim())?;
    ensure!(size > 0, "it must be above zero");
    Ok(size)
}

fn pool_size(text: &str) -> Result<Size> {
    let has_unit = text.trim().ends_with(char::is_alphabetic);
    positive_size(text).map(if has_unit { Size::Bytes } else { Size::Chunks })
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let trace = Trace::load(&options.traces)?;
    let progress = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("replaying {wide_bar} {percent}%, {eta} left")?);
    let behaviour = Behaviour { uses_hints: !options.no_hints, may_decline: !options.with_tier };
    let report = report::replay(&trace, &options.sizes, options.chunk_size, behaviour, &progress)?;
    progress.finish_and_clear();
    // Even if nobody reads the table, and the table even if this fails.
    let plotted = options.svg.iter().try_for_each(|path| {
        std::fs::write(path, plot::svg(&report)?).with_context(|| format!("cannot write {path:?}"))
    });
    let mut out = std::io::stdout().lock();
    let printed = if options.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)
    } else {
        print_table(&mut out, &report)
    };
    plotted.and(printed.map_err(Into::into))
}

fn print_table(out: &mut impl Write, report: &Report) -> std::io::Result<()> {
    let Report { requests, total_chunks, distinct_chunks, sizes } = report;
    writeln!(
        out,
        "{requests} requests ask for {total_chunks} chunks, of which {distinct_chunks} are distinct.\n"
    )?;
    let width = if sizes[0].size_bytes.is_some() { 12 } else { 0 };
    writeln!(
        out,
        "{:>10}{:>width$.width$}{:>10}{:>10}{:>14}{:>10}",
        "chunks", "size", "learned", "lru", "learned/lru", "optimal"
    )?;
    for row in sizes {
        let chunks = row.chunks.map_or("unbounded".into(), |chunks| chunks.to_string());
        let size = row.size_bytes.map(|bytes| ByteSize(bytes).to_string()).unwrap_or_default();
        let HitRates { learned, lru, optimal } = row.hit_rate;
        let ratio = if lru > 0.0 { format!("{:.2}", learned / lru) } else { "-".into() };
        writeln!(out, "{chunks:>10}{size:>width$}{learned:>10.4}{lru:>10.4}{ratio:>14}{optimal:>10.4}")?;
    }
    Ok(())
}
