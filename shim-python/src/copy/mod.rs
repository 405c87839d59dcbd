//! The one copy between a caller's memory and the pool, each of which may be in pieces.

mod crew;
mod cuda;
mod driver;
mod host;
mod kernel;

pub use self::cuda::Registration;
use crate::attachment::Attachment;
use crate::error::Result;

/// Memory that its maker keeps alive.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// `SKIPPED` for bytes of a chunk that the reader has no place for.
    pub address: usize,
    pub length: usize,
    /// The CUDA device that it is on.
    pub device: Option<u16>,
}

pub const SKIPPED: usize = 0;

/// The caller's side of one chunk.
#[derive(Default)]
pub struct Buffer {
    pub pieces: Vec<Piece>,
    pub length: u64,
}

impl Buffer {
    pub fn push(&mut self, piece: Piece) {
        self.length += piece.length as u64;
        let continues = |last: &&mut Piece| {
            let end = if last.address == SKIPPED { SKIPPED } else { last.address + last.length };
            end == piece.address && last.device == piece.device
        };
        match self.pieces.last_mut().filter(continues) {
            Some(last) => last.length += piece.length,
            None if piece.length > 0 => self.pieces.push(piece),
            None => {}
        }
    }
}

#[derive(Default)]
pub struct Batch {
    pub buffers: Vec<Buffer>,
    /// Each CUDA device among the buffers, and the stream whose work comes before the copy.
    pub streams: Vec<(u16, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToPool,
    FromPool,
}

#[derive(Clone, Copy)]
struct Move {
    caller: usize,
    pool: usize,
    length: usize,
    device: Option<u16>,
}

impl Move {
    /// The source and the destination.
    fn ends(&self, direction: Direction) -> (usize, usize) {
        match direction {
            Direction::ToPool => (self.caller, self.pool),
            Direction::FromPool => (self.pool, self.caller),
        }
    }

    /// Takes off the first `length` bytes, or all that there are.
    fn split_off(&mut self, length: usize) -> Self {
        let first = Self { length: length.min(self.length), ..*self };
        self.caller += first.length;
        self.pool += first.length;
        self.length -= first.length;
        first
    }
}

pub struct Plan {
    direction: Direction,
    on_host: Vec<Move>,
    on_devices: Vec<Move>,
}

impl Plan {
    pub fn new(direction: Direction) -> Self {
        Self { direction, on_host: Vec::new(), on_devices: Vec::new() }
    }

    /// Pairs the buffer with the bytes of `pool` from `offset` on, until either ends.
    pub fn add(&mut self, buffer: &Buffer, pool: &[Piece], mut offset: usize) {
        let mut pool = pool.iter().peekable();
        for piece in &buffer.pieces {
            let mut done = 0;
            while done < piece.length {
                while let Some(passed) = pool.next_if(|run| run.length <= offset) {
                    offset -= passed.length;
                }
                let Some(run) = pool.peek() else { return };
                let length = (piece.length - done).min(run.length - offset);
                if piece.address != SKIPPED {
                    let moves = if piece.device.is_some() { &mut self.on_devices } else { &mut self.on_host };
                    moves.push(Move {
                        caller: piece.address + done,
                        pool: run.address + offset,
                        length,
                        device: piece.device,
                    });
                }
                done += length;
                offset += length;
            }
        }
    }

    /// Returns when every byte has arrived, or when none is in flight any more.
    pub fn run(self, batch: &Batch, attachment: &Attachment, threads: usize) -> Result<()> {
        host::copy(&self.on_host, self.direction, threads);
        for &(device, stream) in &batch.streams {
            let moves = self.on_devices.iter().copied().filter(|piece| piece.device == Some(device));
            cuda::copy(device, stream, moves.collect(), self.direction, attachment)?;
        }
        Ok(())
    }
}
