//! Which reservations are given room, and what is evicted for them.

use fastrand::Rng;
use kvsidecar_protocol::messages::{Commit, Reserve};

use super::fixture::{Fixture, chain};
use super::{PAGE, key};

#[test]
fn a_chunk_that_cannot_fit_beside_a_held_chain_evicts_nothing() {
    for contiguous in [false, true] {
        let mut pool = Fixture::new(64);
        pool.put(&chain(1, 32), PAGE, None);
        pool.view(key(1, 31));
        pool.put(&chain(2, 28), PAGE, None);

        let too_large = Reserve { contiguous, ..pool.request(vec![33 * PAGE]) };
        assert_eq!(pool.places(&too_large), []);
        assert_eq!(pool.statistics().evictions, 0);

        let largest = Reserve { contiguous, ..pool.request(vec![32 * PAGE]) };
        assert_eq!(pool.places(&largest).len(), 1);
    }
}

#[test]
fn a_shared_prefix_counts_as_room_only_if_none_of_its_branches_is_held() {
    for (is_held, room) in [(false, 8), (true, 4)] {
        let mut pool = Fixture::new(8);
        pool.put(&chain(1, 2), PAGE, None);
        (2..5).for_each(|branch| assert_eq!(pool.put(&chain(branch, 2), PAGE, Some(key(1, 1))), 2));
        if is_held {
            pool.view(key(3, 1));
        }
        assert_eq!(pool.put(&chain(5, 1), (room + 1) * PAGE, None), 0);
        assert_eq!(pool.statistics().evictions, 0);
        assert_eq!(pool.put(&chain(5, 1), room * PAGE, None), 1);
    }
}

#[test]
fn a_span_that_cannot_fit_between_held_chunks_evicts_nothing() {
    let mut pool = Fixture::new(9);
    (0..9).for_each(|name| assert_eq!(pool.put(&chain(name, 1), PAGE, None), 1));
    pool.view(key(4, 0));
    let request = Reserve { contiguous: true, ..pool.request(vec![5 * PAGE]) };
    assert_eq!(pool.places(&request), []);
    assert_eq!(pool.statistics().evictions, 0);
}

/// Each rank puts the prompt in batches, and their reservations and commits arrive in a random order.
#[test]
fn a_prompt_longer_than_the_pool_keeps_as_long_a_head_from_eight_ranks_as_from_one() {
    const RANKS: u16 = 8;
    let keys = chain(1, 40);
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let mut pool = Fixture::new(32 * u64::from(RANKS));
        let batch = [40, 16, 7, 1][seed as usize % 4];
        let mut ranks: Vec<(u16, usize, Option<Commit>)> = (0..RANKS).map(|rank| (rank, 0, None)).collect();
        while !ranks.is_empty() {
            // In a third of the runs, each rank finishes before the next begins.
            let turn = if seed % 3 == 0 { 0 } else { rng.usize(..ranks.len()) };
            let (rank, start, commit) = &mut ranks[turn];
            if let Some(commit) = commit.take() {
                pool.commit(&commit);
            } else if *start < keys.len() {
                let end = keys.len().min(*start + batch);
                let parent = keys[..*start].last().copied();
                *commit = Some(pool.reserve(&keys[*start..end], PAGE, parent, (*rank, RANKS)));
                *start = end;
            } else {
                ranks.remove(turn);
            }
        }
        assert_eq!(pool.hits(&keys), 32, "seed {seed}");
        pool.check_books();
    }
}

#[test]
fn a_commit_that_is_sent_again_after_a_kill_leaves_no_hold_wherever_it_was_cut() {
    for stores in 0..200 {
        let mut pool = Fixture::new(8);
        let commit = pool.reserve(&chain(1, 3), PAGE, None, (0, 1));
        pool.heap.crash_after(stores);
        pool.commit(&commit);

        pool.reopen();
        assert_eq!(pool.commit(&commit), 3);
        let statistics = pool.statistics();
        assert_eq!((statistics.reservations, statistics.views), (0, 0), "cut after {stores} stores");
    }
}
