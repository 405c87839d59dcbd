//! The control segment, format 3: with the table of scopes beside it, all that a new sidecar needs to take a pool over.
//!
//! It is an array of little-endian 64-bit words: a header, four tables of fixed size, and one record for
//! each page. The sidecar may die between any two stores, so every entry is written first and then
//! published by one word. That word carries a check of the entry, which tells damage from a crash.
//! `docs/internals/formats.md` draws the layout.

mod policy;
mod records;
mod tables;

pub use policy::{POLICY_ROW_WORDS, POLICY_ROWS};
pub use records::{Name, Page, ParentLink, Run};
pub use tables::{ClientEntry, ClientSlot, HoldEntry, HoldKind, HoldSlot, NamespaceEntry, ScopeId};

use smallvec::SmallVec;

use crate::{Generation, LayoutId, PIECE_BYTES};

/// The format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 3;
/// Each format uses only bits that the earlier ones leave zero, so all are read alike and clients stay mapped.
const OLDEST_VERSION: u32 = 1;
/// The size of the header, which the tables follow.
pub const HEADER_BYTES: u64 = 4096;

const MAGIC: u64 = u64::from_le_bytes(*b"KVSIDECR");

/// The header's words.
#[derive(Clone, Copy)]
pub enum Header {
    /// Marks the file as a control segment.
    Magic,
    /// The format's version, and above it its complement.
    Version,
    /// The number and size of the pages, with a check.
    Geometry,
    /// When this changes, clients unmap the pool and attach anew.
    Layout,
    /// Counts the sidecars that have served the pool.
    Epoch,
    /// Clients touch no data at or past this offset.
    UsableBytes,
    /// The generation that was given out last.
    LastGeneration,
    /// Tells whether the machine has restarted since the pool was last served.
    Boot,
    /// In formats 1 and 2, when everything was last cleared, as a `Timestamp`.
    ClearedAt,
    /// Changes whenever a chunk fails to reach a tier.
    Losses,
    /// Eviction's clock.
    Requests,
    /// How eviction has lately done against LRU.
    Lead,
    /// The version of the words that eviction keeps.
    Policy,
    /// Not zero while erased bytes may still be in the pool.
    Scrubbing,
    /// Not zero while the disk tier may still have objects that were cleared.
    Sweeping,
    /// The number that the pool has left in its first page, if it is on a device. Otherwise zero.
    Claim,
}

/// Words that outlive the process. Stores must become visible in the order in which they are made.
pub trait Memory {
    /// Reads the word with this index.
    fn load(&self, word: usize) -> u64;
    /// Writes the word with this index, in one step.
    fn store(&self, word: usize, value: u64);
}

impl<M: Memory + ?Sized> Memory for std::sync::Arc<M> {
    fn load(&self, word: usize) -> u64 {
        M::load(self, word)
    }

    fn store(&self, word: usize, value: u64) {
        M::store(self, word, value);
    }
}

/// An entry fails its check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damaged;

/// The size of a pool's pages, and their number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    page_shift: u8,
    pages: u32,
}

impl Geometry {
    /// The smallest page.
    pub const MIN_PAGE_BYTES: u64 = 4096;
    /// The largest page.
    pub const MAX_PAGE_BYTES: u64 = PIECE_BYTES;
    /// The most pages in a pool.
    pub const MAX_PAGES: u64 = 1 << 31;

    /// `None` unless the page size is a power of two, and both numbers are in range.
    pub fn new(page_bytes: u64, pages: u64) -> Option<Self> {
        let valid = page_bytes.is_power_of_two()
            && (Self::MIN_PAGE_BYTES..=Self::MAX_PAGE_BYTES).contains(&page_bytes)
            && (1..=Self::MAX_PAGES).contains(&pages);
        valid.then(|| Self { page_shift: page_bytes.ilog2() as u8, pages: pages as u32 })
    }

    /// The size of one page.
    pub fn page_bytes(self) -> u64 {
        1 << self.page_shift
    }

    /// How many pages the pool has.
    pub fn pages(self) -> u32 {
        self.pages
    }

    /// Whether a pool with the other geometry can take this one under its clients, with no chunk moved.
    pub fn extends(self, other: Self) -> bool {
        self.page_bytes() == other.page_bytes() && self.pages >= other.pages
    }

    /// The size of this many pages, which is also the offset of the page with this number.
    pub fn bytes(self, pages: u32) -> u64 {
        u64::from(pages) << self.page_shift
    }

