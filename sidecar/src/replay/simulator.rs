//! A store with one client, who looks each request up and then puts all of it. Beside a tier, what the pool
//! lacks of a request is fetched or computed, and passes through the pool either way, as a plain put does here.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvsidecar_protocol::control::{Geometry, HEADER_BYTES, Memory};
use kvsidecar_protocol::messages::{Attach, Commit, Hint, Reserve};
use kvsidecar_protocol::{ClientId, HoldId, Key, PROTOCOL_VERSION, limits};

use crate::config::Eviction;
use crate::core::{Control, PolicyEvent, Query, Scopes, Store, Survey, Table, get, put, restore};

const CLIENT: ClientId = ClientId(1);
const PAGE: u64 = Geometry::MIN_PAGE_BYTES;

/// It costs no memory for each page. Records read as zero, so this store cannot have a restart, an age limit or tiers.
struct HeaderOnly(Vec<AtomicU64>);

impl Memory for HeaderOnly {
    fn load(&self, word: usize) -> u64 {
        self.0.get(word).map_or(0, |word| word.load(Ordering::Relaxed))
    }

    fn store(&self, word: usize, value: u64) {
        self.0.get(word).inspect(|word| word.store(value, Ordering::Relaxed));
    }
}

struct NoTable;

impl Table for NoTable {
    fn read(&self) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn write(&self, _: usize, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct Simulator {
    store: Store,
    holds: u64,
}

impl Simulator {
    pub(crate) const MAX_PAGES: u64 = Geometry::MAX_PAGES;

    /// A page is whatever unit the caller counts chunks in.
    pub(crate) fn new(pages: u64, eviction: Eviction) -> Self {
        let geometry = Geometry::new(PAGE, pages.clamp(1, Self::MAX_PAGES)).expect("it was clamped");
        let header = (0..HEADER_BYTES / 8).map(|_| AtomicU64::new(0)).collect();
        let control = Control::new(Arc::new(HeaderOnly(header)), geometry);
        let scopes = Scopes::load(&control, Box::new(NoTable), Box::new(NoTable)).expect("there is no file");
        let layout = control.layout();
        let mut store = restore(control, scopes, Survey::default(), eviction);
        store.grow_to(geometry.data_bytes());
        let attach = Attach {
            version: PROTOCOL_VERSION,
            client: CLIENT,
            layout,
            model: String::new(),
            identity: None,
            keys_name_tenant: true,
        };
        store.attach(&attach).expect("an empty store has room");
        Self { store, holds: 0 }
    }

    pub(crate) fn hint(&mut self, hint: &Hint) {
        self.store.tell_policy(PolicyEvent::Hinted(hint));
    }

    /// Returns how many leading chunks were hits. There are at most `limits::BATCH` keys.
    pub(crate) fn request(&mut self, keys: &[Key], pages_each: u64, optional: bool) -> usize {
        const _: () = assert!(limits::BATCH <= limits::HOLDS_PER_CLIENT || cfg!(fuzzing));
        self.store.take_changes();
        let query = [Query::of_chain(keys.to_vec())];
        let hit = [get::Hit::of(&self.store, &query[0])];
        get::note_lookup(&mut self.store, &query, &hit, false);
        let hits = hit[0].matched.count as usize;
        if hits == keys.len() {
            return hits;
        }
        let (first_hold, sizes) = (HoldId(self.holds), vec![pages_each.saturating_mul(PAGE); keys.len()]);
        self.holds += keys.len() as u64;
        let reserve = Reserve { keys: keys.to_vec(), optional, ..Reserve::new(CLIENT, first_hold, sizes) };
        let places =
            put::reserve(&mut self.store, &reserve).expect("a batch is within the limit on holds").extents;
        let holds =
            (first_hold.0..).zip(&places).map(|(id, place)| place.as_ref().map(|_| HoldId(id))).collect();
        let keys = keys[..places.len()].to_vec();
        let commit = Commit {
            client: CLIENT,
            keys,
            holds,
            parent: None,
            anchors: vec![],
            part: 0,
            parts: 1,
            keep: false,
            tenant: String::new(),
        };
        put::commit(&mut self.store, &commit).expect("the client is attached");
        hits
    }
}
