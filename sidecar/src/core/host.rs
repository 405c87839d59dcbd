//! What the core is lent: the time, memory that outlives the process, and the pool's bytes and locks. Nothing
//! here ever waits.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::control::{self, Memory};
use kvsidecar_protocol::{ClientId, Extent, Timestamp};

pub(crate) type Control = control::Control<Arc<dyn Memory + Send + Sync>>;

/// A birth that is further ahead than this comes from a clock that cannot be compared with ours.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct Now {
    /// Every deadline goes by this.
    pub instant: Instant,
    /// The wall clock, which may be wrong and may jump.
    pub time: Timestamp,
}

/// Whether nothing can be said of the age of what was born then.
pub(crate) fn is_in_future(birth: Timestamp, now: Timestamp) -> bool {
    birth.0.saturating_sub(now.0) > CLOCK_SLACK.as_nanos() as u64
}

/// Bytes in shared memory that take room only once they are written. The rest read as zero.
pub(crate) trait Table: Send {
    /// At least as far as anything has been written.
    fn read(&self) -> io::Result<Vec<u8>>;

    /// A crash cannot tear a write that lies within 4 KiB.
    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()>;
}

pub(crate) trait Host {
    /// Whether the client still has its lock.
    fn is_alive(&self, client: ClientId) -> bool;

    /// How much of the pool has memory behind it.
    fn ready_bytes(&self) -> u64;

    /// Whether more than this has memory already, or soon will.
    fn grows_past(&self, bytes: u64) -> bool;

    /// Has the pool grow this far as quickly as it can.
    fn hurry_to(&self, bytes: u64);

    /// For a range that ends with a page, and that nobody else is using.
    fn zero(&self, extent: Extent);

    /// The record of what is kept takes the place of the last, in one step.
    fn record_kept(&self, record: &[u8]) -> io::Result<()>;
}
