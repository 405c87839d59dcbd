//! A submitted transfer as Python sees it. Its threads never take the GIL, so it is this object, or else its
//! connection, that keeps the buffers alive.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use kvsidecar_client::{Direction, Fault, Origin, Result};
use pyo3::exceptions::{PyTimeoutError, PyValueError};
use pyo3::prelude::*;

use crate::buffers::Owners;
use crate::connection::Connection;

/// How often a wait looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

/// A transfer with the objects that it uses. They are leaked if it is dropped while they may still be touched.
pub struct Lent {
    transfer: kvsidecar_client::Transfer,
    owners: Option<Owners>,
    origin: Origin,
}

impl Lent {
    pub fn has_ended(&self) -> bool {
        self.origin.is_this_process() && has_ended(&self.transfer.poll())
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if !self.has_ended() {
            std::mem::forget(self.owners.take());
        }
    }
}

fn has_ended(outcome: &Option<Result<u64>>) -> bool {
    !matches!(outcome, None | Some(Err(Fault::Stuck(_))))
}

/// A put or a get that runs beside its caller.
#[pyclass(frozen, module = "kvsidecar")]
pub struct Transfer {
    transfer: kvsidecar_client::Transfer,
    /// `None` once it has been seen to end.
    lent: Mutex<Option<Lent>>,
    direction: Direction,
    connection: Py<Connection>,
    origin: Origin,
}

impl Transfer {
    pub fn new(
        connection: &Bound<'_, Connection>,
        transfer: kvsidecar_client::Transfer,
        direction: Direction,
        owners: Owners,
    ) -> Self {
        let origin = Origin::here();
        let lent = Mutex::new(Some(Lent { transfer: transfer.clone(), owners: Some(owners), origin }));
        Self { transfer, lent, direction, connection: connection.clone().unbind(), origin }
    }

    fn poll(&self) -> PyResult<Option<Result<u64>>> {
        if !self.origin.is_this_process() {
            return Err(PyValueError::new_err("a transfer does not survive a fork"));
        }
        let outcome = self.transfer.poll();
        if has_ended(&outcome) {
            // Dropping the buffers can run Python code, which must not find the lock taken.
            let lent = self.lent.lock().unwrap().take();
            drop(lent);
        }
        Ok(outcome)
    }
}

#[pymethods]
impl Transfer {
    /// Whether it has ended, so that its buffers may be used again.
    fn done(&self) -> PyResult<bool> {
        let outcome = self.poll()?;
        // A put that is stuck is never committed, so it does not matter what it goes on to read.
        Ok(has_ended(&outcome) || outcome.is_some() && self.direction == Direction::ToPool)
    }

    /// Returns or raises what the blocking call would have. If `timeout` seconds pass first, it raises
    /// `TimeoutError`, and the transfer goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<u64> {
        let timeout = timeout.map(crate::seconds).transpose()?.unwrap_or(Duration::MAX);
        let start = Instant::now();
        loop {
            if let Some(outcome) = self.poll()? {
                return self.connection.get().conclude(py, outcome);
            }
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Err(PyTimeoutError::new_err(format!("the transfer has not ended after {timeout:?}")));
            }
            py.detach(|| self.transfer.wait(left.min(SIGNAL_CHECK)));
            py.check_signals()?;
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(lent) = self.lent.get_mut().unwrap().take().filter(|lent| !lent.has_ended()) {
            self.connection.get().adopt(lent);
        }
    }
}
