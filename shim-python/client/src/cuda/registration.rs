//! Registers the pool with the driver, a piece at a time, so that devices can read and write it directly.
//!
//! Registering while another thread captures a CUDA graph can fail the capture or hang. So what the pool has at
//! start-up is registered on the caller's thread. The rest is registered in the background, which is paused until
//! a call moves or lends bytes: an engine makes none before its first real step.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvsidecar_protocol::PIECE_BYTES;

use super::context::Context;
use super::driver::{HOST_DEVICE_MAP, HOST_PORTABLE};
use crate::attachment::Attachment;
use crate::copy::Row;
use crate::error::{Fault, Result};
use crate::session::{Notice, Session};

/// How long registration may delay an engine's start. 200 GiB take 5 to 21 s.
const AT_START_UP: Duration = Duration::from_secs(30);
/// Between two pieces. The engine's own calls to the driver may have to wait while one is registered.
const REST: Duration = Duration::from_millis(100);

/// The leading part of a mapping that is registered. It is whole pieces, so no contiguous span lies in two.
pub(crate) struct Pinned {
    start: usize,
    bytes: AtomicU64,
    has_failed: AtomicBool,
    /// Locked while a piece is registered, and so never by a copy.
    context: Mutex<Option<Arc<Context>>>,
}

impl Pinned {
    pub(crate) fn new(start: usize) -> Self {
        Self {
            start,
            bytes: AtomicU64::new(0),
            has_failed: AtomicBool::new(false),
            context: Mutex::default(),
        }
    }

    /// The rows that are registered, each within one piece, and the others.
    pub(super) fn sort(&self, rows: &[Row]) -> (Vec<Row>, Vec<Row>) {
        let bytes = self.bytes.load(Ordering::Acquire);
        let mut registered = Vec::with_capacity(rows.len());
        let mut others = Vec::new();
        for mut rest in rows.iter().copied() {
            while rest.length > 0 {
                let offset = (rest.pool - self.start) as u64;
                let row = rest.split_off((PIECE_BYTES - offset % PIECE_BYTES) as usize);
                if offset < bytes { registered.push(row) } else { others.push(row) }
            }
        }
        (registered, others)
    }

    /// Registers the next piece if all of it has memory, and returns whether it did. It fails only once.
    fn extend(&self, context: &Arc<Context>, attachment: &Attachment) -> Result<bool> {
        let mut owner = self.context.lock().unwrap();
        let done = self.bytes.load(Ordering::Acquire);
        let end = attachment.data.bytes().min(done + PIECE_BYTES);
        if done == end || end > attachment.usable_bytes() || self.has_failed.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let context = owner.get_or_insert_with(|| context.clone());
        register(context, self.start + done as usize, (end - done) as usize)
            .inspect_err(|_| self.has_failed.store(true, Ordering::Relaxed))?;
        self.bytes.store(end, Ordering::Release);
        Ok(true)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Some(context) = self.context.get_mut().unwrap() else { return };
        for offset in (0..*self.bytes.get_mut()).step_by(PIECE_BYTES as usize) {
            // SAFETY: the piece was registered, and a copy that is in flight keeps its attachment.
            let _ = context.enter(|driver| unsafe { driver.unregister(self.start + offset as usize) });
        }
    }
}

fn register(context: &Context, address: usize, length: usize) -> Result<()> {
    // SAFETY: the range is mapped, and is unregistered before it is unmapped.
    context.enter(|driver| unsafe {
        driver.register(address, length, HOST_PORTABLE | HOST_DEVICE_MAP)?;
        // The kernel is given the host's addresses, and a wrong one would end the engine's context.
        let mut on_device = 0;
        if driver.device_address(&mut on_device, address, 0).is_err() || on_device != address {
            driver.unregister(address)?;
            return Err(Fault::Device("the device does not see it at the host's address".into()));
        }
        Ok(())
    })
}

#[derive(Default)]
struct State {
    may_run: bool,
    is_running: bool,
    is_stopped: bool,
    thread: Option<JoinHandle<()>>,
}

