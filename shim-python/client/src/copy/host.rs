//! Copies between two places in host memory, in shares that any thread may take.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::crew::Crew;
use super::{Direction, Move, loops};

/// What a thread takes at a time. Small, so that all finish together.
const SHARE: usize = 256 << 10;
/// A helper wakes in the time that it takes to copy about this much.
const BYTES_PER_THREAD: usize = 1 << 20;
/// A running helper ends its last share within this time, which is less than it takes to sleep and be woken.
const LAST_SHARE: Duration = Duration::from_micros(50);

/// From this size on a batch goes around the cache. The caller will not read what it stores, but may soon read
/// what it loads.
fn streaming_bytes(direction: Direction) -> usize {
    match direction {
        Direction::ToPool => 256 << 10,
        Direction::FromPool => 4 << 20,
    }
}

pub(crate) fn copy(moves: &[Move], direction: Direction, threads: usize) {
    let total: usize = moves.iter().map(|piece| piece.length).sum();
    let streaming = total >= streaming_bytes(direction);
    let helpers = threads.min(total / BYTES_PER_THREAD).saturating_sub(1);
    if helpers == 0 {
        return loops::copy(moves, direction, streaming);
    }
    let job = Arc::new(Job::new(moves, direction, streaming));
    Crew::of_this_process().invite(&job, helpers);
    job.work();
    job.wait();
}

/// A helper may come to a job after its memory is gone. It then finds no share left, and touches nothing.
pub(crate) struct Job {
    moves: Vec<Move>,
    /// Share `n` is `moves[bounds[n]..bounds[n + 1]]`.
    bounds: Vec<usize>,
    direction: Direction,
    streaming: bool,
    taken: AtomicUsize,
    unfinished: AtomicUsize,
    caller: Thread,
}

impl Job {
    fn new(whole: &[Move], direction: Direction, streaming: bool) -> Self {
        let (mut moves, mut bounds, mut room) = (Vec::with_capacity(whole.len()), vec![0], SHARE);
        for mut rest in whole.iter().copied() {
            while rest.length > 0 {
                let piece = rest.split_off(room);
                moves.push(piece);
                room -= piece.length;
                if room == 0 {
                    bounds.push(moves.len());
                    room = SHARE;
                }
            }
        }
        if room < SHARE {
            bounds.push(moves.len());
        }
        let (taken, unfinished) = (AtomicUsize::new(0), AtomicUsize::new(bounds.len() - 1));
        Self { moves, bounds, direction, streaming, taken, unfinished, caller: std::thread::current() }
    }

    /// Copies shares until none is left to take.
    pub(crate) fn work(&self) {
        let mut done = 0;
        while let Some(&[start, end, ..]) = self.bounds.get(self.taken.fetch_add(1, Ordering::Relaxed)..) {
            loops::copy(&self.moves[start..end], self.direction, self.streaming);
            done += 1;
        }
        if done > 0 && self.unfinished.fetch_sub(done, Ordering::Release) == done {
            self.caller.unpark();
        }
    }

    /// Waits only for shares that were taken, never for a helper that has yet to get a core.
    fn wait(&self) {
        let start = Instant::now();
        while self.unfinished.load(Ordering::Acquire) > 0 {
            if start.elapsed() < LAST_SHARE { std::hint::spin_loop() } else { std::thread::park() }
        }
    }
}
