//! Sends documents through an engine, and has their KV kept.

mod engine;

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use kvsidecar_protocol::codec;
use serde_json::json;
use url::Url;

use self::engine::{Engine, Role};
use crate::config::{file, values};

const DOCUMENT_BYTES: u64 = 16 << 20;
/// An engine answers before its save has ended, so it is asked again until nothing more has been kept for this long.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where vLLM serves, as in http://localhost:8000. Its API key, if it has one, is taken from VLLM_API_KEY
    #[arg(long, value_name = "ENGINE", value_parser = engine::parse_url)]
    url: Url,
    /// The name to keep them under
    #[arg(long, value_name = "NAME")]
    keep: String,
    /// How long to keep them [default: until they are released]
    #[arg(long = "for", value_name = "DURATION", value_parser = values::duration)]
    span: Option<Duration>,
    /// How later requests will have the document: as their first message with this role, or as the start of a plain prompt
    #[arg(long = "as", value_name = "ROLE", value_enum, default_value_t = Role::System)]
    role: Role,
    /// The model to ask [default: the first that the engine lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The tenant that later requests will name
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// The cache_salt that later requests will have
    #[arg(long, value_name = "TEXT")]
    cache_salt: Option<String>,
    /// Text files, each of which is one document
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let seconds = options.span.map(|span| span.as_secs_f64());
    codec::check_keep(&options.keep, seconds)?;
    codec::check_tenant(options.tenant.as_deref().unwrap_or_default())?;
    // All are read first, so that a bad file stops it before anything is sent.
    let documents: Vec<String> = (options.files.iter())
        .map(|path| read(path).with_context(|| format!("cannot read {path:?}")))
        .collect::<Result<_>>()?;
    let transfer = json!({"keep": options.keep, "keep_seconds": seconds, "tenant": options.tenant});
    let fields = json!({"kv_transfer_params": transfer, "cache_salt": options.cache_salt});
    let engine = Engine::connect(&options.url, options.model.clone(), options.role, fields)?;

    let style = ProgressStyle::with_template("preloading {wide_bar} {percent}%, {eta} left")?;
    let progress = ProgressBar::new(documents.iter().map(|text| text.len() as u64).sum()).with_style(style);
    progress.enable_steady_tick(PAUSE);
    let mut failures = 0;
    for (path, text) in options.files.iter().zip(&documents) {
        let outcome = preload(&engine, text);
        failures += usize::from(outcome.is_err());
        // The status tells whether all are kept, even if nobody reads the output.
        let _ = progress.suspend(|| match outcome {
            Ok(tokens) => writeln!(std::io::stdout(), "{path:?}: {tokens} tokens are kept"),
            Err(error) => writeln!(std::io::stderr(), "{path:?}: {error:#}"),
        });
        progress.inc(text.len() as u64);
    }
    progress.finish_and_clear();
    ensure!(failures == 0, "{failures} of {} documents are not kept whole", documents.len());
    Ok(())
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(DOCUMENT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= DOCUMENT_BYTES, "it is past the limit of {DOCUMENT_BYTES} bytes");
    let text = file::text(&bytes)?;
    ensure!(!text.trim().is_empty(), "it is empty");
    ensure!(!text.contains('\0'), "it is not text: save it as plain text in UTF-8");
    Ok(text)
}

/// Returns how many tokens are kept.
fn preload(engine: &Engine, text: &str) -> Result<u64> {
    let mut answer = engine.send(text)?;
    ensure!(answer.keepable_tokens > 0, "it is shorter than one chunk, so there is nothing to keep");
    let (mut most, mut deadline) = (answer.kept_tokens, Instant::now() + PATIENCE);
    while answer.kept_tokens < answer.keepable_tokens {
        ensure!(
            Instant::now() < deadline,
            "only {most} of its {} tokens are kept: see in `kvsidecar kept` whether --keep-size or the tenant's quota \
             is reached, and in the engine's log whether it reaches its sidecar",
            answer.keepable_tokens
        );
        std::thread::sleep(PAUSE);
        answer = engine.send(text)?;
        if answer.kept_tokens > most {
            (most, deadline) = (answer.kept_tokens, Instant::now() + PATIENCE);
        }
    }
    Ok(answer.kept_tokens)
}
