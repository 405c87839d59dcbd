//! Runs the checks that `serve` starts with, all of them and without changing anything, and asks each tier how it
//! is. A sidecar that is running is asked what its engines do not share. It fails if `serve` would, or if `--model`
//! cannot be read.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use kvsidecar_protocol::messages::{Mismatch, Stats, Unshared};

use super::remote::Remote;
use super::settings::Settings;
use super::{show, sizing};
use crate::config::{Config, TierUrl};
use crate::fleet::Slots;
use crate::pool::{CHECKS, Files, Verdict};
use crate::server::Listener;
use crate::tiers::{Keyring, Notebook, Plan};
use crate::{observe, tiers};

const TIER_PATIENCE: Duration = Duration::from_secs(5);
const SIDECAR_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A model's folder, or its config.json: also say how many of its tokens the pool holds
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let config = options.settings.resolve()?;
    let mut report = Report::default();
    if let Some(model) = &options.model {
        report.add("model", Ok(sizing::capacity(model, config.geometry)?));
    }
    report.add("socket", socket(&config));
    if let Ok(running) = Remote::at(&config.socket).call(&Stats {}, SIDECAR_PATIENCE) {
        for Unshared { model, reason } in running.stats.unshared {
            report.add("sharing", Ok(Verdict::Warning(format!("for {model:?}, {reason}"))));
        }
    }
    report.add("http", http(&config));
    if let Some(directory) = &config.reuse.directory {
        let fine = |()| Verdict::Fine(format!("files can be made in {directory:?}"));
        report.add("reuse-dir", observe::check_directory(directory).map(fine));
    }
    match Files::of(&config) {
        Ok(files) => CHECKS.iter().for_each(|(name, check)| report.add(name, check(&config, &files))),
        Err(error) => report.add("pool", Err(error)),
    }

    let keys = tiers::load_keys(&config);
    let usable_keys = keys.as_ref().cloned().unwrap_or_default();
    if config.tier_key_file.is_some() {
        let fine =
            |keys: Keyring| format!("all that goes to a tier is encrypted; keys: {}", keys.each().count());
        report.add("tier-key-file", keys.map(fine).map(Verdict::Fine));
    }

    // A thread for each, in case one is stuck on a disk.
    let workers = config.tiers.len() + 1;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let checks = config.tiers.iter().map(|url| tier(url, config.warm.clone(), usable_keys.clone()));
    for outcome in runtime.block_on(join_all(checks)) {
        report.add("tier", outcome);
    }
    runtime.shutdown_background();

    ensure!(report.failed.is_empty(), "serve would not start: see {}", report.failed.join(", "));
    let _ = writeln!(std::io::stdout(), "serve would start");
    Ok(())
}

#[derive(Default)]
struct Report {
    failed: Vec<&'static str>,
}

impl Report {
    fn add(&mut self, name: &'static str, outcome: Result<Verdict>) {
        let (status, text) = match outcome {
            Ok(Verdict::Fine(text)) => ("ok", text),
            Ok(Verdict::Warning(text)) => ("warn", text),
            Err(error) => {
                self.failed.push(name);
                ("FAIL", format!("{error:#}"))
            }
        };
        // A reader that has left must not change the exit status. A server's words may hold anything.
        let _ = writeln!(std::io::stdout(), "{status:<5} {name:<12} {}", text.replace(char::is_control, " "));
    }
}

fn socket(config: &Config) -> Result<Verdict> {
    let path = Listener::check_path(&config.socket)?;
    Ok(Verdict::Fine(format!("{path:?} is free")))
}

fn http(config: &Config) -> Result<Verdict> {
    let Some(address) = config.http else { return Ok(Verdict::Fine("--http is off".into())) };
    match observe::listen(address) {
        Ok(_) => Ok(Verdict::Fine(format!("{address} is free"))),
        Err(error) if config.http_is_default => Ok(Verdict::Warning(format!(
            "there would be no HTTP until {address} is free: set another --http, or off ({error})"
        ))),
        Err(error) => {
            Err(error).with_context(|| format!("cannot listen on --http {address}: set another, or off"))
        }
    }
}

/// Only a bad URL fails, since `serve` starts without a tier that is down.
async fn tier(url: &TierUrl, group: Option<String>, keys: Keyring) -> Result<Verdict> {
    let tiers::Planned { name, plan, .. } = tiers::plan(url)?;
    let diagnosis = tokio::spawn(async move {
        let (advice, differences) = tokio::join!(plan.diagnose(), differences(&*plan, group, &keys));
        anyhow::Ok([advice?, differences.unwrap_or_default()].concat())
    });
    let advice = match tokio::time::timeout(TIER_PATIENCE, diagnosis).await {
        Ok(ended) => ended.unwrap_or_else(|panic| Err(panic.into())),
        Err(_) => Err(anyhow!("no answer in {TIER_PATIENCE:?}: check its address, and the network to it")),
    };
    Ok(match advice {
        Ok(advice) if advice.is_empty() => Verdict::Fine(format!("{name} can be used")),
        Ok(advice) => Verdict::Warning(format!("{name}: {}", advice.join("; "))),
        Err(error) => Verdict::Warning(format!("{name} cannot be used now, and would be retried: {error:#}")),
    })
}

/// How engines of one model that use the tier differ, by what their sidecars have noted there.
async fn differences(plan: &dyn Plan, group: Option<String>, keys: &Keyring) -> Result<Vec<String>> {
    let Some(group) = group else { return Ok(Vec::new()) };
    let Some(notes) = plan.visit().await? else { return Ok(Vec::new()) };
    let engines = Slots::read(Notebook::new(&*notes, keys), &group).await?.engines(None, tiers::time());
    let mut lines = Vec::new();
    for (index, engine) in engines.iter().enumerate() {
        lines.extend(engine.unshared.iter().map(|reason| format!("for {:?}, {reason}", engine.model)));
        let Some(rival) = engines[..index].iter().find(|other| engine.is_rival_of(other)) else { continue };
        for mismatch in engine.mismatches(rival) {
            let difference = show::difference(&Mismatch { both_attached: true, ..mismatch });
            lines.push(format!("engines of {:?} share no chunks, as {difference}", engine.model));
        }
    }
    Ok(lines)
}
