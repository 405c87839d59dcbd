//! The age limit. A chunk keeps its birth through every tier, so the same time decides for the pool and for the
//! tiers' objects. One that seems to be born in the future could have any age, and counts as too old.

use std::collections::BTreeSet;
use std::time::Duration;

use kvsidecar_protocol::Timestamp;

use crate::core::host::is_in_future;
use crate::core::ids::ChunkId;

#[derive(Default)]
pub(crate) struct Ages {
    now: Timestamp,
    limit: Option<Duration>,
    /// It is empty if there is no limit.
    by_birth: BTreeSet<(Timestamp, ChunkId)>,
}

impl Ages {
    pub(crate) fn now(&self) -> Timestamp {
        self.now
    }

    /// A record keeps a birth as a multiple of 256 ns.
    pub(crate) fn set_time(&mut self, time: Timestamp) {
        self.now = Timestamp(time.0 & !0xff);
    }

    pub(crate) fn set_limit(&mut self, limit: Duration, chunks: impl Iterator<Item = (Timestamp, ChunkId)>) {
        self.limit = Some(limit);
        self.by_birth = chunks.collect();
    }

    /// What was born at this time or before is too old.
    pub(crate) fn expired_at(&self) -> Option<Timestamp> {
        self.limit.map(|limit| Timestamp(self.now.0.saturating_sub(limit.as_nanos() as u64)))
    }

    pub(crate) fn is_expired(&self, birth: Timestamp) -> bool {
        self.expired_at().is_some_and(|expired_at| birth <= expired_at || is_in_future(birth, self.now))
    }

    pub(crate) fn next_expired(&self) -> Option<ChunkId> {
        let ends = self.by_birth.first().into_iter().chain(self.by_birth.last());
        ends.filter(|(birth, _)| self.is_expired(*birth)).map(|&(_, id)| id).next()
    }

    pub(crate) fn add(&mut self, id: ChunkId, birth: Timestamp) {
        if self.limit.is_some() {
            self.by_birth.insert((birth, id));
        }
    }

    pub(crate) fn remove(&mut self, id: ChunkId, birth: Timestamp) {
        self.by_birth.remove(&(birth, id));
    }
}
