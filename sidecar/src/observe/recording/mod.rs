//! The request loop's end of the reuse statistics and the curve. It copies each lookup's keys into a bounded
//! batch, which a thread of their own takes whole a few times a second.

mod batch;
mod curve;
mod files;
mod filter;
mod worker;

use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{CurvePoint, ReuseAction, ReuseStatistics};
use tracing::info;

use self::batch::{BATCH_KEYS, BATCH_LOOKUPS, Lookup, Shared};
pub(crate) use self::files::check_directory;
use self::worker::Worker;
use crate::config::Config;

pub(crate) struct Recorder {
    shared: Arc<Mutex<Shared>>,
    worker: Thread,
    running: bool,
    has_curve: bool,
    page_bytes: u64,
    dropped: u64,
    /// The statistics before any lookup.
    blank: ReuseStatistics,
}

impl Recorder {
    pub(crate) fn start(config: &Config) -> Result<Self> {
        let worker = Worker::new(config)?;
        let blank = worker.reuse();
        let shared = Arc::new(Mutex::new(Shared { reuse: blank.clone(), ..Shared::default() }));
        let theirs = shared.clone();
        let thread = std::thread::Builder::new().name("recorder".into()).spawn(move || worker.run(&theirs));
        Ok(Self {
            shared,
            worker: thread.context("cannot start a thread")?.thread().clone(),
            running: config.reuse.running,
            has_curve: config.curve,
            page_bytes: config.geometry.page_bytes(),
            dropped: 0,
            blank,
        })
    }

    pub(crate) fn add(&mut self, model: &Arc<str>, keys: &[Key]) {
        if keys.is_empty() || !(self.running || self.has_curve) {
            return;
        }
        let mut shared = self.shared.lock().unwrap();
        let batch = &mut shared.batch;
        if batch.keys.len() + keys.len() > BATCH_KEYS || batch.lookups.len() == BATCH_LOOKUPS {
            self.dropped += 1;
            return;
        }
        let counted_at = self.running.then(SystemTime::now);
        batch.lookups.push(Lookup { model: model.clone(), keys: keys.len(), counted_at });
        batch.keys.extend_from_slice(keys);
        let is_filling = batch.is_filling();
        drop(shared);
        if is_filling {
            self.worker.unpark();
        }
    }

    pub(crate) fn set_chunk_bytes(&self, model: &Arc<str>, bytes: f64) {
        let pages = (bytes / self.page_bytes as f64).round() as u64;
        self.shared.lock().unwrap().batch.chunk_bytes.insert(model.clone(), pages * self.page_bytes);
    }

    pub(crate) fn set_puts(&self, may_decline: bool) {
        self.shared.lock().unwrap().batch.may_decline = Some(may_decline);
    }

    pub(crate) fn hand_over(&self) {
        if !self.shared.lock().unwrap().batch.is_empty() {
            self.worker.unpark();
        }
    }

    pub(crate) fn control(&mut self, action: ReuseAction) {
        info!(?action, "reuse statistics");
        match action {
            ReuseAction::Start => self.running = true,
            ReuseAction::Stop => self.running = false,
            ReuseAction::Reset => {
                let mut shared = self.shared.lock().unwrap();
                shared.batch.reset = Some(shared.batch.lookups.len());
                (shared.reuse, shared.curve, self.dropped) = (self.blank.clone(), Vec::new(), 0);
            }
        }
    }

    /// Gives the last lookups a moment to reach their file.
    pub(crate) fn finish(&self) {
        let deadline = Instant::now() + Duration::from_secs(2);
        self.hand_over();
        while self.statistics().0.queued_lookups > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn statistics(&self) -> (ReuseStatistics, Vec<CurvePoint>) {
        let shared = self.shared.lock().unwrap();
        let queued_lookups = (shared.batch.lookups.len() + shared.in_progress) as u64;
        let (running, dropped_lookups) = (self.running, self.dropped);
        (ReuseStatistics { running, queued_lookups, dropped_lookups, ..shared.reuse }, shared.curve.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Given;

    #[test]
    fn lookups_are_dropped_and_counted_while_the_worker_takes_none() {
        let mut recorder = Recorder::start(&Given::default().resolve().unwrap()).unwrap();
        let worker = std::mem::replace(&mut recorder.worker, std::thread::current());
        let keys = vec![Key([1; 32]); BATCH_KEYS / 4];
        (0..7).for_each(|_| recorder.add(&"model".into(), &keys));
        let (reuse, _) = recorder.statistics();
        assert_eq!((reuse.queued_lookups, reuse.dropped_lookups), (4, 3));

        worker.unpark();
        while recorder.statistics().0.queued_lookups > 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(recorder.statistics().0.total_chunks, BATCH_KEYS as u64);
    }
}
