//! A load from a chunk that is in another order than the caller's memory, or of which the caller needs a share.

use crate::error::BadTable;

/// Enough for blocks, runs of tokens, tokens, heads and a head's values.
const AXES: usize = 5;

/// One dimension of what is copied. `gather.cu` declares the same fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    /// How many steps it has.
    pub size: usize,
    /// The bytes of a step in the chunk.
    pub pool: usize,
    /// The bytes of a step in the caller's memory.
    pub caller: usize,
    /// How far a step goes in the table of slots.
    pub slots: usize,
}

impl Axis {
    const NONE: Self = Self { size: 1, pool: 0, caller: 0, slots: 0 };
}

/// Pieces in the order in which they lie in a chunk, each with its place in paged memory. A *slot* numbers a token's
/// place there. `gather.cu` declares the same fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pattern {
    /// The innermost is first.
    pub(crate) axes: [Axis; AXES],
    pub(crate) piece_bytes: usize,
    pub(crate) block_tokens: usize,
    pub(crate) block_stride: usize,
    pub(crate) token_stride: usize,
}

impl Pattern {
    /// `axes` are in any order, and index items of `item_bytes`. None if two items would overlap in the chunk.
    pub fn new(
        mut axes: Vec<Axis>,
        item_bytes: usize,
        block_tokens: usize,
        block_stride: usize,
        token_stride: usize,
    ) -> Option<Self> {
        axes.retain(|axis| axis.size != 1);
        axes.sort_by_key(|axis| axis.pool);
        let mut piece_bytes = item_bytes;
        let mut span = item_bytes;
        let mut kept: Vec<Axis> = Vec::new();
        for axis in axes {
            if axis.size == 0 || axis.pool < span {
                return None;
            }
            span = span.checked_add(axis.pool.checked_mul(axis.size - 1)?)?;
            match kept.last_mut() {
                None if axis == (Axis { pool: piece_bytes, caller: piece_bytes, slots: 0, ..axis }) => {
                    piece_bytes *= axis.size;
                }
                Some(last) if continues(last, &axis) => last.size *= axis.size,
                _ => kept.push(axis),
            }
        }
        // The kernel counts within a pattern in 32 bits.
        if kept.len() > AXES || item_bytes == 0 || block_tokens == 0 || u32::try_from(span).is_err() {
            return None;
        }
        let axes = std::array::from_fn(|index| kept.get(index).copied().unwrap_or(Axis::NONE));
        Some(Self { axes, piece_bytes, block_tokens, block_stride, token_stride })
    }

    /// One more than its place in a list, to which it is added if it is new.
    pub(crate) fn number_in(&self, patterns: &mut Vec<Self>) -> usize {
        if let Some(place) = patterns.iter().rposition(|other| other == self) {
            return place + 1;
        }
        patterns.push(*self);
        patterns.len()
    }

    /// The bytes of the chunk from its first piece to the end of its last.
    pub(crate) fn span(&self) -> usize {
        self.piece_bytes + self.reach(|axis| axis.pool)
    }

    /// How many slots it looks up.
    pub(crate) fn slots(&self) -> usize {
        1 + self.reach(|axis| axis.slots)
    }

    /// Where a slot is in the caller's memory.
    pub(crate) fn offset_of(&self, slot: usize) -> usize {
        slot / self.block_tokens * self.block_stride + slot % self.block_tokens * self.token_stride
    }

    /// How many bytes of its pieces lie before this offset in its span.
    pub(crate) fn bytes_before(&self, mut offset: usize) -> usize {
        let mut pieces = 0;
        for axis in self.axes.iter().rev().filter(|axis| axis.size > 1) {
            let step = (offset / axis.pool).min(axis.size - 1);
            offset -= step * axis.pool;
            pieces = pieces * axis.size + step;
        }
        pieces * self.piece_bytes + offset.min(self.piece_bytes)
    }

    /// The sum of the steps that lead to a piece.
    pub(crate) fn locate(&self, mut piece: usize) -> Axis {
        let mut sum = Axis::NONE;
        for axis in self.axes.iter().take_while(|axis| axis.size > 1) {
            let step = piece % axis.size;
            piece /= axis.size;
            sum.pool += step * axis.pool;
            sum.caller += step * axis.caller;
            sum.slots += step * axis.slots;
        }
        sum
    }

    fn reach(&self, step: impl Fn(&Axis) -> usize) -> usize {
        self.axes.iter().map(|axis| (axis.size - 1) * step(axis)).sum()
    }
}

fn continues(inner: &Axis, outer: &Axis) -> bool {
    let size = inner.size;
    (outer.pool, outer.caller, outer.slots) == (size * inner.pool, size * inner.caller, size * inner.slots)
}

/// Some heads of one paged tensor, such as a layer's keys, and where a chunk has them.
#[derive(Clone, Debug)]
pub struct Field {
    /// Its pieces.
    pub pattern: Pattern,
    /// Where the first piece is in the chunk.
    pub offset: usize,
    /// Where the first piece of slot 0 goes.
    pub address: usize,
    /// The bytes from there to the tensor's end.
    pub room: usize,
    /// The CUDA device that the tensor is on, unless it is on the host.
    pub device: Option<u16>,
    /// Which table of slots it uses.
    pub table: usize,
}

impl Field {
    /// Whether any slot that fits another field fits this one.
    pub(crate) fn has_room_for_all_of(&self, other: &Self) -> bool {
        (&self.pattern, self.table) == (&other.pattern, other.table) && self.room >= other.room
    }

    /// Checks that each slot's pieces end within the tensor. A negative slot is passed over.
    pub(crate) fn check_slots(&self, slots: &[i64]) -> Result<(), BadTable> {
        let reach = self.pattern.piece_bytes + self.pattern.reach(|axis| axis.caller);
        let fits = |slot: i64| {
            u32::try_from(slot).is_ok_and(|slot| self.pattern.offset_of(slot as usize) + reach <= self.room)
        };
        slots
            .iter()
            .find(|&&slot| slot >= 0 && !fits(slot))
            .map_or(Ok(()), |&slot| Err(BadTable::NoSuchSlot(slot)))
    }
}
