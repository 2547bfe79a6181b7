//! One blocking call into the client: how it is stopped, and what it then raises.
//!
//! A Python exception (from a signal handler, a callback or a stream) stops the call. It is kept
//! until the client has waited for the server, and is then raised as itself.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use sandbank_api::{Error, Result};
use sandbank_client::{CancelToken, Control};

use crate::convert::{duration, exception};

thread_local! {
    static TOKEN: RefCell<Option<CancelToken>> = const { RefCell::new(None) };
}

/// Cancels, from any thread, the calls that are made inside its `run`.
#[pyclass(frozen)]
pub struct Token(CancelToken);

#[pymethods]
impl Token {
    #[new]
    fn new() -> Self {
        Self(CancelToken::new())
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn run<'py>(&self, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let outer = TOKEN.replace(Some(self.0.clone()));
        let result = work.call0();
        TOKEN.set(outer);
        result
    }
}

/// A transfer's `timeout`, `chunk_size` and `progress`.
pub type Pace = (Option<f64>, Option<usize>, Option<Py<PyAny>>);

/// Lets the client run Python code, and keeps the first exception that it raises.
#[derive(Clone, Default)]
pub struct Interpreter(Arc<Mutex<Option<PyErr>>>);

impl Interpreter {
    pub fn enter<T>(&self, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
        if self.has_raised() {
            return Err(Error::cancelled());
        }
        Python::try_attach(work).ok_or_else(Error::cancelled)?.map_err(|raised| {
            self.0.lock().get_or_insert(raised);
            Error::cancelled()
        })
    }

    pub fn has_raised(&self) -> bool {
        self.0.lock().is_some()
    }
}

pub struct Call {
    pub control: Control,
    pub interpreter: Interpreter,
}

impl Call {
    pub fn new() -> Self {
        let interpreter = Interpreter::default();
        let mut control = Control::default();
        control.cancel = TOKEN.with_borrow(Clone::clone);
        // Tokens belong to worker threads, where Python runs no signal handler.
        if control.cancel.is_none() {
            let interpreter = interpreter.clone();
            control.interrupt = Some(Arc::new(move || interpreter.enter(|py| py.check_signals())));
        }
        Self { control, interpreter }
    }

    pub fn paced(pace: Option<Pace>) -> PyResult<Self> {
        let mut call = Self::new();
        let Some((timeout, chunk_size, progress)) = pace else { return Ok(call) };
        call.control.timeout = duration(timeout)?;
        if call.control.timeout == Some(Duration::ZERO) {
            return Err(exception(Error::invalid("timeout must be above 0; None waits forever")));
        }
        call.control.chunk_size = chunk_size;
        if let Some(progress) = progress {
            let interpreter = call.interpreter.clone();
            call.control.progress = Some(Arc::new(move |done, total| {
                interpreter.enter(|py| progress.call1(py, (done, total)).map(drop))
            }));
        }
        Ok(call)
    }

    /// Does `work` without the interpreter's lock.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Control) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.run_or_undo(py, work, drop)
    }

    /// Like [`Self::run`]. If `work` succeeds although an exception is due, nobody will receive
    /// what it made, so that goes to `undo`.
    pub fn run_or_undo<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Control) -> Result<T> + Send,
        undo: impl FnOnce(T) + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| work(&self.control));
        let raised = self.interpreter.0.lock().take();
        match raised.map_or_else(|| py.check_signals(), Err) {
            Ok(()) => outcome.map_err(exception),
            Err(raised) => {
                if let Ok(made) = outcome {
                    py.detach(|| undo(made));
                }
                Err(raised)
            }
        }
    }
}
