//! The tasks that ask and read: starting them, what their answers teach, and cancelling those that stall.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use kvsidecar_protocol::{HoldId, Key};

use super::missing::{MissingKeys, Size};
use crate::core::context::Context;
use crate::core::miss::Miss;
use crate::core::store::{put, room};
use crate::core::tiers::{Answer, Fault, Header, Held, Received, TaskId, Tier, Work};

/// A chunk's wait doubles with each of its stalls, this many times at most.
const DOUBLINGS: u32 = 6;

/// What a read has shown that the tiers' writes must know.
pub(crate) enum Finding {
    /// The faster tiers lack this chunk.
    Fetched(Key),
    Corrupt(Key),
}

enum Purpose {
    Contains,
    Peek,
    /// Each chunk's lengths and holds.
    Read(Vec<(Vec<u64>, Vec<HoldId>)>),
}

struct Task {
    tier: usize,
    keys: Vec<Key>,
    purpose: Purpose,
    /// Those of its keys that were removed after it was sent.
    removed: HashSet<Key>,
    bytes: u64,
    received: u64,
    sent: Instant,
    heard: Instant,
    /// The bytes that were in flight then.
    queued: u64,
    longest_silence: Duration,
    stalls: u32,
    /// Whether it had the link to itself, and has yet to give a sample of the latency.
    is_timed: bool,
}

impl Task {
    fn deliver(&mut self, tier: &mut Tier, bytes: u64, now: Instant) {
        let new = bytes.min(self.bytes).saturating_sub(self.received);
        if new > 0 {
            tier.link.note_delivery(tier.traits, self.sent, self.received > 0, new, now);
        }
        self.received += new;
        self.longest_silence = self.longest_silence.max(now.saturating_duration_since(self.heard));
        self.heard = now;
        self.queued = tier.link.bytes_in_flight;
    }

    fn measure(&mut self, tier: &mut Tier, answer: &Answer, now: Instant) {
        let bytes_of = |received: &Received| match received {
            Received::Intact(header) => header.payload_bytes(),
            Received::Absent | Received::Wrong => 0,
        };
        let bytes = if let Answer::Read(answers) = answer { answers.iter().map(bytes_of).sum() } else { 0 };
        if self.is_timed && bytes == 0 {
            tier.link.note_latency(now.saturating_duration_since(self.sent));
        }
        self.deliver(tier, bytes, now);
        tier.link.note_silence(self.longest_silence);
        tier.link.pace.succeed();
    }
}

/// The missing keys, with the tasks that are under way for them.
#[derive(Default)]
pub(crate) struct Reads {
    pub keys: MissingKeys,
    tasks: BTreeMap<TaskId, Task>,
}

impl Reads {
    pub(crate) fn ask(&mut self, cx: &mut Context, tier: usize, keys: Vec<Key>) {
        self.start(cx, tier, Work::Contains(keys.clone()), keys, Purpose::Contains);
    }

    pub(crate) fn peek(&mut self, cx: &mut Context, tier: usize, keys: Vec<Key>) {
        self.start(cx, tier, Work::Peek(keys.clone()), keys, Purpose::Peek);
    }

    /// Each chunk comes with pages that were reserved for parts of its lengths.
    pub(crate) fn read(&mut self, cx: &mut Context, tier: usize, chunks: Vec<(Key, Vec<u64>, Held)>) {
        let keys = chunks.iter().map(|&(key, ..)| key).collect();
        let expected =
            chunks.iter().map(|(_, lengths, held)| (lengths.clone(), held.holds.clone())).collect();
        let work = Work::Read(chunks.into_iter().map(|(key, _, held)| (key, held)).collect());
        self.start(cx, tier, work, keys, Purpose::Read(expected));
    }

    /// These chunks must not come back from any task that is under way.
    pub(crate) fn note_removed(&mut self, removed: &[Key]) {
        if self.tasks.is_empty() {
            return;
        }
        let removed: HashSet<&Key> = removed.iter().collect();
        for task in self.tasks.values_mut() {
            task.removed.extend(task.keys.iter().filter(|key| removed.contains(key)));
        }
    }

