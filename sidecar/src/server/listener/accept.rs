//! Keeps connections from taking the last of the process's file descriptors.
//!
//! libzmq has no limit on connections, and aborts the process when `accept` finds no descriptor. It is linked
//! statically, so the `accept` here takes the place of the C library's. Rust's own sockets call `accept4`, and do
//! not come here.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{self, sockaddr, socklen_t};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::warn;

/// A connection that could not be taken stays queued, so libzmq would try again without a pause.
const PAUSE: Duration = Duration::from_millis(1);

/// Connections get only descriptors below this. The rest are for the tiers, HTTP and the pool's files.
static CEILING: AtomicU64 = AtomicU64::new(u64::MAX);
static REFUSALS: AtomicU64 = AtomicU64::new(0);

/// Raises the limit on open files as far as it goes, and leaves three quarters of it to connections.
pub(crate) fn share_descriptors() -> nix::Result<()> {
    // The usual soft limit is below our limit on clients.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    CEILING.store(limit - limit / 4, Ordering::Relaxed);
    Ok(())
}

/// # Safety
///
/// The arguments must be valid for `accept(2)`.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(listener: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
    // SAFETY: the caller's arguments are passed on as they are.
    let accepted = Errno::result(unsafe { libc::accept4(listener, address, length, libc::SOCK_CLOEXEC) });
    match accepted {
        // The kernel gives out the lowest free number, so all below this one are in use.
        Ok(descriptor) if descriptor as u64 >= CEILING.load(Ordering::Relaxed) => {
            // SAFETY: the descriptor is new, and nothing else knows it.
            unsafe { libc::close(descriptor) };
        }
        Ok(descriptor) => return descriptor,
        Err(Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM) => std::thread::sleep(PAUSE),
        Err(_) => return -1,
    }
    log_refusal();
    // libzmq takes this for a peer that has hung up, and goes on.
    Errno::ECONNABORTED.set();
    -1
}

/// Logs ever more rarely, since a client that is refused keeps trying.
fn log_refusal() {
    let so_far = REFUSALS.fetch_add(1, Ordering::Relaxed) + 1;
    if so_far.is_power_of_two() {
        warn!(
            so_far,
            "refused a connection, since too many files are open: raise the hard limit (ulimit -Hn)"
        );
    }
}
