//! Open files and watches.
//!
//! Each mutex is taken only without the interpreter's lock, because its holder may need that lock
//! to report progress or to look for signals.

use std::io::SeekFrom;
use std::thread;

use parking_lot::Mutex;
use pyo3::prelude::*;
use sandbank_api::{Error, Result};
use sandbank_client::{CancelToken, FileReader, FileWriter};

use crate::call::{Call, Pace};
use crate::convert::{Reply, duration};
use crate::streams::PIECE_BYTES;

fn open<T>(handle: Option<T>) -> Result<T> {
    handle.ok_or_else(|| Error::invalid("I/O operation on closed file"))
}

#[pyclass(frozen)]
pub struct Reader {
    reader: Mutex<Option<FileReader>>,
    #[pyo3(get)]
    version: String,
}

impl Reader {
    pub fn new(reader: FileReader) -> Self {
        Self { version: reader.version().to_owned(), reader: Mutex::new(Some(reader)) }
    }
}

#[pymethods]
impl Reader {
    fn read(&self, py: Python<'_>, size: usize, pace: Pace) -> PyResult<Vec<u8>> {
        Call::paced(Some(pace))?.run(py, |control| {
            let mut data = vec![0; size.min(PIECE_BYTES)];
            let count = open(self.reader.lock().as_mut())?.read_with(&mut data, control)?;
            data.truncate(count);
            Ok(data)
        })
    }

    fn seek(&self, py: Python<'_>, offset: i64, whence: i32) -> PyResult<u64> {
        Call::new().run(py, |_| {
            let target = match (whence, u64::try_from(offset)) {
                (0, Ok(offset)) => SeekFrom::Start(offset),
                (0, Err(_)) => return Err(Error::invalid("cannot seek to before the start")),
                (1, _) => SeekFrom::Current(offset),
                (2, _) => SeekFrom::End(offset),
                _ => return Err(Error::invalid("whence must be 0, 1 or 2")),
            };
            open(self.reader.lock().as_mut())?.seek_to(target)
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.reader.lock().take()));
    }
}

#[pyclass(frozen)]
pub struct Writer(Mutex<Option<FileWriter>>);

impl Writer {
    pub fn new(writer: FileWriter) -> Self {
        Self(Mutex::new(Some(writer)))
    }
}

#[pymethods]
impl Writer {
    fn write(&self, py: Python<'_>, data: &[u8], pace: Pace) -> PyResult<()> {
        let write = |control: &_| open(self.0.lock().as_mut())?.write_with(data, control);
        Call::paced(Some(pace))?.run(py, write)
    }

    fn flush(&self, py: Python<'_>, pace: Pace) -> PyResult<()> {
        let flush = |control: &_| open(self.0.lock().as_mut())?.flush_with(control);
        Call::paced(Some(pace))?.run(py, flush)
    }

    fn commit(&self, py: Python<'_>, pace: Pace) -> PyResult<Reply> {
        let commit = |control: &_| Reply::of(open(self.0.lock().take())?.commit(control));
        Call::paced(Some(pace))?.run(py, commit)
    }

    /// Cannot fail: an upload that the server is not told about expires, uncommitted.
    fn abort(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take().map(FileWriter::abort)));
    }
}

impl Drop for Writer {
    /// The garbage collector may run on an event loop's thread, so the request goes on another.
    fn drop(&mut self) {
        if let Some(writer) = self.0.get_mut().take() {
            drop(thread::Builder::new().spawn(|| drop(writer)));
        }
    }
}

#[pyclass(frozen)]
pub struct Watch {
    watch: Mutex<Option<sandbank_client::Watch>>,
    closer: CancelToken,
    /// Where the watch stood when it was armed.
    #[pyo3(get)]
    first_cursor: String,
}

impl Watch {
    pub fn new(watch: sandbank_client::Watch) -> Self {
        let (closer, first_cursor) = (watch.closer(), watch.cursor().to_owned());
        Self { watch: Mutex::new(Some(watch)), closer, first_cursor }
    }
}

#[pymethods]
impl Watch {
    fn next(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Reply> {
        let limit = duration(seconds)?;
        Call::new().run(py, |control| {
            let mut watch = self.watch.lock();
            Reply::of(watch.as_mut().map_or(Ok(None), |watch| watch.next_with(limit, control)))
        })
    }

    fn close(&self, py: Python<'_>) {
        self.closer.cancel();
        py.detach(|| drop(self.watch.lock().take()));
    }
}
