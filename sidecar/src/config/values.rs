//! Settings' values, read as people write them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use kvsidecar_protocol::codec::check_tenant;
use kvsidecar_protocol::control::Geometry;
use tracing::level_filters::LevelFilter;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PoolName {
    Shm(String),
    Path(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Numa {
    Node(u16),
    /// An index or a PCI address.
    Gpu(String),
    /// A network interface or an RDMA device.
    Nic(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Eviction {
    Learned,
    Lru,
}

pub(crate) fn switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => bail!("it is on or off"),
    }
}

/// A switch, or a name that means on.
pub(crate) fn group(text: &str) -> Result<Option<String>> {
    if let Ok(is_on) = switch(text) {
        return Ok(is_on.then(|| "default".into()));
    }
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(
        is_plain && (1..=64).contains(&text.len()),
        "it is on, off, or up to 64 letters, digits, - and _"
    );
    Ok(Some(text.into()))
}

pub(crate) fn numa(text: &str) -> Result<Option<Numa>> {
    let (kind, name) = text.split_once(':').unwrap_or((text, ""));
    let (kind, name) = (kind.trim().to_lowercase(), name.trim().to_owned());
    let is_name = !matches!(name.as_str(), "" | "." | "..") && !name.contains('/');
    Ok(Some(match kind.as_str() {
        "off" | "false" if name.is_empty() => return Ok(None),
        "gpu" if is_name => Numa::Gpu(name),
        "nic" if is_name => Numa::Nic(name),
        _ => Numa::Node(text.parse().ok().context("it is a node's number, gpu:N, nic:NAME or off")?),
    }))
}

pub(crate) fn eviction(text: &str) -> Result<Eviction> {
    match text.to_lowercase().as_str() {
        "learned" => Ok(Eviction::Learned),
        "lru" => Ok(Eviction::Lru),
        _ => bail!("a policy is learned or lru"),
    }
}

pub(crate) fn socket(text: &str) -> Result<PathBuf> {
    Ok(kvsidecar_protocol::socket_path(text).map_err(|error| anyhow!(error))?.into())
}

pub(crate) fn pool(text: &str) -> Result<PoolName> {
    let Some((_, name)) = text.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("shm"))
    else {
        ensure!(!text.is_empty() && !text.contains("://"), "a pool is shm:NAME or a file's path");
        return Ok(PoolName::Path(text.into()));
    };
    let name = name.trim().trim_start_matches('/');
    ensure!(!matches!(name, "" | "." | "..") && !name.contains('/'), "shm: takes a name without slashes");
    Ok(PoolName::Shm(name.into()))
}

/// As in Kubernetes, `G` is 10^9 and `Gi` is 2^30.
pub(crate) fn size(text: &str) -> Result<u64> {
    if let Ok(bytes) = text.replace('_', "").parse::<u64>() {
        return Ok(bytes);
    }
    if let Some(bytes) = text.parse::<f64>().ok().filter(|bytes| *bytes >= 0.0 && bytes.fract() == 0.0) {
        return Ok(bytes as u64);
    }
    match text.split_whitespace().collect::<Vec<_>>().join(" ").parse::<ByteSize>() {
        Ok(size) => Ok(size.0),
        Err(_) => bail!("a size is a number of bytes, or a number and a unit such as 4GiB, 1.5Gi or 500M"),
    }
}

/// A size, or a share of the pool such as `50%`.
pub(crate) fn part_of(text: &str, pool_bytes: u64) -> Result<u64> {
    if let Some(percent) = text.strip_suffix('%') {
        let percent = percent.trim().parse().ok().filter(|percent: &f64| (0.0..=100.0).contains(percent));
        return Ok((pool_bytes as f64 * percent.context("a share is from 0% to 100%")? / 100.0) as u64);
    }
    let bytes = size(text).ok().context("it is a size such as 20GiB, or a share of the pool such as 50%")?;
    ensure!(bytes == 0 || bytes >= 4096, "{bytes} bytes hold no chunk: give a unit, a % sign, or 0");
    ensure!(bytes <= pool_bytes, "it is more than the pool's {}", ByteSize(pool_bytes));
    Ok(bytes)
}

/// In bytes a second.
pub(crate) fn rate(text: &str) -> Result<u64> {
    const FORM: &str = "a rate is a size and a time, such as 200MB/s or 10TB/day";
    let (amount, time) = text.split_once('/').context(FORM)?;
    let seconds = match time.trim().to_lowercase().as_str() {
        "s" | "sec" | "second" => 1,
        "min" | "minute" => 60,
        "h" | "hour" => 3600,
        "d" | "day" => 86_400,
        _ => bail!(FORM),
    };
    let amount = amount.trim();
    // Links are rated in Mb/s, which is an eighth of MB/s.
    let may_be_bits = amount.ends_with('b') && amount.contains(char::is_uppercase) || amount.ends_with("bit");
    ensure!(!may_be_bits, "it counts bytes and not bits, so write a capital B, as in 200MB/s");
    let rate = size(amount).ok().context(FORM)? / seconds;
    ensure!(rate >= 1000, "it is at least 1kB/s: for no writes at all, give ?mode=read");
    Ok(rate)
}

pub(crate) fn page_size(text: &str) -> Result<u64> {
    let bytes = size(text)?;
    ensure!(
        Geometry::new(bytes, 1).is_some(),
        "{bytes} bytes is not a power of two from 4KiB to 1GiB (K is 1000 and Ki is 1024)"
    );
    Ok(bytes)
}

pub(crate) fn filter_chunks(text: &str) -> Result<u64> {
    let count = size(text).ok().filter(|count| (100..=1_000_000_000).contains(count));
    count.context("it is a count from 100 to 1G, such as 4000000 or 4M")
}

pub(crate) fn error_rate(text: &str) -> Result<f64> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent.trim(), 100.0));
    let rate = number.parse().ok().map(|number: f64| number / whole);
    rate.filter(|rate| (1e-6..=0.5).contains(rate))
        .context("a rate is from 0.000001 to 0.5, such as 0.01 or 1%")
}

