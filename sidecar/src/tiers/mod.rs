//! The stores behind the pool. A tier keeps objects under keys and knows nothing else: deadlines, health,
//! formats and queues are the same for all of them, and live above the trait. Everything here runs on tokio.

mod compression;
mod disk;
pub(crate) mod format;
mod maru;
mod monitor;
mod mooncake;
mod notes;
mod object;
mod opened;
mod outgoing;
mod plan;
mod purging;
mod s3;
mod staging;
mod tier;
mod tls;
mod valkey;

pub(crate) use self::format::{Decoded, Keyring, decode_header};
pub(crate) use self::notes::{Note, Notebook};
pub(crate) use self::object::{Body, Object, Progress, time};
pub(crate) use self::opened::{Opened, Surroundings};
pub(crate) use self::plan::{Planned, load_keys, plan};
pub(crate) use self::purging::Purging;
pub(crate) use self::tier::Plan;
pub(crate) use self::tls::install_tls_provider;
