//! All that changes the tiers, each of which has a backlog of chunks, its deletions and perhaps a note.

use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashSet;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::TierStatistics;

use super::backlog::Backlog;
use super::deletions::{Deletion, Deletions};
use super::note::Note;
use crate::core::context::Context;
use crate::core::scopes::{Erasure, Selector};
use crate::core::store::Cached;
use crate::core::tiers::{Answer, Fault, Purge, Purged, Removal, TaskId};

/// A point in each tier's work, for `has_reached`.
pub(crate) enum Mark {
    Written(Vec<u64>),
    Deleted(Vec<u64>),
}

/// What the end of a task has shown.
pub(crate) enum News {
    /// Record them, and then call `settle_note`.
    Erasures {
        erasures: Vec<Erasure>,
        is_first_reading: bool,
    },
    Purged(Arc<Purge>, Purged),
}

struct Queues {
    backlog: Backlog,
    deletions: Deletions,
    note: Option<Note>,
}

pub(crate) struct Writer(Vec<Queues>);

impl Writer {
    /// It takes up the writes and the purge that an earlier sidecar has left unfinished.
    pub(crate) fn new(cx: &mut Context) -> Self {
        let queues = |tier: usize| Queues {
            backlog: Backlog::new(cx, tier),
            deletions: Deletions::default(),
            note: cx.tiers[tier].traits.has_notes.then(|| Note::new(tier, cx.now)),
        };
        let mut writer = Self((0..cx.tiers.len()).map(queues).collect());
        cx.store.tiers = (0..cx.tiers.len()).filter(|&tier| !cx.tiers[tier].traits.is_read_only).collect();
        if !cx.store.tiers.is_empty() {
            let owed = Cached::all(&cx.store).filter(|chunk| !chunk.owed().is_empty());
            let mut owed: Vec<_> = owed.map(|chunk| (chunk.generation(), chunk.key())).collect();
            owed.sort_unstable();
            writer.write_behind(cx, &owed.into_iter().map(|(_, key)| key).collect::<Vec<_>>());
        }
        if cx.store.control.get(Header::Sweeping) != 0 {
            let erasures = cx.store.scopes.erasures().set().clone();
            let selectors = HashSet::from([Selector::ALL]);
            writer.purge_own(
                cx,
                &Arc::new(Purge::Erased { selectors, erasures, all_before: None, aliases: None }),
            );
        }
        writer
    }

    pub(crate) fn next_deadline(&self, cx: &Context) -> Option<Instant> {
        let up =
            self.0.iter().zip(cx.tiers.iter()).filter(|(_, tier)| !tier.is_down()).map(|(queues, _)| queues);
        up.flat_map(|it| [it.backlog.next_deadline(), it.note.as_ref().map(Note::next_deadline)])
            .flatten()
            .min()
    }

    pub(crate) fn add_counts(&self, tier: usize, counts: &mut TierStatistics, now: Instant) {
        self.0[tier].backlog.add_counts(counts, now);
        counts.pending_erasures = self.pending_erasures(tier) as u64;
    }

    pub(crate) fn pending_erasures(&self, tier: usize) -> usize {
        let Queues { deletions, note, .. } = &self.0[tier];
        deletions.count() + note.as_ref().map_or(0, Note::announcements)
    }

    /// The end of the writes that are queued now.
    pub(crate) fn mark_writes(&self) -> Mark {
        Mark::Written(self.0.iter().map(|queues| queues.backlog.mark()).collect())
    }

    pub(crate) fn mark_deletions(&self) -> Mark {
        Mark::Deleted(self.0.iter().map(|queues| queues.deletions.mark()).collect())
    }

    /// A deletion is not waited for on a tier that is down.
    pub(crate) fn has_reached(&self, cx: &Context, mark: &Mark) -> bool {
        self.0.iter().enumerate().all(|(tier, queues)| match mark {
            Mark::Written(marks) => queues.backlog.has_passed(marks[tier]),
            Mark::Deleted(marks) => cx.tiers[tier].is_down() || queues.deletions.has_passed(marks[tier]),
        })
    }

    /// For a sidecar that is stopping. Returns whether no upload is left that may have to be deleted.
    pub(crate) fn check_uploads(&mut self, cx: &Context) -> bool {
        let mut is_done = true;
        for (queues, _) in self.0.iter_mut().zip(cx.tiers.iter()).filter(|(_, tier)| !tier.is_down()) {
            is_done &= queues.note.as_mut().is_none_or(|note| note.check_uploads(cx.now));
            is_done &= !queues.deletions.holds_back_writes();
        }
        is_done
    }

    /// Has the next `check_uploads` wait for the uploads up to then.
    pub(crate) fn forget_checks(&mut self) {
        self.0.iter_mut().filter_map(|queues| queues.note.as_mut()).for_each(Note::forget_check);
    }

    /// Queues each of these chunks for the tiers that it has yet to reach.
    pub(crate) fn write_behind(&mut self, cx: &mut Context, keys: &[Key]) {
        for key in keys {
            for tier in Cached::find(&cx.store, key).map(Cached::owed).unwrap_or_default().iter() {
                self.0[tier].backlog.push(cx, *key);
            }
        }
    }

