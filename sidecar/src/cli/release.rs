use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use kvsidecar_protocol::messages::{ListKept, Stats, Unkeep, Unkept};

use super::remote::Remote;

const TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);
const SUGGESTED_NAMES: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    remote: Remote,
    /// A name that `kept` lists
    name: String,
    /// End it only for this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
}

pub(crate) fn run(Options { remote, name, tenant }: &Options) -> Result<()> {
    unkeep(remote, &Unkeep { client: None, name: name.clone(), tenant: tenant.clone(), erase: false })?;
    let _ = writeln!(std::io::stdout(), "released {name:?}; its chunks can be evicted again");
    wait_until_told(remote)
}

/// It fails if nothing has the name.
pub(super) fn unkeep(remote: &Remote, request: &Unkeep) -> Result<Unkept> {
    let unkept = remote.call(request, TIMEOUT)?;
    if !unkept.was_known {
        let kept = remote.call(&ListKept {}, TIMEOUT)?.names;
        let names: Vec<&String> = kept.iter().map(|kept| &kept.name).take(SUGGESTED_NAMES).collect();
        let whose = request.tenant.as_ref().map(|tenant| format!(" for {tenant:?}")).unwrap_or_default();
        bail!(
            "nothing is kept as {:?}{whose}; `kept` lists the names, which begin with {names:?}",
            request.name
        );
    }
    Ok(unkept)
}

/// Other sidecars hear of it through the tiers.
pub(super) fn wait_until_told(remote: &Remote) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let tiers = remote.call(&Stats {}, TIMEOUT)?.stats.tiers;
        let Some(tier) = tiers.iter().find(|tier| tier.unsent_keeps) else { return Ok(()) };
        ensure!(
            Instant::now() < deadline,
            "{} has not been told, so other pods still keep it. This sidecar goes on trying; its last error was {:?}",
            tier.name,
            tier.last_error.as_deref().unwrap_or_default()
        );
        std::thread::sleep(POLL);
    }
}
