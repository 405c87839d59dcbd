//! Picks blocks out of an engine's paged tensors without making a Python object for each.

use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use super::buffers::device_of;
use crate::copy::{Buffer, Piece, SKIPPED};

/// A tensor, its block table, its number of blocks, their stride, where each contiguous piece of block 0
/// starts, and the length of a piece. `kvsidecar.layout` works these out.
type Description<'py> = (Bound<'py, PyAny>, usize, usize, usize, Vec<usize>, usize);

struct Paged {
    _tensor: Py<PyAny>,
    table: usize,
    blocks: usize,
    block_stride: usize,
    pieces: Vec<Piece>,
}

#[pyclass(frozen, module = "kvsidecar._core")]
pub struct BlockMap(Vec<Paged>);

/// Some blocks of a paged KV cache, as one buffer.
#[pyclass(frozen, module = "kvsidecar")]
pub struct Blocks {
    pub buffer: Buffer,
    _map: Py<BlockMap>,
}

#[pymethods]
impl BlockMap {
    #[new]
    fn new(tensors: Vec<Description<'_>>) -> PyResult<Self> {
        let paged = |(tensor, table, blocks, block_stride, offsets, piece_bytes): Description<'_>| {
            let (base, device) = (tensor.call_method0("data_ptr")?.extract::<usize>()?, device_of(&tensor)?);
            let pieces =
                offsets.iter().map(|offset| Piece { address: base + offset, length: piece_bytes, device });
            Ok(Paged { pieces: pieces.collect(), _tensor: tensor.unbind(), table, blocks, block_stride })
        };
        tensors.into_iter().map(paged).collect::<PyResult<_>>().map(Self)
    }

    /// The listed blocks of tensors `start..stop`, tensor by tensor. A negative id is skipped over.
    fn select(this: &Bound<'_, Self>, tables: Vec<Vec<i64>>, start: usize, stop: usize) -> PyResult<Blocks> {
        let mut buffer = Buffer::default();
        for paged in this.get().0.get(start..stop).ok_or_else(|| PyIndexError::new_err("no such layer"))? {
            let ids = tables.get(paged.table);
            let ids =
                ids.ok_or_else(|| PyValueError::new_err(format!("block table {} is missing", paged.table)))?;
            if let Some(id) = ids.iter().find(|&&id| id >= paged.blocks as i64) {
                return Err(PyIndexError::new_err(format!("block {id} is not one of {}", paged.blocks)));
            }
            for &piece in &paged.pieces {
                for &id in ids {
                    let address =
                        usize::try_from(id).map_or(SKIPPED, |id| piece.address + id * paged.block_stride);
                    buffer.push(Piece { address, ..piece });
                }
            }
        }
        Ok(Blocks { buffer, _map: this.clone().unbind() })
    }
}

#[pymethods]
impl Blocks {
    #[getter]
    fn nbytes(&self) -> u64 {
        self.buffer.length
    }
}
