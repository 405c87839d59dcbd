//! Asks the sidecar for pages. A request can be sent ahead, while the caller is still copying.

use std::sync::Arc;
use std::time::Instant;

use kvsidecar_protocol::messages::{Reserve, Reserved};
use kvsidecar_protocol::{Extent, HoldId};

use crate::attachment::Attachment;
use crate::chain::Chain;
use crate::error::Result;
use crate::holds::Holds;
use crate::link::Pending;
use crate::session::Session;

/// The pages to ask for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub(crate) sizes: &'a [u64],
    pub(crate) tenant: &'a str,
    /// Without one, each item is contiguous.
    pub(crate) chain: Option<&'a Chain>,
    pub(crate) first_item: usize,
    pub(crate) slice_bytes: Option<u64>,
}

/// A request that is out.
pub(crate) struct Asked<'a> {
    holds: Holds,
    first_item: usize,
    pending: Pending<'a>,
}

pub(crate) struct Reservation {
    pub(crate) holds: Holds,
    pub(crate) first_item: usize,
    /// From `first_item` on. `None` for a chunk that is cached already.
    pub(crate) places: Vec<Option<Vec<Extent>>>,
    /// Whether another slice follows.
    pub(crate) more: bool,
}

impl Reservation {
    pub(crate) fn end(&self) -> usize {
        self.first_item + self.places.len()
    }

    /// For each place, its hold.
    pub(crate) fn filled(&self) -> Vec<Option<HoldId>> {
        self.places.iter().zip(self.holds.ids()).map(|(place, &id)| place.as_ref().map(|_| id)).collect()
    }
}

impl Session {
    pub(crate) fn ask_for_pages(
        &self,
        wanted: Wanted<'_>,
        attachment: &Arc<Attachment>,
        deadline: Instant,
    ) -> Result<Asked<'_>> {
        let (holds, first_hold) = Holds::number(attachment, wanted.sizes.len() - wanted.first_item)?;
        let mut request = Reserve::new(attachment.id, first_hold, wanted.sizes.to_vec());
        request.first_item = wanted.first_item as u32;
        request.slice_bytes = wanted.slice_bytes;
        request.tenant = wanted.tenant.to_owned();
        request.contiguous = wanted.chain.is_none();
        // Half, so that the commit has the other half.
        request.wait_ms = Some((deadline.saturating_duration_since(Instant::now()) / 2).as_millis() as u32);
        if let Some(chain) = wanted.chain {
            request.keys = chain.keys.clone();
            request.parent = chain.parent;
            request.anchors = chain.anchors.clone();
            request.part = chain.part;
            request.parts = chain.parts;
            request.optional = chain.optional;
        }
        Ok(Asked {
            holds,
            first_item: wanted.first_item,
            pending: self.link.send(&request, Some(attachment))?,
        })
    }

    /// `None` if the pool is still growing.
    pub(crate) fn await_pages(&self, asked: Asked<'_>, deadline: Instant) -> Result<Option<Reservation>> {
        let Asked { mut holds, first_item, pending } = asked;
        let Reserved { extents, growing, more } =
            pending.reply::<Reserve>(Some(&holds.attachment), deadline)?;
        holds.granted(extents.len());
        Ok((!growing).then_some(Reservation { holds, first_item, places: extents, more }))
    }

    /// It waits for as long as the sidecar answers that the pool is still growing, and each such answer moves the
    /// deadline on.
    pub(crate) fn reserve_pages(&self, wanted: Wanted<'_>, deadline: &mut Instant) -> Result<Reservation> {
        loop {
            let reservation = self.attempt(*deadline, |attachment| {
                self.await_pages(self.ask_for_pages(wanted, attachment, *deadline)?, *deadline)
            })?;
            if let Some(reservation) = reservation {
                return Ok(reservation);
            }
            *deadline = self.deadline();
        }
    }
}
