//! The chunks by key, how they follow each other, and which of them can be evicted.

mod ages;
mod anchors;
mod chains;
mod chunks;
mod shards;

pub(crate) use self::ages::Ages;
pub(crate) use self::chains::Chains;
pub(crate) use self::chunks::{Chunk, Index, Tick};
