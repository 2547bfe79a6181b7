//! Python's streams as `Read` and `Write`.

use std::io::{self, Read, Write};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::call::{Call, Interpreter};

/// The most that is copied in one turn with the interpreter's lock.
pub const PIECE_BYTES: usize = 1 << 20;

/// Reads from `pull(size) -> bytes`, which may give more than `size`, and gives none at the end.
pub struct Source<'a> {
    interpreter: &'a Interpreter,
    pull: &'a Py<PyAny>,
    piece: Option<PyBackedBytes>,
    taken: usize,
}

impl<'a> Source<'a> {
    pub fn new(call: &'a Call, pull: &'a Py<PyAny>) -> Self {
        Self { interpreter: &call.interpreter, pull, piece: None, taken: 0 }
    }

    fn rest(&self) -> &[u8] {
        self.piece.as_ref().map_or(&[], |piece| &piece[self.taken..])
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest().is_empty() && !buffer.is_empty() {
            self.interpreter.enter(|py| {
                self.piece = Some(self.pull.bind(py).call1((buffer.len(),))?.extract()?);
                self.taken = 0;
                Ok(())
            })?;
        }
        let count = self.rest().read(buffer)?;
        self.taken += count;
        Ok(count)
    }
}

/// Writes to `push(bytes)`, which takes all that it is given.
pub struct Sink<'a> {
    pub interpreter: &'a Interpreter,
    pub push: &'a Py<PyAny>,
}

impl Write for Sink<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.interpreter.enter(|py| self.push.call1(py, (data,)).map(drop))?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gathers one `bytes` of any size. A large one grows in a `BytesIO`, which hands its buffer over
/// at the end, so the content is never in memory twice.
pub struct Gather<'a> {
    interpreter: &'a Interpreter,
    small: Vec<u8>,
    large: Option<Py<PyAny>>,
}

impl<'a> Gather<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self { interpreter: &call.interpreter, small: Vec::new(), large: None }
    }

    pub fn finish(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.large {
            Some(large) => large.call_method0(py, "getvalue"),
            None => Ok(PyBytes::new(py, &self.small).into_any().unbind()),
        }
    }
}

impl Write for Gather<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.large.is_none() && self.small.len() + data.len() <= PIECE_BYTES {
            return self.small.write(data);
        }
        let piece = &data[..data.len().min(PIECE_BYTES)];
        self.interpreter.enter(|py| {
            let large = match &self.large {
                Some(large) => large,
                None => {
                    let large = py.import("io")?.call_method0("BytesIO")?;
                    large.call_method1("write", (&self.small[..],))?;
                    self.large.insert(large.unbind())
                }
            };
            large.call_method1(py, "write", (piece,)).map(drop)
        })?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Content that Python sends: all at once, or through a function for a [`Source`].
#[derive(FromPyObject)]
pub enum Input {
    Bytes(PyBackedBytes),
    Pull(Py<PyAny>),
}
