//! Picks blocks out of an engine's paged tensors without making a Python object for each.

use std::sync::Arc;

use kvsidecar_client::{Paged, Piece, Plane};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::buffers::device_of;
use crate::chunks::{Chunks, Tables};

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

    /// The listed blocks of tensors `start..stop`, tensor by tensor.
    fn select(this: &Bound<'_, Self>, tables: &Tables, start: usize, stop: usize) -> PyResult<Chunks> {
        let map = this.get();
        let Some(bounds @ [first, ..]) = map.bounds.get(start..=stop) else {
            return Err(PyIndexError::new_err("no such layer"));
        };
        let selected = *first..bounds[bounds.len() - 1];
        Chunks::new(Paged::of_planes(map.planes.clone(), selected, tables.0.clone()), this.as_any())
    }
}
