//! A hash table in many small pieces. A table that grows, or clears its tombstones, rehashes all its entries in
//! one call; with a million of them that would hold up every request for a third of a second.

use hashbrown::HashTable;

/// The entries of one shard when the whole is full.
const SHARD_ENTRIES: usize = 4096;

pub(crate) struct Shards<T>(Vec<HashTable<T>>);

impl<T> Shards<T> {
    /// For at most `most` entries, with room for `expected` of them from the start.
    pub(crate) fn new(most: usize, expected: usize) -> Self {
        let count = most.div_ceil(SHARD_ENTRIES).next_power_of_two();
        Self((0..count).map(|_| HashTable::with_capacity(expected / count)).collect())
    }

    pub(crate) fn of(&self, hash: u64) -> &HashTable<T> {
        &self.0[self.position(hash)]
    }

    pub(crate) fn of_mut(&mut self, hash: u64) -> &mut HashTable<T> {
        let position = self.position(hash);
        &mut self.0[position]
    }

    /// A shard itself uses the lowest bits of a hash and the highest seven.
    fn position(&self, hash: u64) -> usize {
        (hash >> 32) as usize & (self.0.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::BuildHasher;

    use hashbrown::DefaultHashBuilder;

    use super::*;

    #[test]
    fn no_insertion_rehashes_more_than_a_shard_however_many_entries_there_are() {
        let hasher = DefaultHashBuilder::default();
        let mut shards = Shards::new(1_000_000, 0);
        let mut most_rehashed = 0;
        for entry in 0..1_000_000_u32 {
            let rehashed = Cell::new(0);
            let hash = hasher.hash_one(entry);
            shards.of_mut(hash).insert_unique(hash, entry, |other| {
                rehashed.set(rehashed.get() + 1);
                hasher.hash_one(other)
            });
            most_rehashed = most_rehashed.max(rehashed.get());
        }
        assert!((1..=2 * SHARD_ENTRIES).contains(&most_rehashed), "{most_rehashed}");
    }
}
