//! The list of a pool's chunks, the most valuable first, with what its eviction has learned. It lets a new pool take
//! up where this one is. All of it is a hint, and may come from another machine: no value in it can do harm.

use hashbrown::HashMap;
use kvsidecar_protocol::{Key, limits};
use serde::{Deserialize, Serialize};

use super::cached::Cached;
use super::state::Store;
use crate::core::index::{Chunk, Tick};
use crate::core::miss::Miss;
use crate::core::policy::{Event, Snapshot, Usage};
use crate::core::query::Place;

/// The store's time when it takes a list over, which leaves room for any chunk's idle time before it.
const PRESENT: Tick = Tick(1 << 32);
/// The most chunks in a list, which then takes about 13 MB.
const CHUNKS: usize = 1 << 18;
/// How many chunks are looked at between two requests.
const STEP: usize = 2048;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ChunkList {
    /// The pool that it is from, as its card says.
    #[serde(skip)]
    pub pool: u64,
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
pub(crate) struct PastUse {
    idle: u32,
    /// With the requests since that use.
    usage: Option<(Usage, u32)>,
}

impl PastUse {
    /// Makes a chunk that has just been fetched as old as it was in the other pool.
    pub(crate) fn apply(self, store: &mut Store, key: &Key) {
        let Some(id) = store.find(key) else { return };
        store.set_last_use(id, Tick(PRESENT.0 - u64::from(self.idle)));
        let (usage, age) = self.usage.unwrap_or_default();
        store.tell_policy(Event::Inherited { id, usage, age });
    }

    /// Evicts such a chunk, unless it has been used since or another chunk depends on it.
    pub(crate) fn take_back(store: &mut Store, key: &Key) {
        let is_unused = |chunk: &Chunk| chunk.last_use <= PRESENT && chunk.is_leaf();
        if let Some(id) = store.find(key).filter(|&id| is_unused(&store.index()[id])) {
            store.remove(id, Miss::Evicted);
        }
    }
}

impl ChunkList {
    /// Call it before any of the list's chunks is fetched.
    pub(crate) fn adopt(&self, store: &mut Store) {
        store.tick(PRESENT);
        if let Some(snapshot) = &self.snapshot {
            store.tell_policy(Event::Adopted(snapshot));
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.chunks.len()
    }

    /// A chunk's key, place, lengths and past use. `None` if its entry makes no sense.
    pub(crate) fn chunk(&self, index: usize) -> Option<(Key, Place, &[u64], PastUse)> {
        let entry = self.chunks.get(index)?;
        let parent = match entry.parent {
            Some(parent) => Some(self.chunks[..index].get(parent as usize)?.key),
            None => None,
        };
        let place = if entry.is_anchored { Place::Anchored(parent?) } else { Place::After(parent) };
        let lengths = self.shapes.get(entry.shape as usize).filter(|lengths| are_plausible(lengths))?;
        let usage = self.snapshot.as_ref().and_then(|snapshot| snapshot.usage(entry.usage));
        Some((entry.key, place, lengths, PastUse { idle: entry.idle, usage }))
    }
}

/// A list in the making.
#[derive(Default)]
pub(crate) struct ListDraft {
    next_slot: usize,
    now: Tick,
    snapshot: Option<Snapshot>,
    shapes: HashMap<Vec<u64>, u32>,
    /// Each with its worth and its parent.
    chunks: Vec<(f32, Option<Key>, Entry)>,
}

impl ListDraft {
    pub(crate) fn begin(store: &mut Store) -> Self {
        Self { now: store.tick(Tick(0)), snapshot: store.policy().snapshot(), ..Self::default() }
    }

    /// Adds some more chunks, and returns whether the draft now has them all.
    pub(crate) fn extend(&mut self, store: &mut Store) -> bool {
        let slots = self.next_slot..store.index().slots().min(self.next_slot + STEP);
        self.next_slot = slots.end;
        for slot in slots {
            let Some(id) = store.index().in_slot(slot) else { continue };
            let worth = store.policy_mut().0.worth(id).unwrap_or(0.0);
            let chunk = &store.index()[id];
            let Some(cached) = Cached::find(store, &chunk.key) else { continue };
            let shapes = self.shapes.len() as u32;
            let entry = Entry {
                key: chunk.key,
                parent: None,
                is_anchored: chunk.is_anchored,
                shape: *self.shapes.entry(cached.lengths()).or_insert(shapes),
                idle: self.now.0.saturating_sub(chunk.last_use.0).try_into().unwrap_or(u32::MAX),
                usage: store.policy().usage(id).to_word(),
            };
            self.chunks.push((worth, cached.parent(), entry));
        }
        self.next_slot == store.index().slots()
    }

    /// It sorts, so call it away from the store's thread.
    pub(crate) fn finish(mut self) -> ChunkList {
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
        ChunkList { pool: 0, snapshot: self.snapshot, shapes, chunks }
    }
}

fn are_plausible(lengths: &[u64]) -> bool {
    (1..=limits::PARTS.into()).contains(&lengths.len())
        && lengths.iter().all(|length| (1..1 << 48).contains(length))
}
