//! Points another writer's chunks at an engine's paged tensors.

use std::sync::Arc;

use kvsidecar_client::{Axis, Field, Pattern};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::buffers::device_of;

/// A tensor of blocks, tokens, heads and values; the bytes of it that may be filled, from the first head that is; its
/// table of slots; where the chunk has that head; and the fields of each `Axis`. The engines' layer works these out.
type Description<'py> = (Bound<'py, PyAny>, (usize, usize), usize, usize, Vec<(usize, usize, usize, usize)>);

#[pyclass(frozen, module = "kvsidecar._core")]
pub struct FieldMap {
    fields: Arc<[Field]>,
    chunk_bytes: usize,
    _tensors: Vec<Py<PyAny>>,
}

/// Where one chunk's fields go, as a buffer that can only be filled.
#[pyclass(frozen, module = "kvsidecar._core")]
pub struct Strided {
    pub strided: Arc<kvsidecar_client::Strided>,
    _map: Py<FieldMap>,
}

#[pymethods]
impl FieldMap {
    #[new]
    fn new(descriptions: Vec<Description<'_>>, chunk_bytes: usize) -> PyResult<Self> {
        let fields = descriptions.iter().map(field).collect::<PyResult<_>>()?;
        let tensors = descriptions.into_iter().map(|(tensor, ..)| tensor.unbind()).collect();
        Ok(Self { fields, chunk_bytes, _tensors: tensors })
    }

    /// The fields `start..stop`, with the slot of each run of tokens in each table.
    fn select(this: &Bound<'_, Self>, tables: Vec<Vec<i64>>, start: usize, stop: usize) -> PyResult<Strided> {
        let map = this.get();
        if map.fields.get(start..stop).is_none() {
            return Err(PyIndexError::new_err("no such field"));
        }
        let strided =
            kvsidecar_client::Strided::new(map.fields.clone(), start..stop, tables, map.chunk_bytes);
        let strided = strided.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Strided { strided: Arc::new(strided), _map: this.clone().unbind() })
    }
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
