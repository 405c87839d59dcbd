//! The calls that move or lend bytes: two round trips for a write and one for a read, whatever the batch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::{Acquire, Code, Commit, Flush, Found, Reserve};
use kvsidecar_protocol::{Extent, HoldId, Key};

use crate::attachment::Attachment;
use crate::copy::{Batch, Direction, Plan};
use crate::error::{Fault, Result};
use crate::holds::Holds;
use crate::session::Session;

/// Where a write goes.
pub struct Chain {
    pub keys: Vec<Key>,
    pub parent: Option<Key>,
    pub part: u16,
    pub parts: u16,
}

impl Chain {
    /// The same chain without its first `count` chunks.
    fn after(&self, count: usize) -> Self {
        let parent = self.keys[..count].last().copied().or(self.parent);
        Self { keys: self.keys[count..].to_vec(), parent, part: self.part, parts: self.parts }
    }
}

/// Pages that stay this client's until this is dropped.
pub struct Lease {
    pub hold: Holds,
    pub extents: Vec<Extent>,
}

struct Reservation {
    holds: Holds,
    /// `None` for a chunk that is cached already.
    places: Vec<Option<Vec<Extent>>>,
    /// The deadline of the request that was answered.
    deadline: Instant,
}

pub fn total_length(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.length).sum()
}

impl Session {
    pub fn put(&self, chain: &Chain, batch: &Batch) -> Result<u64> {
        let sizes: Vec<u64> = batch.buffers.iter().map(|buffer| buffer.length).collect();
        let Reservation { holds, places, deadline } = self.reserve_pages(&sizes, Some(chain), false)?;
        self.watch_losses(&holds.attachment);
        if places.iter().all(Option::is_none) {
            holds.ended();
            return Ok(places.len() as u64);
        }

        let copying = Instant::now();
        let mut plan = Plan::new(Direction::ToPool);
        for (buffer, extents) in batch.buffers.iter().zip(&places) {
            if let Some(extents) = extents {
                plan.add(buffer, &holds.attachment.pieces(extents)?, 0);
            }
        }
        plan.run(batch, &holds.attachment, self.options.copy_threads)?;

        let filled = places.iter().zip(holds.ids()).map(|(place, &id)| place.as_ref().map(|_| id)).collect();
        let stored = self.commit(&holds.attachment, chain, filled, false, deadline + copying.elapsed())?;
        holds.ended();
        Ok(stored)
    }

    pub fn get_into(&self, keys: &[Key], part: u16, batch: &Batch) -> Result<u64> {
        // A device copies behind our back, so its source is held rather than checked afterwards.
        let (attachment, _views, found) = self.acquire(keys, part, !batch.streams.is_empty())?;
        let mut plan = Plan::new(Direction::FromPool);
        for (index, (buffer, found)) in batch.buffers.iter().zip(&found).enumerate() {
            let length = total_length(&found.extents);
            if length != buffer.length {
                let given = buffer.length;
                return Err(Fault::Misuse(format!(
                    "buffer {index} has {given} bytes, but its chunk has {length}"
                )));
            }
            plan.add(buffer, &attachment.pieces(&found.extents)?, 0);
        }
        plan.run(batch, &attachment, self.options.copy_threads)?;
        Ok(found.iter().take_while(|found| attachment.still_has(found)).count() as u64)
    }

    pub fn view(&self, keys: &[Key], part: u16) -> Result<Vec<Lease>> {
        let (_, holds, found) = self.acquire(keys, part, true)?;
        let holds = holds.into_iter().flat_map(Holds::one_by_one);
        Ok(holds.zip(found).map(|(hold, found)| Lease { hold, extents: found.extents }).collect())
    }

    /// Fills each buffer from its lease, starting `offset` bytes in. It needs no sidecar.
    pub fn read(&self, leases: &[&Lease], batch: &Batch, offset: u64) -> Result<()> {
        let mut pairs = leases.iter().zip(&batch.buffers).enumerate().peekable();
        while let Some(attachment) = pairs.peek().map(|(_, (lease, _))| &lease.hold.attachment) {
            let mut plan = Plan::new(Direction::FromPool);
            while let Some((index, (lease, buffer))) =
                pairs.next_if(|(_, (lease, _))| Arc::ptr_eq(&lease.hold.attachment, attachment))
            {
                let (length, end) = (total_length(&lease.extents), offset.saturating_add(buffer.length));
                if end > length {
                    return Err(Fault::Misuse(format!(
                        "buffer {index} would end at byte {end} of a chunk of {length}"
                    )));
                }
                plan.add(buffer, &attachment.pieces(&lease.extents)?, offset as usize);
            }
            plan.run(batch, attachment, self.options.copy_threads)?;
        }
        Ok(())
    }

