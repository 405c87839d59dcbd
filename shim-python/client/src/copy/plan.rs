//! Pairs buffers with their places in the pool, as rows: one for each plane of a chunk, not for each piece.

use std::collections::BTreeMap;

use super::moves::{Direction, Move};
use crate::buffer::{Buffer, Piece, Segment};

/// Bytes that are contiguous in the pool. On the caller's side they are the pieces of the blocks that the plan's
/// ids list from `first_id` on, less the first `start` bytes. `gather.cu` declares the same fields.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub(crate) pool: usize,
    /// The piece of block 0.
    pub(crate) caller: usize,
    pub(crate) stride: usize,
    pub(crate) piece_bytes: usize,
    pub(crate) first_id: usize,
    /// Less than `piece_bytes`.
    pub(crate) start: usize,
    pub(crate) length: usize,
}

impl Row {
    fn of_blocks(first: Piece, stride: usize, first_id: usize, blocks: usize) -> Self {
        let Piece { address, length, .. } = first;
        Self {
            pool: 0,
            caller: address,
            stride,
            piece_bytes: length,
            first_id,
            start: 0,
            length: blocks * length,
        }
    }

    /// Takes off the first `length` bytes, or all that there are.
    pub(crate) fn split_off(&mut self, length: usize) -> Self {
        let first = Self { length: length.min(self.length), ..*self };
        let end = self.start + first.length;
        self.pool += first.length;
        self.first_id += end / self.piece_bytes;
        self.start = end % self.piece_bytes;
        self.length -= first.length;
        first
    }

    /// The ids of the blocks that it touches.
    pub(crate) fn ids<'a>(&self, plan: &'a Plan) -> &'a [i64] {
        &plan.ids[self.first_id..][..(self.start + self.length).div_ceil(self.piece_bytes)]
    }
}

pub(crate) struct Plan {
    pub(crate) direction: Direction,
    /// By the device that the caller's side is on, if any.
    pub(crate) rows: BTreeMap<Option<u16>, Vec<Row>>,
    /// The first is 0, for memory that is not paged.
    ids: Vec<i64>,
}

impl Plan {
    pub(crate) fn new(direction: Direction) -> Self {
        Self { direction, rows: BTreeMap::new(), ids: vec![0] }
    }

    /// Pairs the buffer with the bytes of `pool` from `offset` on, until either ends.
    pub(crate) fn add(&mut self, buffer: &Buffer, pool: &[Piece], offset: usize) {
        let mut cursor = Cursor { runs: pool, offset };
        for segment in &buffer.segments {
            match segment {
                Segment::Piece(piece) => {
                    self.place(Row::of_blocks(*piece, 0, 0, 1), piece.device, &mut cursor)
                }
                Segment::Blocks(blocks) => {
                    let mut first_ids = Vec::with_capacity(blocks.tables.len());
                    for ids in &blocks.tables {
                        first_ids.push(self.ids.len());
                        self.ids.extend(ids);
                    }
                    for plane in blocks.planes() {
                        let count = blocks.tables[plane.table].len();
                        let row = Row::of_blocks(plane.first, plane.stride, first_ids[plane.table], count);
                        self.place(row, plane.first.device, &mut cursor);
                    }
                }
            }
        }
    }

    /// The rows piece by piece. Within a row, blocks that follow each other make one move.
    pub(crate) fn moves(&self, rows: &[Row]) -> Vec<Move> {
        let mut moves: Vec<Move> = Vec::with_capacity(rows.len());
        for row in rows {
            let earlier = moves.len();
            let mut start = row.start;
            let mut done = 0;
            for &id in row.ids(self) {
                let length = (row.piece_bytes - start).min(row.length - done);
                if let Ok(id) = usize::try_from(id) {
                    let next =
                        Move { caller: row.caller + id * row.stride + start, pool: row.pool + done, length };
                    match moves[earlier..].last_mut() {
                        Some(last) if continues(last, &next) => last.length += length,
                        _ => moves.push(next),
                    }
                }
                start = 0;
                done += length;
            }
        }
        moves
    }

    fn place(&mut self, mut row: Row, device: Option<u16>, cursor: &mut Cursor<'_>) {
        let rows = self.rows.entry(device).or_default();
        while row.length > 0 {
            let Some(run) = cursor.rest_of_run() else { return };
            row.pool = run.address;
            let placed = row.split_off(run.length);
            cursor.offset += placed.length;
            rows.push(placed);
        }
    }
}

fn continues(last: &Move, next: &Move) -> bool {
    last.caller + last.length == next.caller && last.pool + last.length == next.pool
}

/// A place in a chunk's runs of pages.
struct Cursor<'a> {
    runs: &'a [Piece],
    offset: usize,
}

impl Cursor<'_> {
    fn rest_of_run(&mut self) -> Option<Piece> {
        loop {
            let (run, later) = self.runs.split_first()?;
            if self.offset < run.length {
                return Some(Piece {
                    address: run.address + self.offset,
                    length: run.length - self.offset,
                    ..*run
                });
            }
            self.offset -= run.length;
            self.runs = later;
        }
    }
}
