//! Turns what a caller passes as a buffer into addresses, and keeps its owners alive meanwhile.

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyMemoryView, PyTuple, PyType};

use super::blocks::Blocks;
use crate::copy::{Batch, Buffer, Direction, Piece, SKIPPED};

const MAX_NESTING: usize = 8;
/// Bounds the memory that describing a badly strided array can take.
const MAX_PIECES: usize = 1 << 24;

#[derive(Default)]
pub struct Borrowed {
    pub batch: Batch,
    exports: Vec<PyUntypedBuffer>,
    /// The type of the last export's owner.
    exporter: Option<Py<PyType>>,
    owners: Vec<Py<PyAny>>,
    pieces: usize,
}

impl Borrowed {
    pub fn new(buffers: &Bound<'_, PyAny>, count: usize, direction: Direction) -> PyResult<Self> {
        let buffers = super::items("buffers", buffers)?;
        if buffers.len() != count {
            return Err(PyValueError::new_err(format!(
                "there are {} buffers for {count} chunks",
                buffers.len()
            )));
        }
        let mut borrowed = Self::default();
        for (index, object) in buffers.iter().enumerate() {
            let mut buffer = Buffer::default();
            borrowed.add(&mut buffer, object, direction, 0)?;
            if buffer.length == 0 {
                return Err(PyValueError::new_err(format!("buffer {index} is empty")));
            }
            if direction == Direction::ToPool && buffer.pieces.iter().any(|piece| piece.address == SKIPPED) {
                return Err(PyValueError::new_err(format!(
                    "buffer {index} skips a block, so it cannot be stored"
                )));
            }
            borrowed.batch.buffers.push(buffer);
        }
        Ok(borrowed)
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
            for &piece in &blocks.get().buffer.pieces {
                self.note_device(object.py(), piece.device)?;
                buffer.push(piece);
            }
            self.owners.push(object.clone().unbind());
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
        let py = tensor.py();
        let device = device_of(tensor)?;
        let length: usize = tensor.call_method0("element_size")?.extract()?;
        let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
        let strides: Vec<isize> = tensor.call_method0("stride")?.extract()?;
        let strides: Vec<isize> = strides.iter().map(|stride| stride * length as isize).collect();
        let address = tensor.call_method0("data_ptr")?.extract()?;
        self.note_device(py, device)?;
        self.owners.push(tensor.clone().unbind());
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

    fn note_device(&mut self, py: Python<'_>, device: Option<u16>) -> PyResult<()> {
        if let Some(device) =
            device.filter(|&device| self.batch.streams.iter().all(|&(known, _)| known != device))
        {
            let stream = py.import("torch")?.getattr("cuda")?.call_method1("current_stream", (device,))?;
            self.batch.streams.push((device, stream.getattr("cuda_stream")?.extract()?));
        }
        Ok(())
    }
}

fn push_each(buffer: &mut Buffer, piece: Piece, axes: &[(usize, isize)]) {
    let Some((&(size, stride), inner)) = axes.split_first() else { return buffer.push(piece) };
    for index in 0..size as isize {
        push_each(
            buffer,
            Piece { address: piece.address.wrapping_add_signed(index * stride), ..piece },
            inner,
        );
    }
}

pub fn device_of(tensor: &Bound<'_, PyAny>) -> PyResult<Option<u16>> {
    let device = tensor.getattr("device")?;
    match device.getattr("type")?.extract::<String>()?.as_str() {
        "cpu" => Ok(None),
        "cuda" => Ok(Some(device.getattr("index")?.extract()?)),
        other => Err(PyTypeError::new_err(format!(
            "a tensor must be on the CPU or a CUDA device, not on {other:?}"
        ))),
    }
}
