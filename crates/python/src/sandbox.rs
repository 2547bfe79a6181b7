//! A sandbox, and the calls on it.

use std::fs::File;
use std::mem;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;

use pyo3::prelude::*;
use sandbank_api::{BatchFile, Error, Result, WriteBatch};
use sandbank_client::{Control, UploadOptions};
use sandbank_manifest::MountFields;

use crate::call::{Call, Pace};
use crate::client::Client;
use crate::command::{self, Command};
use crate::convert::{Reply, Request, duration, exception};
use crate::files::{CopyRequest, Files};
use crate::handles::{Reader, Watch, Writer};
use crate::streams::{Input, Sink, Source};

/// Filled a file at a time, so that a large batch never holds the interpreter's lock for long.
#[pyclass]
#[derive(Default)]
pub struct Batch(WriteBatch);

#[pymethods]
impl Batch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add(&mut self, request: Request, data: &[u8]) -> PyResult<()> {
        let write = request.parse().map_err(exception)?;
        self.0.files.push(BatchFile { write, data: data.to_vec() });
        Ok(())
    }
}

#[pyclass(frozen)]
pub struct Sandbox(pub sandbank_client::Sandbox);

impl Sandbox {
    /// Makes a sandbox, and deletes it again if an exception keeps it from reaching Python.
    pub fn made_by(
        py: Python<'_>,
        make: impl FnOnce(&Control) -> Result<sandbank_client::Sandbox> + Send,
    ) -> PyResult<Self> {
        Call::new().run_or_undo(py, make, |made| drop(made.delete(&Control::default()))).map(Self)
    }
}

