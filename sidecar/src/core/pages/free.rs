//! Hands out pages: one run when one fits, otherwise the fewest runs that add up.

use std::collections::{BTreeMap, BTreeSet};

use kvsidecar_protocol::PIECE_BYTES;
use kvsidecar_protocol::control::{Geometry, Page, Run};
use smallvec::SmallVec;

pub(crate) type Runs = SmallVec<[Run; 2]>;

#[derive(Clone)]
pub(crate) struct FreePages {
    by_start: BTreeMap<u32, u32>,
    by_length: BTreeSet<(u32, u32)>,
    count: u32,
    /// Runs are never joined across a multiple of this.
    piece: u32,
}

impl FreePages {
    pub(crate) fn none(geometry: Geometry) -> Self {
        let piece = (PIECE_BYTES / geometry.page_bytes()) as u32;
        Self { by_start: BTreeMap::new(), by_length: BTreeSet::new(), count: 0, piece }
    }

    /// The pages that are not marked as taken.
    pub(crate) fn except(geometry: Geometry, taken: &[bool]) -> Self {
        let mut free = Self::none(geometry);
        let mut start = 0;
        for group in taken.chunk_by(|a, b| a == b) {
            if !group[0] {
                free.give(Run { start: Page(start), pages: group.len() as u32 });
            }
            start += group.len() as u32;
        }
        free
    }

    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    pub(crate) fn has(&self, page: Page) -> bool {
        self.by_start.range(..=page.0).next_back().is_some_and(|(&start, &pages)| page.0 < start + pages)
    }

    pub(crate) fn longest_run(&self) -> u32 {
        self.by_length.last().map_or(0, |&(length, _)| length)
    }

    pub(crate) fn give(&mut self, run: Run) {
        let std::ops::Range { mut start, end } = run.range();
        self.count += run.pages;
        while start < end {
            let stop = end.min((start / self.piece + 1) * self.piece);
            self.join(start, stop);
            start = stop;
        }
    }

    pub(crate) fn take(&mut self, pages: u32, contiguous: bool) -> Option<Runs> {
        if pages > self.count {
            return None;
        }
        let (mut runs, mut wanted) = (Runs::new(), pages);
        while wanted > 0 {
            let best_fit = self.by_length.range((wanted, 0)..).next();
            let &(length, start) = best_fit.or(self.by_length.last().filter(|_| !contiguous))?;
            let used = length.min(wanted);
            self.remove(start, length);
            if used < length {
                self.insert(start + used, length - used);
            }
            runs.push(Run { start: Page(start), pages: used });
            wanted -= used;
        }
        self.count -= pages;
        Some(runs)
    }

    /// Takes the pool's first page, if that is free.
    pub(crate) fn take_first(&mut self) -> bool {
        let Some(&length) = self.by_start.get(&0) else { return false };
        self.remove(0, length);
        if length > 1 {
            self.insert(1, length - 1);
        }
        self.count -= 1;
        true
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn runs(&self) -> impl Iterator<Item = Run> {
        self.by_start.iter().map(|(&start, &pages)| Run { start: Page(start), pages })
    }

    fn join(&mut self, mut start: u32, mut end: u32) {
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
            && !start.is_multiple_of(self.piece)
        {
            self.remove(before, length);
            start = before;
        }
        if let Some(&length) = self.by_start.get(&end)
            && !end.is_multiple_of(self.piece)
        {
            self.remove(end, length);
            end += length;
        }
        self.insert(start, end - start);
    }

    fn insert(&mut self, start: u32, length: u32) {
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
    }

    fn remove(&mut self, start: u32, length: u32) {
        self.by_start.remove(&start);
        self.by_length.remove(&(length, start));
    }
}
