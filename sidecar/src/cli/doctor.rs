//! Runs the checks that `serve` starts with, all of them and without changing anything, and asks each tier how it
//! is. Beside a running sidecar it checks that one, which is in nobody's way. It fails if `serve` would, or if
//! `--model` cannot be read.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use futures_util::future::join_all;
use kvsidecar_protocol::messages::{Mismatch, TierStatistics, Unshared};

use super::running::{self, Running};
use super::settings::Settings;
use super::{show, sizing};
use crate::config::{Config, TierUrl};
use crate::fleet::Slots;
use crate::pool::{CHECKS, Files, Verdict};
use crate::server::Listener;
use crate::tiers::{Keyring, Notebook, Plan};
use crate::{observe, tiers};

const TIER_PATIENCE: Duration = Duration::from_secs(5);
/// How a disk tier's advice begins if a sidecar has its directory.
const DIRECTORY_IS_TAKEN: &str = "a sidecar is using it now";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A model's folder, or its config.json: also say how many of its tokens the pool holds
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut config = options.settings.resolve()?;
    let found = Running::find(&config);
    if let Ok(Some(running)) = &found {
        running.fill_in(&mut config)?;
    }
    let mut report = Report::default();
    if let Some(model) = &options.model {
        report.add("model", Ok(sizing::capacity(model, config.geometry)?));
    }
    let files = Files::of(&config);
    let running = match found {
        Ok(running) => {
            // One that serves another pool is in the way of these settings.
            let running = running.filter(|running| files.as_ref().is_ok_and(|files| running.serves(files)));
            report.add("socket", socket(&config, running.as_ref()));
            running
        }
        Err(error) => {
            report.add("socket", Err(error));
            None
        }
    };
    for Unshared { model, reason } in running.iter().flat_map(|running| &running.stats.unshared) {
        report.add("sharing", Ok(Verdict::Warning(format!("for {model:?}, {reason}"))));
    }
    report.add("http", http(&config, running.is_some()));
    if let Some(directory) = &config.reuse.directory {
        let fine = |()| Verdict::Fine(format!("files can be made in {directory:?}"));
        report.add("reuse-dir", observe::check_directory(directory).map(fine));
    }
    match files {
        Ok(files) => check_pool(&mut report, &config, &files, running.as_ref()),
        Err(error) => report.add("pool", Err(error)),
    }
    check_tiers(&mut report, &config, running.as_ref())?;

    ensure!(report.failed.is_empty(), "serve would not start: see {}", report.failed.join(", "));
    let conclusion =
        if running.is_some() { "the sidecar is running, and would start again" } else { "serve would start" };
    let _ = writeln!(std::io::stdout(), "{conclusion}");
    Ok(())
}

fn check_pool(report: &mut Report, config: &Config, files: &Files, running: Option<&Running>) {
    for (name, check) in CHECKS {
        let outcome = match running {
            Some(Running { stats, .. }) if name == "pool" => Ok(Verdict::Fine(format!(
                "the running sidecar has {} chunks in {} of its {}, for {} clients",
                stats.chunks,
                ByteSize(stats.used_bytes),
                ByteSize(stats.size_bytes),
                stats.clients
            ))),
            _ => check(config, files),
        };
        report.add(name, outcome);
    }
}

fn check_tiers(report: &mut Report, config: &Config, running: Option<&Running>) -> Result<()> {
    let keys = tiers::load_keys(config);
    let usable_keys = keys.as_ref().cloned().unwrap_or_default();
    if config.tier_key_file.is_some() {
        let fine =
            |keys: Keyring| format!("all that goes to a tier is encrypted; keys: {}", keys.each().count());
        report.add("tier-key-file", keys.map(fine).map(Verdict::Fine));
    }

    // A thread for each, in case one is stuck on a disk.
    let workers = config.tiers.len() + 1;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let in_use = running.map_or(&[][..], |running| &running.stats.tiers);
    let checks = config.tiers.iter().map(|url| {
        let is_in_use = in_use.iter().any(|tier| tier.name == url.name());
        tier(url, config.warm.clone(), usable_keys.clone(), is_in_use)
    });
    for outcome in runtime.block_on(join_all(checks)) {
        report.add("tier", outcome);
    }
    runtime.shutdown_background();
    for TierStatistics { name, up, last_error, .. } in in_use {
        if !up {
            let cause = last_error.as_deref().unwrap_or("it has not answered yet");
            report.add(
                "tier",
                Ok(Verdict::Warning(format!("{name} is down for the running sidecar: {cause}"))),
            );
        } else if config.tiers.iter().all(|url| url.name() != *name) {
            report.add("tier", Ok(Verdict::Fine(format!("{name} is up for the running sidecar"))));
        }
    }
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

fn socket(config: &Config, running: Option<&Running>) -> Result<Verdict> {
    if let Some(Running { stats, .. }) = running {
        return Ok(Verdict::Fine(format!("kvsidecar {} answers on {:?}", stats.version, config.socket)));
    }
    let path = Listener::check_path(&config.socket)?;
    Ok(Verdict::Fine(format!("{path:?} is free")))
}

fn http(config: &Config, is_running: bool) -> Result<Verdict> {
    let Some(address) = config.http else { return Ok(Verdict::Fine("--http is off".into())) };
    match observe::listen(address) {
        Ok(_) => Ok(Verdict::Fine(format!("{address} is free"))),
        Err(_) if is_running && running::answers_http(address) => {
            Ok(Verdict::Fine(format!("a sidecar answers on {address}")))
        }
        Err(error) if config.http_is_default => Ok(Verdict::Warning(format!(
            "there would be no HTTP until {address} is free: set another --http, or off ({error})"
        ))),
        Err(error) => {
            Err(error).with_context(|| format!("cannot listen on --http {address}: set another, or off"))
        }
    }
}

/// Only a bad URL fails, since `serve` starts without a tier that is down.
async fn tier(url: &TierUrl, group: Option<String>, keys: Keyring, is_in_use: bool) -> Result<Verdict> {
    let tiers::Planned { name, plan, .. } = tiers::plan(url)?;
    let diagnosis = tokio::spawn(async move {
        let (advice, differences) = tokio::join!(plan.diagnose(), differences(&*plan, group, &keys));
        let mut advice = advice?;
        advice.retain(|text| !(is_in_use && text.starts_with(DIRECTORY_IS_TAKEN)));
        anyhow::Ok([advice, differences.unwrap_or_default()].concat())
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
