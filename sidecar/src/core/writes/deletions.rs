//! The removals and purges that one tier has yet to carry out.
//!
//! Each starts after the writes before it have ended. Later writes wait for a removal, which goes by the key
//! alone. A purge may take minutes and goes by the headers, so no write waits for it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::core::tiers::{Answer, Fault, Purge, Removal, TaskId, Tier, Tiers, Work};

/// The most keys in one task.
const REMOVED_KEYS: usize = 512;
const QUEUED: usize = 4096;
const ATTEMPTS: u8 = 8;

#[derive(Clone)]
pub(super) enum Deletion {
    Remove(Removal),
    Purge(Arc<Purge>),
}

struct Job {
    /// Rises with each push.
    number: u64,
    deletion: Deletion,
    /// The last write that had begun before it.
    after: Option<TaskId>,
    attempts: u8,
}

impl Job {
    fn is_removal(&self) -> bool {
        matches!(self.deletion, Deletion::Remove(_))
    }
}

#[derive(Default)]
pub(super) struct Deletions {
    queue: VecDeque<Job>,
    running: BTreeMap<TaskId, Job>,
    last_number: u64,
}

impl Deletions {
    pub(super) fn count(&self) -> usize {
        self.queue.len() + self.running.len()
    }

    pub(super) fn holds_back_writes(&self) -> bool {
        self.queue.iter().chain(self.running.values()).any(Job::is_removal)
    }

    /// Marks the end of the queue, for `has_passed`.
    pub(super) fn mark(&self) -> u64 {
        self.last_number
    }

    pub(super) fn has_passed(&self, mark: u64) -> bool {
        self.running.values().chain(&self.queue).all(|job| job.number > mark)
    }

    /// `after` is the last write that has begun.
    pub(super) fn push(&mut self, tier: &mut Tier, deletion: Deletion, after: Option<TaskId>) {
        if self.count() >= QUEUED {
            tier.counts.errors += 1;
            tier.counts.failed_erasures += 1;
            return;
        }
        let Deletion::Remove(Removal { keys, tenant }) = deletion else {
            return self.enqueue(deletion, after);
        };
        tier.begin_removing(&keys);
        for keys in keys.chunks(REMOVED_KEYS) {
            self.enqueue(Deletion::Remove(Removal { keys: keys.to_vec(), tenant: tenant.clone() }), after);
        }
    }

    /// Removals go one at a time. `writing` is the oldest write that has not ended.
    pub(super) fn pump(&mut self, tiers: &mut Tiers, tier: usize, writing: Option<TaskId>) {
        while self.queue.front().is_some_and(|job| writing.is_none() || writing > job.after)
            && !self.running.values().any(Job::is_removal)
            && let Some(job) = self.queue.pop_front()
        {
            let work = match job.deletion.clone() {
                Deletion::Remove(removal) => Work::Remove(removal),
                Deletion::Purge(purge) => Work::Purge(purge),
            };
            self.running.insert(tiers.start(tier, work), job);
        }
    }

    pub(super) fn is_running(&self, task: TaskId) -> bool {
        self.running.contains_key(&task)
    }

    /// One that a tier refuses is given up. Any other failure has it sent again, once the tier is up.
    pub(super) fn end(
        &mut self,
        tier: &mut Tier,
        task: TaskId,
        outcome: &Result<Answer, Fault>,
    ) -> Option<Deletion> {
        let mut job = self.running.remove(&task)?;
        job.attempts += u8::from(!matches!(outcome, Err(Fault::Down | Fault::Throttled(_))));
        if !matches!(outcome, Ok(_) | Err(Fault::Refused(_))) && job.attempts < ATTEMPTS {
            self.queue.push_front(job);
            return None;
        }
        if let Deletion::Remove(removal) = &job.deletion {
            tier.end_removing(&removal.keys);
        }
        tier.counts.failed_erasures += u64::from(outcome.is_err());
        Some(job.deletion)
    }

    fn enqueue(&mut self, deletion: Deletion, after: Option<TaskId>) {
        self.last_number += 1;
        self.queue.push_back(Job { number: self.last_number, deletion, after, attempts: 0 });
    }
}
