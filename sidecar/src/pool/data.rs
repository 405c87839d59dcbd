//! The data file as the sidecar has it mapped, and how each medium is made to put memory behind a range.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use kvsidecar_protocol::Extent;
use nix::sys::statvfs::fstatvfs;

use super::files::Files;
use super::mapping::{HUGE_PAGE, Mapping};
use super::medium::Medium;
use super::placement::{self, Node};
use super::sparse;

/// The least that the pool grows by, and what it needs before it serves.
pub(crate) const STEP: u64 = 64 << 20;
const SMALL_PAGE: u64 = 4096;

pub(crate) struct Data {
    pub mapping: Arc<Mapping>,
    file: File,
    medium: Medium,
    node: Option<Node>,
    /// Whether our page tables are kept, for the tiers' copies or for the lock.
    stays_mapped: bool,
}

impl Data {
    pub(crate) fn map(files: &Files, file: File, bytes: u64, node: Option<Node>) -> Result<Self> {
        let mapping = Mapping::new(&file, files.offset, bytes)
            .with_context(|| format!("cannot map {:?}", files.data))?;
        if let Some(node) = node {
            node.bind(&mapping, 0..bytes).context("cannot bind the pool to its NUMA node")?;
        }
        Ok(Self { mapping: Arc::new(mapping), file, medium: files.medium, node, stays_mapped: false })
    }

    pub(crate) fn keep_mapped(&mut self) {
        self.stays_mapped = true;
    }

    pub(crate) fn lock(&mut self) -> Result<()> {
        if self.medium.is_plain_file() {
            placement::lock(&self.mapping)?;
            self.keep_mapped();
        }
        Ok(())
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.mapping.bytes()
    }

    /// The end of the step that this many bytes reach into.
    pub(crate) fn round_up(&self, bytes: u64) -> u64 {
        bytes.next_multiple_of(self.step()).min(self.bytes())
    }

    /// The end of the last step that this many bytes fill.
    pub(crate) fn round_down(&self, bytes: u64) -> u64 {
        if bytes >= self.bytes() { self.bytes() } else { bytes - bytes % self.step() }
    }

    /// How much of the front is known to have memory.
    pub(crate) fn reserved_bytes(&self) -> io::Result<u64> {
        Ok(self.round_down(match self.medium {
            Medium::Tmpfs | Medium::Disk => sparse::reserved_bytes(&self.file)?,
            Medium::Hugetlbfs { .. } => self.file.metadata()?.blocks() * 512,
            Medium::Device(_) => u64::MAX,
        }))
    }

    /// The least that makes a range safe to touch.
    pub(crate) fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        match (self.medium, self.node) {
            (Medium::Device(_), _) => Ok(()),
            (Medium::Hugetlbfs { .. }, Some(node)) => node.run(|| sparse::reserve(&self.file, range)),
            _ => sparse::reserve(&self.file, range),
        }
    }

    /// Reserves a range, in huge pages if it can, and clears it, so that no client pays for that.
    pub(crate) fn prepare(&self, range: Range<u64>) -> io::Result<()> {
        if self.medium == Medium::Tmpfs {
            self.try_huge_pages(range.clone());
        }
        self.reserve(range.clone())?;
        self.populate(range)
    }

    /// Brings a range that an earlier sidecar has prepared in line with this one's settings.
    pub(crate) fn adopt(&self, range: Range<u64>) -> io::Result<()> {
        if self.stays_mapped || self.node.is_some() { self.populate(range) } else { Ok(()) }
    }

    /// For a range that has memory, ends with a page, and that nobody else is using.
    pub(crate) fn zero(&self, extent: Extent) {
        let pages = extent.offset - extent.offset % SMALL_PAGE..extent.offset + extent.length;
        // One call is several times quicker than a fault for each page.
        let _ = self.mapping.populate(pages.clone());
        self.mapping.zero(extent);
        self.unmap_if_idle(pages);
    }

    fn populate(&self, range: Range<u64>) -> io::Result<()> {
        self.mapping.populate(range.clone())?;
        if let Some(node) = self.node {
            node.bind(&self.mapping, range.clone())?;
        }
        self.unmap_if_idle(range);
        Ok(())
    }

    fn unmap_if_idle(&self, range: Range<u64>) {
        if !self.stays_mapped && self.medium.is_plain_file() {
            self.mapping.depopulate(range);
        }
    }

    /// Collapsing works whatever the tmpfs's `huge` option is, and around one small page it is several times
    /// faster than allocating 512.
    fn try_huge_pages(&self, range: Range<u64>) {
        // A failed `reserve` gives back what it took, but this would leave the volume full for others.
        let has_room = fstatvfs(&self.file).is_ok_and(|volume| {
            volume.blocks() == 0
                || volume.blocks_available() * volume.fragment_size() >= range.end - range.start
        });
        let mut seeds = range.clone().step_by(HUGE_PAGE as usize);
        if has_room && seeds.all(|at| self.reserve(at..at + 1).is_ok()) {
            self.mapping.collapse(range);
        }
    }

    fn step(&self) -> u64 {
        STEP.max(self.medium.alignment())
    }
}