    /// Contiguous pages for as many of the leading sizes as there is room for.
    pub fn reserve(&self, sizes: &[u64]) -> Result<Vec<Lease>> {
        let Reservation { holds, places, .. } = self.reserve_pages(sizes, None, true)?;
        let leases = holds.one_by_one().into_iter().zip(places.into_iter().flatten());
        Ok(leases.map(|(hold, extents)| Lease { hold, extents }).collect())
    }

    /// The leases live on as views. Each is committed under the attachment that reserved it, which is an earlier
    /// one if the pool has been enlarged since.
    pub fn commit_leases(&self, chain: &Chain, leases: &[&Lease]) -> Result<u64> {
        let deadline = self.deadline();
        self.watch_losses(&*self.attachment(deadline)?);
        let mut stored = 0;
        for group in leases.chunk_by(|a, b| Arc::ptr_eq(&a.hold.attachment, &b.hold.attachment)) {
            let holds = group.iter().map(|lease| Some(lease.hold.ids()[0])).collect();
            let count =
                match self.commit(&group[0].hold.attachment, &chain.after(stored), holds, true, deadline) {
                    // They are pages of a pool that is gone.
                    Err(Fault::Refused(refusal)) if refusal.code == Code::NotAttached => 0,
                    count => count? as usize,
                };
            stored += count;
            if count < group.len() {
                break;
            }
        }
        Ok(stored as u64)
    }

    /// Whether every chunk has reached every tier, with none given up since the last flush or the first put.
    pub fn flush(&self, timeout: Duration) -> Result<bool> {
        let end = Instant::now() + timeout;
        let deadline = self.deadline().max(end + Duration::from_millis(250));
        let before = self.watch_losses(&*self.attachment(self.deadline())?);
        let reply = self.attempt(deadline, |attachment| {
            let wait_ms = end.saturating_duration_since(Instant::now()).as_millis() as u32;
            self.link.call(&Flush { wait_ms }, Some(attachment), deadline)
        })?;
        if reply.done {
            self.state().losses = Some(reply.losses);
        }
        Ok(reply.done && reply.losses == before)
    }

    fn watch_losses(&self, attachment: &Attachment) -> u64 {
        *self.state().losses.get_or_insert_with(|| attachment.losses())
    }

    /// It waits for as long as the sidecar answers that the pool is still growing to make room.
    fn reserve_pages(&self, sizes: &[u64], chain: Option<&Chain>, contiguous: bool) -> Result<Reservation> {
        loop {
            let deadline = self.deadline();
            let (holds, reply) = self.attempt(deadline, |attachment| {
                let (mut holds, first_hold) = Holds::number(attachment, sizes.len())?;
                let mut request = Reserve::new(attachment.id, first_hold, sizes.to_vec());
                request.contiguous = contiguous;
                // Half, so that the commit has the other half.
                request.wait_ms =
                    Some((deadline.saturating_duration_since(Instant::now()) / 2).as_millis() as u32);
                if let Some(chain) = chain {
                    request.keys = chain.keys.clone();
                    request.parent = chain.parent;
                    request.part = chain.part;
                    request.parts = chain.parts;
                }
                let reply = self.link.call(&request, Some(attachment), deadline)?;
                holds.granted(reply.extents.len());
                Ok((holds, reply))
            })?;
            if !reply.growing {
                return Ok(Reservation { holds, places: reply.extents, deadline });
            }
        }
    }

    fn commit(
        &self,
        attachment: &Attachment,
        chain: &Chain,
        holds: Vec<Option<HoldId>>,
        keep: bool,
        deadline: Instant,
    ) -> Result<u64> {
        let Chain { parent, part, parts, .. } = *chain;
        let request = Commit {
            client: attachment.id,
            keys: chain.keys[..holds.len()].to_vec(),
            holds,
            parent,
            part,
            parts,
            keep,
        };
        loop {
            match self.link.call(&request, Some(attachment), deadline) {
                // The reservations are in the control segment, so the next sidecar can commit them.
                Err(Fault::Restarted) if Instant::now() < deadline => {}
                Err(Fault::Timeout) => return Err(self.lose(&Fault::Timeout)),
                reply => return Ok(reply?.count),
            }
        }
    }

    fn acquire(
        &self,
        keys: &[Key],
        part: u16,
        hold: bool,
    ) -> Result<(Arc<Attachment>, Option<Holds>, Vec<Found>)> {
        let deadline = self.deadline();
        self.attempt(deadline, |attachment| {
            let (mut holds, first_hold) =
                hold.then(|| Holds::number(attachment, keys.len())).transpose()?.unzip();
            let request = Acquire {
                client: attachment.id,
                keys: keys.to_vec(),
                part,
                first_hold,
                wait_ms: self.tier_wait_ms(),
            };
            let found = self.link.call(&request, Some(attachment), deadline)?.parts;
            if let Some(holds) = &mut holds {
                holds.granted(found.len());
            }
            Ok((attachment.clone(), holds, found))
        })
    }
}
