//! Which objects the bucket was lately seen to have, so that a long chain costs few requests each time it is used.
//! Only a lifecycle rule deletes them, after days, and it takes the head of a chain first.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;

use crate::recent::Recent;

const TRUSTED_FOR: Duration = Duration::from_secs(3600);
const REMEMBERED: usize = 1 << 17;

#[derive(Default)]
pub(super) struct Presence(Mutex<Recent<Key, Instant, REMEMBERED>>);

impl Presence {
    pub(super) fn note(&self, key: Key, is_there: bool) {
        let mut seen = self.0.lock().unwrap();
        if is_there {
            seen.insert(key, Instant::now());
        } else {
            seen.remove(&key);
        }
    }

    pub(super) fn is_known(&self, key: &Key) -> bool {
        self.0.lock().unwrap().get(key).is_some_and(|seen| seen.elapsed() < TRUSTED_FOR)
    }
}