#[pymethods]
impl Sandbox {
    #[getter]
    fn id(&self) -> &str {
        self.0.id()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    #[getter]
    fn client(&self) -> Client {
        Client(self.0.client().clone())
    }

    #[getter]
    fn files(&self) -> Files {
        Files((*self.0).clone())
    }

    fn fork(&self, py: Python<'_>, request: Request) -> PyResult<Self> {
        Self::made_by(py, |control| self.0.fork(&request.parse()?, control))
    }

    /// Makes any call that takes one request and gives one reply.
    #[pyo3(signature = (name, request, pace=None))]
    fn call(
        &self,
        py: Python<'_>,
        name: &str,
        request: Request,
        pace: Option<Pace>,
    ) -> PyResult<Reply> {
        let sandbox = &self.0;
        Call::paced(pace)?.run(py, |control| match name {
            "info" => Reply::of(sandbox.info(control)),
            "update" => Reply::of(sandbox.update(&request.parse()?, control)),
            "metrics" => Reply::of(sandbox.metrics(control)),
            "delete" => Reply::of(sandbox.delete(control)),
            "purge" => Reply::of(sandbox.purge(control)),
            "commands" => Reply::of(sandbox.commands(control)),
            "snapshot" => Reply::of(sandbox.snapshot(&request.parse()?, control)),
            "restore" => Reply::of(sandbox.restore(&request.parse()?, control)),
            "undo" => Reply::of(sandbox.undo(&request.parse()?, control)),
            "merge" => Reply::of(sandbox.merge(&request.parse()?, control)),
            "log" => Reply::of(sandbox.log(&request.parse()?, control)),
            "pause" => Reply::of(sandbox.pause(control)),
            "stop" => Reply::of(sandbox.stop(control)),
            "resume" => Reply::of(sandbox.resume(control)),
            "mount" => {
                Reply::of(sandbox.mount(&request.parse::<MountFields>()?.resolve()?, control))
            }
            "mounts" => Reply::of(sandbox.mounts(control)),
            "flush" => Reply::of(sandbox.flush(&request.parse()?, control)),
            "unmount" => Reply::of(sandbox.unmount(&request.parse()?, control)),
            "set_volumes" => Reply::of(sandbox.set_volumes(&request.parse()?, control)),
            "services" => Reply::of(sandbox.services(control)),
            "start_services" => Reply::of(sandbox.start_services(&request.parse()?, control)),
            "contexts" => Reply::of(sandbox.contexts(control)),
            "create_context" => Reply::of(sandbox.create_context(&request.parse()?, control)),
            "network" => Reply::of(sandbox.network(control)),
            "set_network" => Reply::of(sandbox.set_network(&request.parse()?, control)),
            "remove" => Reply::of(sandbox.remove(&request.parse()?, control)),
            "make_dir" => Reply::of(sandbox.make_dir(&request.parse()?, control)),
            "rename" => Reply::of(sandbox.rename(&request.parse()?, control)),
            "chmod" => Reply::of(sandbox.chmod(&request.parse()?, control)),
            "chown" => Reply::of(sandbox.chown(&request.parse()?, control)),
            "real_path" => Reply::of(sandbox.real_path(&request.parse()?, control)),
            "fingerprint" => Reply::of(sandbox.fingerprint(&request.parse()?, control)),
            "add_user" => Reply::of(sandbox.add_user(&request.parse()?, control)),
            "add_group" => Reply::of(sandbox.add_group(&request.parse()?, control)),
            "symlink" => Reply::of(sandbox.symlink(&request.parse()?, control)),
            _ => Err(Error::internal(format!("there is no call named {name}"))),
        })
    }

    fn set_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Reply> {
        let timeout = duration(seconds)?;
        Call::new().run(py, |control| Reply::of(self.0.set_timeout(timeout, control)))
    }

    fn port(&self, py: Python<'_>, port: u16, public: Option<bool>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.port(port, public, control)))
    }

    fn url(&self, py: Python<'_>, port: u16, path: &str, public: Option<bool>) -> PyResult<String> {
        Call::new().run(py, |control| self.0.url(port, path, public, control))
    }

    fn write(&self, py: Python<'_>, request: Request, data: Input, pace: Pace) -> PyResult<Reply> {
        let call = Call::paced(Some(pace))?;
        call.run(py, |control| {
            let request = request.parse()?;
            Reply::of(match &data {
                Input::Bytes(bytes) => self.0.write(&request, bytes, control),
                Input::Pull(pull) => {
                    self.0.write_from(&request, &mut Source::new(&call, pull), control)
                }
            })
        })
    }

    fn write_batch(
        &self,
        py: Python<'_>,
        mut batch: PyRefMut<'_, Batch>,
        pace: Pace,
    ) -> PyResult<Reply> {
        let batch = mem::take(&mut batch.0);
        let write = move |control: &_| Reply::of(self.0.write_batch(&batch, control));
        Call::paced(Some(pace))?.run(py, write)
    }

    fn export_tar(
        &self,
        py: Python<'_>,
        request: Request,
        push: Py<PyAny>,
        pace: Pace,
    ) -> PyResult<Reply> {
        let call = Call::paced(Some(pace))?;
        let mut sink = Sink { interpreter: &call.interpreter, push: &push };
        call.run(py, |control| Reply::of(self.0.export_tar(&request.parse()?, &mut sink, control)))
    }

    fn import_tar(
        &self,
        py: Python<'_>,
        request: Request,
        pull: Py<PyAny>,
        pace: Pace,
    ) -> PyResult<Reply> {
        let call = Call::paced(Some(pace))?;
        let source = &mut Source::new(&call, &pull);
        call.run(py, |control| Reply::of(self.0.import_tar(&request.parse()?, source, control)))
    }

    fn import_tar_file(
        &self,
        py: Python<'_>,
        request: Request,
        span: (RawFd, u64, u64),
        pace: Pace,
    ) -> PyResult<Reply> {
        let (descriptor, start, end) = span;
        // SAFETY: the caller keeps the file open for the call, and it is only duplicated.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
        Call::paced(Some(pace))?.run(py, |control| {
            Reply::of(self.0.import_tar_file(&request.parse()?, &file, start..end, control))
        })
    }

    fn upload(
        &self,
        py: Python<'_>,
        request: Request,
        local: PathBuf,
        pace: Pace,
    ) -> PyResult<Reply> {
        Call::paced(Some(pace))?.run(py, |control| {
            let request: CopyRequest = request.parse()?;
            let mut options = UploadOptions::default();
            options.access = request.access();
            options.exclude = request.exclude;
            options.overwrite = request.overwrite;
            options.append = request.append;
            options.if_version = request.if_version;
            options.mode = request.mode;
            options.checksum = request.checksum;
            options.sync = request.sync;
            Reply::of(self.0.upload(&local, &request.path, &options, control))
        })
    }

    fn open_reader(&self, py: Python<'_>, request: Request, pace: Pace) -> PyResult<Reader> {
        let open = |control: &_| self.0.open_reader(&request.parse()?, control);
        Call::paced(Some(pace))?.run(py, open).map(Reader::new)
    }

    fn open_writer(&self, py: Python<'_>, request: Request, pace: Pace) -> PyResult<Writer> {
        let open = |control: &_| self.0.open_writer(&request.parse()?, control);
        Call::paced(Some(pace))?.run(py, open).map(Writer::new)
    }

    fn watch(&self, py: Python<'_>, request: Request) -> PyResult<Watch> {
        Call::new().run(py, |control| self.0.watch(&request.parse()?, control)).map(Watch::new)
    }

    fn run(
        &self,
        py: Python<'_>,
        request: Request,
        stdin: command::Stdin,
        on_output: Py<PyAny>,
    ) -> PyResult<(String, bool, Reply)> {
        command::run(py, &self.0, request, &stdin, &on_output)
    }

    /// `on_event` gets JSON, since Python's own parser keeps the order of keys and long integers.
    fn run_code(&self, py: Python<'_>, request: Request, on_event: Py<PyAny>) -> PyResult<Reply> {
        let call = Call::new();
        call.run(py, |control| {
            let mut sink = |event| {
                let line = serde_json::to_string(&event).map_err(std::io::Error::from)?;
                call.interpreter.enter(|py| on_event.call1(py, (line,)).map(drop))
            };
            Reply::of(self.0.run_code(&request.parse()?, &mut sink, control))
        })
    }

    fn on_context(&self, py: Python<'_>, action: &str, id: &str) -> PyResult<()> {
        Call::new().run(py, |control| match action {
            "interrupt" => self.0.interrupt_context(id, control).map(drop),
            "restart" => self.0.restart_context(id, control).map(drop),
            "remove" => self.0.remove_context(id, control),
            _ => Err(Error::internal(format!("there is no action named {action}"))),
        })
    }

    fn start(&self, py: Python<'_>, request: Request) -> PyResult<Reply> {
        let start = |control: &_| self.0.start(&request.parse()?, control);
        let kill = |started: sandbank_api::CommandInfo| {
            drop(self.0.command(&started.id).kill(&Control::default()));
        };
        Reply::of(Ok(Call::new().run_or_undo(py, start, kill)?)).map_err(exception)
    }

    fn command(&self, id: &str) -> Command {
        Command(self.0.command(id))
    }
}
