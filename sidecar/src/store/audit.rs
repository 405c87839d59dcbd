//! What the tests and the fuzzers need from inside the store: memory that can crash, and a check of the books.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use kvsidecar_protocol::control::{Geometry, Memory};

use super::Store;

/// A control segment on the heap. Its clones share it, and one thread at a time uses it.
#[derive(Clone)]
pub struct Heap {
    words: Arc<[AtomicU64]>,
    stores_left: Arc<AtomicU64>,
}

impl Heap {
    pub fn new(geometry: Geometry) -> Self {
        let words = (0..geometry.control_bytes() / 8).map(|_| AtomicU64::new(0)).collect();
        Self { words, stores_left: Arc::new(AtomicU64::new(u64::MAX)) }
    }

    pub fn words(&self) -> usize {
        self.words.len()
    }

    pub fn has_crashed(&self) -> bool {
        self.stores_left.load(Relaxed) == 0
    }

    /// Later stores are lost, as if the process had been killed.
    pub fn crash_after(&self, stores: u64) {
        self.stores_left.store(stores, Relaxed);
    }
}

impl Memory for Heap {
    fn load(&self, word: usize) -> u64 {
        self.words[word].load(Relaxed)
    }

    fn store(&self, word: usize, value: u64) {
        if let Some(left) = self.stores_left.load(Relaxed).checked_sub(1) {
            self.stores_left.store(left, Relaxed);
            self.words[word].store(value, Relaxed);
        }
    }
}

impl<M: Memory> Store<M> {
    /// Checks that each page has exactly one owner, and that the running totals are the true ones.
    pub fn audit(&self) -> Result<(), String> {
        let mut owners = vec![0; self.usable_pages as usize];
        let runs = self.free.runs().chain(self.parts.values().flat_map(|part| part.runs.iter().copied()));
        runs.flat_map(|run| run.range()).for_each(|page| owners[page as usize] += 1);
        if self.is_first_page_aside {
            owners[0] += 1;
        }
        if let Some(page) = owners.iter().position(|&owners| owners != 1) {
            return Err(format!("page {page} has {} owners", owners[page]));
        }
        let (reservations, views) = self.clients.count_holds();
        let cached = self.parts.values().filter(|part| part.chunk.is_some());
        let recorded = |part: &&super::Part| self.control.generation(part.head()) == Some(part.generation);
        let whole = self.index.iter().filter(|(_, chunk)| chunk.parts.iter().all(Option::is_some));
        let astray = self.index.iter().filter(|&(id, chunk)| {
            let anchor = self.anchors.anchor_of(id).and_then(|key| self.index.find(key));
            chunk.is_anchored && self.index.parent(id) != anchor.filter(|&id| !self.index[id].is_anchored)
        });
        let [evictable, by_age, by_class] = self.index.count_evictable().map(|count| count as u64);
        let used = u64::from(self.usable_pages - self.free.count());
        for (what, kept, counted) in [
            ("free pages", self.free.count().into(), self.free.runs().map(|run| u64::from(run.pages)).sum()),
            (
                "cached pages",
                self.index.totals().pages.into(),
                cached.clone().map(|part| u64::from(part.pages())).sum(),
            ),
            (
                "pages of namespaces",
                self.namespaces.iter().map(|(_, record)| u64::from(record.pages)).sum(),
                used,
            ),
            (
                "pages of tenants",
                self.namespaces.tenants.ids().map(|tenant| self.pages_of(tenant)).sum(),
                used,
            ),
            (
                "chunks in slots",
                self.index.len() as u64,
                (0..self.index.slots()).filter_map(|slot| self.index.in_slot(slot)).count() as u64,
            ),
            ("leaves by age", by_age, evictable),
            ("leaves by class", by_class, evictable),
            ("holds", reservations + views, self.parts.values().map(|part| u64::from(part.holds)).sum()),
            ("recorded parts", cached.clone().count() as u64, cached.filter(recorded).count() as u64),
            ("anchored chunks that are not their anchor's child", 0, astray.count() as u64),
            ("whole chunks", self.index.totals().whole_chunks, whole.count() as u64),
            (
                "parts without an owner",
                0,
                self.parts.values().filter(|part| part.chunk.is_none() && part.holds == 0).count() as u64,
            ),
        ] {
            if kept != counted {
                return Err(format!("{what}: expected {kept}, counted {counted}"));
            }
        }
        Ok(())
    }
}
