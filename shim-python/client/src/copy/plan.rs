//! Pairs buffers with their places in the pool, as rows: one for each plane of a chunk, not for each piece.

use std::collections::BTreeMap;

use smallvec::{SmallVec, smallvec};

use super::moves::{Direction, Move};
use crate::buffer::{Buffer, Segment};
use crate::paged::{Paged, Parts, Plane};
use crate::piece::Piece;
use crate::strided::{Field, Pattern};

/// Bytes that are contiguous in the pool. On the caller's side they are the pieces of the blocks that the plan's
/// ids list from `first_id` on, less the first `start` bytes. `gather.cu` declares the same fields.
///
/// A strided row is a stretch of a pattern's span, `piece_bytes` is that whole span, and its ids are slots.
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
    /// One more than its pattern's place in the plan, or 0 if it is not strided.
    pub(crate) pattern: usize,
}

impl Row {
    fn of_piece(piece: Piece) -> Self {
        Self::of_blocks(piece, 0, 0, 1)
    }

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
            pattern: 0,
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
        let blocks = (self.start + self.length).div_ceil(self.piece_bytes);
        &plan.ids[self.first_id..][..plan.pattern_of(self).map_or(blocks, Pattern::slots)]
    }

    /// A strided row as the bytes of its pattern's pieces, with `pool` where the first of all those pieces is.
    pub(crate) fn without_gaps(&self, pattern: &Pattern) -> Self {
        let start = pattern.bytes_before(self.start);
        let length = pattern.bytes_before(self.start + self.length) - start;
        Self { pool: self.pool.wrapping_sub(self.start), start, length, ..*self }
    }
}

/// Rows that are copied in the same way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    /// The one that the caller's side is on, if any.
    pub(crate) device: Option<u16>,
    pub(crate) is_strided: bool,
}

pub(crate) struct Plan {
    pub(crate) direction: Direction,
    pub(crate) rows: BTreeMap<Route, Vec<Row>>,
    pub(crate) patterns: Vec<Pattern>,
    /// The first is 0, for memory that is not paged.
    ids: Vec<i64>,
}

impl Plan {
    pub(crate) fn new(direction: Direction) -> Self {
        Self { direction, rows: BTreeMap::new(), patterns: Vec::new(), ids: vec![0] }
    }

    /// Pairs the buffer with the bytes of `pool` from `offset` on, until either ends.
    pub(crate) fn add(&mut self, buffer: &Buffer, pool: &[Piece], offset: usize) {
        let mut cursor = Cursor { runs: pool, offset };
        for segment in &buffer.segments {
            match segment {
                Segment::Piece(piece) => self.place(Row::of_piece(*piece), piece.device, &mut cursor),
                Segment::Paged(paged, chunk) => {
                    let mut chunk =
                        Chunk { paged, number: *chunk, first_ids: smallvec![None; paged.tables().len()] };
                    match &paged.parts {
                        Parts::Planes(all, selected) => {
                            self.add_planes(&mut chunk, &all[selected.clone()], &mut cursor)
                        }
                        Parts::Fields(all, selected) => {
                            self.add_fields(&mut chunk, &all[selected.clone()], &mut cursor)
                        }
                    }
                }
            }
        }
    }

