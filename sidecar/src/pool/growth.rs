//! Puts memory behind the pool and its records a step at a time, in the background, so that serving starts at
//! once.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use kvsidecar_protocol::Extent;
use tracing::{info, warn};

use super::data::Data;
use super::mapping::Mapping;
use super::records::Records;

const RETRY: Duration = Duration::from_secs(2);
const REPORT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Progress {
    ready: u64,
    stuck: bool,
}

pub(crate) struct Growth {
    data: Data,
    records: Records,
    progress: Mutex<Progress>,
    /// The most that a write has waited long for.
    overdue: AtomicU64,
}

impl Growth {
    /// Returns once the first step, and all up to `in_use`, has memory.
    pub(crate) fn start(data: Data, records: Records, in_use: u64) -> Result<Arc<Self>> {
        let (reserved, covered) = (data.reserved_bytes()?, records.covered_bytes()?);
        let ready = data.round_up(in_use.max(1)).max(data.round_down(reserved.min(covered)));
        let kept = reserved.min(ready);
        (records.cover(covered, ready).and_then(|()| data.reserve(kept..ready)))
            .with_context(|| format!("cannot reserve the pool's first {}", ByteSize(ready)))?;

        let progress = Mutex::new(Progress { ready, stuck: false });
        let growth = Arc::new(Self { data, records, progress, overdue: AtomicU64::new(0) });
        let background = growth.clone();
        std::thread::Builder::new().name("growth".into()).spawn(move || background.run(kept, ready))?;
        Ok(growth)
    }

    pub(crate) fn mapping(&self) -> Arc<Mapping> {
        self.data.mapping.clone()
    }

    /// For a range that is ready, ends with a page, and that nobody else is using.
    pub(crate) fn zero(&self, extent: Extent) {
        self.data.zero(extent);
    }

    pub(crate) fn ready_bytes(&self) -> u64 {
        self.progress.lock().unwrap().ready
    }

    /// Whether more bytes than `ready` have memory already, or soon will.
    pub(crate) fn is_going_past(&self, ready: u64) -> bool {
        let progress = *self.progress.lock().unwrap();
        progress.ready > ready || (progress.ready < self.data.bytes() && !progress.stuck)
    }

    /// Leaves the slow part of each step up to `bytes` for later.
    pub(crate) fn hurry_to(&self, bytes: u64) {
        self.overdue.fetch_max(bytes, Ordering::Relaxed);
    }

    /// The first `kept` bytes are as an earlier sidecar left them.
    fn run(&self, kept: u64, ready: u64) {
        let (size_bytes, started) = (self.data.bytes(), Instant::now());
        // These have their memory, so a failure only leaves them slower.
        let prepare = |step| _ = self.data.prepare(step);
        self.steps(kept..ready).for_each(prepare);
        let mut hurried = Vec::new();
        // Writes may be waiting for growth, so it goes first for as long as it can.
        let mut old_steps = self.steps(0..kept);
        let mut adopt_the_rest = || old_steps.by_ref().for_each(|step| _ = self.data.adopt(step));

        let mut reported = Instant::now();
        for step in self.steps(ready..size_bytes) {
            while let Err(error) = self.grow(step.clone(), &mut hurried) {
                if !self.publish(Progress { ready: step.start, stuck: true }).stuck {
                    warn!(%error, ready_bytes = step.start, size_bytes, "the pool cannot grow for now");
                }
                adopt_the_rest();
                std::thread::sleep(RETRY);
            }
            self.publish(Progress { ready: step.end, stuck: false });
            if reported.elapsed() > REPORT {
                info!(ready_bytes = step.end, size_bytes, "the pool is growing");
                reported = Instant::now();
            }
        }
        adopt_the_rest();
        hurried.into_iter().for_each(prepare);
        info!(size_bytes, elapsed_ms = started.elapsed().as_millis() as u64, "the pool has its full size");
    }

    fn grow(&self, step: Range<u64>, hurried: &mut Vec<Range<u64>>) -> std::io::Result<()> {
        self.records.cover(step.start, step.end)?;
        if self.overdue.load(Ordering::Relaxed) <= step.start {
            return self.data.prepare(step);
        }
        // Clearing is most of a step's time. A slower copy is better for that write than evicting.
        self.data.reserve(step.clone()).map(|()| hurried.push(step))
    }

    /// Returns the progress before.
    fn publish(&self, progress: Progress) -> Progress {
        std::mem::replace(&mut *self.progress.lock().unwrap(), progress)
    }

    fn steps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let step_at = move |start: u64| (start < range.end).then(|| start..self.data.round_up(start + 1));
        std::iter::successors(step_at(range.start), move |step| step_at(step.end))
    }
}
