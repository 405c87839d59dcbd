//! Turns what a caller passes as a buffer into addresses, and keeps its owners alive meanwhile.
#![allow(unsafe_code)]

use kvsidecar_client::{Batch, Buffer, Direction, Event, Piece};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyMemoryView, PyTuple, PyType};

use crate::chunks::{Blocks, Chunks};

const MAX_NESTING: usize = 8;
/// Bounds the memory that describing a badly strided array can take.
const MAX_PIECES: usize = 1 << 24;

/// The objects that a batch points into. They must outlive its transfer.
#[derive(Default)]
pub struct Owners {
    exports: Vec<PyUntypedBuffer>,
    objects: Vec<Py<PyAny>>,
    /// The type of the last export's owner.
    exporter: Option<Py<PyType>>,
    pieces: usize,
}

/// Without `after`, the batch comes after the work that is now on each of its devices' current stream.
pub fn borrow(
    buffers: &Bound<'_, PyAny>,
    count: usize,
    direction: Direction,
    after: Option<&Bound<'_, PyAny>>,
) -> PyResult<(Batch, Owners)> {
    let py = buffers.py();
    let mut owners = Owners::default();
    let mut batch = Batch { buffers: owners.add_all(buffers, direction)?, after: Vec::new() };
    if batch.buffers.len() != count {
        let given = batch.buffers.len();
        return Err(PyValueError::new_err(format!("there are {given} buffers for {count} chunks")));
    }
    if let Some(index) = batch.buffers.iter().position(|buffer| buffer.length() == 0) {
        return Err(PyValueError::new_err(format!("buffer {index} is empty")));
    }
    if let Some(event) = after {
        batch.after.push(owners.add_event(event)?);
    } else {
        for device in batch.devices() {
            let stream = py.import("torch")?.getattr("cuda")?.call_method1("current_stream", (device,))?;
            batch.after.push(owners.add_event(&stream.call_method0("record_event")?)?);
        }
    }
    Ok((batch, owners))
}

