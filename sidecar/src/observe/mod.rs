//! What the sidecar tells its operator: logs, health, metrics, and what it makes of the lookups.

mod board;
mod http;
mod identities;
mod latency;
mod logging;
mod metrics;
mod misses;
mod observer;
mod recording;
mod repeats;
mod requests;
mod tenants;
mod traffic;

pub(crate) use self::board::Board;
pub(crate) use self::http::{Health, listen, start_http};
pub(crate) use self::identities::{Description, Identities, mismatch_values};
pub(crate) use self::logging::start_logging;
pub(crate) use self::observer::Observer;
pub(crate) use self::recording::check_directory;