/// The thread that registers in the background.
#[derive(Default)]
pub(crate) struct Registrar {
    state: Mutex<State>,
    changed: Condvar,
}

impl Registrar {
    pub(crate) fn resume(&self) {
        let mut state = self.state.lock().unwrap();
        if !state.may_run {
            state.may_run = true;
            self.changed.notify_all();
        }
    }

    pub(super) fn stop(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_stopped = true;
        let thread = state.thread.take();
        drop(state);
        self.changed.notify_all();
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }

    /// Waits until the thread may work. False once it is to end.
    fn begin_turn(&self) -> bool {
        let is_paused = |state: &mut State| !state.may_run && !state.is_stopped;
        let mut state = self.changed.wait_while(self.state.lock().unwrap(), is_paused).unwrap();
        state.is_running = !state.is_stopped;
        state.is_running
    }

    fn end_turn(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_running = false;
        self.changed.notify_all();
        drop(self.changed.wait_timeout_while(state, REST, |state| !state.is_stopped));
    }
}

impl Session {
    /// Registers what the pool has now, on this thread, and leaves the rest to the background. It first waits for
    /// the sidecar. If the device cannot be used, a notice says so.
    pub fn register(self: &Arc<Self>, ordinal: u16) -> Result<()> {
        let context = match Context::retain(ordinal) {
            Ok(context) => context,
            Err(fault) => {
                self.state().notify(Notice::NotRegistered(fault.to_string()));
                return Ok(());
            }
        };
        self.follow_pool(&context)?;
        let attachment = self.attachment(self.deadline())?;
        let end = Instant::now() + AT_START_UP;
        while Instant::now() < end && self.register_piece(&context, &attachment) {}
        Ok(())
    }

    /// Returns once nothing is being registered. Nothing is until the next call that moves or lends bytes.
    pub fn pause_registration(&self) -> Result<()> {
        let Registrar { state, changed } = &self.cuda.registrar;
        let mut state = state.lock().unwrap();
        state.may_run = false;
        let timeout = self.device_timeout();
        if changed.wait_timeout_while(state, timeout, |state| state.is_running).unwrap().1.timed_out() {
            return Err(Fault::Device(format!("registering a piece of the pool has taken over {timeout:?}")));
        }
        Ok(())
    }

    /// How many of the pool's bytes devices can reach directly.
    pub fn registered_bytes(&self) -> u64 {
        self.state()
            .attachment
            .as_ref()
            .map_or(0, |attachment| attachment.pinned.bytes.load(Ordering::Acquire))
    }

    /// Starts the background thread, unless it has been started.
    pub(super) fn follow_pool(self: &Arc<Self>, context: &Arc<Context>) -> Result<()> {
        let mut state = self.cuda.registrar.state.lock().unwrap();
        if state.thread.is_none() && !state.is_stopped {
            let session = self.clone();
            let context = context.clone();
            let thread = std::thread::Builder::new().name("kvsidecar-pin".into());
            state.thread = Some(thread.spawn(move || session.register_in_background(&context))?);
        }
        Ok(())
    }

    fn register_in_background(&self, context: &Arc<Context>) {
        while self.cuda.registrar.begin_turn() {
            let attachment = self.state().attachment.clone();
            if let Some(attachment) = attachment {
                self.register_piece(context, &attachment);
            }
            // An earlier mapping is unregistered when it is dropped, which must wait for a turn too.
            self.cuda.registered.lock().unwrap().retain(|attachment| Arc::strong_count(attachment) > 1);
            self.cuda.registrar.end_turn();
        }
    }

    fn register_piece(&self, context: &Arc<Context>, attachment: &Arc<Attachment>) -> bool {
        let mut registered = self.cuda.registered.lock().unwrap();
        if !registered.iter().any(|known| Arc::ptr_eq(known, attachment)) {
            registered.push(attachment.clone());
        }
        drop(registered);
        attachment.pinned.extend(context, attachment).unwrap_or_else(|fault| {
            self.state().notify(Notice::NotRegistered(fault.to_string()));
            false
        })
    }
}
