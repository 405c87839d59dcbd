//! One record for each page. A part is described in the record of its first page, its head; the first page
//! of each of its runs gives that run's length and the next run.

use super::{Control, Damaged, Memory, ScopeId, checksum, halves, pair, policy, to_key, to_words};
use crate::{Generation, Key, Timestamp};

const RECORD_WORDS: usize = 13;
/// The first format whose records had these words and checks.
const RECORD_VERSION: u64 = 1;

const GENERATION: usize = 0;
const LAST_USE: usize = 1;
const PARENT: usize = 2;
const RUN: usize = 3;
const LENGTH: usize = 4;
/// The check of the shape, and above it the check of the name.
const CHECKS: usize = 5;
/// Five words: the part's number, count, scope and flags, then the key.
const NAME: usize = 6;
/// What eviction knows of the last use.
const USAGE: usize = 11;
/// When the chunk was first stored. Its lowest byte has instead a bit for each tier that has yet to get it.
const BIRTH: usize = 12;
const OWED: u64 = 0xff;

/// In the first word of a name.
const ANCHORED: u64 = 1 << 48;
const NO_PAGE: u32 = u32::MAX;

/// The number of a page in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Page(pub u32);

/// Consecutive pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first page.
    pub start: Page,
    /// How many there are.
    pub pages: u32,
}

impl Run {
    /// The numbers of its pages.
    pub fn range(self) -> std::ops::Range<u32> {
        self.start.0..self.start.0 + self.pages
    }
}

/// What a commit binds a part to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Name {
    /// The chunk's key.
    pub key: Key,
    /// Which of the chunk's parts this is.
    pub part: u16,
    /// How many parts the chunk has.
    pub parts: u16,
    /// What the chunk is filed under.
    pub scope: ScopeId,
    /// Whether the chunk is of no use without its parent, and leaves the pool with it.
    pub is_anchored: bool,
}

/// Points at one part of the chunk before this one. It is a hint, and may be out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParentLink {
    /// That part's first page.
    pub head: Page,
    /// The low half of that part's generation.
    pub stamp: u32,
}

impl ParentLink {
    /// A link to the part with this head and generation.
    pub fn new(head: Page, generation: Generation) -> Self {
        Self { head, stamp: generation.0 as u32 }
    }
}

pub(super) fn record(page: Page) -> usize {
    policy::END + page.0 as usize * RECORD_WORDS
}

impl<M: Memory> Control<M> {
    /// The byte offset of the word that readers check.
    pub fn generation_offset(&self, head: Page) -> u64 {
        8 * (record(head) + GENERATION) as u64
    }

    /// The generation of the committed part that starts at this page, if one does.
    pub fn generation(&self, head: Page) -> Option<Generation> {
        Some(Generation(self.memory.load(record(head) + GENERATION))).filter(|generation| generation.0 != 0)
    }

    /// Describes a new part's pages. It counts only once a hold or a generation publishes it.
    pub fn set_shape(&self, length: u64, runs: &[Run]) {
        for (index, run) in runs.iter().enumerate() {
            let next = runs.get(index + 1).map_or(NO_PAGE, |next| next.start.0);
            self.memory.store(record(run.start) + RUN, pair(run.pages, next));
        }
        let head = record(runs[0].start);
        self.memory.store(head + LENGTH, length);
        self.memory.store(head + CHECKS, self.shape_check(length, runs).into());
    }

    /// Appends the part's runs, which lie in the pool and have just enough pages, and returns its length.
    pub fn shape<R>(&self, head: Page, runs: &mut R) -> Result<u64, Damaged>
    where
        R: Extend<Run> + std::ops::Deref<Target = [Run]>,
    {
        let pool = u64::from(self.geometry.pages());
        if u64::from(head.0) >= pool {
            return Err(Damaged);
        }
        let length = self.memory.load(record(head) + LENGTH);
        let (mut next, mut wanted) = (head.0, self.geometry.pages_for(length));
        if !(1..=pool).contains(&wanted) {
            return Err(Damaged);
        }
        while wanted > 0 {
            if u64::from(next) >= pool {
                return Err(Damaged);
            }
            let (pages, after) = halves(self.memory.load(record(Page(next)) + RUN));
            if pages == 0 || u64::from(pages) > wanted.min(pool - u64::from(next)) {
                return Err(Damaged);
            }
            runs.extend([Run { start: Page(next), pages }]);
            (next, wanted) = (after, wanted - u64::from(pages));
        }
        let (check, _) = halves(self.memory.load(record(head) + CHECKS));
        if check == self.shape_check(length, runs) { Ok(length) } else { Err(Damaged) }
    }

