//! Picks blocks out of an engine's paged tensors without making a Python object for each.

use std::sync::Arc;

use kvsidecar_client::{BadTable, Piece, Plane};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::buffers::device_of;

/// A tensor, its block table, its number of blocks, their stride, where each contiguous piece of block 0
/// starts, and the length of a piece. `kvsidecar.layout` works these out.
type Description<'py> = (Bound<'py, PyAny>, usize, usize, usize, Vec<usize>, usize);

#[pyclass(frozen, module = "kvsidecar._core")]
pub struct BlockMap {
    planes: Arc<[Plane]>,
    /// Where each tensor's planes start, and where the last one's end.
    bounds: Vec<usize>,
    _tensors: Vec<Py<PyAny>>,
}

/// Some blocks of a paged KV cache, as one buffer.
#[pyclass(frozen, module = "kvsidecar")]
pub struct Blocks {
    pub blocks: Arc<kvsidecar_client::Blocks>,
    _map: Py<BlockMap>,
}

#[pymethods]
impl BlockMap {
    #[new]
    fn new(descriptions: Vec<Description<'_>>) -> PyResult<Self> {
        let mut planes = Vec::new();
        let mut bounds = vec![0];
        let mut tensors = Vec::new();
        for (tensor, table, blocks, stride, offsets, length) in descriptions {
            let base: usize = tensor.call_method0("data_ptr")?.extract()?;
            let device = device_of(&tensor)?;
            for offset in offsets {
                planes.push(Plane {
                    first: Piece { address: base + offset, length, device },
                    stride,
                    blocks,
                    table,
                });
            }
            bounds.push(planes.len());
            tensors.push(tensor.unbind());
        }
        Ok(Self { planes: planes.into(), bounds, _tensors: tensors })
    }

    /// The listed blocks of tensors `start..stop`, tensor by tensor. A negative id is skipped over.
    fn select(this: &Bound<'_, Self>, tables: Vec<Vec<i64>>, start: usize, stop: usize) -> PyResult<Blocks> {
        let map = this.get();
        let Some(bounds @ [first, ..]) = map.bounds.get(start..=stop) else {
            return Err(PyIndexError::new_err("no such layer"));
        };
        let selected = *first..bounds[bounds.len() - 1];
        match kvsidecar_client::Blocks::new(map.planes.clone(), selected, tables) {
            Ok(blocks) => Ok(Blocks { blocks: Arc::new(blocks), _map: this.clone().unbind() }),
            Err(error @ BadTable::NoSuchBlock(..)) => Err(PyIndexError::new_err(error.to_string())),
            Err(error) => Err(PyValueError::new_err(error.to_string())),
        }
    }
}

#[pymethods]
impl Blocks {
    #[getter]
    fn nbytes(&self) -> u64 {
        self.blocks.length()
    }
}
