//! Mooncake's settings, under the names and meanings that its users know. Each comes from the first of our URL,
//! Mooncake's JSON file and Mooncake's variables that has it. No error repeats a value.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::config::{TierOptions, TierUrl, values};

const FILE_VARIABLES: [&str; 2] = ["MOONCAKE_CONFIG_PATH", "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"];
const MASTER_PORT: u16 = 50051;
/// After a minute Mooncake gives up on a transfer without stopping it, so the helper must be killed before.
const LONGEST_TRANSFER: Duration = Duration::from_secs(50);

pub(crate) struct Settings {
    pub python: String,
    master_server_address: String,
    metadata_server: String,
    /// Empty for our address on the way to the master.
    local_hostname: String,
    pub global_segment_size: u64,
    local_buffer_size: u64,
    protocol: String,
    device_name: String,
    tenant_id: String,
    pub transfer_timeout: Duration,
    pub storage_root_dir: Option<String>,
    pub prefer_local_alloc: bool,
    pub is_read_only: bool,
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Sources<'a> {
    options: TierOptions,
    file: Map<String, Value>,
    file_name: String,
    environment: Environment<'a>,
}

impl Settings {
    pub(crate) fn gather(url: &TierUrl, environment: Environment) -> Result<Self> {
        ensure!(url.user().is_none() && url.password().is_none(), "Mooncake takes no user or password");
        ensure!(
            matches!(url.path().as_str(), "" | "/"),
            "it has a path: write mooncake://HOST:PORT?name=value"
        );
        let environment = &|name: &str| {
            environment(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let mut from = Sources::new(url.options(), environment)?;
        let text = |text: &str| Ok(text.to_owned());
        // One file serves every node, so as in SGLang a node's own variable comes first.
        if let Some(name) = environment("MOONCAKE_LOCAL_HOSTNAME").or_else(|| environment("LOCAL_HOSTNAME")) {
            from.file.insert("mooncake_local_hostname".into(), name.into());
        }
        let master = from.get(&["master_server_address", "master_server_addr"], "MOONCAKE_MASTER", master)?;
        let in_url = url.host().map(|host| format!("{host}:{}", url.port().unwrap_or(MASTER_PORT)));
        let settings = Self {
            python: from.options.text("python")?.unwrap_or("python3".into()),
            master_server_address: in_url.or(master).context(
                "it names no master: write mooncake://HOST:PORT, or set MOONCAKE_MASTER or MOONCAKE_CONFIG_PATH",
            )?,
            metadata_server: from.get(&["metadata_server"], "MOONCAKE_TE_META_DATA_SERVER", text)?.unwrap_or("P2PHANDSHAKE".into()),
            local_hostname: from.get(&["local_hostname"], "", text)?.unwrap_or_default(),
            global_segment_size: from.get(&["global_segment_size"], "MOONCAKE_GLOBAL_SEGMENT_SIZE", size)?.unwrap_or(0),
            local_buffer_size: from.get(&["local_buffer_size"], "MOONCAKE_LOCAL_BUFFER_SIZE", size)?.unwrap_or(128 << 20),
            protocol: from.get(&["protocol"], "MOONCAKE_PROTOCOL", text)?.unwrap_or("tcp".into()).to_lowercase(),
            device_name: from.get(&["device_name", "rdma_devices"], "MOONCAKE_DEVICE", devices)?.unwrap_or_default(),
            tenant_id: from.get(&["tenant_id"], "MOONCAKE_TENANT_ID", text)?.unwrap_or("default".into()),
            transfer_timeout: from.get(&["transfer_timeout"], "", transfer_timeout)?.unwrap_or(Duration::from_secs(10)),
            storage_root_dir: from.get(&["storage_root_dir"], "MOONCAKE_STORAGE_ROOT_DIR", text)?,
            prefer_local_alloc: from.get(&["mooncake_prefer_local_alloc", "prefer_local_alloc"], "", values::switch)?.unwrap_or(false),
            is_read_only: url.is_read_only(),
        };
        from.options.finish()?;
        Ok(settings)
    }

    pub(crate) fn for_helper(&self, holds_memory: bool) -> Value {
        // A port would give both helpers one name.
        let host = split_port(&self.local_hostname).map_or(&*self.local_hostname, |(host, _)| host);
        json!({
            "master_server_address": self.master_server_address,
            "metadata_server": self.metadata_server,
            "local_hostname": if holds_memory { &self.local_hostname } else { host },
            "global_segment_size": if holds_memory { self.global_segment_size } else { 0 },
            "local_buffer_size": if holds_memory { 0 } else { self.local_buffer_size },
            "protocol": self.protocol,
            "device_name": self.device_name,
            "tenant_id": self.tenant_id,
        })
    }

    /// Mooncake logs its servers' addresses, with any credentials and query in them.
    pub(crate) fn redact(&self, text: &str) -> String {
        let secrets = [&self.metadata_server, &self.master_server_address].into_iter().flat_map(|address| {
            let rest = address.split_once("://").map_or(address.as_str(), |(_, rest)| rest);
            let credentials = rest.rsplit_once('@').map(|(credentials, _)| credentials);
            let password = credentials.and_then(|credentials| Some(credentials.split_once(':')?.1));
            [credentials, password, rest.split_once('?').map(|(_, query)| query)]
        });
        let secrets = secrets.flatten().filter(|secret| !secret.is_empty());
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "***"))
    }
}

