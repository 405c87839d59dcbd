//! The memory of keys that the pool once had or had no room for.

use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;
use kvsidecar_protocol::Key;

use crate::core::Miss;

/// What the low three bits of an entry stand for. An empty entry is zero.
const REMEMBERED: [Miss; 5] = [Miss::NeverSeen, Miss::Evicted, Miss::Cleared, Miss::NoRoom, Miss::Expired];
const REASON: u32 = 0b111;
const WAYS: usize = 8;

/// Four bytes for a key: a fingerprint and a reason, in a bucket that forgets its oldest when it is full.
pub(super) struct Absences {
    /// Each has its newest entry first. Zeroed memory costs nothing until it is written to.
    buckets: Vec<[u32; WAYS]>,
    hasher: DefaultHashBuilder,
}

impl Absences {
    pub(super) fn new(pool_pages: usize) -> Self {
        Self::with_room((4 * pool_pages).clamp(1 << 20, 1 << 24))
    }

    fn with_room(keys: usize) -> Self {
        Self { buckets: vec![[0; WAYS]; keys / WAYS], hasher: DefaultHashBuilder::default() }
    }

    /// `miss` is `Evicted`, `Cleared`, `NoRoom` or `Expired`.
    pub(super) fn remember(&mut self, key: &Key, miss: Miss) {
        let reason = REMEMBERED.iter().position(|&other| other == miss).expect("it is one of those");
        let (bucket, fingerprint) = self.place(key);
        let bucket = &mut self.buckets[bucket];
        let replaced = bucket.iter().position(|entry| entry & !REASON == fingerprint).unwrap_or(WAYS - 1);
        bucket.copy_within(..replaced, 1);
        bucket[0] = fingerprint | reason as u32;
    }

    pub(super) fn recall(&self, key: &Key) -> Miss {
        let (bucket, fingerprint) = self.place(key);
        let entry = self.buckets[bucket].iter().find(|&entry| entry & !REASON == fingerprint);
        REMEMBERED[(entry.unwrap_or(&0) & REASON) as usize]
    }

    /// Clients choose keys, so their own bits need not be random.
    fn place(&self, key: &Key) -> (usize, u32) {
        let hash = self.hasher.hash_one(key);
        ((((hash >> 32) * self.buckets.len() as u64) >> 32) as usize, hash as u32 & !REASON)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_reasons_are_kept_and_the_oldest_forgotten() {
        let mut random = fastrand::Rng::with_seed(1);
        let keys: Vec<_> = (0..100_000).map(|_| Key(std::array::from_fn(|_| random.u8(..)))).collect();
        let mut absences = Absences::with_room(8192);
        keys.iter().for_each(|key| absences.remember(key, Miss::Evicted));
        let count = |keys: &[Key], miss| keys.iter().filter(|key| absences.recall(key) == miss).count();
        assert!(count(&keys[98_000..], Miss::Evicted) > 1980);
        assert!(count(&keys[..2000], Miss::NeverSeen) > 1995);
        absences.remember(&keys[99_999], Miss::Cleared);
        assert_eq!(absences.recall(&keys[99_999]), Miss::Cleared);
    }
}
