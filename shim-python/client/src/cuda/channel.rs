//! One direction of one device: a stream that lasts, a small pinned buffer, and the method that moves the bytes.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::context::{Context, Owned};
use super::driver::{ACCESS_ANY, ACCESS_IN_STREAM_ORDER, Driver, STREAM_NON_BLOCKING};
use super::kernel::{Kernel, Launch};
use crate::copy::{Direction, Move, Plan, Row};
use crate::error::{Fault, Result};

pub(super) const STAGE_BYTES: usize = 16 << 20;
/// The device starts on one batch while the next is made.
const BATCH_PIECES: usize = 2048;

/// A way to move bytes between a device and pinned memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// The gather kernel, which is as fast for small pieces as for large ones.
    Kernel,
    /// The copy engines, with `cuMemcpyBatchAsync`. It needs a driver for CUDA 12.8 or later.
    Batch,
    /// The copy engines, with one `cuMemcpyAsync` for each piece.
    Single,
}

impl Method {
    /// Every method.
    pub const ALL: [Self; 3] = [Self::Kernel, Self::Batch, Self::Single];

    /// What settings and logs call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Batch => "batch",
            Self::Single => "single",
        }
    }
}

pub(super) struct Channel {
    pub(super) method: Method,
    /// None if no method is right.
    pub(super) strided_method: Option<Method>,
    /// For bytes whose place in the pool is not registered yet.
    pub(super) stage: Owned,
    stream: Owned,
    kernel: Option<Kernel>,
    context: Arc<Context>,
    timeout: Duration,
}

impl Channel {
    /// Until the device is calibrated, it uses the copy engines.
    pub(super) fn open(context: &Arc<Context>, timeout: Duration) -> Result<Self> {
        // SAFETY: the calls are a pair, and a channel that is stuck is never dropped.
        let stream = unsafe {
            Owned::new(
                context,
                |driver, out| driver.create_stream(out, STREAM_NON_BLOCKING),
                Driver::destroy_stream,
            )
        }?;
        let method = if context.driver.has_batches() { Method::Batch } else { Method::Single };
        Ok(Self {
            method,
            strided_method: Some(method),
            stage: Owned::host_memory(context, STAGE_BYTES)?,
            stream,
            kernel: None,
            context: context.clone(),
            timeout,
        })
    }

    /// The rows are all strided, or none is.
    pub(super) fn method_for(&self, rows: &[Row]) -> Result<Method> {
        if rows.first().is_none_or(|row| row.pattern == 0) {
            return Ok(self.method);
        }
        self.strided_method.ok_or_else(|| Fault::Device("no method makes strided copies rightly".into()))
    }

    /// Moves rows whose pool side is pinned, each within one registration. After a fault none is in flight, unless
    /// that is `Fault::Stuck`.
    pub(super) fn run(
        &mut self,
        method: Method,
        plan: &Plan,
        rows: &[Row],
        direction: Direction,
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let stream = self.stream.handle;
        match method {
            Method::Kernel => {
                if self.kernel.is_none() {
                    self.kernel = Some(Kernel::load(&self.context)?);
                }
                let kernel = self.kernel.as_ref().expect("it has been loaded");
                for launch in Launch::all_for(plan, rows) {
                    // SAFETY: each launch is waited for, and a buffer's maker has vouched for its memory.
                    self.finish(|driver| unsafe { kernel.launch(driver, stream, &launch, direction) })?;
                }
                Ok(())
            }
            Method::Batch => self.finish(|driver| {
                let moves: Vec<Move> = plan.moves(rows).into_iter().flat_map(Move::pieces).collect();
                moves.chunks(BATCH_PIECES).try_for_each(|batch| self.enqueue_batch(driver, batch, direction))
            }),
            Method::Single => self.finish(|driver| {
                for piece in plan.moves(rows).into_iter().flat_map(Move::pieces) {
                    let (from, to) = piece.ends(direction);
                    // SAFETY: the copy is waited for, and a buffer's maker has vouched for its memory.
                    unsafe { driver.copy(to, from, piece.length, stream) }?;
                }
                Ok(())
            }),
        }
    }

    fn enqueue_batch(&self, driver: &Driver, moves: &[Move], direction: Direction) -> Result<()> {
        let (from, to): (Vec<usize>, Vec<usize>) = moves.iter().map(|piece| piece.ends(direction)).unzip();
        let lengths: Vec<usize> = moves.iter().map(|piece| piece.length).collect();
        // No stream writes to a chunk that is held, so the driver may read it whenever it likes.
        let access = if direction == Direction::FromPool { ACCESS_ANY } else { ACCESS_IN_STREAM_ORDER };
        // SAFETY: the copies are waited for, and a buffer's maker has vouched for its memory.
        unsafe { driver.copy_batch(&to, &from, &lengths, access, self.stream.handle) }
    }

    /// Waits for what `enqueue` has put on the stream, even if it failed halfway.
    fn finish(&self, enqueue: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        let enqueued = self.context.enter(enqueue);
        // SAFETY: the stream is this channel's own.
        let is_idle =
            self.context.poll(self.timeout, |driver| unsafe { driver.is_idle(self.stream.handle) })?;
        if !is_idle {
            return Err(Fault::Stuck(self.context.ordinal));
        }
        enqueued
    }
}
