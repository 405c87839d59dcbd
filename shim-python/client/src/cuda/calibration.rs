//! Tries each method on an engine's own blocks, checks the bytes, times it, and keeps the cheapest that was right.
//!
//! A method's bytes are compared with those of single copies, the driver's plainest call, and those with what was
//! written. The blocks get their contents back afterwards.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::{Channel, Method, STAGE_BYTES};
use super::device::{Device, fill_stage};
use super::kernel::BLOCKS;
use crate::buffer::Batch;
use crate::copy::{Direction, Move, Plan, Row};
use crate::error::{Fault, Result};
use crate::piece::Piece;

/// The best of this many counts.
const TIMINGS: usize = 3;
/// Strided pieces are small, and single copies of more of them would hold up an engine's start.
const STRIDED_PIECES: usize = 8192;

/// Nobody waits for a save, so it gains nothing by going faster than a GPU makes KV, in bytes a second.
const FAST_ENOUGH_TO_SAVE: f64 = 4e9;
/// One request waits for a load, but all that are running wait for the multiprocessors that a kernel takes.
const RUNNING_REQUESTS: f64 = 8.0;

/// How one method did in one direction.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The CUDA device.
    pub device: u16,
    /// The direction.
    pub direction: Direction,
    /// Whether the load was from a chunk in another order.
    pub is_strided: bool,
    /// The method.
    pub method: Method,
    /// Its speed in bytes a second, or why it cannot be used.
    pub outcome: std::result::Result<f64, String>,
    /// Whether it is the one that is used.
    pub is_chosen: bool,
}

impl Trial {
    /// The seconds that a byte costs all requests together, and then those that it takes.
    fn cost(&self, multiprocessors: u32) -> Option<(f64, f64)> {
        let seconds = self.outcome.as_ref().ok()?.recip();
        let waited = match self.direction {
            Direction::FromPool => seconds,
            Direction::ToPool => seconds.max(FAST_ENOUGH_TO_SAVE.recip()),
        };
        let taken = if self.method == Method::Kernel { BLOCKS.min(multiprocessors) } else { 0 };
        Some((waited + seconds * RUNNING_REQUESTS * f64::from(taken) / f64::from(multiprocessors), seconds))
    }
}

/// `open` gives the device with an ordinal.
pub(crate) fn calibrate(
    batch: &Batch,
    methods: &[Method],
    open: impl Fn(u16) -> Result<Arc<Device>>,
) -> Result<Vec<Trial>> {
    let mut plan = Plan::new(Direction::ToPool);
    for buffer in &batch.buffers {
        plan.add(buffer, &[Piece { address: 0, length: buffer.length() as usize, device: None }], 0);
    }
    let mut trials = Vec::new();
    for (route, rows) in &plan.rows {
        let Some(ordinal) = route.device else { continue };
        let rows = &without_overlaps(&plan, rows);
        if rows.is_empty() {
            return Err(Fault::Misuse("the buffers have no whole block to try".into()));
        }
        let device = open(ordinal)?;
        let loads = choose(&device, &plan, rows, Direction::FromPool, methods)?;
        if route.is_strided {
            trials.extend(loads);
            continue;
        }
        let saves = choose(&device, &plan, rows, Direction::ToPool, methods)?;
        if [&loads, &saves].iter().any(|tried| tried.iter().all(|trial| trial.outcome.is_err())) {
            device.take_out_of_use(format!("no method copies rightly on CUDA device {ordinal}"));
        }
        trials.extend(loads);
        trials.extend(saves);
    }
    Ok(trials)
}

/// Enough leading rows to fill a channel's buffer, less those that skip a block or share memory with another, as
/// layers that share their KV do. Such a row would not give back what was written to it.
fn without_overlaps(plan: &Plan, rows: &[Row]) -> Vec<Row> {
    let mut ends: BTreeMap<usize, usize> = BTreeMap::new();
    let mut kept = Vec::new();
    let strided = rows.first().and_then(|row| plan.pattern_of(row));
    let mut room =
        strided.map_or(STAGE_BYTES, |pattern| STAGE_BYTES.min(STRIDED_PIECES * pattern.piece_bytes));
    for mut rest in rows.iter().copied() {
        if room == 0 {
            break;
        }
        let row = rest.split_off(room);
        let mut own_bytes = 0;
        for piece in plan.moves(&[row]).into_iter().flat_map(Move::pieces) {
            let end = piece.caller + piece.length;
            if ends.range(..end).next_back().is_none_or(|(_, &earlier_end)| earlier_end <= piece.caller) {
                ends.insert(piece.caller, end);
                own_bytes += piece.length;
            }
        }
        if own_bytes == row.length {
            room -= row.length;
            kept.push(row);
        }
    }
    kept
}

