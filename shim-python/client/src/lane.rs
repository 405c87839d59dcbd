//! A queue of work with threads of its own, and the handle by which a caller learns each outcome.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::error::{Fault, Result};

/// A put or a get that has been submitted. Its outcome is what the blocking call would have returned.
#[derive(Clone, Default)]
pub struct Transfer(Arc<(Mutex<Option<Result<u64>>>, Condvar)>);

impl Transfer {
    /// The outcome, if it has ended.
    pub fn poll(&self) -> Option<Result<u64>> {
        self.0.0.lock().unwrap().clone()
    }

    /// The outcome, if it ends in time.
    pub fn wait(&self, timeout: Duration) -> Option<Result<u64>> {
        let (outcome, ended) = &*self.0;
        let waited = ended.wait_timeout_while(outcome.lock().unwrap(), timeout, |outcome| outcome.is_none());
        waited.unwrap().0.clone()
    }

    fn end(&self, result: Result<u64>) {
        let (outcome, ended) = &*self.0;
        *outcome.lock().unwrap() = Some(result);
        ended.notify_all();
    }
}

type Work = Box<dyn FnOnce() -> Result<u64> + Send>;

/// A queue of transfers. Its threads start with the first.
pub(crate) struct Lane {
    name: &'static str,
    size: usize,
    /// `None` once closed.
    sender: Mutex<Option<Sender<(Work, Transfer)>>>,
    receiver: Arc<Mutex<Receiver<(Work, Transfer)>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Lane {
    pub(crate) fn new(name: &'static str, size: usize) -> Self {
        let (sender, receiver) = channel();
        let receiver = Arc::new(Mutex::new(receiver));
        Self { name, size, sender: Mutex::new(Some(sender)), receiver, threads: Mutex::default() }
    }

    /// Finishes all that has been submitted, and takes no more.
    pub(crate) fn close(&self) {
        self.sender.lock().unwrap().take();
        for thread in self.threads.lock().unwrap().drain(..) {
            let _ = thread.join();
        }
    }

    pub(crate) fn submit(&self, work: Work) -> Result<Transfer> {
        let sender = self.sender.lock().unwrap();
        let sender = sender.as_ref().ok_or(Fault::Closed)?;
        let mut threads = self.threads.lock().unwrap();
        while threads.len() < self.size {
            let receiver = self.receiver.clone();
            threads.push(std::thread::Builder::new().name(self.name.into()).spawn(move || serve(&receiver))?);
        }
        let transfer = Transfer::default();
        sender.send((work, transfer.clone())).map_err(|_| Fault::Closed)?;
        Ok(transfer)
    }
}

fn serve(receiver: &Mutex<Receiver<(Work, Transfer)>>) {
    loop {
        let next = receiver.lock().unwrap().recv();
        let Ok((work, transfer)) = next else { return };
        let outcome = catch_unwind(AssertUnwindSafe(work));
        transfer.end(outcome.unwrap_or_else(|_| Err(Fault::System("a transfer's thread panicked".into()))));
    }
}
