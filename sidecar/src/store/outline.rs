//! A pool's outline: its chunks, the most valuable first, and what its eviction has learned. It lets a new pool take
//! up where this one is. All of it is a hint, and may come from another machine: no value in it can do harm.

use hashbrown::HashMap;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::Memory;
use serde::{Deserialize, Serialize};

use super::eviction::{Flag, Learner, Snapshot, Standing, Usage};
use super::index::{ChunkId, Tick};
use super::{Place, Store};

/// The most chunks in an outline, which then takes about 13 MB.
const CHUNKS: usize = 1 << 18;
/// How many chunks are looked at between two requests.
const STEP: usize = 2048;

#[derive(Default, Serialize, Deserialize)]
pub struct Outline {
    /// `None` under LRU.
    snapshot: Option<Snapshot>,
    /// Each way in which a chunk is cut: the lengths of its parts.
    shapes: Vec<Vec<u64>>,
    /// Each after its parent.
    chunks: Vec<Entry>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Entry {
    key: Key,
    /// Its place among the chunks.
    parent: Option<u32>,
    is_anchored: bool,
    shape: u32,
    /// The calls since its last use.
    idle: u32,
    usage: u64,
}

/// What a chunk takes over from the pool that had it.
#[derive(Clone, Copy)]
pub struct Inheritance {
    idle: u32,
    /// With the requests since that use.
    usage: Option<(Usage, u32)>,
}

impl Outline {
    pub fn count(&self) -> usize {
        self.chunks.len()
    }

    /// A chunk's key, place, lengths and inheritance. `None` if its entry makes no sense.
    pub fn chunk(&self, index: usize) -> Option<(Key, Place, &[u64], Inheritance)> {
        let entry = self.chunks.get(index)?;
        let parent = match entry.parent {
            Some(parent) => Some(self.chunks[..index].get(parent as usize)?.key),
            None => None,
        };
        let place = if entry.is_anchored { Place::Anchored(parent?) } else { Place::After(parent) };
        let lengths = self
            .shapes
            .get(entry.shape as usize)
            .filter(|lengths| crate::tiers::Header::can_have(lengths))?;
        let usage = self.snapshot.as_ref().and_then(|snapshot| snapshot.usage(entry.usage));
        Some((entry.key, place, lengths, Inheritance { idle: entry.idle, usage }))
    }
}

/// An outline in the making.
pub struct OutlineDraft {
    left: Vec<ChunkId>,
    snapshot: Option<Snapshot>,
    shapes: HashMap<Vec<u64>, u32>,
    /// Each with its worth and its parent.
    chunks: Vec<(f32, Option<Key>, Entry)>,
}

impl OutlineDraft {
    /// It sorts, so call it away from the store's thread.
    pub fn finish(mut self) -> Outline {
        self.chunks.sort_by(|one, other| other.0.total_cmp(&one.0).then(one.2.idle.cmp(&other.2.idle)));
        let ranks: HashMap<Key, usize> = (self.chunks.iter().map(|chunk| chunk.2.key)).zip(0..).collect();
        let parent_of = |rank: usize| ranks.get(&self.chunks[rank].1?).copied();
        let mut places: Vec<Option<u32>> = vec![None; self.chunks.len()];
        let mut is_seen = vec![false; self.chunks.len()];
        let mut chunks = Vec::new();
        for rank in 0..self.chunks.len() {
            // A chunk is of no use without its ancestors, so those come with it.
            let line = std::iter::successors(Some(rank), |&rank| parent_of(rank));
            let line: Vec<usize> =
                line.take_while(|&rank| !std::mem::replace(&mut is_seen[rank], true)).collect();
            for rank in line.into_iter().rev() {
                places[rank] = Some(chunks.len() as u32);
                let parent = parent_of(rank).and_then(|parent| places[parent]);
                chunks.push(Entry { parent, ..self.chunks[rank].2 });
            }
        }
        chunks.truncate(CHUNKS);
        let mut shapes = vec![Vec::new(); self.shapes.len()];
        for (lengths, number) in self.shapes {
            shapes[number as usize] = lengths;
        }
        Outline { snapshot: self.snapshot, shapes, chunks }
    }
}

impl<M: Memory> Store<M> {
    pub fn begin_outline(&self) -> OutlineDraft {
        OutlineDraft {
            left: self.index.iter().map(|(id, _)| id).collect(),
            snapshot: self.learner.as_ref().map(|_| Snapshot::of(&self.control)),
            shapes: HashMap::new(),
            chunks: Vec::with_capacity(self.index.len()),
        }
    }

    /// Adds some more chunks, and returns whether the draft now has them all.
    pub fn add_to_outline(&mut self, draft: &mut OutlineDraft) -> bool {
        for id in draft.left.split_off(draft.left.len().saturating_sub(STEP)) {
            let Some(chunk) = self.index.get(id) else { continue };
            let Some(lengths) = self.lengths(&chunk.key) else { continue };
            let shapes = draft.shapes.len() as u32;
            let usage = chunk.standing().usage;
            let entry = Entry {
                key: chunk.key,
                parent: None,
                is_anchored: chunk.is_anchored,
                shape: *draft.shapes.entry(lengths).or_insert(shapes),
                idle: (self.now.0 - chunk.last_use().0).try_into().unwrap_or(u32::MAX),
                usage: usage.to_word(),
            };
            let worth = self.learner.as_mut().and_then(|learner| learner.worth(usage));
            let parent = self.index.parent(id).map(|parent| self.index[parent].key);
            draft.chunks.push((worth.unwrap_or(0.0), parent, entry));
        }
        draft.left.is_empty()
    }

    /// Call it before any of the outline's chunks is fetched. A store that has seen requests keeps what it has learned.
    pub fn adopt(&mut self, outline: &Outline) {
        self.now = self.now.max(PRESENT);
        let is_blank = self.learner.as_ref().is_some_and(|learner| learner.now() == 0);
        if let Some(snapshot) = outline.snapshot.as_ref().filter(|_| is_blank) {
            snapshot.record(&self.control);
            self.learner = Some(Learner::load(&self.control));
        }
    }

    /// Makes a chunk that has just been fetched as old as it was in the other pool.
    pub fn inherit(&mut self, key: &Key, inheritance: Inheritance) {
        let Some(id) = self.index.find(key) else { return };
        let last_use = Tick(PRESENT.0 - u64::from(inheritance.idle));
        self.index.touch(id, last_use);
        self.control.set_last_use(self.index[id].home, last_use.0);
        let Some(learner) = &self.learner else { return };
        let (mut usage, age) = inheritance.usage.unwrap_or_default();
        usage.request = learner.now().saturating_sub(age);
        self.set_standing(id, Standing { usage: usage.with(Flag::Open, false), rests_until: 0 });
    }

    /// The pages that nothing uses, with those that have yet to get memory.
    pub fn unused_pages(&self) -> u64 {
        (self.geometry().pages() - self.usable_pages + self.free.count()).into()
    }

    pub fn has_been_full(&self) -> bool {
        self.has_been_full
    }
}

/// The store's time when it takes an outline over, which leaves room for any chunk's idle time before it.
const PRESENT: Tick = Tick(1 << 32);
