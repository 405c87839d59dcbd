//! One shared tier's note of erasures. Each sidecar reads it every two seconds, and writes back whatever it lacks.
//! That announces an erasure, and it mends a note that the store has lost or that two sidecars wrote at once.
//!
//! An upload may land after an eraser has been through the tier. So each is remembered until a reading that began
//! after its end, and its writer deletes it if it turns out to be erased.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;

use crate::core::context::Context;
use crate::core::scopes::{Erasure, ErasureSet, Origin};
use crate::core::tiers::{Answer, Fault, Purge, TaskId, Work};

const POLL: Duration = Duration::from_secs(2);
/// By then the sidecars that are well have stopped serving and writing what is erased. Nothing rests on that.
const SPREAD: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);
/// A silent task is given up after `POLL`, which doubles this many times for a note that is large or far away.
const DOUBLINGS: u32 = 5;

/// An erasure of ours, which is followed by a purge once the note has it.
struct Announcement {
    purge: Option<Arc<Purge>>,
    seen_at: Option<Instant>,
}

pub(crate) struct Note {
    tier: usize,
    last_read: Vec<Erasure>,
    /// The XOR of their ids.
    digest: u64,
    has_been_read: bool,
    /// With when it is given up.
    task: Option<(TaskId, Instant)>,
    timeouts: u32,
    next_reading: Instant,
    announcements: Vec<Announcement>,
    uploads: Vec<(Key, Origin)>,
    /// How many of those had ended when the last reading began.
    covered_uploads: usize,
    /// Once the sidecar is stopping: how many of them it waits for.
    last_uploads: Option<usize>,
}

impl Note {
    pub(crate) fn new(tier: usize, now: Instant) -> Self {
        let (last_read, announcements, uploads) = Default::default();
        Self {
            tier,
            last_read,
            digest: 0,
            has_been_read: false,
            task: None,
            timeouts: 0,
            next_reading: now,
            announcements,
            uploads,
            covered_uploads: 0,
            last_uploads: None,
        }
    }

    pub(crate) fn is_running(&self, task: TaskId) -> bool {
        self.task.is_some_and(|(id, _)| id == task)
    }

    pub(crate) fn has_been_read(&self) -> bool {
        self.has_been_read
    }

    pub(crate) fn announcements(&self) -> usize {
        self.announcements.len()
    }

    /// Has the note read until the uploads from before the first call are checked, and returns whether they are.
    pub(crate) fn check_uploads(&mut self, now: Instant) -> bool {
        let is_done = *self.last_uploads.get_or_insert(self.uploads.len()) == 0;
        if !is_done {
            self.read_soon(now);
        }
        is_done
    }

    pub(crate) fn forget_check(&mut self) {
        self.last_uploads = None;
    }

    pub(crate) fn next_deadline(&self) -> Instant {
        self.task.map_or(self.next_reading, |(_, deadline)| deadline)
    }

    pub(crate) fn read_soon(&mut self, now: Instant) {
        self.next_reading = now;
    }

    /// `purge` is given for a tier that can list its objects.
    pub(crate) fn announce(&mut self, purge: Option<Arc<Purge>>, now: Instant) {
        self.announcements.push(Announcement { purge, seen_at: None });
        self.read_soon(now);
    }

    /// For a write that has ended, however that was. Returns the keys that are known to be erased already.
    pub(crate) fn note_uploads(
        &mut self,
        erasures: &ErasureSet,
        mut uploads: Vec<(Key, Origin)>,
    ) -> Vec<Key> {
        let erased =
            uploads.extract_if(.., |(_, origin)| is_outdated(erasures, origin)).map(|(key, _)| key).collect();
        self.uploads.append(&mut uploads);
        erased
    }

    pub(crate) fn pump(&mut self, cx: &mut Context) {
        if cx.now < self.next_deadline() {
            return;
        }
        if let Some((task, _)) = self.task {
            cx.tiers.cancel(task, self.tier, true);
            self.timeouts = DOUBLINGS.min(self.timeouts + 1);
        }
        self.covered_uploads = self.uploads.len();
        self.next_reading = cx.now + POLL;
        self.start(cx, Work::ReadErasures);
    }

    /// Returns the note's erasures if they have been read, or none of them if they are as before.
    pub(crate) fn end(&mut self, cx: &mut Context, outcome: Result<Answer, Fault>) -> Option<Vec<Erasure>> {
        self.task = None;
        let tier = &mut cx.tiers[self.tier];
        match outcome {
            Ok(Answer::Erasures(erasures)) => {
                let has_changed = erasures != self.last_read;
                tier.note_erasures_read(has_changed.then(|| erasures.iter().map(|erasure| erasure.id)));
                self.timeouts = self.timeouts.saturating_sub(1);
                if !has_changed {
                    return Some(Vec::new());
                }
                self.digest = erasures.iter().fold(0, |digest, erasure| digest ^ erasure.id);
                self.last_read.clone_from(&erasures);
                return Some(erasures);
            }
            // Only a reading shows that no other sidecar has written at the same moment.
            Ok(_) if !self.announcements.is_empty() => self.next_reading = cx.now,
            Ok(_) => {}
            // A tier that keeps its notes from us is used all the same.
            Err(Fault::Refused(_)) => {
                tier.note_erasures_read(None::<std::iter::Empty<u64>>);
                tier.counts.failed_erasures += std::mem::take(&mut self.announcements).len() as u64;
                self.take_covered();
            }
            Err(_) => self.next_reading = cx.now + RETRY,
        }
        None
    }

    /// Call it once the erasures of a reading are on record. Returns the uploads and the purges to delete now.
    pub(crate) fn settle(&mut self, cx: &mut Context) -> (Vec<Key>, Vec<Arc<Purge>>) {
        self.has_been_read = true;
        let erasures = cx.store.scopes.erasures();
        let covered = self.take_covered().into_iter();
        let erased =
            covered.filter(|(_, origin)| is_outdated(erasures.set(), origin)).map(|(key, _)| key).collect();
        if self.digest != erasures.digest() {
            if !cx.tiers[self.tier].traits.is_read_only {
                let shared = erasures.set().shared();
                self.start(cx, Work::WriteErasures(shared));
            }
            return (erased, Vec::new());
        }
        let mut has_spread = |announcement: &mut Announcement| {
            let spread_at = *announcement.seen_at.get_or_insert(cx.now) + SPREAD;
            if cx.now < spread_at {
                self.next_reading = self.next_reading.min(spread_at);
            }
            cx.now >= spread_at
        };
        (erased, self.announcements.extract_if(.., &mut has_spread).filter_map(|done| done.purge).collect())
    }

    fn take_covered(&mut self) -> Vec<(Key, Origin)> {
        let count = std::mem::take(&mut self.covered_uploads);
        self.last_uploads = self.last_uploads.map(|left| left.saturating_sub(count));
        self.uploads.drain(..count).collect()
    }

    fn start(&mut self, cx: &mut Context, work: Work) {
        self.task = Some((cx.tiers.start(self.tier, work), cx.now + POLL * (1 << self.timeouts)));
    }
}

fn is_outdated(erasures: &ErasureSet, origin: &Origin) -> bool {
    origin.stamp != Some(erasures.stamp(&origin.scope))
}
