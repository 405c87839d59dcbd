//! The classes that uses are sorted into. They say only what is told apart: what each is worth is learned.

use kvsidecar_protocol::messages::Outlook;

pub(crate) const FAMILIES: usize = 4;
pub(crate) const TRAITS: usize = 5;
pub(crate) const TRAIT_VALUES: usize = 16;

const LABEL: usize = TRAITS - 1;

/// Classes whose chances of reuse follow one curve of age, each scaled by its traits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Family {
    /// A new chunk that ends its request. It is often cut short, and then never asked for again.
    End,
    /// A chunk at or before a point where requests part ways: a system prompt, a document.
    Shared,
    /// A chunk that comes back if its own conversation does.
    Own,
    /// What a conversation has gone on without.
    Left,
}

/// What has become known of a request since it began.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label(pub(super) u8);

impl Label {
    pub(crate) const NONE: Self = Self(0);
    /// Its conversation has gone on, so the chunks that it was the last to use have been left behind.
    pub(crate) const LEFT: Self = Self(7);

    pub(crate) fn of(outlook: Outlook) -> Self {
        Self(1 + outlook as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class {
    pub family: Family,
    /// Each is below `TRAIT_VALUES`. What they stand for depends on the family, but the last is the label.
    pub traits: [u8; TRAITS],
}

impl Class {
    pub(crate) fn new(family: Family, [a, b, c, d]: [u8; LABEL]) -> Self {
        Self { family, traits: [a, b, c, d, Label::NONE.0] }
    }

    pub(crate) fn labelled(mut self, label: Label) -> Self {
        if label == Label::LEFT {
            return Self::new(Family::Left, [self.family as u8, 0, 0, 0]);
        }
        self.traits[LABEL] = label.0;
        self
    }

    pub(crate) fn to_word(self) -> u64 {
        let [a, b, c, d, e] = self.traits;
        u64::from_le_bytes([self.family as u8, a, b, c, d, e, 0, 0])
    }

    pub(crate) fn from_word(word: u64) -> Option<Self> {
        let [family, traits @ .., 0, 0] = word.to_le_bytes() else { return None };
        let family = *[Family::End, Family::Shared, Family::Own, Family::Left].get(usize::from(family))?;
        traits.iter().all(|&value| usize::from(value) < TRAIT_VALUES).then_some(Self { family, traits })
    }
}
