//! How other threads and signals get the request loop's attention.

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub(crate) struct Doorbell {
    button: UnixDatagram,
    bell: UnixDatagram,
    signals: SignalFd,
    stops: AtomicU32,
    has_hangup: AtomicBool,
}

impl Doorbell {
    /// Make it before any thread. The signals stay blocked, so one that comes during a reload waits for its end.
    pub(crate) fn new() -> Result<Self> {
        let mask = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
        mask.thread_block()?;
        let signals = SignalFd::with_flags(&mask, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let (button, bell) = UnixDatagram::pair()?;
        button.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        Ok(Self { button, bell, signals, stops: AtomicU32::new(0), has_hangup: AtomicBool::new(false) })
    }

    pub(crate) fn ring(&self) {
        // If the queue is full, the bell is ringing already.
        let _ = self.button.send(&[0]);
    }

    /// The methods below know only of the signals that this has read.
    pub(crate) fn read_signals(&self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo == Signal::SIGHUP as u32 {
                self.has_hangup.store(true, Ordering::Relaxed);
            } else {
                self.stops.fetch_add(1, Ordering::Relaxed);
            }
        }
    }

    pub(crate) fn should_stop(&self) -> bool {
        self.stops.load(Ordering::Relaxed) > 0
    }

    /// Whether it has been asked twice.
    pub(crate) fn should_stop_now(&self) -> bool {
        self.stops.load(Ordering::Relaxed) > 1
    }

    /// Whether SIGHUP has come since the last call.
    pub(crate) fn take_hangup(&self) -> bool {
        self.has_hangup.swap(false, Ordering::Relaxed)
    }

    pub(super) fn fd(&self) -> RawFd {
        self.bell.as_raw_fd()
    }

    pub(super) fn signal_fd(&self) -> RawFd {
        self.signals.as_raw_fd()
    }

    pub(super) fn silence(&self) {
        while self.bell.recv(&mut [0]).is_ok() {}
    }
}
