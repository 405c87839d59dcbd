//! What every copy comes down to: contiguous bytes, and a direction.

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// A save.
    ToPool,
    /// A load.
    FromPool,
}

/// Bytes that are contiguous on both sides.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub(crate) caller: usize,
    pub(crate) pool: usize,
    pub(crate) length: usize,
}

impl Move {
    /// The source and the destination.
    pub(crate) fn ends(&self, direction: Direction) -> (usize, usize) {
        match direction {
            Direction::ToPool => (self.caller, self.pool),
            Direction::FromPool => (self.pool, self.caller),
        }
    }

    /// Takes off the first `length` bytes, or all that there are.
    pub(super) fn split_off(&mut self, length: usize) -> Self {
        let first = Self { length: length.min(self.length), ..*self };
        self.caller += first.length;
        self.pool += first.length;
        self.length -= first.length;
        first
    }
}
