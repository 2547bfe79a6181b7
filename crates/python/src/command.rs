//! Commands, and their input and output.

use std::os::fd::{BorrowedFd, RawFd};

use parking_lot::Mutex;
use pyo3::prelude::*;
use sandbank_client::{Output, Stdin as ClientStdin};

use crate::call::Call;
use crate::convert::{Reply, Request, duration};
use crate::streams::{Input, Source};

/// Nothing, a descriptor, or content.
#[derive(FromPyObject)]
pub struct Stdin(Option<RawFd>, Option<Input>);

/// Output as Python gets it: which stream, its bytes, and how many bytes were dropped before.
type Piece = (&'static str, Vec<u8>, u64);

fn piece(output: Output) -> Option<Piece> {
    match output {
        Output::Stdout(data) => Some(("stdout", data, 0)),
        Output::Stderr(data) => Some(("stderr", data, 0)),
        Output::Dropped(count) => Some(("stdout", Vec::new(), count)),
        _ => None,
    }
}

/// Gives the command's id, whether it was tracked, and how it ended.
pub fn run(
    py: Python<'_>,
    sandbox: &sandbank_client::Sandbox,
    request: Request,
    stdin: &Stdin,
    on_output: &Py<PyAny>,
) -> PyResult<(String, bool, Reply)> {
    let call = Call::new();
    call.run(py, |control| {
        let mut source;
        let stdin = match stdin {
            Stdin(Some(descriptor @ 0..), _) => {
                // SAFETY: the number is not -1, and the package passes a duplicate of its own
                // that it closes only after this call.
                ClientStdin::Descriptor(unsafe { BorrowedFd::borrow_raw(*descriptor) })
            }
            Stdin(_, Some(Input::Bytes(bytes))) => ClientStdin::Bytes(bytes),
            Stdin(_, Some(Input::Pull(pull))) => {
                source = Source::new(&call, pull);
                ClientStdin::Reader(&mut source)
            }
            Stdin(_, None) => ClientStdin::None,
        };
        let (mut id, mut is_tracked) = (String::new(), false);
        let mut sink = |output| {
            if let Output::Started(info) = &output {
                id.clone_from(&info.id);
                is_tracked = info.tracking.is_some() || info.gap.is_some();
            }
            match piece(output) {
                Some(piece) => call.interpreter.enter(|py| on_output.call1(py, piece).map(drop)),
                None => Ok(()),
            }
        };
        let exit = Reply::of(sandbox.run(&request.parse()?, stdin, &mut sink, control))?;
        Ok((id, is_tracked, exit))
    })
}

#[pyclass(frozen)]
pub struct Command(pub sandbank_client::Command);

#[pymethods]
impl Command {
    fn info(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.info(control)))
    }

    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Reply> {
        let limit = duration(seconds)?;
        Call::new().run(py, |control| Reply::of(self.0.wait(limit, control)))
    }

    fn output(&self, py: Python<'_>, offset: u64) -> PyResult<OutputStream> {
        let stream = Call::new().run(py, |control| self.0.output(offset, control))?;
        Ok(OutputStream(Mutex::new(stream)))
    }

    fn send(&self, py: Python<'_>, data: &[u8]) -> PyResult<()> {
        let mut call = Call::new();
        // As with a pipe, the command may take its time before it reads.
        call.control.timeout = None;
        call.run(py, |control| self.0.send_stdin(data, control))
    }

    fn close_stdin(&self, py: Python<'_>) -> PyResult<()> {
        Call::new().run(py, |control| self.0.close_stdin(control))
    }

    fn resize(&self, py: Python<'_>, size: Request) -> PyResult<()> {
        Call::new().run(py, |control| self.0.resize(size.parse()?, control))
    }

    fn signal(&self, py: Python<'_>, signal: i32) -> PyResult<()> {
        Call::new().run(py, |control| self.0.signal(signal, control).map(drop))
    }

    fn kill(&self, py: Python<'_>) -> PyResult<()> {
        Call::new().run(py, |control| self.0.kill(control).map(drop))
    }
}

#[pyclass(frozen)]
pub struct OutputStream(Mutex<sandbank_client::OutputStream>);

#[pymethods]
impl OutputStream {
    fn next(&self, py: Python<'_>) -> PyResult<Option<Piece>> {
        Call::new().run(py, |control| {
            let mut stream = self.0.lock();
            while let Some(output) = stream.next_with(control)? {
                if let Some(piece) = piece(output) {
                    return Ok(Some(piece));
                }
            }
            Ok(None)
        })
    }
}
