//! A server: its sandboxes, its images, its volumes, and the snapshots in its store.

use std::path::PathBuf;

use pyo3::prelude::*;
use sandbank_api::{BuildEvent, CreateSandbox, Result};
use sandbank_client::ClientOptions;
use sandbank_manifest::{Manifest, MountFields};

use crate::call::{Call, Pace};
use crate::convert::{Reply, Request};
use crate::files::Files;
use crate::sandbox::Sandbox;
use crate::streams::{Gather, Sink, Source};

#[pyclass(frozen)]
pub struct Client(pub sandbank_client::Client);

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

    fn create(
        &self,
        py: Python<'_>,
        request: Request,
        mounts: Request,
        manifest: Option<PathBuf>,
    ) -> PyResult<Sandbox> {
        Sandbox::made_by(py, |control| {
            let mut request: CreateSandbox = request.parse()?;
            let mounts = mounts.parse::<Vec<_>>()?.into_iter().map(MountFields::resolve);
            request.mounts = mounts.collect::<Result<_>>()?;
            let manifest = manifest.as_deref().map(Manifest::read).transpose()?;
            manifest.unwrap_or_default().create(&self.0, request, control)
        })
    }

    fn connect(&self, py: Python<'_>, id: &str) -> PyResult<Sandbox> {
        Call::new().run(py, |control| self.0.connect(id, control)).map(Sandbox)
    }

    fn list(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.list(control)))
    }

    fn snapshots(&self, py: Python<'_>, request: Request) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.snapshots(&request.parse()?, control)))
    }

    fn snapshot(&self, py: Python<'_>, id: &str) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.snapshot(id).info(control)))
    }

    fn delete_snapshot(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        Call::new().run(py, |control| self.0.snapshot(id).delete(control))
    }

    fn name_snapshot(&self, py: Python<'_>, id: &str, name: &str) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.snapshot(id).name(name, control)))
    }

    fn snapshot_files(&self, id: &str) -> Files {
        Files((*self.0.snapshot(id)).clone())
    }

    fn diff(&self, py: Python<'_>, request: Request) -> PyResult<Reply> {
        Call::new().run(py, |control| {
            let mut changes = Vec::new();
            let mut keep = |change| {
                changes.push(change);
                Ok(())
            };
            self.0.diff(&request.parse()?, &mut keep, control)?;
            Reply::of(Ok(changes))
        })
    }

    fn patch(&self, py: Python<'_>, request: Request) -> PyResult<Py<PyAny>> {
        let call = Call::new();
        let mut patch = Gather::new(&call);
        call.run(py, |control| self.0.patch(&request.parse()?, &mut patch, control))?;
        patch.finish(py)
    }

    fn export_snapshot(
        &self,
        py: Python<'_>,
        id: &str,
        request: Request,
        push: Py<PyAny>,
        pace: Pace,
    ) -> PyResult<Reply> {
        let call = Call::paced(Some(pace))?;
        let sink = &mut Sink { interpreter: &call.interpreter, push: &push };
        let snapshot = self.0.snapshot(id);
        call.run(py, |control| Reply::of(snapshot.export(&request.parse()?, sink, control)))
    }

    fn import_snapshot(
        &self,
        py: Python<'_>,
        request: Request,
        pull: Py<PyAny>,
        pace: Pace,
    ) -> PyResult<Reply> {
        let call = Call::paced(Some(pace))?;
        let source = &mut Source::new(&call, &pull);
        call.run(py, |control| {
            Reply::of(self.0.import_snapshot(&request.parse()?, source, control))
        })
    }

    fn images(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.images(control)))
    }

    fn pull_image(&self, py: Python<'_>, request: Request, pace: Pace) -> PyResult<Reply> {
        Call::paced(Some(pace))?.run(py, |control| {
            Reply::of(self.0.pull_image(&request.parse()?, &mut |_, _, _| {}, control))
        })
    }

    fn build_image(
        &self,
        py: Python<'_>,
        request: Request,
        folder: PathBuf,
        dockerfile: Option<PathBuf>,
        on_output: Option<Py<PyAny>>,
    ) -> PyResult<Reply> {
        let call = Call::new();
        let mut show = |event: &BuildEvent| match on_output.as_ref().zip(event.log_text()) {
            Some((show, text)) => call.interpreter.enter(|py| show.call1(py, (text,)).map(drop)),
            None => Ok(()),
        };
        call.run(py, |control| {
            let local = (&*folder, dockerfile.as_deref());
            Reply::of(self.0.build_image_at(request.parse()?, local, &mut show, control))
        })
    }

    fn import_images(
        &self,
        py: Python<'_>,
        request: Request,
        pull: Py<PyAny>,
        pace: Pace,
    ) -> PyResult<Reply> {
        let call = Call::paced(Some(pace))?;
        let source = &mut Source::new(&call, &pull);
        call.run(py, |control| Reply::of(self.0.import_images(&request.parse()?, source, control)))
    }

    fn import_images_at(
        &self,
        py: Python<'_>,
        request: Request,
        local: PathBuf,
        pace: Pace,
    ) -> PyResult<Reply> {
        Call::paced(Some(pace))?.run(py, |control| {
            Reply::of(self.0.import_images_at(&request.parse()?, &local, control))
        })
    }

    fn remove_image(&self, py: Python<'_>, request: Request) -> PyResult<()> {
        Call::new().run(py, |control| self.0.remove_image(&request.parse()?, control))
    }

    fn create_volume(&self, py: Python<'_>, request: Request) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.create_volume(&request.parse()?, control)))
    }

    fn volumes(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.volumes(control)))
    }

    fn volume(&self, py: Python<'_>, id: &str) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.volume(id).info(control)))
    }

    fn delete_volume(&self, py: Python<'_>, id: &str, request: Request) -> PyResult<()> {
        Call::new().run(py, |control| self.0.volume(id).delete(&request.parse()?, control))
    }

    fn volume_files(&self, id: &str) -> Sandbox {
        Sandbox(self.0.volume(id).into_file_calls())
    }

    fn gc(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.gc(control)))
    }

    fn disk_usage(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.disk_usage(control)))
    }

    #[pyo3(signature = (sandbox=None))]
    fn prune(&self, py: Python<'_>, sandbox: Option<&str>) -> PyResult<Reply> {
        Call::new().run(py, |control| match sandbox {
            Some(id) => Reply::of(self.0.sandbox(id).purge(control)),
            None => Reply::of(self.0.prune(control)),
        })
    }

    fn verify(&self, py: Python<'_>) -> PyResult<Reply> {
        Call::new().run(py, |control| Reply::of(self.0.verify(control)))
    }
}
