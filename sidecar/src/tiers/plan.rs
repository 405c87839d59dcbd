//! Chooses the kind of tier that a URL names, and has it check the URL.

use anyhow::{Context, Result, bail};

use super::tier::Plan;
use super::{disk, maru, mooncake, s3, valkey};
use crate::config::TierUrl;

pub(crate) struct Planned {
    /// What logs and statistics call the tier.
    pub name: String,
    pub plan: Box<dyn Plan>,
    pub is_read_only: bool,
}

pub(crate) fn plan(url: &TierUrl) -> Result<Planned> {
    let plan = match url.scheme() {
        "file" => disk::plan(url),
        "valkey" | "valkeys" | "redis" | "rediss" => valkey::plan(url),
        "s3" => s3::plan(url),
        "mooncake" => mooncake::plan(url),
        "maru" => maru::plan(url),
        _ => bail!(
            "bad tier {url}: the schemes are file, valkey, valkeys, redis, rediss, s3, mooncake and maru"
        ),
    };
    let plan = plan.with_context(|| format!("bad tier {url}"))?;
    Ok(Planned { name: url.name(), plan, is_read_only: url.is_read_only() })
}