    /// Cancels the tasks that have been silent for too long, whose keys are then sent again, and the reads that
    /// nobody wants any more. Returns when the next may have stalled.
    pub(crate) fn cancel_hopeless(&mut self, cx: &mut Context) -> Option<Instant> {
        let (mut cancelled, mut next) = (Vec::new(), None);
        for (&id, task) in &self.tasks {
            let tier = &cx.tiers[task.tier];
            let patience = tier.link.patience(task.queued, task.bytes) * (1 << task.stalls.min(DOUBLINGS));
            let stalls_at = tier.traits.is_streamed.then_some(task.heard + patience);
            let is_stalled = stalls_at.is_some_and(|at| cx.now >= at);
            // A small one is let end, which keeps its connection.
            let is_large = task.received > 0 && task.received < task.bytes;
            if is_stalled || is_large && task.keys.iter().all(|key| self.keys.get(key).is_none()) {
                cancelled.push((id, is_stalled));
            } else {
                next = next.into_iter().chain(stalls_at).min();
            }
        }
        for (id, is_stalled) in cancelled {
            let task = self.take(cx, id).expect("it was just seen");
            cx.tiers.cancel(id, task.tier, is_stalled);
            cx.tiers[task.tier].counts.stalled_requests += u64::from(is_stalled);
            for key in task.keys.iter().filter(|_| is_stalled) {
                self.keys.get_mut(key).into_iter().for_each(|missing| missing.note_stall());
            }
        }
        next
    }

