//! A tier behind a link whose bandwidth its tasks share. Times are in milliseconds.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fastrand::Rng;
use kvsidecar_protocol::{Extent, Key, Timestamp};

use super::PAGE;
use crate::core::{
    Answer, Erasure, Event, Fault, Header, Held, Origin, Purged, Received, ScopeName, TaskId, Traits, Work,
};

/// A pool's bytes. Of a larger page than the smallest, only the start is kept.
#[derive(Clone)]
pub(crate) struct Data {
    pub file: Arc<File>,
    pub page_bytes: u64,
}

impl Data {
    pub(crate) fn read(&self, extents: &[Extent]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (offset, length) in self.pieces(extents) {
            let start = bytes.len();
            bytes.resize(start + length, 0);
            self.file.read_exact_at(&mut bytes[start..], offset).unwrap();
        }
        bytes
    }

    pub(crate) fn write(&self, extents: &[Extent], mut bytes: &[u8]) {
        for (offset, length) in self.pieces(extents) {
            self.file.write_all_at(bytes.split_off(..length.min(bytes.len())).unwrap(), offset).unwrap();
        }
    }

    pub(crate) fn fill(&self, extents: &[Extent], byte: u8) {
        self.pieces(extents)
            .for_each(|(offset, length)| self.file.write_all_at(&vec![byte; length], offset).unwrap());
    }

