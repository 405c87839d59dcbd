//! Reservations. One that would evict from a pool that is still growing waits, and other requests pass it.

use std::time::{Duration, Instant};

use kvsidecar_protocol::codec::{self, Envelope};
use kvsidecar_protocol::limits;
use kvsidecar_protocol::messages::{Reserve, Reserved};

use super::{Caller, Service};
use crate::observe::{Miss, Timed};
use crate::store::PinOwner;

/// How long a request that names no `wait_ms` waits before it evicts instead.
const DEFAULT_WAIT: Duration = Duration::from_secs(1);
/// Past this many that wait, a request evicts at once.
const MOST_WAITING: usize = 4 * limits::CLIENTS;

pub struct Write {
    pub caller: Caller,
    pub seq: Option<u64>,
    pub arrived: Instant,
    pub request: Reserve,
}

impl Service {
    /// Returns the reply, unless it has to wait.
    pub(super) fn reserve(&mut self, write: Write) -> Option<Vec<u8>> {
        let waited = write.arrived.elapsed();
        let may_wait = self.waiting_writes.len() < MOST_WAITING;
        if may_wait && self.pool.is_growing_for(&mut self.store, &write.request, waited) {
            let wait = write.request.wait_ms.map(|wait| Duration::from_millis(wait.into()));
            if waited < wait.unwrap_or(DEFAULT_WAIT) {
                self.waiting_writes.push(write);
                return None;
            }
            if wait.is_some() {
                return Some(codec::encode(
                    &Reserved { extents: Vec::new(), growing: true, more: false },
                    write.seq,
                ));
            }
        }

        let Write { seq, mut request, .. } = write;
        let keys = [&mut request.keys[..], request.parent.as_mut_slice(), &mut request.anchors[..]];
        let scoped = self.scope_write(&PinOwner::Client(request.client), &request.tenant, keys);
        let reserved = match scoped.and_then(|()| self.store.reserve(&request)) {
            Ok(reserved) => reserved,
            Err(refusal) => return Some(self.refuse(&refusal, Envelope { seq, ..Envelope::default() })),
        };
        if !reserved.more {
            for key in request.keys.iter().skip(request.first_item as usize + reserved.extents.len()) {
                self.observer.absences.remember(key, Miss::NoRoom);
            }
        }
        // Putting a chunk again is how a client retries one that a tier dropped.
        self.write_behind(&request.keys);
        Some(codec::encode(&reserved, seq))
    }

    /// The replies to the writes that need wait no longer.
    pub(super) fn retry_writes(&mut self) -> Vec<(Caller, Vec<u8>)> {
        let mut replies = Vec::new();
        for write in std::mem::take(&mut self.waiting_writes) {
            let caller = write.caller.clone();
            let arrived = write.arrived;
            if let Some(reply) = self.reserve(write) {
                self.observer.latencies.add(Timed::Reserve, arrived.elapsed());
                replies.push((caller, reply));
            }
        }
        replies
    }
}
