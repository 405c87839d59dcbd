//! Noticing a fork, and keeping one from happening while the pool's files are open.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);
/// Not a `Mutex`, because one handler takes it and another gives it back.
static BUSY: AtomicBool = AtomicBool::new(false);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub struct Origin(u64);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers touch only atomics, and this code is never unloaded.
        HANDLERS.call_once(|| unsafe {
            nix::libc::pthread_atfork(Some(enter), Some(leave), Some(leave_in_child));
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// A child has neither its parent's threads nor its mappings of the pool.
    pub fn is_this_process(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A child that inherited the locked descriptor would keep its parent alive in the sidecar's eyes.
pub(crate) fn held_off<T>(work: impl FnOnce() -> T) -> T {
    struct Guard;
    impl Drop for Guard {
        fn drop(&mut self) {
            leave();
        }
    }
    enter();
    let _guard = Guard;
    work()
}

extern "C" fn enter() {
    while BUSY.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn leave() {
    BUSY.store(false, Ordering::Release);
}

extern "C" fn leave_in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    leave();
}