    fn pieces(&self, extents: &[Extent]) -> impl Iterator<Item = (u64, usize)> {
        extents.iter().flat_map(move |&Extent { offset, length }| {
            (0..length)
                .step_by(self.page_bytes as usize)
                .map(move |at| (offset + at, PAGE.min(length - at) as usize))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Behaviour {
    Well,
    /// One task in this many never ends.
    Stalling(u32),
    Lying,
    /// It refuses tasks beyond this many.
    Throttling(usize),
    RefusingToDelete,
    /// Half of its objects are on their way to a new shard, where no call finds them and no listing ends.
    Resharding,
    Dead,
}

#[derive(Clone)]
pub(crate) struct Object {
    pub header: Header,
    pub bytes: Arc<[u8]>,
    /// The run of the sidecar that wrote it, and when it landed.
    pub writer: u64,
    pub landed: u64,
}

/// Whose task it is: a node, the run of its sidecar, and the tier's number there.
#[derive(Clone)]
pub(crate) struct Sender {
    pub node: usize,
    pub run: u64,
    pub tier: usize,
    pub data: Data,
}

pub(crate) struct Task {
    pub sender: Sender,
    pub id: TaskId,
    pub work: Work,
    /// What the tier had when the request came, or what a write has sent.
    objects: Vec<Option<Object>>,
    note: Vec<Erasure>,
    fault: Option<Fault>,
    pub age: u64,
    /// The age at which bytes begin to flow.
    starts: u64,
    bytes: u64,
    moved: u64,
    /// Whether its sidecar has died or given it up. A write may land all the same.
    pub is_orphan: bool,
}

pub(crate) struct Tier {
    pub traits: Traits,
    pub latency: u64,
    /// In bytes a millisecond.
    pub bandwidth: u64,
    /// How much longer than other tasks a purge takes.
    pub purge_time: u64,
    pub behaviour: Behaviour,
    pub objects: BTreeMap<Key, Object>,
    pub note: Vec<Erasure>,
    /// How many keys its tasks have named in all.
    pub named_keys: usize,
    pub tasks: Vec<Task>,
}

/// The bytes that the tests give a chunk whose pages are larger than the smallest.
pub(crate) fn bytes_of(key: Key) -> Arc<[u8]> {
    key.0.repeat(3 * PAGE as usize / 32).into()
}

impl Tier {
    pub(crate) fn like_valkey(latency: u64, bandwidth: u64) -> Self {
        let local = Traits::local(32, 2 << 20, 4);
        Self::new(
            Traits { most_parallel: 64, asked_keys: 1024, is_streamed: true, ..local },
            latency,
            bandwidth,
        )
    }

    pub(crate) fn like_s3(latency: u64, bandwidth: u64) -> Self {
        let local = Traits::local(1, 0, 32);
        Self::new(
            Traits { most_parallel: 256, asked_keys: 1, is_streamed: true, ..local },
            latency,
            bandwidth,
        )
    }

    pub(crate) fn like_a_disk() -> Self {
        Self::new(Traits { is_shared: false, ..Traits::local(8, 4 << 20, 8) }, 1, 2_000_000)
    }

    fn new(traits: Traits, latency: u64, bandwidth: u64) -> Self {
        let (objects, note, tasks) = Default::default();
        Self {
            traits,
            latency,
            bandwidth,
            purge_time: 0,
            behaviour: Behaviour::Well,
            objects,
            note,
            named_keys: 0,
            tasks,
        }
    }

    pub(crate) fn with(self, keys: &[Key], size: u64) -> Self {
        self.with_tenant("", keys, size)
    }

    pub(crate) fn with_tenant(mut self, tenant: &str, keys: &[Key], size: u64) -> Self {
        let origin = Origin {
            scope: Arc::new(ScopeName::new("model", None, tenant)),
            birth: Timestamp(1),
            stamp: None,
        };
        for &key in keys {
            let header = Header { key, origin: origin.clone(), lengths: vec![size] };
            self.objects.insert(key, Object { header, bytes: bytes_of(key), writer: 0, landed: 0 });
        }
        self
    }

    /// `delay` is what the sender's own link adds.
    pub(crate) fn start(&mut self, sender: Sender, id: TaskId, work: Work, delay: u64, rng: &mut Rng) {
        let is_change =
            !matches!(work, Work::Contains(_) | Work::Peek(_) | Work::Read(_) | Work::ReadErasures);
        assert!(!(is_change && self.traits.is_read_only), "a read-only tier is being changed");
        let is_moving = |key: &Key| self.behaviour == Behaviour::Resharding && key.0[0] % 2 == 1;
        let find = |key: &Key| self.objects.get(key).filter(|_| !is_moving(key)).cloned();
        let sent = |(header, held): &(Header, Held)| {
            let bytes = sender.data.read(&held.extents).into();
            Some(Object { header: header.clone(), bytes, writer: sender.run, landed: 0 })
        };
        let objects: Vec<Option<Object>> = match &work {
            Work::Contains(keys) | Work::Peek(keys) => keys.iter().map(find).collect(),
            Work::Read(chunks) => chunks.iter().map(|(key, _)| find(key)).collect(),
            Work::Write { chunks, .. } => chunks.iter().map(sent).collect(),
            Work::Purge(_) => self.objects.keys().map(find).collect(),
            Work::Remove(_) | Work::ReadErasures | Work::WriteErasures(_) => Vec::new(),
        };
        self.named_keys +=
            objects.len() + if let Work::Write { touch, .. } = &work { touch.len() } else { 0 };
        let has_bytes = matches!(work, Work::Read(_) | Work::Write { .. });
        let bytes =
            objects.iter().flatten().filter(|_| has_bytes).map(|object| object.header.payload_bytes()).sum();
        let mut starts = self.latency + rng.u64(..=self.latency / 20) + delay;
        if matches!(work, Work::Purge(_)) {
            starts += self.purge_time;
        }
        let fault = match (self.behaviour, &work) {
            (Behaviour::Stalling(rarity), _) if rng.u32(..rarity) == 0 => {
                // The calls that the core does not watch have timeouts of their own.
                starts = if self.traits.is_streamed && !is_change { u64::MAX } else { 300 };
                Some(Fault::Unreachable("silent".into()))
            }
            (Behaviour::Throttling(most), _) if self.tasks.len() >= most => {
                Some(Fault::Throttled("slow".into()))
            }
            (Behaviour::RefusingToDelete, Work::Purge(_)) => Some(Fault::Refused("not permitted".into())),
            (Behaviour::Resharding, Work::Purge(_)) => Some(Fault::Throttled("resharding".into())),
            _ => None,
        };
        let note = if matches!(work, Work::ReadErasures) { self.note.clone() } else { Vec::new() };
        self.tasks.push(Task {
            sender,
            id,
            work,
            objects,
            note,
            fault,
            age: 0,
            starts,
            bytes,
            moved: 0,
            is_orphan: false,
        });
    }

    /// Makes the newest task silent for good.
    pub(crate) fn stall_one(&mut self) {
        self.tasks.last_mut().unwrap().starts = u64::MAX;
    }

    /// Lets some time pass. `time_of` gives a node's clock.
    pub(crate) fn pass(
        &mut self,
        (now, span): (u64, u64),
        time_of: impl Fn(usize) -> Timestamp,
        rng: &mut Rng,
    ) -> Vec<(usize, Event)> {
        let is_flowing = |task: &Task| task.age >= task.starts && task.moved < task.bytes;
        let share =
            span * self.bandwidth / self.tasks.iter().filter(|task| is_flowing(task)).count().max(1) as u64;
        let mut events = Vec::new();
        for mut task in std::mem::take(&mut self.tasks) {
            let Sender { node, tier, .. } = task.sender;
            if self.behaviour == Behaviour::Dead {
                (task.fault, task.starts) = (Some(Fault::Down), 0);
            }
            if task.is_orphan && !matches!(task.work, Work::Write { .. } | Work::WriteErasures(_)) {
                continue;
            }
            if is_flowing(&task) && task.fault.is_none() {
                task.moved = task.bytes.min(task.moved + share.max(1));
                let is_streamed = self.traits.is_streamed && matches!(task.work, Work::Read(_));
                if is_streamed && (task.age - task.starts) % 10 < span {
                    events.push((node, Event::Progress { task: task.id, bytes: task.moved }));
                }
            }
            if task.age < task.starts || task.moved < task.bytes && task.fault.is_none() {
                task.age += span;
                self.tasks.push(task);
                continue;
            }
            let outcome =
                task.fault.take().map_or_else(|| Ok(self.answer(&task, now, time_of(node), rng)), Err);
            if !task.is_orphan {
                events.push((node, Event::Ended { task: task.id, tier, outcome }));
                events
                    .extend(held_by(&task.work).into_iter().map(|held| (node, Event::Released(held.holds))));
            }
        }
        events
    }

    fn answer(&mut self, task: &Task, now: u64, time: Timestamp, rng: &mut Rng) -> Answer {
        let is_liar = self.behaviour == Behaviour::Lying;
        let mut lies = || is_liar && rng.u8(..4) == 0;
        let (objects, data) = (task.objects.iter(), &task.sender.data);
        match &task.work {
            Work::Read(_) | Work::Contains(_) if lies() && lies() => Answer::Contains(Vec::new()),
            Work::Contains(_) => Answer::Contains(objects.map(|object| object.is_some() != lies()).collect()),
            Work::Peek(_) => {
                let told = |Object { header, .. }| match (lies(), lies()) {
                    (true, _) => Some(Header { lengths: vec![header.payload_bytes() + 1], ..header }),
                    (false, is_damaged) => Some(header).filter(|_| !is_damaged),
                };
                Answer::Headers(objects.map_while(Clone::clone).map(told).collect())
            }
            Work::Read(chunks) => {
                let receive = |((_, held), object): (&(Key, Held), &Option<Object>)| {
                    let Some(object) = object.as_ref().filter(|_| !lies()) else { return Received::Absent };
                    let room: u64 = held.extents.iter().map(|extent| extent.length).sum();
                    if room != object.header.payload_bytes() || lies() {
                        data.fill(&held.extents, 0xee);
                        return Received::Wrong;
                    }
                    data.write(&held.extents, &object.bytes);
                    Received::Intact(object.header.clone())
                };
                Answer::Read(chunks.iter().zip(objects).map(receive).collect())
            }
            Work::Write { chunks, touch } => {
                for ((header, held), object) in chunks.iter().zip(objects.flatten()) {
                    assert!(
                        task.is_orphan || data.read(&held.extents) == *object.bytes,
                        "a view's bytes have changed"
                    );
                    self.objects.insert(header.key, Object { landed: now, ..object.clone() });
                }
                let lacking = touch.iter().filter(|key| !self.objects.contains_key(*key) || lies());
                Answer::Written { lacking: lacking.copied().collect(), stored_bytes: task.bytes }
            }
            Work::Remove(removal) => {
                removal.keys.iter().for_each(|key| _ = self.objects.remove(key));
                Answer::Done
            }
            Work::Purge(purge) => {
                let mut purged = Purged::default();
                // It meets only the objects that were there when it began.
                for key in objects.flatten().map(|listed| listed.header.key) {
                    let origin = self.objects.get(&key).map(|object| object.header.origin.clone());
                    if let Some(origin) = origin.filter(|origin| purge.covers(origin, time)) {
                        purged.add(purge, Some(&origin));
                        self.objects.remove(&key);
                    }
                }
                Answer::Purged(purged)
            }
            Work::ReadErasures => Answer::Erasures(task.note.clone()),
            Work::WriteErasures(erasures) => {
                self.note.clone_from(erasures);
                self.note.sort_by_key(|erasure| erasure.id);
                Answer::Done
            }
        }
    }
}

pub(crate) fn held_by(work: &Work) -> Vec<Held> {
    match work {
        Work::Read(chunks) => chunks.iter().map(|(_, held)| held.clone()).collect(),
        Work::Write { chunks, .. } => chunks.iter().map(|(_, held)| held.clone()).collect(),
        _ => Vec::new(),
    }
}
