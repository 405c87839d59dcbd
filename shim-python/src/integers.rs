//! Reads a prompt's tokens or block ids, of which there can be too many to keep the GIL for.
#![allow(unsafe_code)]

use std::ops::Range;

use pyo3::buffer::{Element, PyBuffer};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice};

/// So many Python objects take under a millisecond.
const AT_ONCE: usize = 1 << 15;

/// Some items of an array, or of anything else that can be sliced.
pub fn read(sequence: &Bound<'_, PyAny>, range: Range<usize>) -> PyResult<Vec<i64>> {
    read_as(sequence, range, |item| item)
}

/// The same, with each item converted.
pub fn read_as<T>(
    sequence: &Bound<'_, PyAny>,
    range: Range<usize>,
    mut convert: impl FnMut(i64) -> T,
) -> PyResult<Vec<T>> {
    let length = sequence.len()?;
    if range.start > range.end || range.end > length {
        return Err(PyIndexError::new_err(format!("the items {range:?} are not among {length}")));
    }
    if !sequence.is_instance_of::<PyList>()
        && let Some(items) = of_array::<i32, T>(sequence, &range, &mut convert)
            .or_else(|| of_array::<i64, T>(sequence, &range, &mut convert))
    {
        return Ok(items);
    }
    let py = sequence.py();
    let mut items = Vec::with_capacity(range.len());
    for start in range.clone().step_by(AT_ONCE) {
        if start > range.start {
            py.detach(std::thread::yield_now);
        }
        let slice = PySlice::new(py, start as isize, range.end.min(start + AT_ONCE) as isize, 1);
        for item in sequence.get_item(slice)?.try_iter()? {
            items.push(convert(item?.extract()?));
        }
    }
    Ok(items)
}

fn of_array<Item: Element + Into<i64>, T>(
    array: &Bound<'_, PyAny>,
    range: &Range<usize>,
    mut convert: impl FnMut(i64) -> T,
) -> Option<Vec<T>> {
    let buffer = PyBuffer::<Item>::get(array).ok().filter(|buffer| buffer.dimensions() == 1)?;
    let items = buffer.as_slice_ptr().filter(|items| range.end <= items.len())?.cast::<Item>();
    // SAFETY: the range is within the buffer, which is exported for as long as this reads it.
    Some(range.clone().map(|at| convert(unsafe { items.add(at).read() }.into())).collect())
}
