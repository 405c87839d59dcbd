//! Many chunks that are lent as one Python object, so that neither taking nor ending them keeps the GIL.

use std::sync::{Arc, Mutex};

use kvsidecar_client::{Lease, Origin};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Its lock is taken only with the GIL held.
#[pyclass(frozen, module = "kvsidecar._core")]
pub struct Views {
    leases: Mutex<Arc<[Lease]>>,
    origin: Origin,
}

impl Views {
    pub fn new(leases: Arc<[Lease]>) -> Self {
        Self { leases: Mutex::new(leases), origin: Origin::here() }
    }

    /// Their pages are held for as long as the result is.
    pub fn leases(&self) -> PyResult<Arc<[Lease]>> {
        if !self.origin.is_this_process() {
            return Err(PyValueError::new_err("views do not survive a fork"));
        }
        Ok(self.leases.lock().unwrap().clone())
    }
}

#[pymethods]
impl Views {
    fn __len__(&self) -> PyResult<usize> {
        Ok(self.leases()?.len())
    }

    /// Ends them now, whoever still refers to this object.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let leases = self.leases()?;
        *self.leases.lock().unwrap() = Arc::default();
        py.detach(|| drop(leases));
        Ok(())
    }
}

impl Drop for Views {
    fn drop(&mut self) {
        if !self.origin.is_this_process() {
            std::mem::forget(std::mem::take(self.leases.get_mut().unwrap()));
        }
    }
}
