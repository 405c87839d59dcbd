//! What every tier implements: the calls on its objects, and how it is opened.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use kvsidecar_protocol::Key;

use super::format::Keyring;
use super::notes::Notes;
use super::object::Object;
use crate::core::Fault;
use crate::core::{Purge, Purged, Traits};
use crate::pool::Access;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arrival {
    /// So many leading bytes were filled, with the header. Whether they are right is for the caller to check.
    Filled(u64),
    Absent,
    /// The stored object has no whole header, or is longer than the room for it.
    Damaged,
}

pub(crate) type Listing<'a> = BoxStream<'a, Result<Vec<Key>, Fault>>;

/// Any call may be dropped at any await. Work that goes on regardless, on a thread or in another process, must
/// own its objects until it ends.
#[async_trait]
pub(crate) trait Tier: Send + Sync {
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

    /// Fills each object, header and body, and returns them in order.
    async fn read(&self, objects: Vec<Object>) -> Result<Vec<(Object, Arrival)>, Fault>;

    /// Stores each object, in place of any that its key has.
    async fn write(&self, objects: Vec<Object>) -> Result<(), Fault>;

    async fn remove(&self, keys: &[Key]) -> Result<(), Fault>;

    /// Marks the keys as just used, in order, and returns those that it lacks. The last is the head of a chain.
    async fn touch(&self, keys: &[Key]) -> Result<Vec<Key>, Fault> {
        let has = self.contains(keys).await?;
        Ok(keys.iter().zip(has).filter(|&(_, has)| !has).map(|(&key, _)| key).collect())
    }

    /// For a tier that no other sidecar shares: removes the objects that the purge covers, unless they were
    /// written after `started`. Writes go on meanwhile.
    async fn purge(&self, _purge: Arc<Purge>, _keys: Keyring, _started: Instant) -> Result<Purged, Fault> {
        Ok(Purged::default())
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

    /// For a tier that can store them. Only one that sidecars share is given erasures and lists.
    fn notes(&self) -> Option<&dyn Notes> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::local(16, 8 << 20, 4)
    }
}

/// A tier's settings, checked but not yet acted on.
#[async_trait]
pub(crate) trait Plan: Send + Sync {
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