fn choose(
    device: &Arc<Device>,
    plan: &Plan,
    rows: &[Row],
    direction: Direction,
    methods: &[Method],
) -> Result<Vec<Trial>> {
    let ordinal = device.context.ordinal;
    let multiprocessors = device.context.multiprocessors()?;
    let is_strided = rows.iter().any(|row| row.pattern != 0);
    device.with_channel(direction, |channel| {
        let (rows, _) = fill_stage(&mut rows.iter().copied().peekable(), channel.stage.handle);
        let outcomes = Sample { channel, plan, rows, patterns: 0 }.try_each(methods, direction);
        let outcomes = match outcomes {
            Err(Fault::Device(reason)) => vec![Err(reason); methods.len()],
            outcomes => outcomes?,
        };
        let trial = |(&method, outcome)| Trial {
            device: ordinal,
            direction,
            is_strided,
            method,
            outcome,
            is_chosen: false,
        };
        let mut trials: Vec<Trial> = methods.iter().zip(outcomes).map(trial).collect();

        let costs = trials.iter().filter_map(|trial| Some((trial.method, trial.cost(multiprocessors)?)));
        let cheapest =
            costs.min_by(|(_, one), (_, other)| one.0.total_cmp(&other.0).then(one.1.total_cmp(&other.1)));
        let cheapest = cheapest.map(|(method, _)| method);
        trials.iter_mut().for_each(|trial| trial.is_chosen = Some(trial.method) == cheapest);
        if is_strided {
            channel.strided_method = cheapest;
        } else if let Some(cheapest) = cheapest {
            channel.method = cheapest;
        }
        Ok(trials)
    })
}

/// Some of the engine's blocks, paired with a channel's buffer.
struct Sample<'a> {
    channel: &'a mut Channel,
    plan: &'a Plan,
    rows: Vec<Row>,
    patterns: u64,
}

impl Sample<'_> {
    fn try_each(
        &mut self,
        methods: &[Method],
        direction: Direction,
    ) -> Result<Vec<std::result::Result<f64, String>>> {
        self.run(Method::Single, Direction::ToPool)?;
        let original = self.stage().to_vec();
        let mut outcomes = Vec::new();
        for &method in methods {
            outcomes.push(match self.speed_of(method, direction) {
                Err(Fault::Device(reason)) => Err(reason),
                speed => Ok(speed?),
            });
        }
        self.stage().copy_from_slice(&original);
        self.run(Method::Single, Direction::FromPool)?;
        Ok(outcomes)
    }

    fn speed_of(&mut self, method: Method, direction: Direction) -> Result<f64> {
        let pattern = self.next_pattern();
        let used_for = |way| if way == direction { method } else { Method::Single };
        self.stage().copy_from_slice(&pattern);
        self.run(used_for(Direction::FromPool), Direction::FromPool)?;
        self.stage().fill(0);
        self.run(used_for(Direction::ToPool), Direction::ToPool)?;
        if self.stage() != pattern {
            return Err(Fault::Device("it gave wrong bytes".into()));
        }

        let mut best = Duration::MAX;
        for _ in 0..TIMINGS {
            let start = Instant::now();
            self.run(method, direction)?;
            best = best.min(start.elapsed());
        }
        Ok(pattern.len() as f64 / best.as_secs_f64())
    }

    /// No two words are alike, within a pattern or between two, so a misplaced or a stale piece shows.
    fn next_pattern(&mut self) -> Vec<u8> {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        self.patterns += 1;
        let length = self.stage().len();
        let mut pattern = Vec::with_capacity(length + 8);
        for word in 0..length.div_ceil(8) as u64 {
            pattern.extend((self.patterns << 32 | word).wrapping_mul(ODD).to_be_bytes());
        }
        pattern.truncate(length);
        pattern
    }

    fn run(&mut self, method: Method, direction: Direction) -> Result<()> {
        self.channel.run(method, self.plan, &self.rows, direction)
    }

    fn stage(&mut self) -> &mut [u8] {
        let length = self.rows.iter().map(|row| row.length).sum();
        // SAFETY: the rows fit the buffer, which the device touches only within `run`.
        unsafe { std::slice::from_raw_parts_mut(self.channel.stage.handle as *mut u8, length) }
    }
}
