use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use kvsidecar_protocol::messages::{
    Erase, Fate, Selection, Statistics, Stats, TierStatistics, Unkeep, Unkept,
};

use super::release;
use super::remote::Remote;

const TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
const SUGGESTED_NAMES: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    remote: Remote,
    /// Erase only this model's chunks; `stats` lists the names
    #[arg(long, value_name = "NAME", conflicts_with = "tenant")]
    model: Option<String>,
    /// Erase only this tenant's chunks, of every model
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Erase only the chunks that are kept under this name, and end it. That always reaches every sidecar
    #[arg(long, value_name = "NAME", conflicts_with_all = ["model", "local"])]
    kept: Option<String>,
    /// Also erase them in the shared tiers, and in every sidecar that uses those
    #[arg(long)]
    everywhere: bool,
    /// Erase them only for this sidecar, although other sidecars and new pods will serve them from a shared tier
    #[arg(long, conflicts_with = "everywhere")]
    local: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let before = options.stats()?;
    if let Some(name) = options.kept.clone() {
        let request = Unkeep { client: None, name, tenant: options.tenant.clone(), erase: true };
        let Unkept { count, fates, .. } = release::unkeep(&options.remote, &request)?;
        let _ = writeln!(std::io::stdout(), "removed {count} chunks");
        options.finish(&before, fates)?;
        return release::wait_until_told(&options.remote);
    }
    options.check_reach(&before)?;
    let selection = match (options.model.as_deref(), options.tenant.clone()) {
        (Some(model), _) => Selection::Model(stored_name(model, &before)?),
        (None, Some(tenant)) => Selection::Tenant(tenant),
        (None, None) => Selection::All,
    };
    let request = Erase { selection: selection.clone(), everywhere: options.everywhere };
    let erased = options.remote.call(&request, TIMEOUT)?;
    // The status tells whether the erasure is complete, even if nobody reads the output.
    let _ = writeln!(std::io::stdout(), "removed {} chunks", erased.count);
    if erased.count == 0 {
        suggest_names(&selection, &before);
    }

    let after = options.finish(&before, erased.fates)?;
    if let Selection::Model(model) = &selection {
        let was_in_a_tier = after.tiers.iter().any(|tier| tier.cleared_models.contains(model));
        let exists = erased.count > 0 || is_known(model, &before) || was_in_a_tier;
        ensure!(exists, "no model is called {model:?} here: `stats` lists the names");
    }
    Ok(())
}

impl Options {
    fn stats(&self) -> Result<Statistics> {
        Ok(self.remote.call(&Stats {}, TIMEOUT)?.stats)
    }

    /// Waits for the tiers, says what has become of the objects in each, and returns the statistics then.
    fn finish(&self, before: &Statistics, fates: Vec<Fate>) -> Result<Statistics> {
        let after = self.wait_for_tiers(before.epoch, &fates)?;
        if after.erasing_bytes > 0 {
            let bytes = ByteSize(after.erasing_bytes);
            say(&format!(
                "pool: {bytes} are being overwritten, which has ended when `stats` shows no erasing_bytes"
            ));
        }
        if self.everywhere && fates.is_empty() {
            say("this sidecar has no tier, so no other sidecar was told");
        }
        let mut is_complete = true;
        for ((fate, before), after) in fates.into_iter().zip(&before.tiers).zip(&after.tiers) {
            let failure = failure(before, after).filter(|_| is_changed(fate));
            is_complete &= failure.is_none() && (is_changed(fate) || self.local);
            say(&format!("{}: {}", after.name, failure.as_deref().unwrap_or(describe(fate))));
        }
        ensure!(is_complete, "the erasure has not reached every tier");
        Ok(after)
    }

    fn check_reach(&self, stats: &Statistics) -> Result<()> {
        let shared: Vec<&str> =
            stats.tiers.iter().filter(|tier| tier.shared).map(|tier| tier.name.as_str()).collect();
        ensure!(
            shared.is_empty() || self.everywhere || self.local,
            "nothing was erased, since other sidecars may share {shared:?}: add --everywhere to erase for all of \
             them, or --local to leave the objects there, where other sidecars and new pods will serve them"
        );
        Ok(())
    }

    /// A tier that is down is not waited for, nor is one that this erasure leaves alone.
    fn wait_for_tiers(&self, epoch: u64, fates: &[Fate]) -> Result<Statistics> {
        loop {
            let stats = self.stats()?;
            ensure!(
                stats.epoch == epoch,
                "the sidecar has restarted before its tiers had finished: clear again"
            );
            let mut changed = stats.tiers.iter().zip(fates).filter(|(_, fate)| is_changed(**fate));
            if changed.all(|(tier, _)| tier.pending_erasures == 0 || is_down(tier)) {
                return Ok(stats);
            }
            std::thread::sleep(POLL);
        }
    }
}

/// Chunks are filed under a model's path or hub name, but users may give the name that its engine serves it by.
fn stored_name(name: &str, stats: &Statistics) -> Result<String> {
    let is_stored = stats.models.iter().any(|model| model.name == name);
    if is_stored || stats.traffic.iter().any(|traffic| traffic.model == name) {
        return Ok(name.to_owned());
    }
    let served = stats.traffic.iter().filter(|traffic| traffic.served_name.as_deref() == Some(name));
    let models: Vec<&str> = served.map(|traffic| traffic.model.as_str()).collect();
    ensure!(models.len() <= 1, "several models are served as {name:?}, so name one of {models:?}");
    Ok(models.first().copied().unwrap_or(name).to_owned())
}

fn is_known(model: &String, stats: &Statistics) -> bool {
    let has_traffic = stats.traffic.iter().any(|traffic| traffic.model == *model);
    has_traffic || stats.stopped_models.contains(model)
}

fn is_changed(fate: Fate) -> bool {
    matches!(fate, Fate::Deleted | Fate::Hidden)
}

fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// One that is still starting has had no error.
fn is_down(tier: &TierStatistics) -> bool {
    !tier.up && tier.last_error.is_some()
}

fn suggest_names(selection: &Selection, stats: &Statistics) {
    let tenants = stats.tenants.iter().filter(|tenant| tenant.chunks > 0);
    let (name, names): (_, Vec<_>) = match selection {
        Selection::All => return,
        Selection::Model(model) => (model, stats.models.iter().map(|model| &model.name).collect()),
        Selection::Tenant(tenant) => (tenant, tenants.map(|tenant| &tenant.name).collect()),
    };
    let (shown, others) = names.split_at(names.len().min(SUGGESTED_NAMES));
    let more = if others.is_empty() { "" } else { " and others" };
    say(&format!("the pool has nothing of {name:?}; it has chunks of {shown:?}{more}"));
}

fn failure(before: &TierStatistics, after: &TierStatistics) -> Option<String> {
    let reason = after.last_error.as_deref().unwrap_or_default();
    if after.failed_erasures > before.failed_erasures {
        return Some(format!("objects may remain, since it has failed with {reason:?}"));
    }
    let text = format!("the objects remain, since it is down with {reason:?}: clear again once it is up");
    (after.pending_erasures > 0).then_some(text)
}

fn describe(fate: Fate) -> &'static str {
    match fate {
        Fate::Deleted => "the objects are deleted",
        Fate::Hidden => {
            "no sidecar serves the objects, but they remain until it evicts them, as it cannot list them"
        }
        Fate::Kept => "the objects remain, and other sidecars serve them: use --everywhere to erase them",
        Fate::OutOfReach => {
            "the objects remain, and other sidecars serve them: it is read-only here or cannot carry an erasure, so \
             clear from a sidecar that writes to it, or empty it with its own tools"
        }
    }
}
