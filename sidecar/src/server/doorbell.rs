//! How other threads get the request loop's attention.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) struct Doorbell {
    button: UnixDatagram,
    bell: UnixDatagram,
    stops: AtomicU32,
}

impl Doorbell {
    pub(crate) fn new() -> io::Result<Self> {
        let (button, bell) = UnixDatagram::pair()?;
        button.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        Ok(Self { button, bell, stops: AtomicU32::new(0) })
    }

    pub(crate) fn ring(&self) {
        // If the queue is full, the bell is ringing already.
        let _ = self.button.send(&[0]);
    }

    pub(crate) fn ask_to_stop(&self) {
        self.stops.fetch_add(1, Ordering::Release);
        self.ring();
    }

    pub(crate) fn should_stop(&self) -> bool {
        self.stops.load(Ordering::Acquire) > 0
    }

    /// Whether it has been asked twice.
    pub(crate) fn should_stop_now(&self) -> bool {
        self.stops.load(Ordering::Acquire) > 1
    }

    pub(super) fn fd(&self) -> RawFd {
        self.bell.as_raw_fd()
    }

    pub(super) fn silence(&self) {
        while self.bell.recv(&mut [0]).is_ok() {}
    }
}
