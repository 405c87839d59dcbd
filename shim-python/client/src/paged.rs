//! An engine's paged memory as the buffers of a run of chunks. The block ids are checked once, for all of them.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::error::BadTable;
use crate::piece::Piece;
use crate::strided::Field;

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

/// The ids of a run of chunks in one block table. A negative id stands for bytes that a load passes over.
pub(crate) struct Table {
    ids: Vec<i64>,
    per_chunk: usize,
    highest: i64,
    has_gap: bool,
    /// For each chunk, whether each of its ids is one more than the last.
    is_run: Vec<bool>,
}

impl Table {
    fn new(chunks: usize, ids: Vec<i64>) -> Result<Self, BadTable> {
        let per_chunk = ids.len().checked_div(chunks).unwrap_or(0);
        if per_chunk * chunks != ids.len() {
            return Err(BadTable::Uneven(ids.len(), chunks));
        }
        let is_run =
            |ids: &[i64]| ids[0] >= 0 && ids.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
        Ok(Self {
            per_chunk,
            highest: ids.iter().copied().max().unwrap_or(-1),
            has_gap: ids.iter().any(|&id| id < 0),
            is_run: ids.chunks(per_chunk.max(1)).map(is_run).collect(),
            ids,
        })
    }

    pub(crate) fn ids(&self, chunk: usize) -> &[i64] {
        &self.ids[chunk * self.per_chunk..][..self.per_chunk]
    }

    /// A chunk's first block, if the others follow it.
    pub(crate) fn run(&self, chunk: usize) -> Option<usize> {
        self.is_run.get(chunk).filter(|&&is_run| is_run).map(|_| self.ids(chunk)[0] as usize)
    }
}

/// The ids of a run of chunks in each block table.
pub struct Tables {
    chunks: usize,
    tables: Vec<Table>,
}

impl Tables {
    /// Each table has the chunks' ids end to end, and as many for each.
    pub fn new(chunks: usize, tables: Vec<Vec<i64>>) -> Result<Self, BadTable> {
        let tables = tables.into_iter().map(|ids| Table::new(chunks, ids)).collect::<Result<_, _>>()?;
        Ok(Self { chunks, tables })
    }

    fn get(&self, table: usize) -> Result<&Table, BadTable> {
        self.tables.get(table).ok_or(BadTable::Missing(table))
    }
}

/// What a chunk is made of.
pub(crate) enum Parts {
    /// Whole blocks, plane by plane.
    Planes(Arc<[Plane]>, Range<usize>),
    /// Fields in another writer's order. The ids are slots.
    Fields(Arc<[Field]>, Range<usize>),
}

/// Chunks that differ only in their ids.
pub struct Paged {
    pub(crate) parts: Parts,
    tables: Arc<Tables>,
    chunk_bytes: usize,
    pub(crate) devices: SmallVec<[u16; 1]>,
    pub(crate) is_storable: bool,
}

impl Paged {
    /// The blocks that `tables` lists, in the planes that are `selected`.
    pub fn of_planes(
        all: Arc<[Plane]>,
        selected: Range<usize>,
        tables: Arc<Tables>,
    ) -> Result<Self, BadTable> {
        let planes = &all[selected.clone()];
        let mut chunk_bytes = 0;
        let mut is_storable = true;
        for plane in planes {
            let table = tables.get(plane.table)?;
            if table.highest >= plane.blocks as i64 {
                return Err(BadTable::NoSuchBlock(table.highest, plane.blocks));
            }
            chunk_bytes += table.per_chunk * plane.first.length;
            is_storable &= !table.has_gap;
        }
        let devices = distinct(planes.iter().filter_map(|plane| plane.first.device));
        Ok(Self { parts: Parts::Planes(all, selected), tables, chunk_bytes, devices, is_storable })
    }

    /// The fields that are `selected`, of chunks that can only be loaded. It checks that every piece is within its
    /// chunk, and within its tensor.
    pub fn of_fields(
        all: Arc<[Field]>,
        selected: Range<usize>,
        tables: Arc<Tables>,
        chunk_bytes: usize,
    ) -> Result<Self, BadTable> {
        let fields = &all[selected.clone()];
        let mut checked: Option<&Field> = None;
        for field in fields {
            if field.offset.saturating_add(field.pattern.span()) > chunk_bytes {
                return Err(BadTable::PastChunk(chunk_bytes));
            }
            // A model's layers are mostly alike.
            if checked.is_some_and(|last| field.has_room_for_all_of(last)) {
                continue;
            }
            let table = tables.get(field.table)?;
            if tables.chunks > 0 && table.per_chunk != field.pattern.slots() {
                return Err(BadTable::Missing(field.table));
            }
            field.check_slots(&table.ids)?;
            checked = Some(field);
        }
        let devices = distinct(fields.iter().filter_map(|field| field.device));
        Ok(Self { parts: Parts::Fields(all, selected), tables, chunk_bytes, devices, is_storable: false })
    }

    /// How many chunks there are.
    pub fn chunks(&self) -> usize {
        self.tables.chunks
    }

    /// Those of one chunk, with the ones that are passed over.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_bytes
    }

    pub(crate) fn tables(&self) -> &[Table] {
        &self.tables.tables
    }
}

fn distinct(devices: impl Iterator<Item = u16>) -> SmallVec<[u16; 1]> {
    let mut distinct = SmallVec::new();
    for device in devices {
        if !distinct.contains(&device) {
            distinct.push(device);
        }
    }
    distinct
}
