//! What the tests and the fuzzers need from inside the core: memory that can crash, and a check of the books.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use kvsidecar_protocol::control::{Geometry, HoldKind, Memory};
use kvsidecar_protocol::{ClientId, LayoutId};

use super::host::{Control, Table};
use super::scopes::Scopes;
use super::store::{Store, Survey, restore};
use crate::config::Eviction;

pub(crate) const LAYOUT: LayoutId = LayoutId(7);

/// A pool's records on the heap. Its clones share them, and one thread at a time uses them.
#[derive(Clone)]
pub(crate) struct Heap {
    geometry: Geometry,
    words: Arc<[AtomicU64]>,
    tables: [Arc<Mutex<Vec<u8>>>; 2],
    stores_left: Arc<AtomicU64>,
}

impl Heap {
    /// Those of an empty pool.
    pub(crate) fn new(page_bytes: u64, pages: u64) -> Self {
        let geometry = Geometry::new(page_bytes, pages).expect("a test's pool is valid");
        let words = (0..geometry.control_bytes() / 8).map(|_| AtomicU64::new(0)).collect();
        let heap = Self {
            geometry,
            words,
            tables: Default::default(),
            stores_left: Arc::new(AtomicU64::new(u64::MAX)),
        };
        kvsidecar_protocol::control::Control::format(heap.clone(), geometry, LAYOUT);
        heap
    }

    /// The records that a smaller or a larger pool takes over.
    #[cfg(test)]
    pub(crate) fn successor(&self, page_bytes: u64, pages: u64) -> Self {
        Self { tables: self.tables.clone(), ..Self::new(page_bytes, pages) }
    }

    pub(crate) fn control(&self) -> Control {
        Control::new(Arc::new(self.clone()), self.geometry)
    }

    pub(crate) fn words(&self) -> usize {
        self.words.len()
    }

    /// The table of scopes, or that of erasures.
    pub(crate) fn table(&self, number: usize) -> Box<dyn Table> {
        Box::new((self.clone(), number))
    }

    /// Returns the store, and whether damage was found.
    pub(crate) fn open(&self, eviction: Eviction, is_alive: impl Fn(ClientId) -> bool) -> (Store, bool) {
        let (control, bytes) = (self.control(), self.geometry.data_bytes());
        let scopes = Scopes::load(&control, self.table(0), self.table(1)).expect("the heap has room");
        let survey = Survey::take(
            &kvsidecar_protocol::control::Control::new(self.clone(), self.geometry),
            &scopes,
            bytes,
            is_alive,
        );
        let is_damaged = survey.found_damage();
        let mut store = restore(control, scopes, survey, eviction);
        store.grow_to(bytes);
        (store, is_damaged)
    }

    #[cfg(test)]
    pub(crate) fn has_crashed(&self) -> bool {
        self.stores_left.load(Relaxed) == 0
    }

    /// Later stores are lost, as if the process had been killed.
    #[cfg(test)]
    pub(crate) fn crash_after(&self, stores: u64) {
        self.stores_left.store(stores, Relaxed);
    }

    fn may_store(&self) -> bool {
        self.stores_left
            .load(Relaxed)
            .checked_sub(1)
            .inspect(|&left| self.stores_left.store(left, Relaxed))
            .is_some()
    }
}

impl Memory for Heap {
    fn load(&self, word: usize) -> u64 {
        self.words[word].load(Relaxed)
    }

    fn store(&self, word: usize, value: u64) {
        if self.may_store() {
            self.words[word].store(value, Relaxed);
        }
    }
}

impl Table for (Heap, usize) {
    fn read(&self) -> io::Result<Vec<u8>> {
        Ok(self.0.tables[self.1].lock().unwrap().clone())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        if self.0.may_store() {
            let mut table = self.0.tables[self.1].lock().unwrap();
            let length = table.len().max(offset + bytes.len());
            table.resize(length, 0);
            table[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        Ok(())
    }
}

/// Panics unless each page has exactly one owner, and the running totals are the true ones.
pub(crate) fn check(store: &mut Store) {
    let known_leaves = store.policy_mut().0.count_leaves();
    let (pages, index, scopes) = (&store.pages, store.index(), &store.scopes);
    let mut owners = vec![0; pages.usable() as usize];
    let runs = pages.free().runs().chain(pages.iter().flat_map(|part| part.runs.iter().copied()));
    runs.flat_map(|run| run.range()).chain(0..pages.set_aside()).for_each(|page| owners[page as usize] += 1);
    assert_eq!(owners.iter().position(|&owners| owners != 1), None, "a page has no owner, or several");
    assert_eq!(pages.free().count(), pages.free().runs().map(|run| run.pages).sum::<u32>(), "free pages");

    let used = pages.usable() - pages.free().count() - pages.set_aside();
    assert_eq!(scopes.iter().map(|scope| scope.pages).sum::<u32>(), used, "pages of scopes");
    assert_eq!(scopes.tenants().iter().map(|tenant| tenant.pages).sum::<u32>(), used, "pages of tenants");
    assert_eq!(scopes.iter().map(|scope| scope.chunks).sum::<u64>(), index.len() as u64, "chunks of scopes");
    let erased = index.iter().filter(|(_, chunk)| scopes[chunk.scope].is_erased);
    assert_eq!(scopes.erased().0, erased.count() as u64, "erased chunks");

    let committed = || pages.iter().filter(|part| part.chunk.is_some());
    assert_eq!(index.totals().pages, committed().map(|part| part.pages()).sum::<u32>(), "cached pages");
    assert!(
        committed().all(|part| store.control.generation(part.head()) == Some(part.generation)),
        "recorded parts"
    );
    assert!(pages.iter().all(|part| part.chunk.is_some() || part.holds > 0), "a part has no owner");
    let holds = store.clients.count_holds(HoldKind::Reservation) + store.clients.count_holds(HoldKind::View);
    assert_eq!(holds, pages.iter().map(|part| u64::from(part.holds)).sum::<u64>(), "holds");

    assert_eq!(
        index.len(),
        (0..index.slots()).filter_map(|slot| index.in_slot(slot)).count(),
        "chunks in slots"
    );
    assert_eq!(
        index.totals().whole_chunks,
        index.iter().filter(|(_, it)| it.is_whole()).count() as u64,
        "whole chunks"
    );
    let leaves = index.iter().filter(|(_, chunk)| chunk.is_leaf()).count();
    let tenants = scopes.tenants().iter().filter_map(|tenant| scopes.tenants().find(&tenant.name));
    assert_eq!(tenants.map(|tenant| index.leaves(tenant).count()).sum::<usize>(), leaves, "leaves by age");
    assert_eq!(known_leaves.unwrap_or(leaves), leaves, "leaves by class");
    for (id, _) in index.iter().filter(|(_, chunk)| chunk.is_anchored) {
        let anchor = index.anchors().anchor_of(id).and_then(|key| index.find(key));
        assert_eq!(
            index.parent(id),
            anchor.filter(|&id| !index[id].is_anchored),
            "an anchored chunk's parent"
        );
    }
}