    /// For a chunk that has come from a tier. The faster ones lack it.
    pub(crate) fn note_fetched(&mut self, cx: &mut Context, key: Key, from: usize) {
        self.0[from].backlog.note_fetched(key, cx.now);
        for tier in cx.store.tiers.iter().filter(|&tier| tier < from) {
            self.0[tier].backlog.push(cx, key);
        }
    }

    /// For the last chunk of a hit. Each tier is to have its chain.
    pub(crate) fn note_use(&mut self, cx: &Context, key: Key) {
        cx.store.tiers.iter().for_each(|tier| self.0[tier].backlog.note_use(cx, key));
    }

    /// For a chunk that has been evicted.
    pub(crate) fn note_lost(&mut self, cx: &mut Context, key: &Key) {
        self.0.iter_mut().for_each(|queues| queues.backlog.note_lost(cx, key));
    }

    /// For a chunk that has left the pool on purpose, so that no tier is owed it.
    pub(crate) fn forget(&mut self, key: &Key) {
        self.0.iter_mut().for_each(|queues| queues.backlog.forget(key));
    }

    pub(crate) fn remove(&mut self, cx: &mut Context, tier: usize, removal: Removal) {
        if !removal.keys.is_empty() {
            self.delete(cx, tier, Deletion::Remove(removal));
        }
    }

    /// In the tiers that no other sidecar shares. A restart does it again if it has not ended.
    pub(crate) fn purge_own(&mut self, cx: &mut Context, purge: &Arc<Purge>) {
        let is_expiry = matches!(**purge, Purge::Expired(_));
        for tier in 0..cx.tiers.len() {
            let is_busy = is_expiry && self.0[tier].deletions.count() > 0;
            if !cx.tiers[tier].traits.is_shared && !is_busy {
                self.delete(cx, tier, Deletion::Purge(purge.clone()));
            }
        }
    }

    /// Puts our erasures into each shared tier's note, and then has the tier purged if it can list its objects.
    pub(crate) fn announce(&mut self, cx: &Context, purge: &Arc<Purge>) {
        for (queues, tier) in
            self.0.iter_mut().zip(cx.tiers.iter()).filter(|(_, tier)| !tier.traits.is_read_only)
        {
            if let Some(note) = &mut queues.note {
                note.announce(tier.traits.can_list.then(|| purge.clone()), cx.now);
            }
        }
    }

    pub(crate) fn note_health(&mut self, tier: usize, now: Instant) {
        self.0[tier].note.iter_mut().for_each(|note| note.read_soon(now));
    }

    pub(crate) fn is_running(&self, tier: usize, task: TaskId) -> bool {
        let Queues { backlog, deletions, note } = &self.0[tier];
        backlog.is_running(task)
            || deletions.is_running(task)
            || note.as_ref().is_some_and(|it| it.is_running(task))
    }

    pub(crate) fn end_task(
        &mut self,
        cx: &mut Context,
        tier: usize,
        task: TaskId,
        outcome: Result<Answer, Fault>,
    ) -> Option<News> {
        let Queues { backlog, deletions, note } = &mut self.0[tier];
        if let Some(note) = note.as_mut().filter(|note| note.is_running(task)) {
            let is_first_reading = !note.has_been_read();
            return note.end(cx, outcome).map(|erasures| News::Erasures { erasures, is_first_reading });
        }
        if backlog.is_running(task) {
            let uploads = backlog.end(cx, task, outcome);
            let keys = note.as_mut()?.note_uploads(cx.store.scopes.erasures().set(), uploads);
            self.remove(cx, tier, Removal { keys, tenant: None });
            return None;
        }
        let ended = deletions.end(&mut cx.tiers[tier], task, &outcome)?;
        if self.0.iter().all(|queues| queues.deletions.count() == 0) {
            cx.store.control.set(Header::Sweeping, 0);
        }
        let (Deletion::Purge(purge), Ok(Answer::Purged(purged))) = (ended, outcome) else { return None };
        Some(News::Purged(purge, purged))
    }

    /// Call it once the erasures of a reading are on record.
    pub(crate) fn settle_note(&mut self, cx: &mut Context, tier: usize) {
        let Some((keys, purges)) = self.0[tier].note.as_mut().map(|note| note.settle(cx)) else { return };
        self.remove(cx, tier, Removal { keys, tenant: None });
        purges.into_iter().for_each(|purge| self.delete(cx, tier, Deletion::Purge(purge)));
    }

    /// Starts as many tasks as each tier may have.
    pub(crate) fn pump(&mut self, cx: &mut Context) {
        for (tier, Queues { backlog, deletions, note }) in self.0.iter_mut().enumerate() {
            if !cx.tiers[tier].is_down() {
                note.iter_mut().for_each(|note| note.pump(cx));
                deletions.pump(&mut cx.tiers, tier, backlog.tasks().next());
            }
            backlog.pump(cx, cx.tiers[tier].is_ready() && !deletions.holds_back_writes());
        }
        cx.store.rationed_tiers =
            (0..self.0.len()).filter(|&tier| self.0[tier].backlog.is_rationed()).collect();
    }

    fn delete(&mut self, cx: &mut Context, tier: usize, deletion: Deletion) {
        let Queues { backlog, deletions, .. } = &mut self.0[tier];
        if !cx.tiers[tier].traits.is_read_only {
            deletions.push(&mut cx.tiers[tier], deletion, backlog.tasks().next_back());
        }
    }
}
