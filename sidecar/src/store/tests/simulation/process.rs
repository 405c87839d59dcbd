//! A client's process: a real session, with a thread for its caller and one for its keeper.
//!
//! A thread runs only when the world gives it a turn, and the turn lasts until it calls `pause`. So only one thread
//! runs at a time, and a seed decides the whole order.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use kvsidecar_client::{Fault, Options, Session};

use super::program::{Program, SharedRecord};
use super::wire::Wire;
use crate::store::tests::PAGE;

thread_local! {
    /// Where this thread's turns come from, and where it says that one has ended.
    static TURNS: OnceCell<(Receiver<()>, Sender<()>)> = const { OnceCell::new() };
}

/// Ends this thread's turn, and waits for its next. It fails once the process is dead.
pub fn pause() -> Result<(), Fault> {
    TURNS.with(|turns| {
        let (begun, ended) = turns.get().expect("only a process's threads pause");
        ended.send(()).map_err(|_| Fault::Closed)?;
        begun.recv().map_err(|_| Fault::Closed)
    })
}

pub struct Thread {
    /// `None` only while it is dropped.
    begin: Option<Sender<()>>,
    ended: Receiver<()>,
    handle: Option<JoinHandle<()>>,
}

impl Thread {
    fn spawn(work: impl FnOnce() -> Result<(), Fault> + Send + 'static) -> Self {
        let (begin, begun) = channel();
        let (end, ended) = channel();
        let handle = std::thread::spawn(move || {
            TURNS.with(|turns| turns.set((begun, end)).unwrap());
            let _ = pause().and_then(|()| work());
        });
        ended.recv().unwrap();
        Self { begin: Some(begin), ended, handle: Some(handle) }
    }

    pub fn take_turn(&self) {
        self.begin.as_ref().unwrap().send(()).unwrap();
        self.ended.recv().expect("a client's thread has panicked");
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.begin.take();
        let _ = self.handle.take().unwrap().join();
    }
}

/// To kill one is to give it no more turns. It is dropped only after the run.
pub struct Process {
    pub number: usize,
    pub caller: Thread,
    pub keeper: Thread,
    /// How many of its turns it is yet to miss.
    pub paused_for: u32,
}

impl Process {
    pub fn start(wire: Wire, seed: u64, record: SharedRecord) -> Self {
        let number = wire.process;
        let options = Options {
            // It is the world that says when a request has timed out.
            timeout: Duration::from_secs(3600),
            model: "model".into(),
            keys_name_tenant: true,
            populate: false,
            copy_threads: 1,
            sliced_put_bytes: 4 * PAGE,
        };
        let session = Session::without_keeper(Box::new(wire), options);
        let kept = Arc::clone(&session);
        let keeper = Thread::spawn(move || {
            loop {
                kept.keep();
                pause()?;
            }
        });
        let caller = Thread::spawn(move || Program::new(session, seed, record).run());
        Self { number, caller, keeper, paused_for: 0 }
    }
}
