//! The classes that uses are sorted into. They say only what is told apart: what each is worth is learned.

/// Below `Class::COUNT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Class(u8);

/// Classes whose chances of reuse follow one curve of age, each scaled by its traits.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// A new chunk that ends its request. It is often cut short, and then never asked for again.
    End,
    /// A chunk at or before a point where requests part ways: a system prompt, a document.
    Shared,
    /// The rest, which come back if their own conversation does.
    Own,
}

pub const FAMILIES: usize = 3;
pub const TRAITS: usize = 4;
pub const TRAIT_VALUES: usize = 2 * ADDED;

// Each list has the largest value of every step but the last.
const USE_STEPS: [u32; 7] = [2, 4, 8, 16, 32, 64, 128];
const ADDED_STEPS: [u32; 6] = [1, 2, 4, 8, 16, 64];
const TURN_STEPS: [u32; 4] = [1, 2, 4, 8];
const GAP_STEPS: [u32; 5] = [32, 128, 512, 2048, 8192];

const ADDED: usize = ADDED_STEPS.len() + 1;
const TURNS: usize = TURN_STEPS.len() + 1;
const GAPS: usize = GAP_STEPS.len() + 1;

const SHARED: usize = 2;
const OPENING: usize = SHARED + USE_STEPS.len() + 1;
const CONTINUING: usize = OPENING + 2 * ADDED;

fn step(steps: &[u32], value: u32) -> usize {
    steps.partition_point(|&largest| largest < value)
}

impl Class {
    pub const COUNT: usize = CONTINUING + TURNS * GAPS * ADDED;

    pub fn from_index(index: usize) -> Option<Self> {
        (index < Self::COUNT).then_some(Self(index as u8))
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn end(continues: bool) -> Self {
        Self(continues.into())
    }

    pub fn shared(uses: u8) -> Self {
        Self((SHARED + step(&USE_STEPS, uses.into())) as u8)
    }

    /// Of a request that continues no conversation. It `branches` if it leaves a prefix that few others use.
    pub fn opening(added: u32, branches: bool) -> Self {
        Self((OPENING + usize::from(branches) * ADDED + step(&ADDED_STEPS, added)) as u8)
    }

    /// Of a request that follows `turn` others of its conversation, the last of them `gap` requests ago.
    pub fn continuing(added: u32, turn: u8, gap: u32) -> Self {
        let history = step(&TURN_STEPS, turn.into()) * GAPS + step(&GAP_STEPS, gap);
        Self((CONTINUING + history * ADDED + step(&ADDED_STEPS, added)) as u8)
    }

    pub fn family(self) -> Family {
        match self.index() {
            ..SHARED => Family::End,
            SHARED..OPENING => Family::Shared,
            _ => Family::Own,
        }
    }

    /// What it has in common with other classes of its family: its turn or uses, what its request added, the
    /// gap before that request, and the kind of request. Each is below `TRAIT_VALUES`.
    pub fn traits(self) -> [usize; TRAITS] {
        let kind = |lineage: usize, added: usize| 2 * lineage + usize::from(added >= ADDED / 2);
        match self.index() {
            index @ ..SHARED => [index, 0, 0, 0],
            index @ SHARED..OPENING => [index - SHARED, 0, 0, 0],
            index @ OPENING..CONTINUING => {
                let (branches, added) = ((index - OPENING) / ADDED, (index - OPENING) % ADDED);
                [0, added, 0, kind(branches, added)]
            }
            index => {
                let (history, added) = ((index - CONTINUING) / ADDED, (index - CONTINUING) % ADDED);
                let (turn, gap) = (history / GAPS, history % GAPS);
                [1 + turn, ADDED + added, 1 + gap, kind(2 + usize::from(turn >= TURNS / 2), added)]
            }
        }
    }
}

const _: () = assert!(Class::COUNT <= kvsidecar_protocol::control::POLICY_ROWS);
