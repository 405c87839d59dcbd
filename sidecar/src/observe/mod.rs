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
mod tenants;
mod traffic;

pub use self::board::Board;
pub use self::http::{Health, listen, start_http};
pub use self::identities::{Description, mismatch_values};
pub use self::latency::Timed;
pub use self::logging::start_logging;
pub use self::misses::Miss;
pub use self::observer::{Answered, Observer};
pub use self::recording::check_directory;
pub use self::traffic::Timing;
