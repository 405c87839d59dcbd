//! Whether a key has been looked up before, in fixed memory and at a fixed error rate however long it runs.
//!
//! One Bloom filter would fill up and call everything a duplicate. So there are two: when the newer is full, the
//! older is emptied and takes its place. A key is forgotten once it has not been asked for in all that time.

use fastbloom::BloomFilter;
use kvsidecar_protocol::Key;

use crate::config::filter_bits;

pub(super) struct Filter {
    /// The newer and the older. Neither is made before it is needed.
    newer: Option<BloomFilter>,
    older: Option<BloomFilter>,
    in_newer: u64,
    capacity: u64,
    bits: usize,
    rotations: u64,
}

impl Filter {
    pub(super) fn new(capacity: u64, error_rate: f64) -> Self {
        let bits = filter_bits(capacity, error_rate);
        Self { newer: None, older: None, in_newer: 0, capacity, bits, rotations: 0 }
    }

    /// Of both.
    pub(super) fn bytes(&self) -> u64 {
        2 * self.bits as u64 / 8
    }

    pub(super) fn rotations(&self) -> u64 {
        self.rotations
    }

    /// Also remembers the key.
    pub(super) fn is_new(&mut self, key: &Key) -> bool {
        if self.in_newer == self.capacity {
            self.older = self.newer.take();
            self.in_newer = 0;
            self.rotations += 1;
        }
        let empty = || BloomFilter::with_num_bits(self.bits).expected_items(self.capacity as usize);
        if self.newer.get_or_insert_with(empty).insert(key) {
            return false;
        }
        self.in_newer += 1;
        !self.older.as_ref().is_some_and(|older| older.contains(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u32) -> Key {
        let mut key = Key([0; 32]);
        key.0[..4].copy_from_slice(&number.to_le_bytes());
        key
    }

    #[test]
    fn the_error_rate_holds_long_after_it_is_full_and_recent_keys_are_still_known() {
        let mut filter = Filter::new(5000, 0.01);
        let new = (0..100_000).filter(|&number| filter.is_new(&key(number))).count();
        assert!(new > 99_000, "{new}");
        assert_eq!(filter.rotations(), 19);
        assert!((97_500..100_000).all(|number| !filter.is_new(&key(number))));
        assert!((0..1000).filter(|&number| filter.is_new(&key(number))).count() > 950);
    }
}
