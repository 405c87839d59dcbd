//! What is known of a key's last use. It fits the one word that a record and the history keep for it.

use super::class::{Class, Family, Label};

/// The calls of a request, in the order in which it makes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Call {
    Lookup,
    Get,
    Put,
}

/// Where a key stands in the request that used it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// The request continues no conversation.
    Opening,
    /// Nor does this, but it leaves a prefix that few others use.
    Branching,
    Continuing,
    /// The key is at or before a point where requests part ways.
    Shared,
}

#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// The last key of its request so far.
    End,
    /// One of the last two, so a request that goes on from here continues the same conversation.
    Tip,
    /// Requests have parted ways after this key.
    Fork,
    /// Its request has asked for it, and has yet to read or store it.
    Open,
    /// It has come from a tier since this use, so finding it is no credit to the pool.
    Fetched,
    /// Its request's put was declined, so nothing that depends on it is worth storing.
    Declined,
}

/// Some of the bits beside the flags.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    width: u32,
}

const FIRST_CALL: Field = Field { shift: 6, width: 2 };
const KIND: Field = Field { shift: 8, width: 2 };
const USES: Field = Field { shift: 10, width: 6 };
const TURN: Field = Field { shift: 16, width: 4 };
const ADDED: Field = Field { shift: 20, width: 3 };
const PACE: Field = Field { shift: 23, width: 6 };
const LABEL: Field = Field { shift: 29, width: 3 };

/// A pace is a moving average of the logarithms of gaps, in this many steps for each doubling. Zero is no pace.
const PACE_STEPS: f32 = 4.0;
/// The weight of the newest gap in it.
const NEWEST_GAP: f32 = 0.25;

/// The default is that of a key that nobody remembers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    /// The number of the request.
    pub request: u32,
    bits: u32,
}

impl Usage {
    /// The first use, by a request that continues no conversation and has this many new keys.
    pub(crate) fn first(request: u32, call: Call, added: usize) -> Self {
        let added = [1, 2, 4, 8, 16, 64].partition_point(|&largest| largest < added);
        Self { request, bits: 0 }.set(FIRST_CALL, call as u8).set(USES, 1).set(ADDED, added as u8)
    }

    /// For a request that is the next turn after this use.
    pub(crate) fn after(self, earlier: Self) -> Self {
        self.of_kind(Kind::Continuing).set(TURN, earlier.turn() + 1).paced_after(earlier)
    }

    pub(crate) fn paced_after(self, earlier: Self) -> Self {
        let gap = 1.0 + PACE_STEPS * ((self.request - earlier.request).max(1) as f32).log2();
        let before = Some(earlier.get(PACE)).filter(|&pace| pace > 0).map_or(gap, f32::from);
        self.set(PACE, (before + NEWEST_GAP * (gap - before)).round() as u8)
    }

    /// For another key of the same request, which is used for the first time.
    pub(crate) fn sibling(self) -> Self {
        Self { bits: self.bits >> FIRST_CALL.shift << FIRST_CALL.shift, ..self }.with_uses(1)
    }

    pub(crate) fn of_kind(self, kind: Kind) -> Self {
        self.set(KIND, kind as u8)
    }

    pub(crate) fn with_uses(self, uses: u8) -> Self {
        self.set(USES, uses)
    }

    pub(crate) fn labelled(self, label: Label) -> Self {
        self.set(LABEL, label.0)
    }

    pub(crate) fn is_known(self) -> bool {
        self.uses() > 0
    }

    pub(crate) fn uses(self) -> u8 {
        self.get(USES)
    }

    /// How many requests of its conversation came before.
    pub(crate) fn turn(self) -> u8 {
        self.get(TURN)
    }

    pub(crate) fn label(self) -> Label {
        Label(self.get(LABEL))
    }

    pub(crate) fn class(self) -> Class {
        self.unlabelled_class().labelled(self.label())
    }

    /// With its request, it names the key's cohort. The traits are its uses or turn, what its request added, its
    /// pace, and the kind of request.
    pub(crate) fn unlabelled_class(self) -> Class {
        let doublings =
            |count: u8| (2 * count).saturating_sub(1).checked_ilog2().map_or(0, |log| log as u8 + 1);
        let continues = u8::from(self.turn() > 0);
        let pace = self.get(PACE).div_ceil(PACE_STEPS as u8).min(15);
        let kind = self.get(KIND);
        if self.is(Flag::End) && self.uses() == 1 {
            Class::new(Family::End, [continues, 0, pace, 0])
        } else if kind == Kind::Shared as u8 {
            Class::new(Family::Shared, [doublings(self.uses()), 0, pace, 0])
        } else {
            let added = self.get(ADDED);
            let lineage = kind + u8::from(self.turn() > 2);
            Class::new(
                Family::Own,
                [doublings(self.turn()), 7 * continues + added, pace, 2 * lineage + u8::from(added >= 3)],
            )
        }
    }

    /// Whether the two are in one cohort.
    pub(crate) fn is_like(self, other: Self) -> bool {
        self == other || (self.request, self.unlabelled_class()) == (other.request, other.unlabelled_class())
    }

    pub(crate) fn first_call(self) -> Call {
        match self.get(FIRST_CALL) {
            0 => Call::Lookup,
            1 => Call::Get,
            _ => Call::Put,
        }
    }

    pub(crate) fn is(self, flag: Flag) -> bool {
        self.get(Field { shift: flag as u32, width: 1 }) != 0
    }

    pub(crate) fn with(self, flag: Flag, value: bool) -> Self {
        self.set(Field { shift: flag as u32, width: 1 }, value.into())
    }

    pub(crate) fn to_word(self) -> u64 {
        u64::from(self.request) | u64::from(self.bits) << 32
    }

    /// A word that no use up to request `now` could have left is taken as no use at all.
    pub(crate) fn from_word(word: u64, now: u32) -> Self {
        Some(Self { request: word as u32, bits: (word >> 32) as u32 })
            .filter(|usage| usage.request <= now)
            .unwrap_or_default()
    }

    fn get(self, field: Field) -> u8 {
        (self.bits >> field.shift & ((1 << field.width) - 1)) as u8
    }

    /// A value that does not fit becomes the largest that does.
    fn set(self, field: Field, value: u8) -> Self {
        let mask = (1 << field.width) - 1;
        Self { bits: self.bits & !(mask << field.shift) | u32::from(value).min(mask) << field.shift, ..self }
    }
}
