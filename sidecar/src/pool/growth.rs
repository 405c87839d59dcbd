//! Puts memory behind the data file a step at a time, in the background, so that serving starts at once.

use std::fs::File;
use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use tracing::{info, warn};

use super::files::reserve;
use super::mapping::{HUGE_PAGE, Mapping};

const STEP: u64 = 64 << 20;
const RETRY: Duration = Duration::from_secs(2);
const REPORT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Progress {
    ready: u64,
    stuck: bool,
}

pub struct Growth {
    file: File,
    mapping: Arc<Mapping>,
    size: u64,
    /// Whether the sidecar itself copies to and from the pool.
    keeps_mapped: bool,
    progress: Mutex<Progress>,
    advanced: Condvar,
}

impl Growth {
    /// Returns once the first step, and all up to `in_use`, has memory. `allocated` is what the file has now.
    pub fn start(
        file: File,
        size: u64,
        in_use: u64,
        allocated: u64,
        keeps_mapped: bool,
    ) -> Result<Arc<Self>> {
        let mapping = Arc::new(Mapping::new(&file, 0, size).context("cannot map the pool")?);
        let ready = if allocated >= size { size } else { size.min(in_use.max(1).next_multiple_of(STEP)) };
        let progress = Mutex::new(Progress { ready, stuck: false });
        let growth = Arc::new(Self { file, mapping, size, keeps_mapped, progress, advanced: Condvar::new() });
        if allocated < size {
            let context = || format!("cannot reserve the pool's first {}", ByteSize(ready));
            reserve(&growth.file, 0..ready).with_context(context)?;
        }
        if allocated < size || keeps_mapped {
            let background = growth.clone();
            std::thread::Builder::new().name("growth".into()).spawn(move || background.run(ready))?;
        }
        Ok(growth)
    }

    pub fn mapping(&self) -> Arc<Mapping> {
        self.mapping.clone()
    }

    pub fn ready_bytes(&self) -> u64 {
        self.progress.lock().unwrap().ready
    }

    /// Waits until `bytes` are ready, or until it is clear that they will not be in time.
    pub fn wait_for(&self, bytes: u64, patience: Duration) -> u64 {
        let coming = |progress: &mut Progress| progress.ready < bytes.min(self.size) && !progress.stuck;
        self.advanced.wait_timeout_while(self.progress.lock().unwrap(), patience, coming).unwrap().0.ready
    }

    fn run(&self, mut ready: u64) {
        let first = if self.keeps_mapped { 0 } else { ready.saturating_sub(STEP) };
        for start in (first..ready).step_by(STEP as usize) {
            let _ = self.step(start, ready.min(start + STEP));
        }
        let (started, mut reported) = (Instant::now(), Instant::now());
        while ready < self.size {
            let end = self.size.min(ready + STEP);
            let outcome = self.step(ready, end);
            if outcome.is_ok() {
                ready = end;
            }
            let progress = Progress { ready, stuck: outcome.is_err() };
            let before = std::mem::replace(&mut *self.progress.lock().unwrap(), progress);
            self.advanced.notify_all();
            if let Err(error) = outcome {
                if !before.stuck {
                    warn!(%error, ready_bytes = ready, size_bytes = self.size, "the pool cannot grow for now");
                }
                std::thread::sleep(RETRY);
            } else if reported.elapsed() > REPORT {
                info!(ready_bytes = ready, size_bytes = self.size, "the pool is growing");
                reported = Instant::now();
            }
        }
        info!(
            size_bytes = self.size,
            elapsed_ms = started.elapsed().as_millis() as u64,
            "the pool has its full size"
        );
    }

    fn step(&self, start: u64, end: u64) -> io::Result<()> {
        // Collapsing around one small page is several times faster than allocating 512 and copying them.
        (start..end).step_by(HUGE_PAGE as usize).try_for_each(|at| reserve(&self.file, at..at + 1))?;
        self.mapping.collapse(start..end);
        reserve(&self.file, start..end)?;
        self.mapping.populate(start..end)?;
        if !self.keeps_mapped {
            self.mapping.depopulate(start..end);
        }
        Ok(())
    }
}
