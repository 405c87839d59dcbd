//! What a lookup asks for: a chain, and the groups that go with it. It knows nothing of where chunks are.

use std::ops::Range;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{Group, MatchChain, Matched};

/// How a chunk relates to the others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    /// In a chain, after this key if it is not the first.
    After(Option<Key>),
    /// Beside this chunk of a chain.
    Anchored(Key),
}

impl Default for Place {
    fn default() -> Self {
        Self::After(None)
    }
}

impl Place {
    pub(crate) fn parent(self) -> Option<Key> {
        match self {
            Self::After(parent) => parent,
            Self::Anchored(anchor) => Some(anchor),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Query {
    pub keys: Vec<Key>,
    /// The key before the first, if that is known.
    pub parent: Option<Key>,
    pub groups: Vec<Group>,
    /// The asker has this many leading chunks itself, with all that their groups have. They count as there.
    pub held: usize,
    /// Whether each chunk is of use by itself, even after a gap.
    pub is_scattered: bool,
}

impl From<MatchChain> for Query {
    fn from(MatchChain { keys, groups, held }: MatchChain) -> Self {
        Self { groups, held: held as usize, ..Self::of_chain(keys) }
    }
}

impl Query {
    pub(crate) fn of_chain(keys: Vec<Key>) -> Self {
        Self { keys, ..Self::default() }
    }

    /// The chain's keys, and then each group's.
    pub(crate) fn key_lists(&mut self) -> impl Iterator<Item = &mut [Key]> {
        std::iter::once(&mut self.keys[..]).chain(self.groups.iter_mut().map(|group| &mut group.keys[..]))
    }

    pub(crate) fn key_count(&self) -> usize {
        self.keys.len() * (1 + self.groups.len())
    }

    /// How many chunks of the chain the asker lacks.
    pub(crate) fn wanted(&self) -> usize {
        self.keys.len() - self.held
    }

    /// The chunks that the asker holds, as a query by one who holds none.
    pub(crate) fn held_part(&self) -> Self {
        let cut = |group: &Group| Group { keys: group.keys[..self.held].to_vec(), ..*group };
        Self {
            groups: self.groups.iter().map(cut).collect(),
            ..Self::of_chain(self.keys[..self.held].to_vec())
        }
    }

    /// How many leading chunks of the chain there are.
    pub(crate) fn leading(&self, has: impl Fn(&Key) -> bool) -> usize {
        self.held + self.keys[self.held..].iter().take_while(|key| has(key)).count()
    }

    /// The lengths up to `leading` at which each group has what it needs, in rising order.
    pub(crate) fn prefixes(&self, leading: usize, has: impl Fn(&Key) -> bool) -> Vec<usize> {
        let mut is_met = vec![true; leading];
        for group in &self.groups {
            let mut run = 0;
            for (index, key) in group.keys[..leading].iter().enumerate() {
                run = if index < self.held || has(key) { run + 1 } else { 0 };
                is_met[index] &= run >= group.needed(index + 1).len();
            }
        }
        (1..=leading).filter(|length| is_met[length - 1]).collect()
    }

    /// The answer, given how many leading chunks of the chain there are.
    pub(crate) fn matched(&self, leading: usize, has: impl Fn(&Key) -> bool) -> Matched {
        if self.groups.is_empty() {
            return Matched { count: leading as u64, leading: leading as u64, shorter: Vec::new() };
        }
        let mut shorter: Vec<u64> = self.prefixes(leading, has).into_iter().map(|it| it as u64).collect();
        Matched { count: shorter.pop().unwrap_or(0), leading: leading as u64, shorter }
    }

    /// The longest prefix that can be served.
    pub(crate) fn longest(&self, has: impl Fn(&Key) -> bool) -> usize {
        self.matched(self.leading(&has), has).count as usize
    }

    /// The groups' chunks that a prefix needs, each with its anchor.
    pub(crate) fn anchored<'a>(&'a self, prefix: usize) -> impl Iterator<Item = (Key, Key)> {
        let pairs = move |group: &'a Group| {
            self.needed(group, prefix).map(|index| (group.keys[index], self.keys[index]))
        };
        self.groups.iter().flat_map(pairs)
    }

    /// The chunks of a group that a prefix needs, and that the asker lacks.
    pub(crate) fn needed(&self, group: &Group, prefix: usize) -> Range<usize> {
        group.needed(prefix).start.max(self.held)..prefix
    }

    /// Where a chunk of the chain belongs.
    pub(crate) fn place(&self, index: usize) -> Place {
        Place::After(index.checked_sub(1).map_or(self.parent, |before| Some(self.keys[before])))
    }

    /// All that a prefix needs, each after what it depends on.
    pub(crate) fn needs(&self, prefix: usize) -> impl Iterator<Item = (Key, Place)> {
        let chain = (self.held..prefix).map(|index| (self.keys[index], self.place(index)));
        chain.chain(self.anchored(prefix).map(|(key, anchor)| (key, Place::Anchored(anchor))))
    }
}
