//! The stores behind the pool. A tier keeps objects under keys and knows nothing else: deadlines, health,
//! checksums and queues are the same for all of them, and live above the trait. Everything here runs on tokio.

mod disk;
mod maru;
mod monitor;
mod mooncake;
mod notes;
mod object;
mod plan;
mod s3;
mod tier;
mod valkey;

pub(crate) use self::monitor::Monitored;
pub(crate) use self::notes::{Note, Notes, keep_note, read_note, write_note};
pub(crate) use self::object::{Object, Progress, decode_header, time};
pub(crate) use self::plan::{Planned, plan};
pub(crate) use self::tier::{Arrival, Plan};
