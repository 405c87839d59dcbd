//! The keys that are kept under some name, and the pins on those that the pool has. It holds no more than its limit
//! in all, nor more than a tenant's quota, and never a chunk that follows one which it has refused.

use hashbrown::HashMap;
use kvsidecar_protocol::Key;

use crate::core::ids::{ChunkId, TenantId};
use crate::core::index::{Chunk, Index};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Missing,
    Held(ChunkId),
    /// It did not fit when the pool last had it.
    Refused,
}

struct Entry {
    parent: Option<Key>,
    state: State,
}

#[derive(Default)]
pub(crate) struct Kept {
    entries: HashMap<Key, Entry>,
    /// The earlier ones are held first.
    order: Vec<Key>,
    /// These count pages.
    limit: u32,
    pages: u32,
    by_tenant: HashMap<TenantId, u32>,
    held: usize,
}

impl Kept {
    pub(crate) fn set_limit(&mut self, pages: u32) {
        self.limit = pages;
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    pub(crate) fn pages(&self) -> u32 {
        self.pages
    }

    /// How many of the keys are not held.
    pub(crate) fn missing(&self) -> usize {
        self.entries.len() - self.held
    }

    pub(crate) fn has(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    pub(crate) fn is_held(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| matches!(entry.state, State::Held(_)))
    }

    pub(crate) fn is_refused(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.state == State::Refused)
    }

    /// Whether one more chunk of the usual size would be within the limit.
    pub(crate) fn has_room(&self) -> bool {
        self.room(None, None) >= self.usual_pages()
    }

    /// The pages that this tenant may still have held.
    pub(super) fn room(&self, tenant: Option<TenantId>, quota: Option<u32>) -> u32 {
        let own = tenant.and_then(|tenant| self.by_tenant.get(&tenant)).copied().unwrap_or(0);
        self.limit.saturating_sub(self.pages).min(quota.unwrap_or(u32::MAX).saturating_sub(own))
    }

    pub(super) fn usual_pages(&self) -> u32 {
        self.pages.checked_div(self.held as u32).unwrap_or(1)
    }

    /// Each key comes with its parent. Call `let_go` first.
    pub(super) fn replace(&mut self, keys: impl Iterator<Item = (Key, Option<Key>)>) {
        assert_eq!(self.held, 0, "no pin is lost");
        self.entries.clear();
        self.order.clear();
        for (key, parent) in keys {
            if self.entries.try_insert(key, Entry { parent, state: State::Missing }).is_ok() {
                self.order.push(key);
            }
        }
    }

    pub(super) fn order(&self) -> &[Key] {
        &self.order
    }

    /// Ends all its pins.
    pub(super) fn let_go(&mut self, index: &mut Index) {
        for key in &self.order {
            let entry = self.entries.get_mut(key).expect("each key has an entry");
            if let State::Held(id) = entry.state {
                index.unpin(id);
                entry.state = State::Missing;
            }
        }
        (self.pages, self.held) = (0, 0);
        self.by_tenant.clear();
    }

    /// For a chunk that has all its parts. `quota` is its tenant's.
    pub(super) fn offer(&mut self, index: &mut Index, id: ChunkId, quota: Option<u32>) {
        let &Chunk { key, tenant, pages, .. } = &index[id];
        let Some(entry) = self.entries.get(&key) else { return };
        assert!(!matches!(entry.state, State::Held(_)), "a chunk is held once");
        let follows_refused = entry.parent.is_some_and(|parent| self.is_refused(&parent));
        let fits = !follows_refused && pages <= self.room(Some(tenant), quota);
        self.entries.get_mut(&key).expect("it was just seen").state =
            if fits { State::Held(id) } else { State::Refused };
        if fits {
            index.pin(id);
            self.pages += pages;
            self.held += 1;
            *self.by_tenant.entry(tenant).or_default() += pages;
        }
    }

    /// For a chunk that is about to leave the pool or its key.
    pub(super) fn give_up(&mut self, index: &mut Index, id: ChunkId) {
        let &Chunk { key, tenant, pages, .. } = &index[id];
        let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.state == State::Held(id)) else {
            return;
        };
        entry.state = State::Missing;
        index.unpin(id);
        self.pages -= pages;
        self.held -= 1;
        *self.by_tenant.get_mut(&tenant).expect("it was charged") -= pages;
    }
}
