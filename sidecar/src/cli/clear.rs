use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use kvsidecar_protocol::messages::{Clear, Stats};

use super::remote::Remote;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    remote: Remote,
    /// Remove only this model's chunks; `stats` lists the names
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let removed = options.remote.call(&Clear { model: options.model.clone(), wait_ms: None }, TIMEOUT)?.count;
    writeln!(std::io::stdout(), "removed {removed} chunks")?;
    if let Some(model) = options.model.as_ref().filter(|_| removed == 0) {
        let models = options.remote.call(&Stats {}, TIMEOUT)?.stats.models;
        let names: Vec<_> = models.iter().map(|model| &model.name).collect();
        eprintln!("the pool has nothing of {model:?}; it has chunks of {names:?}");
    }
    Ok(())
}
