//! All that a fleet keeps. An entry is only ever added, lengthened or ended, so sidecars that merge each other's books
//! in any order come to the same one. It is a stored format: `docs/internals/formats.md` describes it.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::{Key, Timestamp, limits};
use serde::{Deserialize, Serialize};

use crate::core::query::Place;
use crate::core::scopes::{ScopeName, Selector, digest};

/// When a name that was given no time ends.
pub(super) const NEVER: Timestamp = Timestamp(u64::MAX);
/// The latest endings are remembered, up to this many and up to `limits::KEPT_CHUNKS` erased keys.
const ENDINGS: usize = 4096;

/// A name, within a model and a tenant.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Label {
    pub name: String,
    model: String,
    weights: Option<Selector>,
    files: Option<Selector>,
    tenant: String,
}

/// It gives no name away.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct LabelId(u64);

impl Label {
    pub(super) fn new(name: &str, scope: &ScopeName) -> Self {
        let (model, tenant) = (scope.model().to_owned(), scope.tenant().to_owned());
        Self { name: name.to_owned(), model, weights: scope.weights(), files: scope.files(), tenant }
    }

    pub(super) fn id(&self) -> LabelId {
        LabelId(digest("label", &encode(self)))
    }

    pub(super) fn scope(&self) -> ScopeName {
        ScopeName::new(&self.model, self.weights, &self.tenant).with_files(self.files)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct KeptChunk {
    pub key: Key,
    parent: Option<Key>,
    /// Zero in the chain, and else one more than the number of its group, whose chunks have their anchors for parents.
    pub group: u8,
}

impl KeptChunk {
    pub(super) fn new(key: Key, place: Place, group: usize) -> Self {
        Self { key, parent: place.parent(), group: group as u8 }
    }

    pub(super) fn place(&self) -> Place {
        self.parent.filter(|_| self.group > 0).map_or(Place::After(self.parent), Place::Anchored)
    }
}

/// What one request has added to a name.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Addition {
    pub label: Label,
    /// A name lasts until the latest of these.
    pub until: Timestamp,
    /// Each after its parent.
    pub chunks: Vec<KeptChunk>,
}

/// It ends the additions to its label that are no later than itself.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Ending {
    /// A digest of the name alone, by which an erasure can be asked for again.
    name: u64,
    erased: Vec<Key>,
}

/// A label's entries follow each other in time, even if the clocks that made them disagree. The last number is a
/// digest of the entry, since two sidecars may give theirs the same time.
type EntryId = (Timestamp, LabelId, u64);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Book {
    additions: BTreeMap<EntryId, Addition>,
    endings: BTreeMap<EntryId, Ending>,
}

impl Book {
    /// Equal for equal books.
    pub(crate) fn digest(&self) -> u64 {
        digest("book", &encode(self))
    }

    /// Returns the keys of the erasures that are new to it, but for those that have been kept again since.
    pub(crate) fn merge(&mut self, other: &Self, now: Timestamp) -> Vec<Key> {
        for (id, addition) in &other.additions {
            let ours = self.additions.entry(*id).or_insert_with(|| addition.clone());
            ours.until = ours.until.max(addition.until);
        }
        let new: Vec<_> = other.endings.iter().filter(|(id, _)| !self.endings.contains_key(id)).collect();
        self.endings.extend(new.iter().map(|&(id, ending)| (*id, ending.clone())));
        self.tidy(now);
        // One that is too old to be remembered would be new each time.
        let erasures =
            new.iter().filter(|(id, ending)| !ending.erased.is_empty() && self.endings.contains_key(id));
        let mut kept_at = None;
        let mut erased = Vec::new();
        for ((time, ..), ending) in erasures {
            let kept_at = kept_at.get_or_insert_with(|| self.latest_times());
            erased.extend(ending.erased.iter().filter(|key| kept_at.get(*key).is_none_or(|at| at <= time)));
        }
        erased
    }

