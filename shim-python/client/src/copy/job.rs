//! One large copy, in shares that any thread may take.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::loops;
use super::moves::{Direction, Move};

/// What a thread takes at a time. Small, so that all finish together.
const SHARE: usize = 256 << 10;
/// A running helper ends its last share within this time, which is less than it takes to sleep and be woken.
const LAST_SHARE: Duration = Duration::from_micros(50);

/// A move's place, and how many of its bytes lie before the bound.
type Bound = (usize, usize);

/// A helper may come to a job after its memory is gone. It then finds no share left, and touches nothing.
pub(super) struct Job {
    moves: Vec<Move>,
    /// Where each share begins, and where the last ends.
    bounds: Vec<Bound>,
    direction: Direction,
    streaming: bool,
    taken: AtomicUsize,
    unfinished: AtomicUsize,
    caller: Thread,
}

impl Job {
    pub(super) fn new(moves: Vec<Move>, direction: Direction, streaming: bool) -> Self {
        let (mut bounds, mut room) = (vec![(0, 0)], SHARE);
        for (index, whole) in moves.iter().enumerate() {
            let mut rest = *whole;
            while rest.length > 0 {
                room = room.saturating_sub(rest.split_off(room).bytes());
                if room == 0 {
                    let within = (index, whole.length - rest.length);
                    bounds.push(if rest.length > 0 { within } else { (index + 1, 0) });
                    room = SHARE;
                }
            }
        }
        if room < SHARE {
            bounds.push((moves.len(), 0));
        }
        let (taken, unfinished) = (AtomicUsize::new(0), AtomicUsize::new(bounds.len() - 1));
        Self { moves, bounds, direction, streaming, taken, unfinished, caller: std::thread::current() }
    }

    /// Copies shares until none is left to take.
    pub(super) fn work(&self) {
        let mut done = 0;
        while let Some(&[start, end, ..]) = self.bounds.get(self.taken.fetch_add(1, Ordering::Relaxed)..) {
            loops::copy(&self.share(start, end), self.direction, self.streaming);
            done += 1;
        }
        if done > 0 && self.unfinished.fetch_sub(done, Ordering::Release) == done {
            self.caller.unpark();
        }
    }

    /// Waits only for shares that were taken, never for a helper that has yet to get a core.
    pub(super) fn wait(&self) {
        let start = Instant::now();
        while self.unfinished.load(Ordering::Acquire) > 0 {
            if start.elapsed() < LAST_SHARE { std::hint::spin_loop() } else { std::thread::park() }
        }
    }

    fn share(&self, (first, skipped): Bound, (last, kept): Bound) -> Vec<Move> {
        let cut = (kept > 0).then(|| Move { length: kept, ..self.moves[last] });
        let mut share: Vec<Move> = self.moves[first..last].iter().copied().chain(cut).collect();
        if skipped > 0 {
            share[0].split_off(skipped);
        }
        share
    }
}
