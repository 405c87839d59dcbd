//! The thread that registers in the background, in turns that its owner can pause.

use std::sync::{Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::error::{Fault, Result};

/// The engine's own calls to the driver may have to wait while a piece is registered. So the thread then rests for
/// this many times as long.
const RESTS: u32 = 9;
/// After a turn with nothing to register.
const IDLE_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    may_run: bool,
    is_running: bool,
    is_stopped: bool,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
pub(crate) struct Registrar {
    state: Mutex<State>,
    changed: Condvar,
}

impl Registrar {
    /// Starts the thread, unless it has been started or stopped.
    pub(crate) fn start(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.thread.is_none() && !state.is_stopped {
            let thread = std::thread::Builder::new().name("kvsidecar-pin".into());
            state.thread = Some(thread.spawn(work)?);
        }
        Ok(())
    }

    /// Returns once no turn is under way.
    pub(crate) fn pause(&self, timeout: Duration) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        state.may_run = false;
        if self.changed.wait_timeout_while(state, timeout, |state| state.is_running).unwrap().1.timed_out() {
            return Err(Fault::Device(format!("registering a piece of the pool has taken over {timeout:?}")));
        }
        Ok(())
    }

    pub(crate) fn resume(&self) {
        let mut state = self.state.lock().unwrap();
        if !state.may_run {
            state.may_run = true;
            self.changed.notify_all();
        }
    }

    pub(crate) fn stop(&self) {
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
    pub(crate) fn begin_turn(&self) -> bool {
        let is_paused = |state: &mut State| !state.may_run && !state.is_stopped;
        let mut state = self.changed.wait_while(self.state.lock().unwrap(), is_paused).unwrap();
        state.is_running = !state.is_stopped;
        state.is_running
    }

    /// `worked` is how long it took to register a piece, if there was one.
    pub(crate) fn end_turn(&self, worked: Option<Duration>) {
        let rest = worked.map_or(IDLE_REST, |time| LONGEST_REST.min(RESTS * time));
        let mut state = self.state.lock().unwrap();
        state.is_running = false;
        self.changed.notify_all();
        drop(self.changed.wait_timeout_while(state, rest, |state| !state.is_stopped));
    }
}
