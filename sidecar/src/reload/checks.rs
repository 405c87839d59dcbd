//! All that can be known of new settings while the old ones serve. No check changes anything.

use anyhow::{Context, Result, ensure};

use crate::config::Config;
use crate::pool::{CHECKS, Files};
use crate::{observe, tiers};

pub(super) fn check(running: &Config, wanted: &Config) -> Result<()> {
    let is_same_pool = (&running.pool, running.pool_offset) == (&wanted.pool, wanted.pool_offset);
    ensure!(
        is_same_pool && running.socket == wanted.socket,
        "socket, pool and pool-offset change only with a restart, since the engines are using them"
    );
    for url in &wanted.tiers {
        tiers::plan(url)?;
    }
    tiers::load_keys(wanted)?;
    if let Some(directory) = &wanted.reuse.directory {
        observe::check_directory(directory)?;
    }
    let has_new_port =
        |address: &std::net::SocketAddr| Some(address.port()) != running.http.map(|it| it.port());
    if let Some(address) = wanted.http.filter(has_new_port).filter(|_| !wanted.http_is_default) {
        observe::listen(address).with_context(|| format!("cannot listen on --http {address}"))?;
    }
    let memory =
        |config: &Config| (config.geometry, config.lock, config.numa.clone(), config.reuse.filter_bytes());
    if memory(running) != memory(wanted) {
        let files = Files::of(wanted)?;
        for (_, check) in CHECKS.iter().filter(|(name, _)| *name != "pool") {
            check(wanted, &files)?;
        }
    }
    Ok(())
}
