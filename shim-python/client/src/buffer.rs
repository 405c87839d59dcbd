//! The caller's side of a transfer. Paged memory keeps its shape, so that a device can gather it.
#![allow(unsafe_code)]

use std::sync::Arc;

use smallvec::SmallVec;

use crate::error::Fault;
use crate::paged::Paged;
use crate::piece::Piece;

pub(crate) enum Segment {
    Piece(Piece),
    /// One of these chunks.
    Paged(Arc<Paged>, usize),
}

/// The caller's side of one chunk.
#[derive(Default)]
pub struct Buffer {
    pub(crate) segments: SmallVec<[Segment; 1]>,
    length: u64,
    devices: SmallVec<[u16; 1]>,
    has_gap: bool,
}

impl Buffer {
    /// Appends a piece.
    ///
    /// # Safety
    /// The memory must stay allocated until each transfer of this buffer has ended, and for ever if one ends as
    /// `Fault::Stuck`. It must be writable if it is to be filled.
    pub unsafe fn push(&mut self, piece: Piece) {
        self.length += piece.length as u64;
        self.note_device(piece.device);
        if let Some(Segment::Piece(last)) = self.segments.last_mut()
            && last.address + last.length == piece.address
            && last.device == piece.device
        {
            last.length += piece.length;
        } else {
            self.segments.push(Segment::Piece(piece));
        }
    }

    /// Appends one of these chunks.
    ///
    /// # Safety
    /// What `push` asks holds for every block of their planes, or for the `room` of each of their fields.
    pub unsafe fn push_paged(&mut self, paged: Arc<Paged>, chunk: usize) {
        assert!(chunk < paged.chunks());
        self.length += paged.chunk_bytes() as u64;
        self.has_gap |= !paged.is_storable;
        paged.devices.iter().for_each(|&device| self.note_device(Some(device)));
        self.segments.push(Segment::Paged(paged, chunk));
    }

    /// In bytes.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// The CUDA devices that it has memory on.
    pub fn devices(&self) -> &[u16] {
        &self.devices
    }

    fn note_device(&mut self, device: Option<u16>) {
        if let Some(device) = device.filter(|device| !self.devices.contains(device)) {
            self.devices.push(device);
        }
    }
}

/// A point in a device's work.
#[derive(Clone, Copy)]
pub struct Event {
    pub(crate) device: u16,
    pub(crate) handle: usize,
}

impl Event {
    /// Wraps a `CUevent` that has been recorded.
    ///
    /// # Safety
    /// It must be of the device's primary context, and exist until each transfer that waits for it has ended.
    pub unsafe fn new(device: u16, handle: usize) -> Self {
        Self { device, handle }
    }
}

/// The buffers of a chain of chunks.
#[derive(Default)]
pub struct Batch {
    /// One for each chunk.
    pub buffers: Vec<Buffer>,
    /// No buffer is touched until all of these have happened.
    pub after: Vec<Event>,
}

impl Batch {
    /// The CUDA devices that its buffers have memory on.
    pub fn devices(&self) -> Vec<u16> {
        let mut devices: Vec<u16> = self.buffers.iter().flat_map(Buffer::devices).copied().collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    pub(crate) fn check_storable(&self) -> Result<(), Fault> {
        match self.buffers.iter().position(|buffer| buffer.has_gap) {
            Some(index) => {
                Err(Fault::Misuse(format!("buffer {index} skips a block, so it cannot be stored")))
            }
            None => Ok(()),
        }
    }
}
