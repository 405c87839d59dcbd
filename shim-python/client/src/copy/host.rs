//! Copies between two places in host memory, with helpers if they are large.

use std::sync::Arc;

use super::crew::Crew;
use super::job::Job;
use super::loops;
use super::moves::{Direction, Move};

/// A helper wakes in the time that it takes to copy about this much.
const BYTES_PER_THREAD: usize = 1 << 20;

/// From this size on a batch goes around the cache. The caller will not read what it stores, but may soon read
/// what it loads.
fn streaming_bytes(direction: Direction) -> usize {
    match direction {
        Direction::ToPool => 256 << 10,
        Direction::FromPool => 4 << 20,
    }
}

pub(crate) fn copy(moves: Vec<Move>, direction: Direction, threads: usize) {
    let total: usize = moves.iter().map(Move::bytes).sum();
    let streaming = total >= streaming_bytes(direction);
    let helpers = threads.min(total / BYTES_PER_THREAD).saturating_sub(1);
    if helpers == 0 {
        return loops::copy(&moves, direction, streaming);
    }
    let job = Arc::new(Job::new(moves, direction, streaming));
    Crew::of_this_process().invite(&job, helpers);
    job.work();
    job.wait();
}
