//! The part of a mapping that the driver has registered, so that devices can read and write it directly.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use kvsidecar_protocol::PIECE_BYTES;

use super::context::Context;
use super::driver::{HOST_DEVICE_MAP, HOST_PORTABLE};
use crate::copy::Row;
use crate::error::{Fault, Result};

/// The leading part of a mapping that is registered. It is whole pieces, so no contiguous span lies in two.
pub(crate) struct Pinned {
    start: usize,
    bytes: AtomicU64,
    has_failed: AtomicBool,
    /// Locked while a piece is registered, and so never by a copy.
    context: Mutex<Option<Arc<Context>>>,
}

impl Pinned {
    pub(crate) fn new(start: usize) -> Self {
        Self {
            start,
            bytes: AtomicU64::new(0),
            has_failed: AtomicBool::new(false),
            context: Mutex::default(),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Acquire)
    }

    /// The rows that are registered, each within one piece, and the others.
    pub(super) fn sort(&self, rows: &[Row]) -> (Vec<Row>, Vec<Row>) {
        let bytes = self.bytes.load(Ordering::Acquire);
        let mut registered = Vec::with_capacity(rows.len());
        let mut others = Vec::new();
        for mut rest in rows.iter().copied() {
            while rest.length > 0 {
                let offset = (rest.pool - self.start) as u64;
                let row = rest.split_off((PIECE_BYTES - offset % PIECE_BYTES) as usize);
                if offset < bytes { registered.push(row) } else { others.push(row) }
            }
        }
        (registered, others)
    }

    /// Registers the next piece if all of it has memory, and returns whether it did. It fails only once.
    pub(crate) fn extend(
        &self,
        context: &Arc<Context>,
        mapped_bytes: u64,
        usable_bytes: u64,
    ) -> Result<bool> {
        let mut owner = self.context.lock().unwrap();
        let done = self.bytes.load(Ordering::Acquire);
        let end = mapped_bytes.min(done + PIECE_BYTES);
        if done == end || end > usable_bytes || self.has_failed.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let context = owner.get_or_insert_with(|| context.clone());
        register(context, self.start + done as usize, (end - done) as usize)
            .inspect_err(|_| self.has_failed.store(true, Ordering::Relaxed))?;
        self.bytes.store(end, Ordering::Release);
        Ok(true)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Some(context) = self.context.get_mut().unwrap() else { return };
        for offset in (0..*self.bytes.get_mut()).step_by(PIECE_BYTES as usize) {
            // SAFETY: the piece was registered, and a copy that is in flight keeps its attachment.
            let _ = context.enter(|driver| unsafe { driver.unregister(self.start + offset as usize) });
        }
    }
}

fn register(context: &Context, address: usize, length: usize) -> Result<()> {
    // SAFETY: the range is mapped, and is unregistered before it is unmapped.
    context.enter(|driver| unsafe {
        driver.register(address, length, HOST_PORTABLE | HOST_DEVICE_MAP)?;
        // The kernel is given the host's addresses, and a wrong one would end the engine's context.
        let mut on_device = 0;
        if driver.device_address(&mut on_device, address, 0).is_err() || on_device != address {
            driver.unregister(address)?;
            return Err(Fault::Device("the device does not see it at the host's address".into()));
        }
        Ok(())
    })
}
