//! The calls that read or lend what is cached: one round trip, whatever the batch.

use std::sync::Arc;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{self, Acquire, Found};

use crate::attachment::Attachment;
use crate::buffer::Batch;
use crate::copy::{Direction, Plan};
use crate::error::{Fault, Result};
use crate::holds::{Holds, Lease, total_length};
use crate::session::Session;

struct Acquired {
    attachment: Arc<Attachment>,
    views: Option<Holds>,
    parts: Vec<Found>,
    positions: Vec<u32>,
}

impl Session {
    /// Returns how many leading buffers were filled, each whole and right.
    pub fn get_into(self: &Arc<Self>, keys: &[Key], part: u16, tenant: &str, batch: &Batch) -> Result<u64> {
        self.begin_transfer(batch)?;
        self.load(keys, part, tenant, batch)
    }

    /// Lends the leading cached chunks.
    pub fn view(&self, keys: &[Key], part: u16, tenant: &str) -> Result<Vec<Lease>> {
        Ok(self.lend(keys, part, false, tenant)?.0)
    }

    /// Lends every cached chunk, even after a gap, each with its place among the keys.
    pub fn view_each(&self, keys: &[Key], part: u16, tenant: &str) -> Result<Vec<(u32, Lease)>> {
        let (leases, positions) = self.lend(keys, part, true, tenant)?;
        Ok(positions.into_iter().zip(leases).collect())
    }

    /// Fills each buffer from its lease, starting `offset` bytes in. It needs no sidecar. After `Fault::Stuck`,
    /// the leases must never be dropped.
    pub fn read(self: &Arc<Self>, leases: &[&Lease], batch: &Batch, offset: u64) -> Result<()> {
        self.begin_transfer(batch)?;
        let mut buffers = batch.buffers.iter().enumerate();
        for group in leases.chunk_by(|one, other| one.shares_mapping_with(other)) {
            let attachment = &group[0].hold.attachment;
            let mut plan = Plan::new(Direction::FromPool);
            for (lease, (index, buffer)) in group.iter().zip(&mut buffers) {
                let length = lease.length();
                let end = offset.saturating_add(buffer.length());
                if end > length {
                    return Err(Fault::Misuse(format!(
                        "buffer {index} would end at byte {end} of a chunk of {length}"
                    )));
                }
                plan.add(buffer, &lease.pieces()?, offset as usize);
            }
            self.copy(&plan, batch, attachment)?;
        }
        Ok(())
    }

    pub(crate) fn load(&self, keys: &[Key], part: u16, tenant: &str, batch: &Batch) -> Result<u64> {
        // A copy to a device can wait for long, in which an unheld chunk might be evicted.
        let hold = !batch.after.is_empty() || !batch.devices().is_empty();
        let Acquired { attachment, views, parts, .. } = self.acquire(keys, part, hold, false, tenant)?;
        let mut plan = Plan::new(Direction::FromPool);
        for (index, (buffer, found)) in batch.buffers.iter().zip(&parts).enumerate() {
            let length = total_length(&found.extents);
            let given = buffer.length();
            if length != given {
                return Err(Fault::Misuse(format!(
                    "buffer {index} has {given} bytes, but its chunk has {length}"
                )));
            }
            plan.add(buffer, &attachment.pieces(&found.extents)?, 0);
        }
        let copied = self.copy(&plan, batch, &attachment);
        if let Err(Fault::Stuck(_)) = copied {
            std::mem::forget(views);
        }
        copied?;
        Ok(parts.iter().take_while(|found| attachment.still_has(found)).count() as u64)
    }

    fn lend(
        &self,
        keys: &[Key],
        part: u16,
        skip_missing: bool,
        tenant: &str,
    ) -> Result<(Vec<Lease>, Vec<u32>)> {
        self.devices.registrar.resume();
        let Acquired { views, parts, positions, .. } =
            self.acquire(keys, part, true, skip_missing, tenant)?;
        let views = views.into_iter().flat_map(Holds::one_by_one);
        Ok((
            views
                .zip(parts)
                .map(|(hold, found)| Lease { hold, extents: found.extents, tenant: tenant.to_owned() })
                .collect(),
            positions,
        ))
    }

    fn acquire(
        &self,
        keys: &[Key],
        part: u16,
        hold: bool,
        skip_missing: bool,
        tenant: &str,
    ) -> Result<Acquired> {
        let deadline = self.deadline();
        self.attempt(deadline, |attachment| {
            let (mut views, first_hold) =
                hold.then(|| Holds::number(attachment, keys.len())).transpose()?.unzip();
            let request = Acquire {
                client: attachment.id,
                keys: keys.to_vec(),
                part,
                first_hold,
                wait_ms: self.tier_wait_ms(),
                skip_missing,
                tenant: tenant.to_owned(),
            };
            let messages::Acquired { parts, positions } =
                self.link.call(&request, Some(attachment), deadline)?;
            if let Some(views) = &mut views {
                views.granted(parts.len());
            }
            Ok(Acquired { attachment: attachment.clone(), views, parts, positions })
        })
    }
}
