//! One CUDA device's copies. Each direction has a channel, so loads and saves run at once.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::channel::{Channel, STAGE_BYTES};
use super::context::Context;
use super::pinned::Pinned;
use crate::buffer::Event;
use crate::copy::{Direction, Move, Plan, Row, host};
use crate::error::{Fault, Result};

pub(crate) struct Device {
    pub(crate) context: Arc<Context>,
    loads: Mutex<Channel>,
    saves: Mutex<Channel>,
    /// Why nothing is copied any more.
    out_of_use: Mutex<Option<String>>,
    timeout: Duration,
    copy_threads: usize,
}

impl Device {
    pub(crate) fn open(ordinal: u16, timeout: Duration, copy_threads: usize) -> Result<Self> {
        let context = Context::retain(ordinal)?;
        let loads = Mutex::new(Channel::open(&context, timeout)?);
        let saves = Mutex::new(Channel::open(&context, timeout)?);
        Ok(Self { context, loads, saves, out_of_use: Mutex::default(), timeout, copy_threads })
    }

    /// The host waits, and not the stream: a copy that was queued behind the event could not be called off.
    pub(crate) fn wait_for(&self, event: &Event) -> Result<()> {
        self.check()?;
        // SAFETY: the event's maker has vouched for it.
        if self.context.poll(self.timeout, |driver| unsafe { driver.has_happened(event.handle) })? {
            return Ok(());
        }
        let ordinal = self.context.ordinal;
        let timeout = self.timeout;
        Err(Fault::Device(format!("the work before a copy on CUDA device {ordinal} took over {timeout:?}")))
    }

    /// It never waits for registration: what is not registered goes through the channel's buffer.
    pub(crate) fn copy(self: &Arc<Self>, plan: &Plan, rows: &[Row], pinned: &Pinned) -> Result<()> {
        let (direct, staged) = pinned.sort(rows);
        self.with_channel(plan.direction, |channel| {
            channel.run(channel.method_for(rows)?, plan, &direct, plan.direction)?;
            let mut staged = staged.into_iter().peekable();
            while staged.peek().is_some() {
                let (rows, to_pool) = fill_stage(&mut staged, channel.stage.handle);
                self.copy_staged(channel, plan, &rows, &to_pool)?;
            }
            Ok(())
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.out_of_use.lock().unwrap().clone().map_or(Ok(()), |reason| Err(Fault::Device(reason)))
    }

    pub(super) fn take_out_of_use(&self, reason: String) {
        *self.out_of_use.lock().unwrap() = Some(reason);
    }

    /// If `work` gets stuck, the device is taken out of use, and what it may still touch is never freed.
    pub(super) fn with_channel<T>(
        self: &Arc<Self>,
        direction: Direction,
        work: impl FnOnce(&mut Channel) -> Result<T>,
    ) -> Result<T> {
        let mut channel = self.channel(direction);
        self.check()?;
        let outcome = work(&mut channel);
        if let Err(stuck @ Fault::Stuck(_)) = &outcome {
            self.take_out_of_use(format!("nothing is cached any more, since {stuck}"));
            std::mem::forget(self.clone());
        }
        outcome
    }

    fn channel(&self, direction: Direction) -> MutexGuard<'_, Channel> {
        match direction {
            Direction::ToPool => self.saves.lock().unwrap(),
            Direction::FromPool => self.loads.lock().unwrap(),
        }
    }

    fn copy_staged(&self, channel: &mut Channel, plan: &Plan, rows: &[Row], to_pool: &[Move]) -> Result<()> {
        if plan.direction == Direction::FromPool {
            host::copy(to_pool.to_vec(), plan.direction, self.copy_threads);
        }
        channel.run(channel.method_for(rows)?, plan, rows, plan.direction)?;
        if plan.direction == Direction::ToPool {
            host::copy(to_pool.to_vec(), plan.direction, self.copy_threads);
        }
        Ok(())
    }
}

/// Takes as many bytes as the buffer at `stage` holds. Returns their rows, which now name the buffer as their pool,
/// and the moves between the buffer and the real pool.
pub(super) fn fill_stage(
    waiting: &mut std::iter::Peekable<impl Iterator<Item = Row>>,
    stage: usize,
) -> (Vec<Row>, Vec<Move>) {
    let mut rows = Vec::new();
    let mut moves = Vec::new();
    let mut used = 0;
    while let Some(rest) = waiting.peek_mut().filter(|_| used < STAGE_BYTES) {
        let row = rest.split_off(STAGE_BYTES - used);
        rows.push(Row { pool: stage + used, ..row });
        moves.push(Move::new(stage + used, row.pool, row.length));
        used += row.length;
        waiting.next_if(|rest| rest.length == 0);
    }
    (rows, moves)
}