impl Owners {
    fn add_all(&mut self, buffers: &Bound<'_, PyAny>, direction: Direction) -> PyResult<Vec<Buffer>> {
        let Ok(chunks) = buffers.cast::<Chunks>() else {
            let add = |object: &Bound<'_, PyAny>| {
                let mut buffer = Buffer::default();
                self.add(&mut buffer, object, direction, 0).map(|()| buffer)
            };
            return crate::items("buffers", buffers)?.iter().map(add).collect();
        };
        self.objects.push(buffers.clone().unbind());
        let Chunks { paged, range, .. } = chunks.get();
        let of_chunk = |chunk| {
            let mut buffer = Buffer::default();
            // SAFETY: the object keeps its tensors alive, and is kept here.
            unsafe { buffer.push_paged(paged.clone(), chunk) };
            buffer
        };
        Ok(range.clone().map(of_chunk).collect())
    }

    fn add(
        &mut self,
        buffer: &mut Buffer,
        object: &Bound<'_, PyAny>,
        direction: Direction,
        depth: usize,
    ) -> PyResult<()> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            if depth == MAX_NESTING {
                return Err(PyValueError::new_err(format!(
                    "buffers are nested more than {MAX_NESTING} deep"
                )));
            }
            return object.try_iter()?.try_for_each(|item| self.add(buffer, &item?, direction, depth + 1));
        }
        if let Ok(blocks) = object.cast::<Blocks>() {
            // SAFETY: the object keeps its tensors alive, and is kept here.
            unsafe { buffer.push_paged(blocks.get().paged.clone(), blocks.get().chunk) };
            self.objects.push(object.clone().unbind());
            return Ok(());
        }
        // Asking for an attribute that is not there is slow, and the buffers of a call are mostly of one type.
        let kind = object.get_type();
        if !self.exporter.as_ref().is_some_and(|known| known.is(&kind)) && object.hasattr("data_ptr")? {
            return self.add_tensor(buffer, object, direction);
        }
        // Some exporters, such as ctypes, leave out the strides that a memoryview then supplies.
        let export = PyUntypedBuffer::get(object)
            .or_else(|_| PyUntypedBuffer::get(PyMemoryView::from(object)?.as_any()))?;
        if export.readonly() && direction == Direction::FromPool {
            return Err(PyTypeError::new_err(format!(
                "cannot fill a read-only {}",
                object.get_type().name()?
            )));
        }
        if export.suboffsets().is_some() || export.format().to_bytes() == b"O" {
            return Err(PyTypeError::new_err("a buffer must hold data, not pointers"));
        }
        let item = Piece { address: export.buf_ptr() as usize, length: export.item_size(), device: None };
        self.add_array(buffer, item, export.shape(), export.strides(), direction)?;
        self.exports.push(export);
        self.exporter = Some(kind.unbind());
        Ok(())
    }

    fn add_tensor(
        &mut self,
        buffer: &mut Buffer,
        tensor: &Bound<'_, PyAny>,
        direction: Direction,
    ) -> PyResult<()> {
        let device = device_of(tensor)?;
        let length: usize = tensor.call_method0("element_size")?.extract()?;
        let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
        let strides: Vec<isize> = tensor.call_method0("stride")?.extract()?;
        let strides: Vec<isize> = strides.iter().map(|stride| stride * length as isize).collect();
        let address = tensor.call_method0("data_ptr")?.extract()?;
        self.objects.push(tensor.clone().unbind());
        self.add_array(buffer, Piece { address, length, device }, &shape, &strides, direction)
    }

    /// Adds the elements in their logical order, in pieces as long as the strides allow.
    fn add_array(
        &mut self,
        buffer: &mut Buffer,
        mut piece: Piece,
        shape: &[usize],
        strides: &[isize],
        direction: Direction,
    ) -> PyResult<()> {
        if shape.contains(&0) {
            return Ok(());
        }
        let mut axes: Vec<_> =
            shape.iter().copied().zip(strides.iter().copied()).filter(|&(size, _)| size > 1).collect();
        while let Some((size, _)) = axes.pop_if(|&mut (_, stride)| stride == piece.length as isize) {
            piece.length *= size;
        }
        if direction == Direction::FromPool && axes.iter().any(|&(_, stride)| stride == 0) {
            return Err(PyValueError::new_err("cannot fill an array whose elements share memory"));
        }
        self.pieces = axes
            .iter()
            .fold(1usize, |count, &(size, _)| count.saturating_mul(size))
            .saturating_add(self.pieces);
        if self.pieces > MAX_PIECES {
            return Err(PyValueError::new_err(format!(
                "the buffers are in over {MAX_PIECES} pieces: make them contiguous"
            )));
        }
        push_each(buffer, piece, &axes);
        Ok(())
    }

    fn add_event(&mut self, event: &Bound<'_, PyAny>) -> PyResult<Event> {
        let Some(handle) = event.getattr_opt("cuda_event")? else {
            let kind = event.get_type().name()?;
            return Err(PyTypeError::new_err(format!("after must be a torch.cuda.Event, not {kind}")));
        };
        let handle: usize = handle.extract()?;
        if handle == 0 {
            return Err(PyValueError::new_err("after is an event that has not been recorded"));
        }
        let device = event.getattr("device")?.getattr("index")?.extract()?;
        self.objects.push(event.clone().unbind());
        // SAFETY: torch uses the primary context, and its event is kept here.
        Ok(unsafe { Event::new(device, handle) })
    }
}

fn push_each(buffer: &mut Buffer, piece: Piece, axes: &[(usize, isize)]) {
    let Some((&(size, stride), inner)) = axes.split_first() else {
        // SAFETY: the piece's owner is kept in an `Owners`, and one that is read-only is never filled.
        return unsafe { buffer.push(piece) };
    };
    for index in 0..size as isize {
        push_each(
            buffer,
            Piece { address: piece.address.wrapping_add_signed(index * stride), ..piece },
            inner,
        );
    }
}

/// It refuses what the client cannot copy, by name.
pub fn device_of(tensor: &Bound<'_, PyAny>) -> PyResult<Option<u16>> {
    let device = tensor.getattr("device")?;
    let refusal =
        |name| PyTypeError::new_err(format!("a tensor must be on the CPU or a CUDA device, not on {name}"));
    match device.getattr("type")?.extract::<String>()?.as_str() {
        "cpu" => Ok(None),
        // A build of torch for ROCm calls its devices "cuda" too.
        "cuda" if !tensor.py().import("torch")?.getattr("version")?.getattr("hip")?.is_none() => {
            Err(refusal("a ROCm device, which kvsidecar does not support".to_owned()))
        }
        "cuda" => Ok(Some(device.getattr("index")?.extract()?)),
        other => Err(refusal(format!("{other:?}"))),
    }
}
