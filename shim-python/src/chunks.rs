//! A run of chunks in an engine's paged tensors, as one Python object however long it is.

use std::ops::Range;
use std::sync::Arc;

use kvsidecar_client::{BadTable, Paged};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::integers;

/// Fewer are checked in less time than it can take to get the GIL back.
const IDS_WITH_GIL: usize = 1 << 16;

/// The chunks' ids in each block table, which any number of selections can share.
#[pyclass(frozen, module = "kvsidecar._core")]
pub struct Tables(pub Arc<kvsidecar_client::Tables>);

/// A list of buffers, one for each chunk.
#[pyclass(frozen, sequence, module = "kvsidecar._core")]
pub struct Chunks {
    pub paged: Arc<Paged>,
    pub range: Range<usize>,
    /// It keeps the tensors alive.
    map: Py<PyAny>,
}

/// Some blocks of a paged KV cache, as one buffer.
#[pyclass(frozen, module = "kvsidecar")]
pub struct Blocks {
    pub paged: Arc<Paged>,
    pub chunk: usize,
    _map: Py<PyAny>,
}

#[pymethods]
impl Tables {
    /// Each table has the chunks' ids end to end. A negative id is passed over.
    #[new]
    fn new(py: Python<'_>, chunks: usize, tables: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let tables: Vec<_> =
            tables.iter().map(|ids| integers::read(ids, 0..ids.len()?)).collect::<PyResult<_>>()?;
        let is_long = tables.iter().map(Vec::len).sum::<usize>() > IDS_WITH_GIL;
        let check = || kvsidecar_client::Tables::new(chunks, tables);
        let checked = if is_long { py.detach(check) } else { check() };
        Ok(Self(Arc::new(checked.map_err(exception)?)))
    }
}

impl Chunks {
    pub fn new(paged: Result<Paged, BadTable>, map: &Bound<'_, PyAny>) -> PyResult<Self> {
        let paged = Arc::new(paged.map_err(exception)?);
        Ok(Self { range: 0..paged.chunks(), paged, map: map.clone().unbind() })
    }
}

#[pymethods]
impl Chunks {
    /// Those of each chunk.
    #[getter]
    fn chunk_bytes(&self) -> usize {
        self.paged.chunk_bytes()
    }

    fn __len__(&self) -> usize {
        self.range.len()
    }

    fn __getitem__<'py>(&self, place: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = place.py();
        let (paged, map) = (self.paged.clone(), self.map.clone_ref(py));
        let Ok(slice) = place.cast::<PySlice>() else {
            let chunk = self.range.clone().nth(place.extract()?);
            let chunk = chunk.ok_or_else(|| PyIndexError::new_err("no such chunk"))?;
            return Ok(Bound::new(py, Blocks { paged, chunk, _map: map })?.into_any());
        };
        let slice = slice.indices(self.range.len() as isize)?;
        if slice.step != 1 {
            return Err(PyValueError::new_err("a slice of chunks has no step"));
        }
        let start = self.range.start + slice.start as usize;
        Ok(Bound::new(py, Self { paged, range: start..start + slice.slicelength, map })?.into_any())
    }
}

#[pymethods]
impl Blocks {
    #[getter]
    fn nbytes(&self) -> usize {
        self.paged.chunk_bytes()
    }
}

fn exception(error: BadTable) -> PyErr {
    match error {
        BadTable::NoSuchBlock(..) => PyIndexError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}
