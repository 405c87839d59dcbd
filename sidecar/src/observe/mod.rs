//! What the sidecar tells its operator: logs, health, metrics, and what it makes of the lookups.

mod board;
mod http;
mod identities;
mod latency;
mod metrics;
mod misses;
mod observer;
mod recording;
mod repeats;
mod tenants;
mod traffic;

use std::io::IsTerminal;

pub use self::board::Board;
pub use self::http::{Health, listen, start_http};
pub use self::identities::{Description, mismatch_values};
pub use self::latency::Timed;
pub use self::misses::Miss;
pub use self::observer::{Answered, Observer, Timing};
pub use self::recording::{check_directory, filter_bytes};
use crate::config::{Config, LogFormat};

/// The row of all models, or tenants, that came after the table was full.
const OTHER: &str = "(other)";

pub fn start_logging(config: &Config) {
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(config.log_level)
        .with_target(false)
        .log_internal_errors(false);
    match config.log_format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}
