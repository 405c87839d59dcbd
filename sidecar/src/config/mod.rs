//! The settings of `serve`. Each comes from its flag, else its environment variable, else the TOML file.

pub(crate) mod file;
pub(crate) mod key_file;
mod settings;
#[cfg(test)]
mod tests;
mod tier_url;
pub(crate) mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kvsidecar_protocol::control::Geometry;
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

pub(crate) use self::settings::{LISTS, SETTINGS};
use self::settings::{QUOTA, TIER};
pub(crate) use self::tier_url::{CommonOptions, TierOptions, TierUrl};
pub(crate) use self::values::{Eviction, LogFormat, Numa, PoolName};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub socket: PathBuf,
    pub pool: PoolName,
    pub geometry: Geometry,
    pub pool_offset: u64,
    pub lock: bool,
    pub numa: Option<Numa>,
    pub eviction: Eviction,
    /// In bytes, by tenant.
    pub quotas: BTreeMap<String, u64>,
    pub keep_bytes: u64,
    pub max_age: Option<Duration>,
    pub tiers: Vec<TierUrl>,
    pub tier_key_file: Option<PathBuf>,
    pub tier_deadline: Duration,
    pub drain: Duration,
    /// The group of sidecars whose lists this one reads and joins.
    pub warm: Option<String>,
    pub http: Option<SocketAddr>,
    /// Nobody chose the address, so its being taken is no reason not to serve.
    pub http_is_default: bool,
    pub curve: bool,
    pub reuse: ReuseConfig,
    pub pin_ttl: Duration,
    pub log_level: LevelFilter,
    pub log_format: LogFormat,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ReuseConfig {
    pub running: bool,
    pub chunks: u64,
    pub error_rate: f64,
    pub directory: Option<PathBuf>,
    pub directory_bytes: u64,
}

impl ReuseConfig {
    /// The memory that the two Bloom filters take once they are in use.
    pub(crate) fn filter_bytes(&self) -> u64 {
        2 * filter_bits(self.chunks, self.error_rate) as u64 / 8
    }
}

/// The size of each of the two filters. Either can err, so each has half of the error rate.
pub(crate) fn filter_bits(chunks: u64, error_rate: f64) -> usize {
    fastbloom::optimal_size(chunks as usize, error_rate / 2.0).next_multiple_of(64)
}

/// Settings that were given, by name: the text, and where it was written.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Given(BTreeMap<String, (String, String)>);

impl Given {
    pub(crate) fn from_file(path: &std::path::Path) -> Result<Self> {
        let bytes = file::read(path).with_context(|| format!("cannot read the config file {path:?}"))?;
        Self::from_toml(&bytes, &format!("{path:?}"))
    }

    pub(crate) fn from_toml(bytes: &[u8], origin: &str) -> Result<Self> {
        let names: Vec<_> = SETTINGS.iter().map(|setting| setting.name).collect();
        let mut given = Self::default();
        for (name, entry) in
            file::parse(bytes, &names).with_context(|| format!("bad config file {origin}"))?
        {
            given.set(name, entry.value, format!("{name} on line {} of {origin}", entry.line));
        }
        Ok(given)
    }

    pub(crate) fn set(&mut self, name: &str, value: String, source: String) {
        self.0.insert(name.to_owned(), (value, source));
    }

    fn get<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        match self.0.get(name) {
            // A tier's URL may hold a secret.
            Some((text, source)) if name == TIER => {
                parse(text.trim()).with_context(|| format!("bad {source}"))
            }
            Some((text, source)) => parse(text.trim()).with_context(|| format!("{source} is {text:?}")),
            None => {
                parse(SETTINGS.iter().find(|setting| setting.name == name).expect("a known setting").default)
            }
        }
    }

    pub(crate) fn socket(&self) -> Result<PathBuf> {
        self.get("socket", values::socket)
    }

    pub(crate) fn resolve(&self) -> Result<Config> {
        let (size, page) = (self.get("size", values::size)?, self.get("page-size", values::page_size)?);
        let geometry = Geometry::new(page, size / page).with_context(|| {
            let most = Geometry::MAX_PAGES;
            format!("a size of {size} bytes must make from 1 to {most} pages of {page} bytes: change size or page-size")
        })?;
        Ok(Config {
            socket: self.socket()?,
            pool: self.get("pool", values::pool)?,
            geometry,
            pool_offset: self.get("pool-offset", values::size)?,
            lock: self.get("lock", values::switch)?,
            numa: self.get("numa", values::numa)?,
            eviction: self.get("eviction", values::eviction)?,
            quotas: self.get(QUOTA, |text| values::quotas(text, page))?,
            keep_bytes: self.get("keep-size", |text| values::part_of(text, size))?,
            max_age: self.get("max-age", values::max_age)?,
            tiers: self.get(TIER, TierUrl::parse_list)?,
            tier_key_file: self.get("tier-key-file", |text| Ok((!text.is_empty()).then(|| text.into())))?,
            tier_deadline: self.get("tier-deadline", values::duration)?,
            drain: self.get("drain", values::duration)?,
            warm: self.get("warm", values::group)?,
            http: self.get("http", values::address)?,
            http_is_default: !self.0.contains_key("http"),
            curve: self.get("curve", values::switch)?,
            reuse: ReuseConfig {
                running: self.get("reuse", values::switch)?,
                chunks: self.get("reuse-chunks", values::filter_chunks)?,
                error_rate: self.get("reuse-error", values::error_rate)?,
                directory: self.get("reuse-dir", values::directory)?,
                directory_bytes: self.get("reuse-dir-size", values::directory_size)?,
            },
            pin_ttl: self.get("pin-ttl", values::duration)?,
            log_level: self.get("log-level", values::log_level)?,
            log_format: self.get("log-format", values::log_format)?,
        })
    }
}
