//! The loops that move bytes within host memory, on one thread.
#![allow(unsafe_code)]

use super::moves::{Direction, Move};

/// With `streaming`, the destination does not pass through the cache, where the processor can do that.
pub(super) fn copy(moves: &[Move], direction: Direction, streaming: bool) {
    #[cfg(target_arch = "x86_64")]
    if streaming && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the moves are valid as below.
        return unsafe { stream(moves, direction) };
    }
    let _ = streaming;
    for piece in moves.iter().copied().flat_map(Move::pieces) {
        let (from, to) = piece.ends(direction);
        // SAFETY: both ends stay mapped for the call. Another process may write the source meanwhile; no
        // reference to it is made, and the reader then finds out from the generation word.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, piece.length) };
    }
}

/// Non-temporal stores do not read the destination first, which saves a third of the memory traffic. Memory is
/// the limit here: AVX-512 is no faster.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream(moves: &[Move], direction: Direction) {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };
    const LINE: usize = 64;
    /// The processor's own prefetching stops at the end of each page and of each piece. So while one step is
    /// copied, the next step's source is fetched, and the address of its destination is translated.
    const STEP: usize = 4096;

    // Small pieces would give a fetch too little time, so each looks ahead to its like in the next move.
    let pairs = moves.iter().enumerate().flat_map(|(index, this)| {
        let next = moves.get(index + 1).unwrap_or(this);
        (0..this.count).map(|piece| (this.piece(piece), next.piece(piece)))
    });
    for (piece, next) in pairs {
        let (from, to) = piece.ends(direction);
        let next = next.ends(direction);
        let head = (to.next_multiple_of(LINE) - to).min(piece.length);
        let tail = head + (piece.length - head) / LINE * LINE;
        // SAFETY: every load and store is within the piece, the streamed stores are aligned, and a prefetch
        // cannot fault.
        unsafe {
            if head > 0 {
                std::ptr::copy(from as *const u8, to as *mut u8, head);
            }
            for start in (head..tail).step_by(STEP) {
                let end = tail.min(start + STEP);
                let ahead = if end < tail { (from + end, to + end) } else { next };
                _mm_prefetch::<_MM_HINT_T0>(ahead.1 as *const i8);
                for line in (start..end).step_by(LINE) {
                    _mm_prefetch::<_MM_HINT_T0>((ahead.0 + line - start) as *const i8);
                    let (from, to) = ((from + line) as *const __m256i, (to + line) as *mut __m256i);
                    let halves = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                    _mm256_stream_si256(to, halves.0);
                    _mm256_stream_si256(to.add(1), halves.1);
                }
            }
            if tail < piece.length {
                std::ptr::copy((from + tail) as *const u8, (to + tail) as *mut u8, piece.length - tail);
            }
        }
    }
    // Without this, the commit could be seen before the bytes.
    _mm_sfence();
}
