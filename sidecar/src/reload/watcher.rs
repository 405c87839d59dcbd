//! Notices that the settings have changed, and checks them. It has a thread of its own, since a file may hang.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Duration;

use anyhow::Result;
use tracing::{error, info};

use super::checks;
use crate::config::{Config, Given, file};

/// A change counts once two readings agree, so that a file which is being written is not taken.
const POLL: Duration = Duration::from_millis(500);

/// All that a reload follows by itself.
#[derive(Clone)]
pub(crate) struct Inputs {
    pub given: Given,
    pub config: Config,
    key_file: Option<Vec<u8>>,
}

impl Inputs {
    pub(crate) fn of(given: Given) -> Result<Self> {
        let config = given.resolve()?;
        // A pipe can be read only once.
        let path = config.tier_key_file.as_deref().filter(|path| path.is_file());
        let key_file = path.and_then(|path| file::read(path).ok());
        Ok(Self { given, config, key_file })
    }
}

impl PartialEq for Inputs {
    fn eq(&self, other: &Self) -> bool {
        self.config == other.config && self.key_file == other.key_file
    }
}

#[derive(Default)]
struct State {
    /// Checked, and not yet taken.
    wanted: Option<Inputs>,
    /// Those that have been taken. Trying them disturbs the engines, so only a signal has them tried again.
    tried: Option<Inputs>,
    /// Why the settings are not in force.
    refusal: Option<String>,
}

impl State {
    fn refuse(&mut self, reason: String) {
        if self.refusal.as_ref() != Some(&reason) {
            error!(?reason, "the new settings are refused, so nothing has changed");
        }
        self.refusal = Some(reason);
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    is_asked: AtomicBool,
}

pub(crate) struct Watcher {
    shared: Arc<Shared>,
    thread: Thread,
}

impl Watcher {
    /// `wake` is called when there is something to `take`.
    pub(crate) fn start(
        running: Inputs,
        read: impl Fn() -> Result<Given> + Send + 'static,
        wake: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        let thread = std::thread::Builder::new().name("reload".into());
        let thread = thread.spawn(move || watch(&theirs, &running, read, wake))?.thread().clone();
        Ok(Self { shared, thread })
    }

    /// Has the settings reloaded now, even if they look the same: the files that they name may have changed.
    pub(crate) fn ask(&self) {
        self.shared.is_asked.store(true, Ordering::Release);
        self.thread.unpark();
    }

    pub(crate) fn take(&self) -> Option<Inputs> {
        let mut state = self.shared.state.lock().unwrap();
        let wanted = state.wanted.take()?;
        state.tried = Some(wanted.clone());
        Some(wanted)
    }

    /// For settings that passed the checks, and still could not be put in force.
    pub(crate) fn give_up(&self, inputs: Inputs, reason: String) {
        let mut state = self.shared.state.lock().unwrap();
        state.wanted.take_if(|wanted| *wanted == inputs);
        state.tried = Some(inputs);
        state.refuse(reason);
    }

    pub(crate) fn refusal(&self) -> Option<String> {
        self.shared.state.lock().unwrap().refusal.clone()
    }
}

fn watch(shared: &Shared, running: &Inputs, read: impl Fn() -> Result<Given>, wake: impl Fn()) {
    let mut last = Ok(running.clone());
    loop {
        std::thread::park_timeout(POLL);
        let is_asked = shared.is_asked.swap(false, Ordering::Acquire);
        let reading = read().and_then(Inputs::of).map_err(|error| format!("{error:#}"));
        let is_steady = std::mem::replace(&mut last, reading.clone()) == reading;
        if is_asked {
            shared.state.lock().unwrap().refusal = None;
        } else if !is_steady || is_dealt_with(shared, running, reading.as_ref().ok()) {
            continue;
        }
        // What fails here is checked again at each reading, since a file that it names may come later.
        let checked = reading.and_then(|wanted| match checks::check(&running.config, &wanted.config) {
            Ok(()) => Ok(wanted),
            Err(error) => Err(format!("{error:#}")),
        });
        let mut state = shared.state.lock().unwrap();
        state.wanted = checked.map_err(|reason| state.refuse(reason)).ok();
        wake();
    }
}

fn is_dealt_with(shared: &Shared, running: &Inputs, reading: Option<&Inputs>) -> bool {
    let mut state = shared.state.lock().unwrap();
    if reading != Some(running) {
        return reading.is_some() && reading == state.tried.as_ref();
    }
    state.tried = None;
    if state.refusal.take().is_some() {
        info!("the settings are again those that are in force");
    }
    true
}
