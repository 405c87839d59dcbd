//! Copies between two places in host memory.
#![allow(unsafe_code)]

use std::sync::Mutex;

use super::{Direction, Move};

/// What a thread takes at a time. Small, so that one that loses its core holds little up.
const SHARE: usize = 512 << 10;
/// Starting a thread costs about as much as copying a tenth of this.
const BYTES_PER_THREAD: usize = 4 << 20;
/// A batch this large would push everything else out of the cache, so it goes around the cache.
const STREAMING_BYTES: usize = 4 << 20;

pub fn copy(moves: &[Move], direction: Direction, threads: usize) {
    let total: usize = moves.iter().map(|piece| piece.length).sum();
    let streaming = total >= STREAMING_BYTES;
    let threads = threads.min(total / BYTES_PER_THREAD);
    if threads <= 1 {
        return copy_all(moves, direction, streaming);
    }
    let queue = Mutex::new(Queue { current: None, rest: moves.iter() });
    let work = || {
        let mut share = Vec::new();
        while queue.lock().unwrap().take(&mut share) {
            copy_all(&share, direction, streaming);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If the process may have no more threads, this one does it all.
            let _ = std::thread::Builder::new().stack_size(128 << 10).spawn_scoped(scope, work);
        }
        work();
    });
}

struct Queue<'a> {
    current: Option<Move>,
    rest: std::slice::Iter<'a, Move>,
}

impl Queue<'_> {
    fn take(&mut self, share: &mut Vec<Move>) -> bool {
        share.clear();
        let mut room = SHARE;
        while room > 0
            && let Some(mut next) = self.current.take().or_else(|| self.rest.next().copied())
        {
            let piece = next.split_off(room);
            room -= piece.length;
            share.push(piece);
            self.current = Some(next).filter(|rest| rest.length > 0);
        }
        !share.is_empty()
    }
}

fn copy_all(moves: &[Move], direction: Direction, streaming: bool) {
    #[cfg(target_arch = "x86_64")]
    if streaming && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the moves are valid as below.
        return unsafe { stream_all(moves, direction) };
    }
    let _ = streaming;
    for piece in moves {
        let (from, to) = piece.ends(direction);
        // SAFETY: both ends stay mapped for the call. Another process may write the source meanwhile; no
        // reference to it is made, and the reader then finds out from the generation word.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, piece.length) };
    }
}

/// Non-temporal stores do not read the destination first, which saves a third of the memory traffic.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_all(moves: &[Move], direction: Direction) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    const LINE: usize = 64;
    for piece in moves {
        let (from, to) = piece.ends(direction);
        let (from, to) = (from as *const u8, to as *mut u8);
        let head = to.align_offset(LINE).min(piece.length);
        let tail = head + (piece.length - head) / LINE * LINE;
        // SAFETY: every access is within the piece, and the streamed stores are aligned.
        unsafe {
            std::ptr::copy(from, to, head);
            for line in (head..tail).step_by(LINE) {
                let (from, to) = (from.add(line).cast::<__m256i>(), to.add(line).cast::<__m256i>());
                let halves = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                _mm256_stream_si256(to, halves.0);
                _mm256_stream_si256(to.add(1), halves.1);
            }
            std::ptr::copy(from.add(tail), to.add(tail), piece.length - tail);
        }
    }
    // Without this, the commit could be seen before the bytes.
    _mm_sfence();
}
