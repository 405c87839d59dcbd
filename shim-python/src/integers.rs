//! Reads a prompt's tokens or block ids, of which there can be too many to keep the GIL for.
#![allow(unsafe_code)]

use std::ops::Range;
use std::time::{Duration, Instant};

use pyo3::buffer::{Element, PyBuffer};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice};

/// So many Python objects take a fraction of `LONGEST_HOLD`.
const AT_ONCE: usize = 1 << 13;
/// Other threads get a turn only after this, since it can take far longer to get the GIL back.
const LONGEST_HOLD: Duration = Duration::from_micros(500);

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
    let mut items = Vec::with_capacity(range.len());
    let mut held_since = Instant::now();
    for start in range.clone().step_by(AT_ONCE) {
        if held_since.elapsed() > LONGEST_HOLD {
            sequence.py().detach(std::thread::yield_now);
            held_since = Instant::now();
        }
        let piece = start..range.end.min(start + AT_ONCE);
        let is_array = !sequence.is_instance_of::<PyList>()
            && (copy_array::<i32, T>(sequence, &piece, &mut convert, &mut items)
                || copy_array::<i64, T>(sequence, &piece, &mut convert, &mut items));
        if !is_array {
            let slice = PySlice::new(sequence.py(), piece.start as isize, piece.end as isize, 1);
            for item in sequence.get_item(slice)?.try_iter()? {
                items.push(convert(item?.extract()?));
            }
        }
    }
    Ok(items)
}

/// Returns whether it is an array of such items. It is exported only meanwhile, so that its owner can append.
fn copy_array<Item: Element + Into<i64>, T>(
    array: &Bound<'_, PyAny>,
    range: &Range<usize>,
    mut convert: impl FnMut(i64) -> T,
    items: &mut Vec<T>,
) -> bool {
    let Some(buffer) = PyBuffer::<Item>::get(array).ok().filter(|it| it.dimensions() == 1) else {
        return false;
    };
    let Some(all) = buffer.as_slice_ptr().filter(|all| range.end <= all.len()) else { return false };
    // SAFETY: the range is within the buffer, which is exported for as long as this reads it.
    items.extend(range.clone().map(|at| convert(unsafe { all.cast::<Item>().add(at).read() }.into())));
    true
}
