//! The one copy between a caller's memory and the pool, each of which may be in pieces.

mod crew;
pub(crate) mod host;
mod loops;
mod plan;

pub(crate) use self::plan::{Plan, Row};
use crate::attachment::Attachment;
use crate::buffer::Batch;
use crate::error::Result;
use crate::session::Session;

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
    fn split_off(&mut self, length: usize) -> Self {
        let first = Self { length: length.min(self.length), ..*self };
        self.caller += first.length;
        self.pool += first.length;
        self.length -= first.length;
        first
    }
}

impl Session {
    /// Returns when every byte has arrived. After a fault none is in flight, unless that is `Fault::Stuck`.
    pub(crate) fn copy(&self, plan: &Plan, batch: &Batch, attachment: &Attachment) -> Result<()> {
        if plan.rows.is_empty() {
            return Ok(());
        }
        self.wait_for_events(batch)?;
        for (&place, rows) in &plan.rows {
            match place {
                None => host::copy(&plan.moves(rows), plan.direction, self.options.copy_threads),
                Some(ordinal) => self.device(ordinal)?.copy(plan, rows, &attachment.pinned)?,
            }
        }
        Ok(())
    }
}