    /// The oldest first.
    pub(super) fn additions(&self) -> impl Iterator<Item = (LabelId, &Addition)> {
        self.additions.iter().map(|(&(_, label, _), addition)| (label, addition))
    }

    pub(super) fn additions_to(&self, label: LabelId) -> impl Iterator<Item = &Addition> {
        self.additions().filter(move |&(id, _)| id == label).map(|(_, addition)| addition)
    }

    /// Each label, and until when it lasts.
    pub(super) fn labels(&self) -> HashMap<LabelId, (&Label, Timestamp)> {
        let mut labels = HashMap::new();
        for (id, addition) in self.additions() {
            let (_, until) = labels.entry(id).or_insert((&addition.label, addition.until));
            *until = addition.until.max(*until);
        }
        labels
    }

    pub(super) fn has_room_for(&self, chunks: usize) -> bool {
        let so_far: usize = self.additions.values().map(|addition| addition.chunks.len()).sum();
        self.additions.len() < limits::KEPT_PREFIXES && so_far + chunks <= limits::KEPT_CHUNKS
    }

    pub(super) fn add(&mut self, addition: Addition, now: Timestamp) {
        self.additions.insert(self.next_id(addition.label.id(), &addition, now), addition);
    }

    pub(super) fn lengthen(&mut self, label: LabelId, until: Timestamp) {
        for (_, addition) in self.additions.iter_mut().filter(|(id, _)| id.1 == label) {
            addition.until = addition.until.max(until);
        }
    }

    /// Every sidecar removes the `erased` keys.
    pub(super) fn end(&mut self, label: LabelId, name: &str, erased: Vec<Key>, now: Timestamp) {
        let ending = Ending { name: digest("kept", name.as_bytes()), erased };
        self.endings.insert(self.next_id(label, &ending, now), ending);
        self.tidy(now);
    }

    /// What has been erased under this name.
    pub(super) fn erased_under(&self, name: &str) -> Vec<Key> {
        let name = digest("kept", name.as_bytes());
        let endings = self.endings.values().filter(|ending| ending.name == name);
        let keys: HashSet<Key> = endings.flat_map(|ending| ending.erased.iter().copied()).collect();
        keys.into_iter().collect()
    }

    /// Drops what has ended, and the oldest endings.
    pub(super) fn tidy(&mut self, now: Timestamp) {
        let ended_at: HashMap<LabelId, Timestamp> =
            self.endings.keys().map(|&(time, label, _)| (label, time)).collect();
        self.additions.retain(|(time, label, _), _| ended_at.get(label).is_none_or(|ended| time > ended));
        let is_over = |(id, (_, until)): (LabelId, (&Label, Timestamp))| (until <= now).then_some(id);
        let over: HashSet<LabelId> = self.labels().into_iter().filter_map(is_over).collect();
        self.additions.retain(|(_, label, _), _| !over.contains(label));

        let mut keys: usize = self.endings.values().map(|ending| ending.erased.len()).sum();
        while self.endings.len() > ENDINGS || keys > limits::KEPT_CHUNKS && self.endings.len() > 1 {
            keys -= self.endings.pop_first().map_or(0, |(_, ending)| ending.erased.len());
        }
    }

    fn next_id(&self, label: LabelId, entry: &impl Serialize, now: Timestamp) -> EntryId {
        let ids = self.additions.keys().chain(self.endings.keys()).filter(|id| id.1 == label);
        let time = ids.map(|(time, ..)| Timestamp(time.0.saturating_add(1))).fold(now, Timestamp::max);
        (time, label, digest("entry", &encode(entry)))
    }

    /// When each key was last added.
    fn latest_times(&self) -> HashMap<Key, Timestamp> {
        let mut times = HashMap::new();
        for ((time, ..), addition) in &self.additions {
            times.extend(addition.chunks.iter().map(|chunk| (chunk.key, *time)));
        }
        times
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("a book is plain data")
}
