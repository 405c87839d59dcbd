//! The region that this sidecar writes to. Maru never notices that a client has gone, and frees a region only
//! when it has been given back and no key names it. So a share is given back at once, is kept alive and found by
//! an anchor key, and passes from a sidecar that has gone to the next that needs one.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytesize::ByteSize;
use tracing::info;

use super::client::Client;
use super::ring::{Record, Ring, STATE_BYTES, Word};
use super::wire::{Allocated, Done, Entry, Handle, Listed, Request};
use crate::core::Fault;
use crate::tiers::object::{Object, object_name, time};

const MOST_SHARES: usize = 256;
/// A share that has not been written for this long may be taken. An owner that was only idle then gets another.
const ABANDONED_SECONDS: u64 = 300;

pub(crate) struct Share {
    anchor: String,
    handle: Handle,
    ring: Ring,
    owner: u64,
}

impl Share {
    pub(crate) fn acquire(client: &Client, owner: u64, size: u64) -> Result<Self, Fault> {
        let anchors = anchors();
        let (mut vacant, mut shares) = (Vec::new(), Vec::new());
        for (place, anchor) in client.look_up(&anchors)?.into_iter().zip(anchors) {
            let Some(handle) = place.map(|place| place.handle) else {
                vacant.push(anchor);
                continue;
            };
            match client.region(&handle) {
                Ok(region) => shares.extend(region.and_then(Ring::open).map(|ring| Self {
                    anchor,
                    handle,
                    ring,
                    owner,
                })),
                // It is on a device that this host lacks.
                Err(Fault::Refused(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        shares.sort_by_cached_key(|Self { ring, .. }| {
            (ring.get(Word::Owner) != owner, ring.get(Word::Size) != size, ring.get(Word::Time))
        });
        if let Some(share) = shares.into_iter().find(Self::claim) {
            if share.ring.get(Word::Size) == size {
                info!(region = share.handle.region_id, "took over a share of Maru's pool");
                return Ok(share);
            }
            while share.evict(client)? {}
            client.delete(&share.anchor)?;
            client.forget_regions();
            vacant.push(share.anchor);
        }
        Self::create(client, owner, size, vacant)
    }

    /// After a restart of the server the region is someone else's memory, so this comes before every write.
    pub(crate) fn is_ours(&self, client: &Client) -> Result<bool, Fault> {
        let place = client.look_up(std::slice::from_ref(&self.anchor))?[0];
        Ok(place.is_some_and(|place| place.handle == self.handle) && self.ring.get(Word::Owner) == self.owner)
    }

    pub(crate) fn write(&self, client: &Client, objects: &[Object]) -> Result<(), Fault> {
        self.ring.word(Word::Time).store(now(), SeqCst);
        let mut unpublished = Vec::new();
        for object in objects {
            let length = object.bytes();
            if !self.ring.can_hold(length) {
                return Err(Fault::Refused(format!("a chunk of {} is larger than ?size=", ByteSize(length))));
            }
            loop {
                if let Some(record) =
                    self.ring.append(object.key, length, object.slices()).map_err(unwritable)?
                {
                    break unpublished.push(record);
                }
                self.publish(client, &std::mem::take(&mut unpublished))?;
                self.evict(client)?;
            }
        }
        self.publish(client, &unpublished)
    }

    /// Its chunks can still be read.
    pub(crate) fn release(self) {
        let _ = self.ring.word(Word::Owner).compare_exchange(self.owner, 0, SeqCst, SeqCst);
    }

    fn claim(&self) -> bool {
        let last = self.ring.get(Word::Owner);
        let is_free = last == 0
            || last == self.owner
            || now().saturating_sub(self.ring.get(Word::Time)) > ABANDONED_SECONDS;
        if is_free {
            self.ring.word(Word::Time).store(now(), SeqCst);
        }
        is_free && self.ring.word(Word::Owner).compare_exchange(last, self.owner, SeqCst, SeqCst).is_ok()
    }

    fn create(client: &Client, owner: u64, size: u64, vacant: Vec<String>) -> Result<Self, Fault> {
        let instance_id = &format!("kvsidecar-{owner:016x}");
        let give_back = |handle: &Handle| {
            client.call::<Done>(Request::GiveBack { instance_id, region_id: handle.region_id })
        };
        // Whatever is still in our name comes from an attempt whose reply was lost.
        let list = |exclude_instance_id| client.call::<Listed>(Request::List { exclude_instance_id });
        let (all, others) = (list(None)?.allocations, list(Some(instance_id))?.allocations);
        all.iter()
            .filter(|handle| !others.contains(handle))
            .try_for_each(|handle| give_back(handle).map(drop))?;

        let handle =
            client.call::<Allocated>(Request::Allocate { instance_id, size })?.handle.ok_or_else(|| {
                Fault::Refused(format!(
                    "Maru's pool has no room for a share of {}: lower ?size=",
                    ByteSize(size)
                ))
            })?;
        let share = Self::anchor(client, handle, owner, size, vacant);
        give_back(&handle)?;
        share.inspect(|_| info!(region = handle.region_id, size, "allocated a share of Maru's pool"))
    }

    fn anchor(
        client: &Client,
        handle: Handle,
        owner: u64,
        size: u64,
        vacant: Vec<String>,
    ) -> Result<Self, Fault> {
        let region =
            client.region(&handle)?.ok_or_else(|| Fault::Unreachable("Maru has restarted".into()))?;
        let ring = Ring::create(region, size).map_err(unwritable)?;
        ring.word(Word::Owner).store(owner, SeqCst);
        ring.word(Word::Time).store(now(), SeqCst);
        for anchor in vacant {
            let entry = Entry {
                key: anchor.clone(),
                region_id: handle.region_id,
                kv_offset: 0,
                kv_length: STATE_BYTES,
            };
            if client.register(&[entry])? == [true] {
                return Ok(Self { anchor, handle, ring, owner });
            }
        }
        Err(Fault::Refused(format!("{MOST_SHARES} sidecars already write to this Maru")))
    }

    fn publish(&self, client: &Client, records: &[Record]) -> Result<(), Fault> {
        let entry = |record: &Record| Entry {
            key: object_name(&record.key),
            region_id: self.handle.region_id,
            kv_offset: record.offset,
            kv_length: record.length,
        };
        let mut entries: Vec<Entry> = records.iter().map(entry).collect();
        if !entries.is_empty() {
            let mut are_new = client.register(&entries)?.into_iter();
            entries.retain(|_| are_new.next() != Some(true));
        }
        if !entries.is_empty() {
            entries.iter().try_for_each(|entry| client.delete(&entry.key).map(drop))?;
            // If another writer comes between, its object is newer than the one that had to go.
            client.register(&entries)?;
        }
        Ok(())
    }

    /// Deletes the oldest keys before their bytes can be overwritten, and says whether there were any.
    fn evict(&self, client: &Client) -> Result<bool, Fault> {
        let Some(oldest) = self.ring.oldest() else { return Ok(false) };
        let names: Vec<_> = oldest.records.iter().map(|record| object_name(&record.key)).collect();
        for ((name, record), place) in names.iter().zip(&oldest.records).zip(client.look_up(&names)?) {
            // The key may have been written again since, here or in another share.
            if place.is_some_and(|place| (place.handle, place.offset) == (self.handle, record.offset)) {
                client.delete(name)?;
            }
        }
        self.ring.discard(oldest);
        Ok(true)
    }
}

pub(crate) fn anchors() -> Vec<String> {
    (0..MOST_SHARES).map(|index| format!("kvsidecar/1/share/{index}")).collect()
}

fn unwritable(error: std::io::Error) -> Fault {
    Fault::Refused(format!("cannot write to Maru's pool: {error}"))
}

fn now() -> u64 {
    Duration::from_nanos(time().0).as_secs()
}