    /// The scope that a part is charged to, committed or not. No check covers it.
    pub fn owner(&self, head: Page) -> ScopeId {
        ScopeId::from_bits((self.memory.load(record(head) + NAME) >> 32) as u32)
    }

    /// For a part that is not committed.
    pub fn set_owner(&self, head: Page, owner: ScopeId) {
        self.memory.store(record(head) + NAME, pair(0, owner.to_bits()));
    }

    /// Commits a part whose shape is set. The last store makes it count.
    pub fn publish(&self, head: Page, name: &Name, generation: Generation) {
        let start = record(head);
        let [a, b, c, d] = to_words(&name.key.0);
        let details = pair(u32::from(name.part) | u32::from(name.parts) << 16, name.scope.to_bits());
        let flags = if name.is_anchored { ANCHORED } else { 0 };
        let words = [details | flags, a, b, c, d];
        let (shape, _) = halves(self.memory.load(start + CHECKS));
        self.store_all(start + NAME, &words);
        self.memory.store(start + CHECKS, pair(shape, name_check(words, shape, generation)));
        self.memory.store(start + GENERATION, generation.0);
    }

    /// From this store on, readers see a miss and a restart does not find the part.
    pub fn withdraw(&self, head: Page) {
        self.memory.store(record(head) + GENERATION, 0);
    }

    /// What the part with this generation was committed as.
    pub fn name(&self, head: Page, generation: Generation) -> Result<Name, Damaged> {
        let words = self.load_array(record(head) + NAME);
        let (shape, check) = halves(self.memory.load(record(head) + CHECKS));
        if check != name_check(words, shape, generation) {
            return Err(Damaged);
        }
        let [part, parts] = [0, 16].map(|shift| (words[0] >> shift) as u16);
        let scope = ScopeId::from_bits(halves(words[0]).1);
        let is_anchored = words[0] & ANCHORED != 0;
        Ok(Name { key: to_key(&words[1..]), part, parts, scope, is_anchored })
    }

    /// When the part was last used, by eviction's clock.
    pub fn last_use(&self, head: Page) -> u64 {
        self.memory.load(record(head) + LAST_USE)
    }

    /// Records when the part was last used.
    pub fn set_last_use(&self, head: Page, request: u64) {
        self.memory.store(record(head) + LAST_USE, request);
    }

    /// What eviction knows of the part's last use.
    pub fn usage(&self, head: Page) -> u64 {
        self.memory.load(record(head) + USAGE)
    }

    /// Records what eviction knows of the part's last use.
    pub fn set_usage(&self, head: Page, usage: u64) {
        self.memory.store(record(head) + USAGE, usage);
    }

    /// A bit for each tier that has yet to get the chunk.
    pub fn owed(&self, head: Page) -> u64 {
        self.memory.load(record(head) + BIRTH) & OWED
    }

    /// Records which tiers have yet to get the chunk.
    pub fn set_owed(&self, head: Page, tiers: u64) {
        self.memory.store(record(head) + BIRTH, self.birth(head).0 | tiers & OWED);
    }

    /// It is zero in format 1.
    pub fn birth(&self, head: Page) -> Timestamp {
        Timestamp(self.memory.load(record(head) + BIRTH) & !OWED)
    }

    /// The time is rounded up to a multiple of 256 ns.
    pub fn set_birth(&self, head: Page, time: Timestamp) {
        self.memory.store(record(head) + BIRTH, time.0.saturating_add(OWED) & !OWED | self.owed(head));
    }

    /// The link to the chunk before this one, if there is one.
    pub fn parent(&self, head: Page) -> Option<ParentLink> {
        let (head, stamp) = halves(self.memory.load(record(head) + PARENT));
        (head != NO_PAGE).then_some(ParentLink { head: Page(head), stamp })
    }

    /// Writes or removes that link.
    pub fn set_parent(&self, head: Page, parent: Option<ParentLink>) {
        let word = parent.map_or(NO_PAGE.into(), |parent| pair(parent.head.0, parent.stamp));
        self.memory.store(record(head) + PARENT, word);
    }

    /// Covers the format and the page size too, so that a record proves itself if the header is lost.
    fn shape_check(&self, length: u64, runs: &[Run]) -> u32 {
        let fixed = [RECORD_VERSION, self.geometry.page_bytes(), length];
        checksum(fixed.into_iter().chain(runs.iter().map(|run| pair(run.start.0, run.pages))))
    }
}

fn name_check(name: [u64; 5], shape: u32, generation: Generation) -> u32 {
    checksum(name.into_iter().chain([shape.into(), generation.0]))
}
