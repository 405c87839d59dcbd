//! The calls that store: reserve pages, fill them, and commit them to keys.
//!
//! A large put goes in three slices: a short one, the bulk, and a short one. While a slice is copied, the sidecar
//! makes room for the next and commits the last. Only the two short ones are waited for.

use std::sync::Arc;
use std::time::Instant;

use kvsidecar_protocol::messages::{Code, Commit};

use crate::attachment::Attachment;
use crate::buffer::Batch;
use crate::chain::Chain;
use crate::copy::{Direction, Plan};
use crate::error::{Fault, Result};
use crate::holds::Lease;
use crate::link::Pending;
use crate::reserve::{Reservation, Wanted};
use crate::session::Session;

/// A short slice is the put's bytes divided by this.
const SHORT_SLICE: u64 = 8;

/// A slice that has been filled.
struct Filled<'a> {
    reservation: Reservation,
    /// Its commit, which is out, unless all of it was cached already.
    commit: Option<(Commit, Pending<'a>)>,
}

impl Session {
    /// Returns how many leading chunks are now cached. Those that were there already are not copied.
    pub fn put(self: &Arc<Self>, chain: &Chain, batch: &Batch) -> Result<u64> {
        batch.check_storable()?;
        self.begin_transfer(batch)?;
        self.save(chain, batch)
    }

    /// Lends contiguous pages for as many of the leading sizes as there is room for.
    pub fn reserve(&self, sizes: &[u64], tenant: &str) -> Result<Vec<Lease>> {
        self.devices.registrar.resume();
        let wanted = Wanted { sizes, tenant, chain: None, first_item: 0, slice_bytes: None };
        let Reservation { holds, places, .. } = self.reserve_pages(wanted, &mut self.deadline())?;
        let leases = holds.one_by_one().into_iter().zip(places.into_iter().flatten());
        Ok(leases.map(|(hold, extents)| Lease { hold, extents, tenant: tenant.to_owned() }).collect())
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
        let total: u64 = sizes.iter().sum();
        let short = (total >= self.options.sliced_put_bytes).then(|| total.div_ceil(SHORT_SLICE));
        let mut wanted = Wanted {
            sizes: &sizes,
            tenant: &chain.tenant,
            chain: Some(chain),
            first_item: 0,
            slice_bytes: short,
        };
        let mut deadline = self.deadline();
        let mut ahead = None;
        let mut earlier = None;
        let mut stored = 0;
        loop {
            let granted = ahead.take().and_then(|asked| self.await_pages(asked, deadline).ok()?);
            // A pool that is to shrink gives no more pages until the earlier slice has let go of it.
            if let Some(earlier) = earlier.take_if(|_| granted.is_none()) {
                stored = self.count_stored(earlier, stored, deadline)?;
            }
            let reservation = granted.map_or_else(|| self.reserve_pages(wanted, &mut deadline), Ok)?;
            let attachment = &reservation.holds.attachment;
            self.watch_losses(attachment);
            if reservation.more {
                let left: u64 = sizes[reservation.end()..].iter().sum();
                wanted.first_item = reservation.end();
                wanted.slice_bytes = short.filter(|&short| left > 2 * short).map(|short| left - short);
                ahead = Some(self.ask_for_pages(wanted, attachment, deadline)?);
            }

            // The time that a copy takes does not count against the sidecar.
            let start = Instant::now();
            let reservation = self.fill(reservation, batch)?;
            deadline += start.elapsed();

            // A commit names its parent, so the earlier slice must be there first.
            if let Some(earlier) = earlier.take() {
                stored = self.count_stored(earlier, stored, deadline)?;
            }
            let filled = self.start_commit(reservation, chain)?;
            if ahead.is_none() {
                return Ok(self.count_stored(filled, stored, deadline)? as u64);
            }
            earlier = Some(filled);
        }
    }

    fn fill(&self, reservation: Reservation, batch: &Batch) -> Result<Reservation> {
        let attachment = &reservation.holds.attachment;
        let mut plan = Plan::new(Direction::ToPool);
        for (buffer, place) in batch.buffers[reservation.first_item..].iter().zip(&reservation.places) {
            if let Some(extents) = place {
                plan.add(buffer, &attachment.pieces(extents)?, 0);
            }
        }
        match self.copy(&plan, batch, attachment) {
            Err(stuck @ Fault::Stuck(_)) => {
                std::mem::forget(reservation);
                Err(stuck)
            }
            copied => copied.map(|()| reservation),
        }
    }

    fn start_commit(&self, reservation: Reservation, chain: &Chain) -> Result<Filled<'_>> {
        let attachment = &reservation.holds.attachment;
        let mut commit = None;
        if reservation.places.iter().any(Option::is_some) {
            let request = chain.commit(attachment, reservation.first_item, reservation.filled(), false);
            let sent = self.link.send(&request, Some(attachment))?;
            commit = Some((request, sent));
        }
        Ok(Filled { reservation, commit })
    }

    /// How many leading chunks of the chain are cached after this slice, given how many were before it.
    fn count_stored(&self, filled: Filled<'_>, before: usize, deadline: Instant) -> Result<usize> {
        let Filled { reservation: Reservation { holds, first_item, places, .. }, commit } = filled;
        let count = match commit {
            Some((request, sent)) => {
                self.finish_commit(sent, &request, &holds.attachment, deadline)? as usize
            }
            None => places.len(),
        };
        holds.ended();
        Ok(if before == first_item { before + count } else { before })
    }

    fn finish_commit(
        &self,
        sent: Pending<'_>,
        request: &Commit,
        attachment: &Attachment,
        deadline: Instant,
    ) -> Result<u64> {
        let mut reply = sent.reply::<Commit>(Some(attachment), deadline);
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