    /// The rows piece by piece. Within a row, blocks that follow each other make one move.
    pub(crate) fn moves(&self, rows: &[Row]) -> Vec<Move> {
        if rows.first().is_some_and(|row| row.pattern != 0) {
            return self.strided_moves(rows);
        }
        let mut moves: Vec<Move> = Vec::with_capacity(rows.iter().map(|row| row.ids(self).len()).sum());
        for row in rows {
            let earlier = moves.len();
            let mut start = row.start;
            let mut done = 0;
            for &id in row.ids(self) {
                let length = (row.piece_bytes - start).min(row.length - done);
                if let Ok(id) = usize::try_from(id) {
                    let next = Move::new(row.caller + id * row.stride + start, row.pool + done, length);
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

    pub(crate) fn pattern_of(&self, row: &Row) -> Option<&Pattern> {
        self.patterns.get(row.pattern.checked_sub(1)?)
    }

    /// Keys and values that take turns in the pool are moved in turns, so that it is read only once.
    fn strided_moves(&self, rows: &[Row]) -> Vec<Move> {
        let mut moves = Vec::with_capacity(rows.len());
        for together in rows.chunk_by(|one, next| (one.pool..one.pool + one.length).contains(&next.pool)) {
            let earlier = moves.len();
            for row in together {
                let pattern = &self.patterns[row.pattern - 1];
                push_strided(&mut moves, &row.without_gaps(pattern), pattern, row.ids(self));
            }
            moves[earlier..].sort_by_key(|one| one.pool);
        }
        moves
    }

    /// Where a chunk's ids in one table start among the plan's.
    fn first_id(&mut self, chunk: &mut Chunk<'_>, table: usize) -> usize {
        *chunk.first_ids[table].get_or_insert_with(|| {
            let first = self.ids.len();
            self.ids.extend(chunk.paged.tables()[table].ids(chunk.number));
            first
        })
    }

    fn add_planes(&mut self, chunk: &mut Chunk<'_>, planes: &[Plane], cursor: &mut Cursor<'_>) {
        for &Plane { first, stride, table, .. } in planes {
            let ids = &chunk.paged.tables()[table];
            let count = ids.ids(chunk.number).len();
            let row = match ids.run(chunk.number).filter(|_| stride == first.length) {
                // Blocks that follow each other are one piece, as the slots of one of SGLang's pages are.
                Some(id) => Row::of_piece(Piece {
                    address: first.address + id * stride,
                    length: count * stride,
                    ..first
                }),
                None => Row::of_blocks(first, stride, self.first_id(chunk, table), count),
            };
            self.place(row, first.device, cursor);
        }
    }

    fn add_fields(&mut self, chunk: &mut Chunk<'_>, fields: &[Field], cursor: &mut Cursor<'_>) {
        for field in fields {
            let first = Piece { address: field.address, length: field.pattern.span(), device: field.device };
            let mut row = Row::of_blocks(first, 0, self.first_id(chunk, field.table), 1);
            row.pattern = field.pattern.number_in(&mut self.patterns);
            self.place(row, field.device, &mut Cursor { offset: cursor.offset + field.offset, ..*cursor });
        }
        cursor.offset += chunk.paged.chunk_bytes();
    }

    fn place(&mut self, mut row: Row, device: Option<u16>, cursor: &mut Cursor<'_>) {
        let rows = self.rows.entry(Route { device, is_strided: row.pattern != 0 }).or_default();
        while row.length > 0 {
            let Some(run) = cursor.rest_of_run() else { return };
            row.pool = run.address;
            let placed = row.split_off(run.length);
            cursor.offset += placed.length;
            rows.push(placed);
        }
    }
}

/// The pieces along a pattern's innermost axis make one move, unless each has a slot of its own.
fn push_strided(moves: &mut Vec<Move>, row: &Row, pattern: &Pattern, slots: &[i64]) {
    let (inner, piece_bytes) = (pattern.axes[0], pattern.piece_bytes);
    let (mut at, end) = (row.start, row.start + row.length);
    while at < end {
        let (piece, within) = (at / piece_bytes, at % piece_bytes);
        let length = (piece_bytes - within).min(end - at);
        let repeats = length == piece_bytes && inner.slots == 0;
        let count = if repeats { (inner.size - piece % inner.size).min((end - at) / length) } else { 1 };
        let place = pattern.locate(piece);
        if let Ok(slot) = usize::try_from(slots[place.slots]) {
            let caller = row.caller + pattern.offset_of(slot) + place.caller + within;
            let pool = row.pool.wrapping_add(place.pool + within);
            moves.push(Move {
                caller,
                pool,
                length,
                count,
                caller_step: inner.caller,
                pool_step: inner.pool,
            });
        }
        at += count * length;
    }
}

fn continues(last: &Move, next: &Move) -> bool {
    last.caller + last.length == next.caller && last.pool + last.length == next.pool
}

/// A chunk that is being added to a plan.
struct Chunk<'a> {
    paged: &'a Paged,
    number: usize,
    /// For each table, once a row has needed it.
    first_ids: SmallVec<[Option<usize>; 4]>,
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
