//! A store with one client.

use kvsidecar_protocol::control::Control;
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, Extent, HoldId, Key};

use super::{Heap, PAGE, attach, empty_pool, key, open};
use crate::cutoffs::Cutoff;
use crate::store::Store;

pub const CLIENT: ClientId = ClientId(1);

pub struct Fixture {
    pub heap: Heap,
    pub control: Control<Heap>,
    pub store: Store<Heap>,
    next_hold: u64,
}

pub fn chain(name: u64, length: u64) -> Vec<Key> {
    (0..length).map(|index| key(name, index)).collect()
}

impl Fixture {
    pub fn new(pages: u64) -> Self {
        Self::over(empty_pool(PAGE, pages))
    }

    pub fn over((heap, control): (Heap, Control<Heap>)) -> Self {
        let mut store = open(&control, |_| false).0;
        store.attach(&attach(CLIENT)).unwrap();
        Self { heap, control, store, next_hold: 0 }
    }

    pub fn restart(self) -> Self {
        Self::over((self.heap, self.control))
    }

    pub fn request(&mut self, sizes: Vec<u64>) -> Reserve {
        let first_hold = HoldId(self.next_hold);
        self.next_hold += sizes.len() as u64;
        Reserve::new(CLIENT, first_hold, sizes)
    }

    pub fn put(&mut self, keys: &[Key], size: u64, parent: Option<Key>) -> u64 {
        let commit = self.reserve(keys, size, parent, (0, 1));
        self.store.commit(&commit).unwrap()
    }

    /// Reserves one part of each chunk, and returns the commit that would follow.
    pub fn reserve(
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

    /// Stores chunks of one page, each beside its anchor.
    pub fn put_anchored(&mut self, keys: &[Key], anchors: &[Key]) -> u64 {
        let request = self.request(vec![PAGE; keys.len()]);
        let commit = self.commit_after(Reserve { keys: keys.to_vec(), anchors: anchors.to_vec(), ..request });
        self.store.commit(&commit).unwrap()
    }

    pub fn commit_after(&mut self, request: Reserve) -> Commit {
        let places = self.store.reserve(&request).unwrap().extents;
        let Reserve { first_hold, mut keys, parent, mut anchors, part, parts, .. } = request;
        let holds =
            (first_hold.0..).zip(&places).map(|(id, place)| place.as_ref().map(|_| HoldId(id))).collect();
        keys.truncate(places.len());
        anchors.truncate(places.len());
        Commit {
            client: CLIENT,
            keys,
            holds,
            parent,
            anchors,
            part,
            parts,
            keep: false,
            tenant: String::new(),
        }
    }

    /// Holds a view of a chunk for good.
    pub fn view(&mut self, key: Key) {
        let first_hold = Some(self.request(vec![PAGE]).first_hold);
        let request = Acquire {
            client: CLIENT,
            keys: vec![key],
            part: 0,
            first_hold,
            wait_ms: None,
            skip_missing: false,
            tenant: String::new(),
        };
        assert_eq!(self.store.acquire(&request).unwrap().parts.len(), 1);
    }

    pub fn clear(&mut self, selection: Selection) -> u64 {
        self.clear_until(Cutoff::at_any_time(selection))
    }

    pub fn clear_until(&mut self, cutoff: Cutoff) -> u64 {
        self.store.begin_clear(vec![cutoff.clone()], vec![cutoff]);
        loop {
            if let Some(clear) = self.store.continue_clear() {
                return clear.chunks;
            }
        }
    }

    pub fn hits(&mut self, keys: &[Key]) -> usize {
        self.store.lookup(keys, None).unwrap()
    }

    pub fn find(&mut self, key: Key) -> Option<Vec<Extent>> {
        let request = Acquire {
            client: CLIENT,
            keys: vec![key],
            part: 0,
            first_hold: None,
            wait_ms: None,
            skip_missing: false,
            tenant: String::new(),
        };
        Some(self.store.acquire(&request).unwrap().parts.pop()?.extents)
    }
}
