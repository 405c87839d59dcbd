use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use kvsidecar_protocol::messages::{Explain, Explanation};

use super::remote::Remote;
use super::show::{self, printable};

const TIMEOUT: Duration = Duration::from_secs(2);
/// An engine sends its accounts a few times a second.
const PATIENCE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(100);
/// What vLLM puts before the id in its replies.
const REPLY_PREFIXES: [&str; 2] = ["chatcmpl-", "cmpl-"];

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    remote: Remote,
    /// A request's X-Request-Id, or the id in its reply. Without it, the latest requests are listed
    #[arg(value_name = "REQUEST_ID")]
    id: Option<String>,
    /// The most requests to show
    #[arg(long, value_name = "COUNT", default_value_t = 20)]
    last: u32,
    /// Print one JSON list
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let requests = match &options.id {
        Some(id) => options.find(id.trim())?,
        None => options.ask(None)?,
    };
    let mut out = std::io::stdout().lock();
    if options.json {
        writeln!(out, "{}", serde_json::to_string(&requests)?)?;
    } else if options.id.is_some() {
        requests.iter().try_for_each(|request| describe(&mut out, request))?;
    } else if requests.is_empty() {
        writeln!(out, "no engine has had a request since the sidecar started or reloaded")?;
    } else {
        let heading = ["REQUEST", "PROMPT", "ENGINE", "POOL", "TIERS", "COMPUTED", "WHY", "TIME"];
        show::table(&mut out, heading, requests.iter().map(row).collect())?;
    }
    Ok(())
}

impl Options {
    fn ask(&self, id: Option<&str>) -> Result<Vec<Explanation>> {
        Ok(self.remote.call(&Explain { id: id.map(str::to_owned), count: self.last }, TIMEOUT)?.requests)
    }

    fn find(&self, id: &str) -> Result<Vec<Explanation>> {
        let given = REPLY_PREFIXES.iter().find_map(|prefix| id.strip_prefix(prefix));
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            for id in std::iter::once(id).chain(given) {
                let requests = self.ask(Some(id))?;
                if !requests.is_empty() {
                    return Ok(requests);
                }
            }
            std::thread::sleep(POLL);
        }
        bail!(
            "no recent request has the id {id:?}: it has no first token yet, went to another pod, or is older than \
             the sidecar's last start or reload"
        )
    }
}

fn row(request: &Explanation) -> [String; 8] {
    let seconds = request.seconds;
    let total: f64 =
        [seconds.queue, seconds.lookup, seconds.load, seconds.compute].into_iter().flatten().sum();
    [
        printable(&request.id),
        request.prompt_tokens.to_string(),
        request.engine_tokens.map_or("?".into(), |tokens| tokens.to_string()),
        request.pool_tokens.to_string(),
        request.tier_tokens.iter().map(|(_, tokens)| tokens).sum::<u64>().to_string(),
        request.computed_tokens.to_string(),
        printable(request.reason.as_deref().unwrap_or("-")),
        milliseconds(total),
    ]
}

fn describe(out: &mut impl Write, request: &Explanation) -> std::io::Result<()> {
    let Explanation { id, model, tenant, age_seconds, seconds, .. } = request;
    let whose = if tenant.is_empty() { String::new() } else { format!(" for the tenant {tenant:?}") };
    writeln!(out, "{id:?} asked {model:?}{whose}, {age_seconds:.0} s ago")?;
    let mut line = |tokens: u64, text: &str| writeln!(out, "{tokens:>10}  {text}");
    match request.engine_tokens {
        Some(tokens) => {
            line(request.prompt_tokens, "tokens were in its prompt")?;
            line(tokens, "came from the engine's own cache")?;
        }
        None => line(
            request.prompt_tokens,
            "tokens were looked up, and its engine does not say what it did then",
        )?,
    }
    line(request.pool_tokens, "came from the pool")?;
    for (tier, tokens) in &request.tier_tokens {
        line(*tokens, &format!("came from {}", printable(tier)))?;
    }
    let why =
        request.reason.as_deref().map(|reason| format!(": {} ({})", meaning(reason), printable(reason)));
    line(request.computed_tokens, &format!("were computed{}", why.unwrap_or_default()))?;
    for (phase, text) in [
        (seconds.queue, "waiting in the engine"),
        (seconds.lookup, "looking up, with any fetching from tiers"),
        (seconds.load, "loading from the pool"),
        (seconds.compute, "computing"),
    ] {
        phase.map(|seconds| writeln!(out, "{:>10}  {text}", milliseconds(seconds))).transpose()?;
    }
    Ok(())
}

fn milliseconds(seconds: f64) -> String {
    format!("{:.1} ms", seconds * 1e3)
}

fn meaning(reason: &str) -> &'static str {
    match reason {
        "never_seen" => "no cache had them",
        "evicted" => "the pool had evicted them",
        "tier_down" => "a tier that may have them was down",
        "declined" => "computing was quicker than a tier",
        "expired" => "they were past the age limit",
        "cleared" => "they had been erased",
        "tier_corrupt" => "a tier's copy was damaged",
        "no_room" => "the pool had no room for them",
        "tier_slow" => "a tier did not deliver in time",
        "rank_missing" => "not every rank had stored its part",
        "state_missing" => "a window or a state that they need was not stored",
        "stopped" => "failed audits have stopped this model's hits",
        "partial_chunk" => "they come after the prompt's last whole chunk",
        "audited" => "the hit was checked by computing it again",
        "load_failed" => "the load from the pool failed",
        "not_cacheable" => "the request has an input that cannot be identified",
        "not_loadable" => "the request or the engine's role allows no load",
        "other_connector" => "the request was left to another connector",
        "no_answer" => "the sidecar did not answer the lookup",
        _ => "the engine gives this reason",
    }
}
