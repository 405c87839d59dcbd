//! The chunks by key, how they follow each other, and which of them can be evicted.

mod ages;
mod anchors;
mod chains;
mod chunks;
mod shards;

pub use self::ages::Ages;
pub use self::chains::Chains;
pub use self::chunks::{Chunk, Index, Tick};
