//! Feeds the curve. A model's first lookups come before it has stored anything, so they wait here until the
//! size of its chunks is known.

use std::collections::VecDeque;
use std::sync::Arc;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::CurvePoint;

use crate::config::Config;
use crate::replay::Curve;

/// Past this, the oldest lookups are left out of the curve.
const HELD_KEYS: usize = 1 << 16;

pub(super) struct LiveCurve {
    curve: Curve,
    held: VecDeque<(Arc<str>, Vec<Key>)>,
    held_keys: usize,
}

impl LiveCurve {
    pub(super) fn new(config: &Config) -> Self {
        let curve = Curve::new(config.geometry.data_bytes(), config.geometry.page_bytes(), config.eviction);
        Self { curve, held: VecDeque::new(), held_keys: 0 }
    }

    pub(super) fn observe(
        &mut self,
        model: &Arc<str>,
        keys: &[Key],
        chunk_bytes: Option<u64>,
        may_decline: bool,
    ) {
        if let Some(chunk_bytes) = chunk_bytes {
            return self.curve.observe(keys, chunk_bytes, may_decline);
        }
        self.held.push_back((model.clone(), keys.to_vec()));
        self.held_keys += keys.len();
        while self.held_keys > HELD_KEYS {
            self.held_keys -= self.held.pop_front().map_or(0, |(_, keys)| keys.len());
        }
    }

    pub(super) fn release(&mut self, model: &Arc<str>, chunk_bytes: u64, may_decline: bool) {
        for (owner, keys) in std::mem::take(&mut self.held) {
            if owner == *model {
                self.held_keys -= keys.len();
                self.observe(model, &keys, Some(chunk_bytes), may_decline);
            } else {
                self.held.push_back((owner, keys));
            }
        }
    }

    pub(super) fn points(&self) -> Vec<CurvePoint> {
        self.curve
            .points()
            .into_iter()
            .map(|(size_bytes, hit_rate)| CurvePoint { size_bytes, hit_rate })
            .collect()
    }
}
