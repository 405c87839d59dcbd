//! Pool memory lent to Python. Its pages are held until the last reference to it is gone, and a memoryview or
//! a tensor over it is such a reference, so nothing can release pages that are still in use.
#![allow(unsafe_code)]

use std::ffi::c_int;

use kvsidecar_client::{Lease, Origin};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;

/// A reservation or a view: bytes in the pool, with the buffer protocol if they are contiguous.
#[pyclass(frozen, module = "kvsidecar")]
pub struct Span {
    /// `None` only while it is dropped.
    lease: Option<Lease>,
    origin: Origin,
    writable: bool,
}

impl Span {
    pub fn new(lease: Lease, writable: bool) -> Self {
        Self { lease: Some(lease), origin: Origin::here(), writable }
    }

    pub fn lease(&self) -> PyResult<&Lease> {
        let lease = self.lease.as_ref().filter(|_| self.origin.is_this_process());
        lease.ok_or_else(|| PyValueError::new_err("a span does not survive a fork"))
    }
}

#[pymethods]
impl Span {
    #[getter]
    fn nbytes(&self) -> PyResult<u64> {
        Ok(self.lease()?.length())
    }

    #[getter]
    fn contiguous(&self) -> PyResult<bool> {
        Ok(self.lease()?.pieces().is_ok_and(|pieces| pieces.len() == 1))
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let lease = this.get().lease()?;
        let pieces = lease.pieces().unwrap_or_default();
        let [piece] = pieces[..] else {
            return Err(PyBufferError::new_err("this chunk is in several pieces: copy it with Client.read"));
        };
        let read_only = c_int::from(!this.get().writable);
        // SAFETY: the view takes a reference to this object, which keeps the memory mapped and held.
        match unsafe {
            ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                piece.address as _,
                piece.length as _,
                read_only,
                flags,
            )
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if !self.origin.is_this_process() {
            std::mem::forget(self.lease.take());
        }
    }
}
