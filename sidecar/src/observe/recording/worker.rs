//! The thread that does for each key what the request loop has no time for.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use hashbrown::HashMap;
use kvsidecar_protocol::messages::ReuseStatistics;

use super::batch::{Batch, Shared};
use super::curve::LiveCurve;
use super::files::Files;
use super::filter::Filter;
use crate::config::Config;

pub(crate) struct Worker {
    config: Config,
    filter: Filter,
    files: Option<Files>,
    curve: Option<LiveCurve>,
    chunk_bytes: HashMap<Arc<str>, u64>,
    may_decline: bool,
    /// Only the counts that nothing else here keeps.
    counts: ReuseStatistics,
}

impl Worker {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let reuse = &config.reuse;
        Ok(Self {
            config: config.clone(),
            filter: Filter::new(reuse.chunks, reuse.error_rate),
            files: reuse
                .directory
                .as_ref()
                .map(|path| Files::open(path, reuse.directory_bytes))
                .transpose()?,
            curve: config.curve.then(|| LiveCurve::new(config)),
            chunk_bytes: HashMap::new(),
            may_decline: false,
            counts: ReuseStatistics::default(),
        })
    }

    pub(crate) fn run(mut self, shared: &Mutex<Shared>) {
        let mut batch = Batch::default();
        loop {
            std::thread::park();
            {
                let mut shared = shared.lock().unwrap();
                std::mem::swap(&mut batch, &mut shared.batch);
                shared.in_progress = batch.lookups.len();
            }
            self.take(&mut batch);
            let results = (self.reuse(), self.curve.as_ref().map(LiveCurve::points).unwrap_or_default());
            let mut shared = shared.lock().unwrap();
            shared.in_progress = 0;
            // A reset that has come meanwhile has blanked them already.
            if shared.batch.reset.is_none() {
                (shared.reuse, shared.curve) = results;
            }
        }
    }

    pub(crate) fn reuse(&self) -> ReuseStatistics {
        let ReuseStatistics { total_chunks, unique_chunks, .. } = self.counts;
        let (written_lookups, unwritten_lookups) = self.files.as_ref().map(Files::counts).unwrap_or_default();
        ReuseStatistics {
            duplicate_chunks: total_chunks - unique_chunks,
            reuse_rate: (total_chunks - unique_chunks) as f64 / total_chunks.max(1) as f64,
            filter_bytes: self.filter.bytes(),
            filter_chunks: self.config.reuse.chunks,
            filter_error_rate: self.config.reuse.error_rate,
            filter_rotations: self.filter.rotations(),
            written_lookups,
            unwritten_lookups,
            ..self.counts
        }
    }

    /// Leaves the batch empty, with its memory for the loop to fill again.
    fn take(&mut self, batch: &mut Batch) {
        self.may_decline = batch.may_decline.take().unwrap_or(self.may_decline);
        for (model, bytes) in batch.chunk_bytes.drain() {
            self.curve.iter_mut().for_each(|curve| curve.release(&model, bytes, self.may_decline));
            self.chunk_bytes.insert(model, bytes);
        }
        let mut rest = &batch.keys[..];
        for (index, lookup) in batch.lookups.drain(..).enumerate() {
            if batch.reset.take_if(|after| *after == index).is_some() {
                self.reset();
            }
            let keys = rest.split_off(..lookup.keys).expect("a batch has its lookups' keys");
            let chunk_bytes = self.chunk_bytes.get(&lookup.model).copied();
            if let Some(time) = lookup.counted_at {
                self.counts.lookups += 1;
                self.counts.total_chunks += keys.len() as u64;
                self.counts.unique_chunks += keys.iter().filter(|key| self.filter.is_new(key)).count() as u64;
                self.files.iter_mut().for_each(|files| files.add(time, keys, chunk_bytes, &lookup.model));
            }
            self.curve
                .iter_mut()
                .for_each(|curve| curve.observe(&lookup.model, keys, chunk_bytes, self.may_decline));
            // A batch takes milliseconds, for which a request that needs this core would otherwise wait.
            std::thread::yield_now();
        }
        if batch.reset.take().is_some() {
            self.reset();
        }
        batch.keys.clear();
        self.files.iter_mut().for_each(Files::flush);
    }

    fn reset(&mut self) {
        self.counts = ReuseStatistics::default();
        self.filter = Filter::new(self.config.reuse.chunks, self.config.reuse.error_rate);
        self.curve = self.config.curve.then(|| LiveCurve::new(&self.config));
        self.files.iter_mut().for_each(Files::reset);
    }
}
