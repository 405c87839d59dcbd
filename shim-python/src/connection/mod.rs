//! A session as Python sees it: it survives a fork, its work is done without the GIL, and a sidecar that is out of
//! reach becomes a miss or an exception.

mod calls;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use kvsidecar_client::{Fault, Notice, Options, Origin, Result, Session};
use kvsidecar_protocol::messages::Describe;
use pyo3::exceptions::{PyRuntimeError, PyTimeoutError, PyValueError};
use pyo3::prelude::*;

use crate::Unavailable;
use crate::transfer::Lent;

/// Its locks are taken only with the GIL held, so none is taken at a fork.
#[pyclass(frozen, module = "kvsidecar._core")]
pub struct Connection {
    /// `None` once closed.
    session: Mutex<Option<(Origin, Arc<Session>)>>,
    /// For a forked child's session.
    description: Mutex<Option<Arc<Describe>>>,
    /// Transfers that were dropped before they had ended.
    adopted: Mutex<Vec<Lent>>,
    logged: Mutex<HashSet<String>>,
    socket: String,
    options: Options,
    strict: bool,
}

fn misuse(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn start(socket: &str, options: &Options) -> PyResult<Arc<Session>> {
    Session::start(socket, options.clone()).map_err(|fault| PyRuntimeError::new_err(fault.to_string()))
}

impl Connection {
    /// A forked child leaves its parent's session untouched, threads and all, and starts its own.
    fn session(&self) -> PyResult<Arc<Session>> {
        let mut guard = self.session.lock().unwrap();
        let current = guard.as_mut().ok_or_else(|| misuse(Fault::Closed))?;
        if !current.0.is_this_process() {
            let own = (Origin::here(), start(&self.socket, &self.options)?);
            std::mem::forget(std::mem::replace(current, own));
            if let Some(description) = self.description.lock().unwrap().clone() {
                current.1.describe(description);
            }
        }
        Ok(current.1.clone())
    }

    fn take_session(&self) -> Option<Arc<Session>> {
        let (origin, session) = self.session.lock().unwrap().take()?;
        if !origin.is_this_process() {
            std::mem::forget(session);
            return None;
        }
        Some(session)
    }

    fn run<T: Default + Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Arc<Session>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let session = self.session()?;
        self.conclude(py, py.detach(move || work(&session)))
    }

    /// `owners` are kept for as long as the copy may touch them.
    fn run_copy<T: Send>(
        &self,
        py: Python<'_>,
        owners: impl Sized,
        copy: impl FnOnce(&Arc<Session>) -> Result<T> + Send,
    ) -> PyResult<Result<T>> {
        let session = self.session()?;
        let outcome = py.detach(move || copy(&session));
        if let Err(Fault::Stuck(_)) = outcome {
            std::mem::forget(owners);
        }
        Ok(outcome)
    }

    /// It keeps the GIL, which a busy thread would not give back for 5 ms.
    fn submit<T>(&self, submit: impl FnOnce(&Arc<Session>) -> Result<T>) -> PyResult<T> {
        self.release_adopted();
        submit(&self.session()?).map_err(|fault| self.exception(&fault))
    }

    pub fn adopt(&self, lent: Lent) {
        self.adopted.lock().unwrap().push(lent);
    }

    fn release_adopted(&self) {
        // Dropping the buffers can run Python code, which must not find the lock taken.
        let ended: Vec<Lent> = self.adopted.lock().unwrap().extract_if(.., |lent| lent.has_ended()).collect();
        drop(ended);
    }

    /// Logs what has happened, and turns a fault into a miss or an exception. The default of `T` is the answer that
    /// means "nothing".
    pub fn conclude<T: Default>(&self, py: Python<'_>, outcome: Result<T>) -> PyResult<T> {
        let socket = &self.socket;
        for notice in self.session().map(|session| session.take_notices()).unwrap_or_default() {
            let (level, message) = match notice {
                Notice::Lost(reason) => {
                    ("warning", format!("no cache until the sidecar on {socket:?} is back: {reason}"))
                }
                Notice::Regained => ("info", format!("the sidecar on {socket:?} is back")),
                Notice::Registered { bytes, pool_bytes, time, device_bytes } => (
                    "info",
                    format!(
                        "{} of the pool's {} MiB are registered with CUDA, which took {:.1} s and {} MiB of GPU memory",
                        bytes >> 20,
                        pool_bytes >> 20,
                        time.as_secs_f64(),
                        device_bytes >> 20
                    ),
                ),
                Notice::NotRegistered(reason) => (
                    "warning",
                    format!(
                        "device copies are slower, since the pool cannot be registered with CUDA: {reason}"
                    ),
                ),
            };
            log(py, level, message)?;
        }
        match outcome {
            Ok(value) => Ok(value),
            Err(fault)
                if self.strict || matches!(fault, Fault::Misuse(_) | Fault::Closed | Fault::Stuck(_)) =>
            {
                Err(self.exception(&fault))
            }
            Err(Fault::Down(_)) => Ok(T::default()),
            Err(fault) => {
                let mut logged = self.logged.lock().unwrap();
                let is_news = logged.len() < 64 && logged.insert(fault.to_string());
                drop(logged);
                if is_news {
                    log(py, "warning", format!("a call to the sidecar on {socket:?} missed: {fault}"))?;
                }
                Ok(T::default())
            }
        }
    }

    fn exception(&self, fault: &Fault) -> PyErr {
        match fault {
            Fault::Misuse(_) | Fault::Closed => misuse(fault),
            Fault::Stuck(_) => PyTimeoutError::new_err(fault.to_string()),
            Fault::Device(_) => Unavailable::new_err(fault.to_string()),
            _ => Unavailable::new_err(format!("the sidecar on {:?} is unavailable: {fault}", self.socket)),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(session) = self.take_session() {
            session.close();
        }
    }
}

fn log(py: Python<'_>, level: &str, message: String) -> PyResult<()> {
    py.import("logging")?
        .call_method1("getLogger", ("kvsidecar",))?
        .call_method1(level, ("%s", message))
        .map(drop)
}
