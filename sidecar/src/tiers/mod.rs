//! The stores behind the pool. A tier keeps objects under keys and knows nothing else: deadlines, health,
//! checksums and queues are the same for all of them, and live above the trait. Everything here runs on tokio.

mod disk;
mod fault;
mod maru;
mod monitor;
mod mooncake;
mod notes;
mod object;
mod plan;
mod s3;
mod tier;
mod valkey;

pub use self::fault::Fault;
pub use self::monitor::Monitored;
pub use self::notes::{NOTE_BYTES, Notes, keep_note, read_note, write_note};
pub use self::object::{
    HEADER_BYTES, Header, Object, Progress, object_name, object_names, object_prefix, parse_key, time,
};
pub use self::plan::{Planned, plan};
pub use self::tier::{Arrival, Listing, Plan, Tier, Traits};
