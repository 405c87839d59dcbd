//! The part of a mapping that the driver has registered, so that devices can read and write it directly.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use kvsidecar_protocol::PIECE_BYTES;

use super::context::Context;
use super::driver::{HOST_DEVICE_MAP, HOST_PORTABLE};
use crate::copy::Row;
use crate::error::{Fault, Result};

/// The engine's own calls to the driver wait for about a millisecond while this much is registered.
const SMALL_PIECE_BYTES: u64 = 8 << 20;
/// At most, a device's page tables take 8 bytes for each 4 KiB.
const BYTES_PER_TABLE_BYTE: u64 = 512;

/// How the next piece is registered.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    /// No contiguous span lies in two large pieces. Once a piece is small, all later ones are.
    pub is_large: bool,
    /// The device's free memory that must be left.
    pub floor_bytes: u64,
}

/// The leading part of a mapping that is registered: large pieces, and then small ones.
pub(crate) struct Pinned {
    start: usize,
    bytes: AtomicU64,
    large_bytes: AtomicU64,
    has_failed: AtomicBool,
    /// Locked while a piece is registered, and so never by a copy.
    context: Mutex<Option<Arc<Context>>>,
}

impl Pinned {
    pub(crate) fn new(start: usize) -> Self {
        Self {
            start,
            bytes: AtomicU64::new(0),
            large_bytes: AtomicU64::new(0),
            has_failed: AtomicBool::new(false),
            context: Mutex::default(),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Acquire)
    }

    /// Whether nothing more of a mapping this long will be registered.
    pub(crate) fn has_ended(&self, mapped_bytes: u64) -> bool {
        self.bytes() == mapped_bytes || self.has_failed.load(Ordering::Relaxed)
    }

    /// The rows that are registered, each within one piece, and the others.
    pub(super) fn sort(&self, rows: &[Row]) -> (Vec<Row>, Vec<Row>) {
        let bytes = self.bytes();
        let mut registered = Vec::with_capacity(rows.len());
        let mut others = Vec::new();
        for mut rest in rows.iter().copied() {
            while rest.length > 0 {
                let offset = (rest.pool - self.start) as u64;
                let row = rest.split_off((self.end_of_piece(offset) - offset) as usize);
                if offset < bytes { registered.push(row) } else { others.push(row) }
            }
        }
        (registered, others)
    }

    /// Registers the next piece if all of it has memory, and returns whether it did. It fails only once.
    pub(crate) fn extend(
        &self,
        context: &Arc<Context>,
        step: Step,
        mapped_bytes: u64,
        usable_bytes: u64,
    ) -> Result<bool> {
        let mut owner = self.context.lock().unwrap();
        let done = self.bytes();
        let is_large = step.is_large && done == self.large_bytes.load(Ordering::Relaxed);
        let end = mapped_bytes.min(done + if is_large { PIECE_BYTES } else { SMALL_PIECE_BYTES });
        if self.has_ended(mapped_bytes) || end > usable_bytes {
            return Ok(false);
        }
        let context = owner.get_or_insert_with(|| context.clone());
        check_room(context, done..end, step.floor_bytes)
            .and_then(|()| register(context, self.start + done as usize, (end - done) as usize))
            .inspect_err(|_| self.has_failed.store(true, Ordering::Relaxed))?;
        if is_large {
            self.large_bytes.store(end, Ordering::Relaxed);
        }
        self.bytes.store(end, Ordering::Release);
        Ok(true)
    }

    fn end_of_piece(&self, offset: u64) -> u64 {
        let is_large = offset < self.large_bytes.load(Ordering::Relaxed);
        (offset + 1).next_multiple_of(if is_large { PIECE_BYTES } else { SMALL_PIECE_BYTES })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Some(context) = self.context.get_mut().unwrap().take() else { return };
        let mut offset = 0;
        while offset < self.bytes() {
            // SAFETY: the piece was registered, and a copy that is in flight keeps its attachment.
            let _ = context.enter(|driver| unsafe { driver.unregister(self.start + offset as usize) });
            offset = self.end_of_piece(offset);
        }
    }
}

fn check_room(context: &Context, piece: std::ops::Range<u64>, floor_bytes: u64) -> Result<()> {
    let free = context.free_bytes()?;
    if free >= floor_bytes + (piece.end - piece.start) / BYTES_PER_TABLE_BYTE {
        return Ok(());
    }
    Err(Fault::Device(format!(
        "after {} MiB of it, CUDA device {} has {} MiB free, and the engine needs {} MiB of that: \
         leave 2 MiB more on the device for each further GiB of the pool",
        piece.start >> 20,
        context.ordinal,
        free >> 20,
        floor_bytes >> 20
    )))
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