    pub(crate) fn note_progress(&mut self, cx: &mut Context, id: TaskId, bytes: u64) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let tier = &mut cx.tiers[task.tier];
        if std::mem::take(&mut task.is_timed) {
            tier.link.note_latency(cx.now.saturating_duration_since(task.sent));
        }
        // Bytes are flowing, so the tier very likely has this chain.
        if let Some(missing) = self.keys.get_mut(&task.keys[0]) {
            missing.note_offer(task.tier);
        }
        tier.link.bytes_in_flight -= bytes.min(task.bytes).saturating_sub(task.received);
        task.deliver(tier, bytes, cx.now);
    }

    pub(crate) fn end(
        &mut self,
        cx: &mut Context,
        id: TaskId,
        outcome: Result<Answer, Fault>,
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        let Some(mut task) = self.take(cx, id) else { return findings };
        let (tier, state) = (task.tier, &mut cx.tiers[task.tier]);
        match &outcome {
            Ok(answer) => task.measure(state, answer, cx.now),
            Err(Fault::Throttled(_)) => {
                state.counts.throttled_requests += 1;
                state.link.pace.slow_down(state.link.tasks + 1, task.sent, cx.now);
                return findings;
            }
            Err(_) => {}
        }
        let is_wanted =
            |reads: &Self, key: &Key| !task.removed.contains(key) && reads.keys.get(key).is_some();
        match (outcome, &task.purpose) {
            (Ok(Answer::Contains(answers)), Purpose::Contains) if answers.len() == task.keys.len() => {
                for (key, has) in task.keys.iter().zip(answers) {
                    match has {
                        _ if !is_wanted(self, key) => {}
                        true => self.keys.of(key).note_offer(tier),
                        false => self.keys.of(key).rule_out(tier, Miss::NeverSeen),
                    }
                }
            }
            (Ok(Answer::Headers(headers)), Purpose::Peek) => {
                // The first key after the headers is absent, and nothing is known of the rest.
                for (key, header) in task.keys.iter().zip(headers.into_iter().map(Some).chain([None])) {
                    if is_wanted(self, key) {
                        findings.extend(self.take_header(cx, tier, key, header));
                    }
                }
            }
            (Ok(Answer::Read(answers)), Purpose::Read(expected)) if answers.len() == expected.len() => {
                for ((key, received), (lengths, holds)) in task.keys.iter().zip(answers).zip(expected) {
                    if matches!(received, Received::Absent) {
                        cx.tiers.note_unwritten(holds);
                    }
                    if is_wanted(self, key) {
                        findings.extend(self.take_chunk(cx, tier, (key, received), lengths, holds));
                    }
                }
            }
            _ => {
                for key in &task.keys {
                    self.keys
                        .get_mut(key)
                        .into_iter()
                        .for_each(|missing| missing.rule_out(tier, Miss::TierDown));
                }
            }
        }
        findings
    }

    fn take_header(
        &mut self,
        cx: &Context,
        tier: usize,
        key: &Key,
        header: Option<Option<Header>>,
    ) -> Option<Finding> {
        let missing = self.keys.of(key);
        match header {
            None => missing.rule_out(tier, Miss::NeverSeen),
            Some(None) => {
                missing.rule_out(tier, Miss::TierCorrupt);
                return Some(Finding::Corrupt(*key));
            }
            Some(Some(header)) => match cx.tiers[tier].why_unserved(&cx.store, &header.origin) {
                Some(why) => missing.rule_out(tier, why),
                None => missing.note_header(tier, header),
            },
        }
        None
    }

    fn take_chunk(
        &mut self,
        cx: &mut Context,
        tier: usize,
        (key, received): (&Key, Received),
        lengths: &[u64],
        holds: &[HoldId],
    ) -> Option<Finding> {
        let missing = self.keys.of(key);
        let header = match received {
            Received::Absent => return self.take_header(cx, tier, key, None),
            Received::Intact(header) if header.lengths == lengths => header,
            _ if *missing.size() == Size::Known(tier, lengths.to_vec()) => {
                return self.take_header(cx, tier, key, Some(None));
            }
            _ => {
                missing.note_offer(tier);
                missing.doubt_size();
                return None;
            }
        };
        cx.tiers[tier].counts.read_chunks += 1;
        cx.tiers[tier].counts.read_bytes += header.payload_bytes();
        // An erasure may have come while it was on its way.
        if let Some(why) = cx.tiers[tier].why_unserved(&cx.store, &header.origin) {
            missing.rule_out(tier, why);
            return None;
        }
        let store = &mut cx.store;
        let has_room =
            missing.may_evict() || !room::exceeds_quota(store, header.origin.scope.tenant(), lengths);
        let place = (*key, missing.place());
        if !has_room
            || put::admit(store, (cx.tiers.client(), holds), place, &header.origin).is_err()
            || !missing.pin(store, key)
        {
            missing.rule_out(tier, Miss::NoRoom);
            return None;
        }
        missing.note_arrival(tier);
        Some(Finding::Fetched(*key))
    }

    fn start(&mut self, cx: &mut Context, tier: usize, work: Work, keys: Vec<Key>, purpose: Purpose) {
        let mut stalls = 0;
        for key in &keys {
            let Some(missing) = self.keys.get_mut(key) else { continue };
            stalls = stalls.max(missing.stalls());
            missing.set_busy(tier, matches!(purpose, Purpose::Contains), true);
        }
        let bytes = match &purpose {
            Purpose::Read(chunks) => chunks.iter().flat_map(|(lengths, _)| lengths).sum(),
            Purpose::Contains | Purpose::Peek => 0,
        };
        let link = &mut cx.tiers[tier].link;
        let task = Task {
            tier,
            keys,
            purpose,
            removed: HashSet::new(),
            bytes,
            received: 0,
            sent: cx.now,
            heard: cx.now,
            queued: link.bytes_in_flight,
            longest_silence: Duration::ZERO,
            stalls,
            is_timed: link.tasks == 0,
        };
        link.tasks += 1;
        link.bytes_in_flight += bytes;
        self.tasks.insert(cx.tiers.start(tier, work), task);
    }

    fn take(&mut self, cx: &mut Context, id: TaskId) -> Option<Task> {
        let task = self.tasks.remove(&id)?;
        let link = &mut cx.tiers[task.tier].link;
        link.tasks -= 1;
        link.bytes_in_flight -= task.bytes - task.received;
        for key in &task.keys {
            let only_asks = matches!(task.purpose, Purpose::Contains);
            self.keys
                .get_mut(key)
                .into_iter()
                .for_each(|missing| missing.set_busy(task.tier, only_asks, false));
        }
        Some(task)
    }
}
