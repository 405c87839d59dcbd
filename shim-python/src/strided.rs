//! Points another writer's chunks at an engine's paged tensors.

use std::sync::Arc;

use kvsidecar_client::{Axis, Field, Paged, Pattern};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::buffers::device_of;
use crate::chunks::{Chunks, Tables};
use crate::integers;

/// A tensor of blocks, tokens, heads and values; the bytes of it that may be filled, from the first head that is; its
/// table of slots; where the chunk has that head; and the fields of each `Axis`. The engines' layer works these out.
type Description<'py> = (Bound<'py, PyAny>, (usize, usize), usize, usize, Vec<(usize, usize, usize, usize)>);

#[pyclass(frozen, module = "kvsidecar._core")]
pub struct FieldMap {
    fields: Arc<[Field]>,
    chunk_bytes: usize,
    _tensors: Vec<Py<PyAny>>,
}

#[pymethods]
impl FieldMap {
    #[new]
    fn new(descriptions: Vec<Description<'_>>, chunk_bytes: usize) -> PyResult<Self> {
        let fields = descriptions.iter().map(field).collect::<PyResult<_>>()?;
        let tensors = descriptions.into_iter().map(|(tensor, ..)| tensor.unbind()).collect();
        Ok(Self { fields, chunk_bytes, _tensors: tensors })
    }

    /// The fields `start..stop`, with the slot of each run of tokens in each table. They can only be filled.
    fn select(this: &Bound<'_, Self>, tables: &Tables, start: usize, stop: usize) -> PyResult<Chunks> {
        let map = this.get();
        if map.fields.get(start..stop).is_none() {
            return Err(PyIndexError::new_err("no such field"));
        }
        Chunks::new(
            Paged::of_fields(map.fields.clone(), start..stop, tables.0.clone(), map.chunk_bytes),
            this.as_any(),
        )
    }
}

/// The slot of every `step`th of `length` tokens from each start, or -1. `ids` are the blocks from the token `first` on.
#[pyfunction]
pub fn slots(
    first: i64,
    block_tokens: i64,
    ids: Bound<'_, PyAny>,
    starts: Vec<i64>,
    length: i64,
    step: usize,
) -> PyResult<Vec<i64>> {
    if block_tokens < 1 || step == 0 {
        return Err(PyValueError::new_err("a block and a step have at least one token"));
    }
    let ids = integers::read(&ids, 0..ids.len()?)?;
    let slot = |token: i64| {
        let place = usize::try_from(token - first).ok()?;
        let id = ids.get(place / block_tokens as usize).filter(|&&id| id >= 0)?;
        Some(id * block_tokens + place as i64 % block_tokens)
    };
    let tokens = starts.into_iter().flat_map(|start| (start..start + length).step_by(step));
    Ok(tokens.map(|token| slot(token).unwrap_or(-1)).collect())
}

fn field((tensor, (start, end), table, offset, axes): &Description<'_>) -> PyResult<Field> {
    let item: usize = tensor.call_method0("element_size")?.extract()?;
    let shape: [usize; 4] = tensor.getattr("shape")?.extract()?;
    let strides = tensor.call_method0("stride")?.extract::<[usize; 4]>()?.map(|stride| stride * item);
    let axes = axes.iter().map(|&(size, pool, caller, slots)| Axis { size, pool, caller, slots }).collect();
    let pattern = Pattern::new(axes, item, shape[1], strides[0], strides[1]).filter(|_| !shape.contains(&0));
    Ok(Field {
        pattern: pattern.ok_or_else(|| PyValueError::new_err("a field's values overlap in its chunk"))?,
        offset: *offset,
        address: tensor.call_method0("data_ptr")?.extract::<usize>()? + start,
        room: end.saturating_sub(*start),
        device: device_of(tensor)?,
        table: *table,
    })
}
