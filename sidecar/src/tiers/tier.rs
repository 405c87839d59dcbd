//! What every tier implements: the calls on its objects, and how it is opened.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use kvsidecar_protocol::Key;

use super::fault::Fault;
use super::notes::Notes;
use super::object::Object;
use crate::cutoffs::Cutoff;
use crate::pool::Access;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrival {
    /// The object was filled to its last byte. Whether the bytes are right is for the caller to check.
    Filled,
    Absent,
    /// The stored object has another length.
    Damaged,
}

/// How a tier is best called.
#[derive(Clone, Copy)]
pub struct Traits {
    /// The most that one call of `read` or `write` is given, though always one chunk.
    pub chunks: usize,
    pub bytes: u64,
    /// How many calls run at once, and how many reads may when the link is long enough to need them.
    pub parallel: usize,
    pub most_parallel: usize,
    /// The most keys in one call of `contains`.
    pub asked_keys: usize,
    /// Whether reads report their progress, and so are sent again when they fall silent.
    pub is_streamed: bool,
    pub is_read_only: bool,
    /// Whether other sidecars may be using the same objects.
    pub is_shared: bool,
}

impl Traits {
    /// For a tier that is near, or that has timeouts of its own.
    pub fn local(chunks: usize, bytes: u64, parallel: usize) -> Self {
        Self {
            chunks,
            bytes,
            parallel,
            most_parallel: parallel,
            asked_keys: 64,
            is_streamed: false,
            is_read_only: false,
            is_shared: true,
        }
    }
}

pub type Listing<'a> = BoxStream<'a, Result<Vec<Key>, Fault>>;

/// Any call may be dropped at any await. Work that goes on regardless, on a thread or in another process, must
/// own its objects until it ends.
#[async_trait]
pub trait Tier: Send + Sync {
    /// Succeeds if the tier can be used. It comes before any other call, is repeated while the tier is slow or
    /// down, and is dropped after two seconds. It must not queue behind transfers.
    async fn probe(&self) -> Result<(), Fault>;

    /// The first `HEADER_BYTES` of the object of each leading key that has one, or all of a shorter object.
    async fn find(&self, keys: &[Key]) -> Result<Vec<Vec<u8>>, Fault>;

    /// Whether each key has an object.
    async fn contains(&self, keys: &[Key]) -> Result<Vec<bool>, Fault> {
        let has = |key| async move { Ok(!self.find(&[key]).await?.is_empty()) };
        stream::iter(keys.to_vec()).map(has).buffered(32).try_collect().await
    }

    /// Fills each object, header and pages, and returns them in order.
    async fn read(&self, objects: Vec<Object>) -> Result<Vec<(Object, Arrival)>, Fault>;

    /// Stores each object, in place of any that its key has.
    async fn write(&self, objects: Vec<Object>) -> Result<(), Fault>;

    async fn remove(&self, keys: &[Key]) -> Result<(), Fault>;

    /// For a tier that evicts: marks the keys as just used, in order, and returns those that it lacks.
    async fn touch(&self, _keys: &[Key]) -> Result<Vec<Key>, Fault> {
        Ok(Vec::new())
    }

    /// For a tier that no other sidecar shares: removes the objects that the cutoffs cover, unless they were
    /// written after `started`. Writes go on meanwhile. Returns how many it has removed.
    async fn clear(&self, _cutoffs: &[Cutoff], _started: Instant) -> Result<u64, Fault> {
        Ok(0)
    }

    /// For a shared tier that can list its objects: their keys, some at a time.
    fn list(&self) -> Option<Listing<'_>> {
        None
    }

    /// For a store that can expire objects: has it delete each that is written from now on at this age.
    fn set_max_age(&mut self, _max_age: Duration) {}

    /// Comes last, after the drain, and is dropped after two seconds.
    async fn close(&self) {}

    /// A read has fallen silent, so connections that have long been idle may be dead too.
    fn drop_idle_connections(&self) {}

    /// For a tier that sidecars share.
    fn notes(&self) -> Option<&dyn Notes> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::local(16, 8 << 20, 4)
    }
}

/// A tier's settings, checked but not yet acted on.
#[async_trait]
pub trait Plan: Send + Sync {
    /// Waits for no server, so that a tier that is down never keeps the sidecar from starting. It is called
    /// within the tokio runtime.
    fn open(&self, pool: &Arc<Access>) -> Result<Box<dyn Tier>>;

    /// For `doctor`: fails if the tier could not be used now, and else returns advice on its set-up. It must
    /// not disturb a sidecar that is using the tier.
    async fn diagnose(&self) -> Result<Vec<String>>;

    /// For `doctor`: the notes of a tier that sidecars share.
    async fn visit(&self) -> Result<Option<Box<dyn Notes>>> {
        Ok(None)
    }
}
