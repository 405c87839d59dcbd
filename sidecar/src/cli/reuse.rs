use std::time::Duration;

use anyhow::Result;
use kvsidecar_protocol::messages::{Reuse, ReuseAction};

use super::remote::Remote;
use super::stats;

#[derive(clap::Args)]
pub(super) struct Options {
    action: Action,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Count lookups from now on, and write them to --reuse-dir if `serve` has one
    Start,
    /// Keep the counts as they are
    Stop,
    /// Start the counts and the curve afresh; recorded files stay
    Reset,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let action = match options.action {
        Action::Start => ReuseAction::Start,
        Action::Stop => ReuseAction::Stop,
        Action::Reset => ReuseAction::Reset,
    };
    let reuse = options.remote.call(&Reuse { action }, Duration::from_secs(2))?.stats.reuse;
    stats::print(&mut std::io::stdout().lock(), &serde_json::to_value(reuse)?, "")
}
