//! The calls that store: reserve pages, fill them, and commit them to keys.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kvsidecar_protocol::messages::{Code, Commit, Reserve};
use kvsidecar_protocol::{Extent, HoldId, Key};

use crate::attachment::Attachment;
use crate::buffer::Batch;
use crate::copy::{Direction, Plan};
use crate::error::{Fault, Result};
use crate::holds::{Holds, Lease};
use crate::link::Pending;
use crate::session::Session;

/// Where a write goes.
pub struct Chain {
    /// One for each chunk, in order.
    pub keys: Vec<Key>,
    /// The key before the first.
    pub parent: Option<Key>,
    /// Which part of each chunk is written.
    pub part: u16,
    /// How many parts each chunk has.
    pub parts: u16,
}

impl Chain {
    /// The commit of the chunks from `first` on that there are holds for.
    fn commit(
        &self,
        attachment: &Attachment,
        first: usize,
        holds: Vec<Option<HoldId>>,
        keep: bool,
    ) -> Commit {
        Commit {
            client: attachment.id,
            keys: self.keys[first..first + holds.len()].to_vec(),
            holds,
            parent: self.keys[..first].last().copied().or(self.parent),
            part: self.part,
            parts: self.parts,
            keep,
        }
    }
}

struct Reservation {
    holds: Holds,
    /// `None` for a chunk that is cached already.
    places: Vec<Option<Vec<Extent>>>,
    /// The deadline of the request that was answered.
    deadline: Instant,
}

impl Reservation {
    /// Where to cut the chain, so that what follows has `tail_bytes` to copy, and what precedes has no less.
    fn tail_start(&self, sizes: &[u64], tail_bytes: u64) -> usize {
        let to_copy = |item: usize| if self.places[item].is_some() { sizes[item] } else { 0 };
        let mut start = self.places.len();
        let mut tail = 0;
        while start > 0 && tail < tail_bytes {
            start -= 1;
            tail += to_copy(start);
        }
        if (0..start).map(to_copy).sum::<u64>() >= tail_bytes { start } else { 0 }
    }

    fn commit(&self, chain: &Chain, items: Range<usize>) -> Commit {
        let filled = |item: usize| self.places[item].as_ref().map(|_| self.holds.ids()[item]);
        chain.commit(&self.holds.attachment, items.start, items.map(filled).collect(), false)
    }
}

impl Session {
    /// Returns how many leading chunks are now cached. Those that were there already are not copied.
    pub fn put(self: &Arc<Self>, chain: &Chain, batch: &Batch) -> Result<u64> {
        batch.check_storable()?;
        self.begin_transfer(batch)?;
        self.save(chain, batch)
    }

    /// Lends contiguous pages for as many of the leading sizes as there is room for.
    pub fn reserve(&self, sizes: &[u64]) -> Result<Vec<Lease>> {
        self.cuda.registrar.resume();
        let Reservation { holds, places, .. } = self.reserve_pages(sizes, None)?;
        let leases = holds.one_by_one().into_iter().zip(places.into_iter().flatten());
        Ok(leases.map(|(hold, extents)| Lease { hold, extents }).collect())
    }

    /// Like `put` for what `reserve` lent. The leases live on as views.
    pub fn commit(&self, chain: &Chain, leases: &[&Lease]) -> Result<u64> {
        let deadline = self.deadline();
        self.watch_losses(&*self.attachment(deadline)?);
        let mut stored = 0;
        // A lease is committed under the attachment that reserved it, and the pool may have been enlarged since.
        for group in leases.chunk_by(|one, other| one.shares_mapping_with(other)) {
            let attachment = &group[0].hold.attachment;
            let holds = group.iter().map(|lease| Some(lease.hold.ids()[0])).collect();
            let request = chain.commit(attachment, stored, holds, true);
            let sent = self.link.send(&request, Some(attachment))?;
            let count = match self.finish_commit(sent, &request, attachment, deadline) {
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

    pub(crate) fn save(&self, chain: &Chain, batch: &Batch) -> Result<u64> {
        let sizes: Vec<u64> = batch.buffers.iter().map(|buffer| buffer.length()).collect();
        let mut reservation = self.reserve_pages(&sizes, Some(chain))?;
        self.watch_losses(&reservation.holds.attachment);
        let tail_start = reservation.tail_start(&sizes, self.options.tail_bytes);
        let stored = self.fill_and_commit(chain, batch, &mut reservation, tail_start);
        match stored {
            Ok(_) => reservation.holds.ended(),
            Err(Fault::Stuck(_)) => std::mem::forget(reservation),
            Err(_) => {}
        }
        stored
    }

    fn fill_and_commit(
        &self,
        chain: &Chain,
        batch: &Batch,
        reservation: &mut Reservation,
        tail_start: usize,
    ) -> Result<u64> {
        let count = reservation.places.len();
        if reservation.places.iter().all(Option::is_none) {
            return Ok(count as u64);
        }
        let attachment = reservation.holds.attachment.clone();
        let mut head = None;
        if tail_start > 0 {
            self.fill(batch, reservation, 0..tail_start)?;
            let request = reservation.commit(chain, 0..tail_start);
            head = Some((self.link.send(&request, Some(&attachment))?, request));
        }
        self.fill(batch, reservation, tail_start..count)?;

        // The tail names its parent, so the head must be there first.
        let mut stored = 0;
        if let Some((sent, request)) = head {
            stored = self.finish_commit(sent, &request, &attachment, reservation.deadline)?;
        }
        let request = reservation.commit(chain, tail_start..count);
        let sent = self.link.send(&request, Some(&attachment))?;
        let in_tail = self.finish_commit(sent, &request, &attachment, reservation.deadline)?;
        Ok(if stored == tail_start as u64 { stored + in_tail } else { stored })
    }

    /// The time that it takes does not count against the sidecar.
    fn fill(&self, batch: &Batch, reservation: &mut Reservation, items: Range<usize>) -> Result<()> {
        let start = Instant::now();
        let attachment = &reservation.holds.attachment;
        let mut plan = Plan::new(Direction::ToPool);
        for item in items {
            if let Some(extents) = &reservation.places[item] {
                plan.add(&batch.buffers[item], &attachment.pieces(extents)?, 0);
            }
        }
        self.copy(&plan, batch, attachment)?;
        reservation.deadline += start.elapsed();
        Ok(())
    }

    /// Pages for a chain, or else contiguous ones. It waits for as long as the sidecar answers that the pool is
    /// still growing to make room.
    fn reserve_pages(&self, sizes: &[u64], chain: Option<&Chain>) -> Result<Reservation> {
        loop {
            let deadline = self.deadline();
            let (holds, reply) = self.attempt(deadline, |attachment| {
                let (mut holds, first_hold) = Holds::number(attachment, sizes.len())?;
                let mut request = Reserve::new(attachment.id, first_hold, sizes.to_vec());
                request.contiguous = chain.is_none();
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

    fn finish_commit(
        &self,
        sent: Pending<'_>,
        request: &Commit,
        attachment: &Attachment,
        deadline: Instant,
    ) -> Result<u64> {
        let mut reply = sent.reply::<Commit>(deadline);
        // The reservations are in the control segment, so the next sidecar can commit them.
        while matches!(reply, Err(Fault::Restarted)) && Instant::now() < deadline {
            reply = self.link.call(request, Some(attachment), deadline);
        }
        match reply {
            Err(Fault::Timeout) => Err(self.lose(&Fault::Timeout)),
            reply => Ok(reply?.count),
        }
    }
}
