//! A map that keeps at least its latest `COUNT` entries, and at most twice as many.

use std::hash::Hash;

use hashbrown::HashMap;

pub(crate) struct Recent<K, V, const COUNT: usize> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K, V, const COUNT: usize> Default for Recent<K, V, COUNT> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

impl<K: Eq + Hash, V, const COUNT: usize> Recent<K, V, COUNT> {
    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.newer.get(key).or_else(|| self.older.get(key))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.newer.keys().chain(self.older.keys())
    }

    /// Returns the value that it replaces.
    pub(crate) fn insert(&mut self, key: K, value: V) -> Option<V> {
        if self.newer.len() >= COUNT {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        let older = self.older.remove(&key);
        self.newer.insert(key, value).or(older)
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        self.newer.remove(key).or_else(|| self.older.remove(key))
    }
}