impl<'a> Sources<'a> {
    fn new(options: TierOptions, environment: Environment<'a>) -> Result<Self> {
        let Some((variable, path)) = FILE_VARIABLES.iter().find_map(|name| Some((name, environment(name)?)))
        else {
            return Ok(Self { options, file: Map::new(), file_name: String::new(), environment });
        };
        let file_name = format!("{path:?} ({variable})");
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {file_name}"))?;
        let file = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        let Value::Object(file) = file.with_context(|| format!("{file_name} is not JSON"))? else {
            bail!("{file_name} is not a JSON object");
        };
        Ok(Self { options, file, file_name, environment })
    }

    /// An empty or null value is as good as none. As in LMCache, `mooncake_NAME` in the file comes before `NAME`.
    fn get<T>(
        &mut self,
        names: &[&'static str],
        variable: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut given = None;
        for name in names {
            let parse = |text: &str| (!text.is_empty()).then(|| parse(text)).transpose();
            given = given.or(self.options.take(name, parse)?.flatten());
        }
        if given.is_some() {
            return Ok(given);
        }
        for name in names.iter().flat_map(|&name| [format!("mooncake_{name}"), name.to_owned()]) {
            let text = match self.file.get(&name) {
                None | Some(Value::Null) => continue,
                Some(Value::String(text)) => text.trim().to_owned(),
                Some(other) => other.to_string(),
            };
            if !text.is_empty() {
                return parse(&text).map(Some).with_context(|| format!("bad {name} in {}", self.file_name));
            }
        }
        let text = Some(variable).filter(|name| !name.is_empty()).and_then(self.environment);
        text.map(|text| parse(&text)).transpose().with_context(|| format!("bad {variable}"))
    }
}

fn split_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) =
        address.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'))?;
    Some((host, port.parse().ok()?))
}

/// A URL, such as etcd://HOST:PORT, names the masters of a highly available store.
fn master(text: &str) -> Result<String> {
    if text.contains("://") || split_port(text).is_some_and(|(host, _)| !host.is_empty()) {
        return Ok(text.to_owned());
    }
    ensure!(
        !text.contains(':') || text.ends_with(']'),
        "a master is HOST:PORT, or a URL such as etcd://HOST:PORT"
    );
    Ok(format!("{text}:{MASTER_PORT}"))
}

/// To Mooncake, `4gb` is 4 GiB.
fn size(text: &str) -> Result<u64> {
    let lower = text.to_lowercase();
    let stem = lower.strip_suffix('b').unwrap_or(&lower);
    values::size(&if stem.ends_with(['k', 'm', 'g', 't']) { format!("{stem}ib") } else { lower })
}

/// SGLang takes a JSON object with the devices of each rank. One sidecar serves all ranks.
fn devices(text: &str) -> Result<String> {
    let lists: Vec<Value> = match serde_json::from_str(text) {
        Ok(Value::Object(ranks)) => ranks.into_values().collect(),
        Ok(Value::Array(names)) => names,
        _ if text.starts_with(['{', '[']) => vec![Value::Null],
        _ => vec![text.into()],
    };
    let mut names = Vec::new();
    for list in &lists {
        let list =
            list.as_str().context("devices are names with commas between, or a JSON object of those")?;
        for name in list.split(',').map(str::trim) {
            if !matches!(name, "" | "auto-discovery") && !names.contains(&name) {
                names.push(name);
            }
        }
    }
    Ok(names.join(","))
}

fn transfer_timeout(text: &str) -> Result<Duration> {
    let timeout = values::duration(text)?;
    ensure!(!timeout.is_zero(), "it must be more than 0");
    Ok(timeout.min(LONGEST_TRANSFER))
}

#[cfg(test)]
mod tests;
