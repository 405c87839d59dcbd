//! A store with one client.

use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, Extent, HoldId, Key, Timestamp};

use super::{PAGE, attach, key};
use crate::config::Eviction;
use crate::core::books::{self, Heap};
use crate::core::pins::Pins;
use crate::core::store::get::Hit;
use crate::core::{Asker, Erasure, Now, Query, Reach, Selector, Store, get, put, statistics};

pub(super) const CLIENT: ClientId = ClientId(1);

pub(super) struct Fixture {
    pub heap: Heap,
    pub store: Store,
    pub pins: Pins,
    pub next_hold: u64,
    eviction: Eviction,
    start: Instant,
}

pub(super) fn chain(name: u64, length: u64) -> Vec<Key> {
    (0..length).map(|index| key(name, index)).collect()
}

pub(super) fn acquire(keys: &[Key], first_hold: Option<HoldId>) -> Acquire {
    let (keys, tenant) = (keys.to_vec(), String::new());
    Acquire { client: CLIENT, keys, part: 0, first_hold, wait_ms: None, skip_missing: false, tenant }
}

/// The commit that follows a reservation.
pub(super) fn commit_of(request: Reserve, places: &[Option<Vec<Extent>>]) -> Commit {
    let Reserve { client, first_hold, mut keys, parent, mut anchors, part, parts, tenant, .. } = request;
    let holds = (first_hold.0..).zip(places).map(|(id, place)| place.as_ref().map(|_| HoldId(id))).collect();
    keys.truncate(places.len());
    anchors.truncate(places.len());
    Commit { client, keys, holds, parent, anchors, part, parts, keep: false, tenant }
}

impl Fixture {
    pub(super) fn new(pages: u64) -> Self {
        Self::over(Heap::new(PAGE, pages), Eviction::Learned)
    }

    pub(super) fn over(heap: Heap, eviction: Eviction) -> Self {
        let mut store = heap.open(eviction, |_| false).0;
        store.attach(&attach(CLIENT)).unwrap();
        Self { heap, store, pins: Pins::default(), next_hold: 0, eviction, start: Instant::now() }
    }

    pub(super) fn restart(self) -> Self {
        Self::over(self.heap, self.eviction)
    }

    /// A restart that the client outlives. Returns whether it has found damage.
    pub(super) fn reopen(&mut self) -> bool {
        self.heap.crash_after(u64::MAX);
        let is_damaged;
        (self.store, is_damaged) = self.heap.open(self.eviction, |_| true);
        is_damaged
    }

    pub(super) fn set_seconds(&mut self, seconds: u64) {
        let time = Timestamp(seconds * 1_000_000_000);
        self.store.set_time(Now { instant: self.start + Duration::from_secs(seconds), time });
    }

    pub(super) fn statistics(&self) -> Statistics {
        statistics::of_store(&self.store)
    }

    pub(super) fn check_books(&mut self) {
        books::check(&mut self.store);
    }

    pub(super) fn request(&mut self, sizes: Vec<u64>) -> Reserve {
        let first_hold = HoldId(self.next_hold);
        self.next_hold += sizes.len() as u64;
        Reserve::new(CLIENT, first_hold, sizes)
    }

    pub(super) fn places(&mut self, request: &Reserve) -> Vec<Option<Vec<Extent>>> {
        put::reserve(&mut self.store, request).unwrap().extents
    }

    pub(super) fn commit(&mut self, commit: &Commit) -> u64 {
        put::commit(&mut self.store, commit).unwrap()
    }

    pub(super) fn put(&mut self, keys: &[Key], size: u64, parent: Option<Key>) -> u64 {
        let commit = self.reserve(keys, size, parent, (0, 1));
        self.commit(&commit)
    }

    pub(super) fn put_for(&mut self, tenant: &str, keys: &[Key], size: u64) -> u64 {
        let commit = self.reserve_for(tenant, keys, size);
        self.commit(&commit)
    }

    /// Reserves one part of each chunk, and returns the commit that would follow.
    pub(super) fn reserve(
        &mut self,
        keys: &[Key],
        size: u64,
        parent: Option<Key>,
        (part, parts): (u16, u16),
    ) -> Commit {
        let request =
            Reserve { keys: keys.to_vec(), parent, part, parts, ..self.request(vec![size; keys.len()]) };
        self.commit_after(request)
    }

    pub(super) fn reserve_for(&mut self, tenant: &str, keys: &[Key], size: u64) -> Commit {
        let request = self.request(vec![size; keys.len()]);
        self.commit_after(Reserve { keys: keys.to_vec(), tenant: tenant.into(), ..request })
    }

    /// Stores chunks of one page, each beside its anchor.
    pub(super) fn put_anchored(&mut self, keys: &[Key], anchors: &[Key]) -> u64 {
        let request = self.request(vec![PAGE; keys.len()]);
        let commit = self.commit_after(Reserve { keys: keys.to_vec(), anchors: anchors.to_vec(), ..request });
        self.commit(&commit)
    }

    pub(super) fn commit_after(&mut self, request: Reserve) -> Commit {
        let places = self.places(&request);
        commit_of(request, &places)
    }

    /// Holds a view of a chunk for good.
    pub(super) fn view(&mut self, key: Key) {
        let request = acquire(&[key], Some(self.request(vec![PAGE]).first_hold));
        assert_eq!(get::acquire(&mut self.store, &request).unwrap().parts.len(), 1);
    }

    pub(super) fn remove(&mut self, keys: &[Key]) -> u64 {
        get::remove(&mut self.store, keys).0
    }

    /// Records an erasure, and returns how many chunks that has hidden.
    pub(super) fn erase(&mut self, selection: Selection) -> u64 {
        let now = self.store.ages.now();
        self.store.pages.erase_leftovers();
        self.store
            .scopes
            .erase(vec![Erasure::new(Selector::of(&selection), now, Reach::Local, 0)], now)
            .1
            .unwrap();
        self.store.scopes.erased().0
    }

    pub(super) fn reclaim(&mut self) {
        while self.store.has_stale_chunks() {
            self.store.reclaim();
        }
        self.store.scopes.close_idle(usize::MAX);
    }

    pub(super) fn clear(&mut self, selection: Selection) -> u64 {
        let count = self.erase(selection);
        self.reclaim();
        count
    }

    pub(super) fn matched(
        &mut self,
        query: Query,
        pin: Option<(ClientId, &str)>,
    ) -> Result<Matched, Refusal> {
        let hit = Hit::of(&self.store, &query);
        let pin = pin.map(|(client, id)| (Asker::Client(client), id));
        let holds_pin = pin.as_ref().is_some_and(|(asker, id)| self.pins.has(asker, id));
        if let Some((asker, id)) = pin {
            self.pins.set(&mut self.store, (&asker, id), hit.chunks().collect(), self.start)?;
        }
        let matched = hit.matched.clone();
        get::note_lookup(&mut self.store, &[query], &[hit], holds_pin);
        Ok(matched)
    }

    pub(super) fn hits(&mut self, keys: &[Key]) -> usize {
        self.matched(Query::of_chain(keys.to_vec()), None).unwrap().count as usize
    }

    pub(super) fn find(&mut self, key: Key) -> Option<Vec<Extent>> {
        Some(get::acquire(&mut self.store, &acquire(&[key], None)).unwrap().parts.pop()?.extents)
    }
}
