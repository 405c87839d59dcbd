//! Every setting's name, default and help.

use kvsidecar_protocol::DEFAULT_SOCKET;

pub(crate) struct Setting {
    pub name: &'static str,
    pub value_name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
}

impl Setting {
    pub(crate) fn variable(&self) -> String {
        format!("KVSIDECAR_{}", self.name.to_uppercase().replace('-', "_"))
    }
}

const fn setting(
    name: &'static str,
    value_name: &'static str,
    default: &'static str,
    help: &'static str,
) -> Setting {
    Setting { name, value_name, default, help }
}

pub(super) const TIER: &str = "tier";
pub(super) const QUOTA: &str = "quota";
/// The settings that take several values, which are then given one a line.
pub(crate) const LISTS: [&str; 2] = [TIER, QUOTA];

pub(crate) const SETTINGS: &[Setting] = &[
    setting("socket", "PATH", DEFAULT_SOCKET, "Where clients connect"),
    setting("pool", "shm:NAME|PATH", "shm:kvsidecar", "The shared memory that holds the chunks"),
    setting("size", "SIZE", "4GiB", "The pool's payload bytes"),
    setting("page-size", "SIZE", "256KiB", "The unit of allocation, a power of two from 4KiB"),
    setting("pool-offset", "SIZE", "0", "Where this sidecar's range of a DAX device starts"),
    setting("lock", "on|off", "off", "Whether to lock the pool in memory"),
    setting("numa", "NODE|gpu:N|nic:NAME|off", "off", "The NUMA node that the pool's memory comes from"),
    setting("eviction", "learned|lru", "learned", "How to choose the chunk to evict"),
    setting(QUOTA, "NAME=SIZE", "", "The most of the pool that a tenant may use. Repeat it for each"),
    setting("keep-size", "SIZE|SHARE", "50%", "The most of the pool that kept prefixes may hold"),
    setting("max-age", "DURATION|off", "off", "How long after it was computed a chunk may be served"),
    setting(
        TIER,
        "URL",
        "",
        "A store behind the pool: file, valkey, s3, mooncake or maru. Repeat it, fastest first",
    ),
    setting(
        "tier-key-file",
        "FILE",
        "",
        "Encrypts all that goes to a tier. Each line is a key of 64 hex digits: the first writes, and all read",
    ),
    setting("tier-deadline", "DURATION", "1s", "The longest that a lookup waits for tiers"),
    setting("drain", "DURATION", "20s", "How long queued writes to tiers may take after SIGTERM"),
    setting(
        "warm",
        "on|off|NAME",
        "on",
        "Whether a new pool fills from the lists that sidecars keep in their tiers. A name keeps a group's apart",
    ),
    setting("http", "IP:PORT|off", "127.0.0.1:9470", "Where to serve /metrics and /healthz"),
    setting("curve", "on|off", "on", "Whether to estimate the hit rate at other pool sizes"),
    setting("reuse", "on|off", "on", "Whether reuse statistics run from the start"),
    setting("reuse-chunks", "COUNT", "4000000", "How many distinct chunks reuse statistics remember"),
    setting("reuse-error", "RATE", "0.01", "The highest chance that they take a new chunk for a duplicate"),
    setting("reuse-dir", "DIR", "", "Where they also write each lookup's keys, for `replay`"),
    setting("reuse-dir-size", "SIZE", "1GiB", "The most that those files take, after which the oldest go"),
    setting("pin-ttl", "DURATION", "60s", "How long a lookup's pin lasts if it is never released"),
    setting("log-level", "LEVEL", "info", "error, warn, info, debug or off"),
    setting("log-format", "FORMAT", "text", "text or json"),
];
