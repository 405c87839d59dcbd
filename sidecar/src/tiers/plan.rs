//! Chooses the kind of tier that a URL names, and has it check the URL.

use anyhow::{Context, Result, bail};

use super::format::Keyring;
use super::tier::Plan;
use super::{disk, maru, mooncake, s3, valkey};
use crate::config::{CommonOptions, Config, TierUrl, key_file};

pub(crate) struct Planned {
    /// What logs and statistics call the tier.
    pub name: String,
    pub plan: Box<dyn Plan>,
    pub options: CommonOptions,
}

impl Planned {
    /// Whether it may write objects that are not the pool's bytes as they are.
    pub(crate) fn stages(&self, keys: &Keyring) -> bool {
        !self.options.is_read_only && (self.options.compresses != Some(false) || !keys.is_empty())
    }
}

pub(crate) fn load_keys(config: &Config) -> Result<Keyring> {
    let keys = config.tier_key_file.as_deref().map(key_file::read).transpose()?;
    Ok(Keyring::new(&keys.unwrap_or_default()))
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
    Ok(Planned { name: url.name(), plan, options: url.common_options() })
}
