//! How the tiers reach the pool's bytes. They are a client like any other: their holds are in the control
//! segment, and last until their lock is released.
#![allow(unsafe_code)]

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use kvsidecar_protocol::{ClientId, Extent};

use super::growth::Growth;
use super::mapping::Mapping;

pub(crate) struct Access {
    pub client: ClientId,
    /// A child process that touches the pool inherits this, so that what it was lent outlasts our death.
    pub lock: File,
    /// The data file, and the range of it that is the pool.
    pub path: PathBuf,
    pub offset: u64,
    pub size_bytes: u64,
    pub(super) growth: Arc<Growth>,
    pub(super) mapping: Arc<Mapping>,
}

impl Access {
    /// How much of the pool has memory behind it so far.
    pub(crate) fn ready_bytes(&self) -> u64 {
        self.growth.ready_bytes()
    }
}

/// The bytes of one chunk, part after part. They stay ours until this is dropped, so whatever is still
/// reading or writing them, in any thread or process, must keep it alive.
pub(crate) struct Pages {
    access: Arc<Access>,
    extents: Vec<Extent>,
    is_reservation: bool,
    _hold: Box<dyn Send + Sync>,
}

impl Pages {
    /// `hold` keeps the extents for this value alone if they are a reservation, and unchanged if not.
    pub(crate) fn new(
        access: Arc<Access>,
        extents: Vec<Extent>,
        is_reservation: bool,
        hold: impl Send + Sync + 'static,
    ) -> Self {
        Self { access, extents, is_reservation, _hold: Box::new(hold) }
    }

    /// Offsets from the pool's start. Each is a multiple of 4 KiB, and so is each length but a part's last.
    pub(crate) fn extents(&self) -> &[Extent] {
        &self.extents
    }

    pub(crate) fn slices(&self) -> impl Iterator<Item = &[u8]> + Send {
        self.extents.iter().map(|extent| {
            let start = self.access.mapping.address(extent.offset, extent.length);
            // SAFETY: the range is mapped, and while it is held only `slices_mut` writes to it.
            unsafe { std::slice::from_raw_parts(start, extent.length as usize) }
        })
    }

    pub(crate) fn slices_mut(&mut self) -> impl Iterator<Item = &mut [u8]> + Send {
        assert!(self.is_reservation, "a view is never written");
        self.extents.iter().map(|extent| {
            let start = self.access.mapping.address(extent.offset, extent.length);
            // SAFETY: the range is mapped, a reservation has one owner, and its extents do not overlap.
            unsafe { std::slice::from_raw_parts_mut(start, extent.length as usize) }
        })
    }
}