pub(crate) fn directory(text: &str) -> Result<Option<PathBuf>> {
    ensure!(!text.contains("://"), "it is a directory's path, not a URL");
    Ok((!matches!(text.to_lowercase().as_str(), "" | "off" | "false")).then(|| text.into()))
}

pub(crate) fn directory_size(text: &str) -> Result<u64> {
    let bytes = size(text)?;
    ensure!(bytes >= 64 << 10, "{bytes} bytes are less than the least, 64KiB");
    Ok(bytes)
}

/// A bare number counts seconds.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    let duration = duration.context("a duration is a number and a unit, such as 30s or 5min")?;
    ensure!(duration <= Duration::from_secs(365 * 86_400), "a duration is at most a year");
    Ok(duration)
}

/// `None` is off.
pub(crate) fn max_age(text: &str) -> Result<Option<Duration>> {
    if matches!(text.to_lowercase().as_str(), "off" | "false") {
        return Ok(None);
    }
    let age = duration(text)?;
    ensure!(age >= Duration::from_secs(1), "an age limit is at least 1s, or off");
    Ok(Some(age))
}

/// Items of `NAME=SIZE`, between commas or on lines of their own.
pub(crate) fn quotas(text: &str, page_bytes: u64) -> Result<BTreeMap<String, u64>> {
    let mut quotas = BTreeMap::new();
    for item in text.split(['\n', ',']).map(str::trim).filter(|item| !item.is_empty()) {
        let (name, bytes) = item.rsplit_once('=').with_context(|| format!("{item:?} is not NAME=SIZE"))?;
        let name = name.trim();
        ensure!(!name.is_empty(), "{item:?} names no tenant");
        ensure!(!name.contains('='), "{item:?} has several = signs: put a comma between two quotas");
        check_tenant(name)?;
        let bytes = size(bytes.trim())?;
        ensure!(
            bytes == 0 || bytes >= page_bytes,
            "{item:?} is less than one page of {page_bytes} bytes: give a unit, or 0"
        );
        ensure!(quotas.insert(name.to_owned(), bytes).is_none(), "{name:?} has two quotas");
    }
    Ok(quotas)
}

/// `None` is off. A bare `:PORT` listens on every interface.
pub(crate) fn address(text: &str) -> Result<Option<SocketAddr>> {
    let text = text.to_lowercase();
    if matches!(text.as_str(), "off" | "false") {
        return Ok(None);
    }
    let text = match text.split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text,
    };
    Ok(Some(text.parse().ok().context("an address is IP:PORT, such as 127.0.0.1:9470, or off")?))
}

pub(crate) fn log_level(text: &str) -> Result<LevelFilter> {
    let text = if text.eq_ignore_ascii_case("warning") { "warn" } else { text };
    text.parse().ok().context("a level is error, warn, info, debug or off")
}

pub(crate) fn log_format(text: &str) -> Result<LogFormat> {
    match text.to_lowercase().as_str() {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => bail!("a format is text or json"),
    }
}
