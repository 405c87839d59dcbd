//! A client's process: a real session, with a coroutine for its caller and one for its keeper.
//!
//! A coroutine runs only when the world gives it a turn, and the turn lasts until it calls `pause`. So a seed
//! decides the whole order.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use corosensei::{Coroutine, Yielder};
use kvsidecar_client::{Fault, Options, Session};
use kvsidecar_protocol::messages::Describe;
use kvsidecar_protocol::{ClientId, Key};

use super::chunks::path;
use super::program::{Program, SharedRecord};
use super::wire::Wire;
use crate::core::tests::PAGE;

thread_local! {
    /// How the coroutine that is running ends its turn. It is resumed with whether its process is alive.
    static RUNNING: Cell<*const Yielder<bool, ()>> = const { Cell::new(std::ptr::null()) };
}

/// Ends this coroutine's turn, and waits for its next. It fails once the process is dead.
pub(crate) fn pause() -> Result<(), Fault> {
    let yielder = RUNNING.replace(std::ptr::null());
    // SAFETY: it is set only while its coroutine runs, and it lives as long as that does.
    let is_alive = unsafe { yielder.as_ref() }.ok_or(Fault::Closed)?.suspend(());
    RUNNING.set(yielder);
    if is_alive { Ok(()) } else { Err(Fault::Closed) }
}

pub(crate) struct Thread(Coroutine<bool, (), ()>);

impl Thread {
    fn spawn(work: impl FnOnce() -> Result<(), Fault> + 'static) -> Self {
        Self(Coroutine::new(|yielder, _| {
            RUNNING.set(yielder);
            let _ = work();
            RUNNING.set(std::ptr::null());
        }))
    }

    pub(crate) fn take_turn(&mut self) {
        self.0.resume(true);
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        while self.0.started() && !self.0.done() {
            self.0.resume(false);
        }
    }
}

/// To kill one is to give it no more turns. It is dropped only after the run.
pub(crate) struct Process {
    pub node: usize,
    pub caller: Thread,
    pub keeper: Thread,
    /// Those that it has attached as.
    pub clients: Arc<Mutex<Vec<ClientId>>>,
    /// How many of its turns it is yet to miss.
    pub paused_for: u32,
}

/// The first model has no files. Nodes split the others in two ways, so only their files are the same everywhere.
pub(crate) fn description(client: ClientId, node: usize, model: u8) -> Describe {
    let fields = match model {
        0 => vec![("weights", model.to_string())],
        _ => vec![("weights", format!("{model}/{}", node % 2)), ("files", model.to_string())],
    };
    Describe {
        unshared: Vec::new(),
        client,
        number: 0,
        identity: Key([model; 32]),
        fields: fields.into_iter().map(|(name, text)| (name.to_owned(), text)).collect(),
        chunk_tokens: 0,
        keys_per_chunk: 1,
        tallies_loads: false,
        served_name: String::new(),
    }
}

impl Process {
    pub(crate) fn start(wire: Wire, model: u8, seed: u64, record: SharedRecord) -> Self {
        let (node, clients) = (wire.node, wire.clients.clone());
        let options = Options {
            // It is the world that says when a request has timed out.
            timeout: Duration::from_secs(3600),
            model: path(node, model),
            keys_name_tenant: true,
            populate: false,
            copy_threads: 1,
            sliced_put_bytes: 4 * PAGE,
        };
        let session = Session::without_keeper(Box::new(wire), options);
        session.describe(Arc::new(description(ClientId(0), node, model)));
        let kept = Arc::clone(&session);
        let keeper = Thread::spawn(move || {
            loop {
                kept.keep();
                pause()?;
            }
        });
        let caller = Thread::spawn(move || Program::new(session, model, seed, record).run());
        Self { node, caller, keeper, clients, paused_for: 0 }
    }
}