    /// How many pages it takes to hold this many bytes.
    pub fn pages_for(self, bytes: u64) -> u64 {
        bytes.div_ceil(self.page_bytes())
    }

    /// The size of the data segment.
    pub fn data_bytes(self) -> u64 {
        self.bytes(self.pages)
    }

    /// The size of the control segment.
    pub fn control_bytes(self) -> u64 {
        8 * records::record(Page(self.pages)) as u64
    }

    fn to_word(self) -> u64 {
        let fields = u64::from(self.pages) | u64::from(self.page_shift) << 32;
        fields | u64::from(checksum([fields])) << 40
    }

    fn from_word(word: u64) -> Option<Self> {
        let page_bytes = 1u64.checked_shl(u32::from((word >> 32) as u8))?;
        Self::new(page_bytes, word & 0xffff_ffff).filter(|geometry| geometry.to_word() == word)
    }
}

/// What a header says of its file.
#[derive(Debug, PartialEq)]
pub enum Format {
    /// It has a format that this release reads.
    Known(Geometry),
    /// Written by another release, which this one must not touch.
    Other(u32),
    /// The header fails its checks.
    Damaged,
}

impl Format {
    /// Reads a header.
    pub fn of(header: &impl Memory) -> Self {
        let word = header.load(Header::Version as usize);
        let version = word as u32;
        if header.load(Header::Magic as usize) != MAGIC || word != version_word(version) {
            return Self::Damaged;
        }
        if !(OLDEST_VERSION..=FORMAT_VERSION).contains(&version) {
            return Self::Other(version);
        }
        Geometry::from_word(header.load(Header::Geometry as usize)).map_or(Self::Damaged, Self::Known)
    }
}

fn version_word(version: u32) -> u64 {
    u64::from(version) | u64::from(!version) << 32
}

/// Typed access to a control segment of at least `geometry.control_bytes()`.
#[derive(Clone)]
pub struct Control<M> {
    memory: M,
    geometry: Geometry,
}

impl<M: Memory> Control<M> {
    /// Takes the memory as it is, and checks nothing.
    pub fn new(memory: M, geometry: Geometry) -> Self {
        Self { memory, geometry }
    }

    /// Makes an empty segment of zeroed memory.
    pub fn format(memory: M, geometry: Geometry, layout: LayoutId) -> Self {
        let control = Self::new(memory, geometry);
        control.empty_tables();
        control.set(Header::Layout, layout.0);
        control.write_format();
        control
    }

    /// Writes the header's geometry and version, and then its magic word.
    pub fn write_format(&self) {
        self.set(Header::Geometry, self.geometry.to_word());
        self.write_version();
        self.set(Header::Magic, MAGIC);
    }

    /// From then on, earlier releases refuse the pool.
    pub fn write_version(&self) {
        self.set(Header::Version, version_word(FORMAT_VERSION));
    }

    /// The geometry that it was made with, whatever the header says.
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// Reads a word of the header.
    pub fn get(&self, word: Header) -> u64 {
        self.memory.load(word as usize)
    }

    /// Writes a word of the header.
    pub fn set(&self, word: Header, value: u64) {
        self.memory.store(word as usize, value);
    }

    /// The layout that clients must have mapped.
    pub fn layout(&self) -> LayoutId {
        LayoutId(self.get(Header::Layout))
    }

    /// Takes a generation that this pool has never used.
    pub fn next_generation(&self) -> Generation {
        let generation = self.get(Header::LastGeneration) + 1;
        self.set(Header::LastGeneration, generation);
        Generation(generation)
    }

    fn load_array<const WORDS: usize>(&self, start: usize) -> [u64; WORDS] {
        std::array::from_fn(|index| self.memory.load(start + index))
    }

    fn store_all(&self, start: usize, words: &[u64]) {
        for (index, &word) in words.iter().enumerate() {
            self.memory.store(start + index, word);
        }
    }
}

/// CRC32C of the words' little-endian bytes.
fn checksum(words: impl IntoIterator<Item = u64>) -> u32 {
    let bytes: SmallVec<[[u8; 8]; 16]> = words.into_iter().map(u64::to_le_bytes).collect();
    crc_fast::crc32_iscsi(bytes.as_flattened())
}

/// Pads with zeros.
fn to_words<const WORDS: usize>(bytes: &[u8]) -> [u64; WORDS] {
    let mut words = [[0; 8]; WORDS];
    words.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
    words.map(u64::from_le_bytes)
}

fn to_key(words: &[u64]) -> crate::Key {
    crate::Key(std::array::from_fn(|byte| words[byte / 8].to_le_bytes()[byte % 8]))
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
