//! Matches with groups, and the chunks that are anchored to a chain.

use hashbrown::HashSet;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{Group, Selection};

use super::fixture::{CLIENT, Fixture, chain};
use super::{PAGE, key};
use crate::config::Eviction;
use crate::core::Query;
use crate::core::books::Heap;

const KV: u64 = 1;
const STATE: u64 = 2;
const WINDOW: u64 = 3;

/// A chain with a recurrent state, and a window of two chunks.
fn hybrid(length: u64) -> Query {
    let group = |name, last| Group { keys: chain(name, length), last: Some(last), period: None };
    Query { keys: chain(KV, length), groups: vec![group(STATE, 1), group(WINDOW, 2)], ..Query::default() }
}

fn keep_end(pool: &mut Fixture, prefix: u64) {
    let (keys, anchors): (Vec<Key>, Vec<Key>) = hybrid(prefix).anchored(prefix as usize).unzip();
    assert_eq!(pool.put_anchored(&keys, &anchors), keys.len() as u64);
}

fn matched(pool: &mut Fixture, length: u64) -> (u64, u64, Vec<u64>) {
    let reply = pool.matched(hybrid(length), None).unwrap();
    (reply.count, reply.leading, reply.shorter)
}

fn flood(pool: &mut Fixture, chunks: u64) {
    (0..chunks).for_each(|number| _ = pool.put(&[key(100 + number, 0)], PAGE, None));
}

#[test]
fn the_prefixes_are_those_whose_every_need_is_there() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut some_met = 0;
    for _ in 0..2000 {
        let length = random.u64(..12);
        let mut group = |name| {
            let [last, period] = [(); 2].map(|()| random.bool().then(|| random.u32(1..6)));
            Group { keys: chain(name, length), last, period }
        };
        let query =
            Query { keys: chain(KV, length), groups: vec![group(STATE), group(WINDOW)], ..Query::default() };
        let all = [KV, STATE, WINDOW].into_iter().flat_map(|name| chain(name, length));
        let present: HashSet<Key> = all.filter(|_| random.u32(..6) > 0).collect();
        let has = |key: &Key| present.contains(key);
        let is_met = |&prefix: &usize| query.needs(prefix).all(|(key, _)| has(&key));
        let expected: Vec<usize> = (1..=length as usize).filter(is_met).collect();
        assert_eq!(query.prefixes(query.leading(has), has), expected);
        some_met += u32::from(!expected.is_empty());
    }
    assert!(some_met > 500);
}

#[test]
fn a_match_ends_at_the_last_place_that_has_the_state_and_the_whole_window() {
    let mut pool = Fixture::new(64);
    pool.put(&chain(KV, 8), PAGE, None);
    assert_eq!(matched(&mut pool, 10), (0, 8, vec![]));
    [1, 3, 6].into_iter().for_each(|prefix| keep_end(&mut pool, prefix));
    assert_eq!(matched(&mut pool, 10), (6, 8, vec![1, 3]));
    assert_eq!(matched(&mut pool, 5), (3, 5, vec![1]));
    pool.remove(&[key(WINDOW, 4)]);
    assert_eq!(matched(&mut pool, 10), (3, 8, vec![1]));
}

#[test]
fn a_pin_keeps_the_chain_and_what_its_end_needs_and_nothing_else() {
    let mut pool = Fixture::new(16);
    pool.put(&chain(KV, 8), PAGE, None);
    [2, 6].into_iter().for_each(|prefix| keep_end(&mut pool, prefix));
    pool.matched(hybrid(8), Some((CLIENT, "request"))).unwrap();
    flood(&mut pool, 200);
    assert_eq!(matched(&mut pool, 8), (6, 6, vec![]));
}

#[test]
fn an_old_state_is_evicted_and_its_chain_stays() {
    for eviction in [Eviction::Learned, Eviction::Lru] {
        let mut pool = Fixture::over(Heap::new(PAGE, 16), eviction);
        pool.put(&chain(KV, 6), PAGE, None);
        [2, 6].into_iter().for_each(|prefix| keep_end(&mut pool, prefix));
        for number in 0..200 {
            assert_eq!(matched(&mut pool, 6).0, 6, "{eviction:?}");
            pool.put(&[key(100 + number, 0)], PAGE, None);
        }
        assert_eq!(matched(&mut pool, 6), (6, 6, vec![]), "{eviction:?}");
    }
}

#[test]
fn anchored_chunks_leave_with_their_anchor_even_after_a_restart() {
    let mut pool = Fixture::new(16);
    pool.put(&chain(KV, 4), PAGE, None);
    keep_end(&mut pool, 4);
    let mut pool = pool.restart();
    assert_eq!(matched(&mut pool, 4).0, 4);
    assert_eq!(pool.remove(&[key(KV, 3), key(STATE, 3)]), 2);
    assert_eq!([key(WINDOW, 2), key(WINDOW, 3)].map(|key| pool.store.has(&key)), [true, false]);
    assert_eq!(pool.clear(Selection::All), 4);
    pool.check_books();
}

#[test]
fn a_chunk_that_comes_before_its_anchor_joins_it_or_else_is_forgotten() {
    let mut pool = Fixture::new(16);
    [2, 4].into_iter().for_each(|prefix| keep_end(&mut pool, prefix));
    assert_eq!(matched(&mut pool, 4), (0, 0, vec![]));
    pool.put(&chain(KV, 2), PAGE, None);
    let mut pool = pool.restart();
    assert_eq!((matched(&mut pool, 4).0, pool.statistics().chunks), (2, 5));
    pool.remove(&chain(KV, 2));
    assert_eq!(pool.statistics().used_bytes, 0);
}

#[test]
fn chunks_that_are_anchored_to_each_other_can_be_removed_and_evicted() {
    let mut pool = Fixture::new(4);
    let ring = [key(STATE, 0), key(STATE, 1), key(STATE, 2)];
    assert_eq!(pool.put_anchored(&ring, &[ring[1], ring[0], ring[2]]), 3);
    pool.check_books();
    assert_eq!(pool.remove(&ring[..1]), 1);
    assert_eq!(pool.put(&chain(KV, 4), PAGE, None), 4);
}

#[test]
fn a_state_never_evicts_its_own_chain() {
    let mut pool = Fixture::new(4);
    pool.put(&chain(KV, 4), PAGE, None);
    assert_eq!(pool.put_anchored(&[key(STATE, 3)], &[key(KV, 3)]), 0);
    assert_eq!(pool.hits(&chain(KV, 4)), 4);
}
