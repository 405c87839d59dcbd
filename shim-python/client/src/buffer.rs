//! The caller's side of a transfer. Paged memory keeps its shape, so that a device can gather it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use crate::error::{BadTable, Fault};
use crate::strided::Strided;

/// Contiguous memory.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Where it starts.
    pub address: usize,
    /// In bytes.
    pub length: usize,
    /// The CUDA device that it is on, unless it is on the host.
    pub device: Option<u16>,
}

/// One contiguous piece of each block of a paged tensor, such as a layer's keys.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    /// The piece of block 0.
    pub first: Piece,
    /// The bytes from one block's piece to the next block's.
    pub stride: usize,
    /// How many blocks there are.
    pub blocks: usize,
    /// Which block table it uses.
    pub table: usize,
}

/// Some blocks of some planes, plane by plane. A negative id stands for bytes that a load passes over.
pub struct Blocks {
    all_planes: Arc<[Plane]>,
    selected: Range<usize>,
    pub(crate) tables: Vec<Vec<i64>>,
    length: u64,
    has_gap: bool,
}

impl Blocks {
    /// The blocks that `tables` lists, in the planes that are `selected`.
    pub fn new(
        all_planes: Arc<[Plane]>,
        selected: Range<usize>,
        tables: Vec<Vec<i64>>,
    ) -> Result<Self, BadTable> {
        let highest: Vec<i64> = tables.iter().map(|ids| ids.iter().copied().max().unwrap_or(-1)).collect();
        let gaps: Vec<bool> = tables.iter().map(|ids| ids.iter().any(|&id| id < 0)).collect();
        let mut length = 0;
        let mut has_gap = false;
        for plane in &all_planes[selected.clone()] {
            let ids = tables.get(plane.table).ok_or(BadTable::Missing(plane.table))?;
            if highest[plane.table] >= plane.blocks as i64 {
                return Err(BadTable::NoSuchBlock(highest[plane.table], plane.blocks));
            }
            length += (ids.len() * plane.first.length) as u64;
            has_gap |= gaps[plane.table];
        }
        Ok(Self { all_planes, selected, tables, length, has_gap })
    }

    /// In bytes, with those that are passed over.
    pub fn length(&self) -> u64 {
        self.length
    }

    pub(crate) fn planes(&self) -> &[Plane] {
        &self.all_planes[self.selected.clone()]
    }
}

pub(crate) enum Segment {
    Piece(Piece),
    Blocks(Arc<Blocks>),
    Strided(Arc<Strided>),
}

/// The caller's side of one chunk.
#[derive(Default)]
pub struct Buffer {
    pub(crate) segments: Vec<Segment>,
    length: u64,
    devices: Vec<u16>,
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

    /// Appends blocks.
    ///
    /// # Safety
    /// What `push` asks holds for every block of their planes.
    pub unsafe fn push_blocks(&mut self, blocks: Arc<Blocks>) {
        self.length += blocks.length;
        self.has_gap |= blocks.has_gap;
        for plane in blocks.planes() {
            self.note_device(plane.first.device);
        }
        self.segments.push(Segment::Blocks(blocks));
    }

    /// Appends the fields of a chunk. The buffer is then as long as that chunk, and cannot be stored.
    ///
    /// # Safety
    /// What `push` asks holds for the `room` of every field.
    pub unsafe fn push_strided(&mut self, strided: Arc<Strided>) {
        self.length += strided.chunk_bytes as u64;
        self.has_gap = true;
        for field in strided.fields() {
            self.note_device(field.device);
        }
        self.segments.push(Segment::Strided(strided));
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
