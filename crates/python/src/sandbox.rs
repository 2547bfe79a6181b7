//! A client, its sandboxes, and the calls on their files.

use std::mem;
use std::path::PathBuf;

use pyo3::prelude::*;
use sandbank_api::{Access, BatchFile, Error, ErrorCode, Overwrite, RawPath, ReadFile, WriteBatch};
use sandbank_client::{ClientOptions, Control, DownloadOptions, UploadOptions};
use serde::Deserialize;

use crate::call::{Call, Pace};
use crate::command::{self, Command};
use crate::convert::{Reply, Request, duration, exception};
use crate::handles::{Reader, Watch, Writer};
use crate::streams::{Gather, Input, Sink, Source};

/// How often a whole read starts over because the file changed while it was being resumed.
const READ_RESTARTS: u32 = 3;

#[pyclass(frozen)]
pub struct Client(sandbank_client::Client);

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        url: Option<String>,
        api_key: Option<String>,
        ca_file: Option<PathBuf>,
        program: Option<PathBuf>,
    ) -> PyResult<Self> {
        let mut options = ClientOptions::default();
        options.url = url;
        options.api_key = api_key;
        options.ca_file = ca_file;
        options.program = program;
        Call::new().run(py, |_| sandbank_client::Client::new(options)).map(Self)
    }

    fn create(&self, py: Python<'_>, request: Request) -> PyResult<Sandbox> {
        let create = |control: &_| self.0.create(&request.parse()?, control);
        let delete = |made: sandbank_client::Sandbox| drop(made.delete(&Control::default()));
        Call::new().run_or_undo(py, create, delete).map(Sandbox)
    }

    fn connect(&self, py: Python<'_>, id: &str) -> PyResult<Sandbox> {
        Call::new().run(py, |control| self.0.connect(id, control)).map(Sandbox)
    }

    fn list(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.list(control)))
    }
}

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

/// What an upload or a download is asked to do. `path` is the one in the sandbox.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct CopyRequest {
    path: RawPath,
    user: Option<String>,
    roots: Vec<RawPath>,
    read_only_roots: Vec<RawPath>,
    exclude: Vec<String>,
    overwrite: Overwrite,
    append: bool,
    if_version: Option<String>,
    mode: Option<u32>,
    checksum: Option<String>,
}

impl CopyRequest {
    fn access(&self) -> Access {
        Access {
            user: self.user.clone(),
            roots: self.roots.clone(),
            read_only_roots: self.read_only_roots.clone(),
        }
    }
}

#[pyclass(frozen)]
pub struct Sandbox(sandbank_client::Sandbox);

#[pymethods]
impl Sandbox {
    #[getter]
    fn id(&self) -> &str {
        self.0.id()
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
            "delete" => Reply::of(sandbox.delete(control)),
            "commands" => Reply::of(sandbox.commands(control)),
            "stat" => Reply::of(sandbox.stat(&request.parse()?, control)),
            "exists" => Reply::of(sandbox.exists(&request.parse()?, control)),
            "list" => Reply::of(sandbox.list(&request.parse()?, control)),
            "remove" => Reply::of(sandbox.remove(&request.parse()?, control)),
            "make_dir" => Reply::of(sandbox.make_dir(&request.parse()?, control)),
            "rename" => Reply::of(sandbox.rename(&request.parse()?, control)),
            "chmod" => Reply::of(sandbox.chmod(&request.parse()?, control)),
            "symlink" => Reply::of(sandbox.symlink(&request.parse()?, control)),
            _ => Err(Error::internal(format!("there is no call named {name}"))),
        })
    }

    fn set_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Reply> {
        let timeout = duration(seconds)?;
        Call::new().run(py, |control| Reply::of(self.0.set_timeout(timeout, control)))
    }

    fn read(&self, py: Python<'_>, request: Request, pace: Pace) -> PyResult<Py<PyAny>> {
        let call = Call::paced(Some(pace))?;
        let mut content = Gather::new(&call);
        call.run(py, |control| {
            let request: ReadFile = request.parse()?;
            for _ in 0..if request.if_version.is_none() { READ_RESTARTS } else { 0 } {
                match self.0.read_into(&request, &mut content, control) {
                    Err(Error { code: ErrorCode::VersionConflict, .. }) => {
                        content = Gather::new(&call);
                    }
                    outcome => return outcome,
                }
            }
            self.0.read_into(&request, &mut content, control)
        })?;
        content.finish(py)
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
            Reply::of(self.0.upload(&local, &request.path, &options, control))
        })
    }

    fn download(
        &self,
        py: Python<'_>,
        request: Request,
        local: PathBuf,
        pace: Pace,
    ) -> PyResult<Reply> {
        Call::paced(Some(pace))?.run(py, |control| {
            let request: CopyRequest = request.parse()?;
            let mut options = DownloadOptions::default();
            options.access = request.access();
            options.exclude = request.exclude;
            options.if_version = request.if_version;
            Reply::of(self.0.download(&request.path, &local, &options, control))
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
    ) -> PyResult<Reply> {
        command::run(py, &self.0, request, &stdin, &on_output)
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
