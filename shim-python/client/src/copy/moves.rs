//! What every copy comes down to: contiguous bytes, and a direction.

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// A save.
    ToPool,
    /// A load.
    FromPool,
}

/// Pieces that are each contiguous on both sides. Only a strided load has more than one in a move.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub(crate) caller: usize,
    pub(crate) pool: usize,
    /// Of each piece.
    pub(crate) length: usize,
    pub(crate) count: usize,
    pub(crate) caller_step: usize,
    pub(crate) pool_step: usize,
}

impl Move {
    pub(crate) fn new(caller: usize, pool: usize, length: usize) -> Self {
        Self { caller, pool, length, count: 1, caller_step: 0, pool_step: 0 }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count * self.length
    }

    /// The source and the destination of the first piece.
    pub(crate) fn ends(&self, direction: Direction) -> (usize, usize) {
        match direction {
            Direction::ToPool => (self.caller, self.pool),
            Direction::FromPool => (self.pool, self.caller),
        }
    }

    pub(crate) fn piece(&self, index: usize) -> Self {
        Self::new(self.caller + index * self.caller_step, self.pool + index * self.pool_step, self.length)
    }

    pub(crate) fn pieces(self) -> impl Iterator<Item = Self> {
        (0..self.count).map(move |index| self.piece(index))
    }

    /// Takes off the first `length` bytes, or all that there are. Several pieces go together.
    pub(super) fn split_off(&mut self, length: usize) -> Self {
        let first =
            Self { length: if self.count > 1 { self.length } else { length.min(self.length) }, ..*self };
        self.caller += first.length;
        self.pool += first.length;
        self.length -= first.length;
        first
    }
}
