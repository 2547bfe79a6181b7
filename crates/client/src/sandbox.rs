//! The handle on a sandbox. Its file and command calls are in their own modules.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{Error, Metrics, Result, SandboxInfo, SetTimeout, UpdateSandbox};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call::Call;
use crate::client::check_finite;
use crate::files::Owner;
use crate::http::Request;
use crate::{Client, Control, Files};

/// A sandbox. It has the calls of [`Files`] too. Dropping the handle deletes nothing.
#[derive(Clone, Debug)]
pub struct Sandbox {
    files: Files,
    id: Arc<str>,
    warnings: Arc<[String]>,
}

impl Deref for Sandbox {
    type Target = Files;

    fn deref(&self) -> &Files {
        &self.files
    }
}

impl Sandbox {
    pub(crate) fn new(client: Client, id: &str) -> Self {
        Self::owned_by(client, Owner::Sandbox, id)
    }

    pub(crate) fn owned_by(client: Client, owner: Owner, id: &str) -> Self {
        Self { files: Files::new(client, owner, id), id: id.into(), warnings: Arc::default() }
    }

    /// Adds to its [`Self::warnings`].
    pub fn with_warnings(self, more: Vec<String>) -> Self {
        Self { warnings: self.warnings.iter().cloned().chain(more).collect(), ..self }
    }

    /// What the server warned of when it made the sandbox, if this handle came from that call.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn info(&self, control: &Control) -> Result<SandboxInfo> {
        self.get("", control)
    }

    /// Makes all of the changes, or none.
    pub fn update(&self, request: &UpdateSandbox, control: &Control) -> Result<SandboxInfo> {
        check_finite("cpus", request.limits.cpus)?;
        check_finite("retention", request.lifetime.and_then(|lifetime| lifetime.retention))?;
        let patch = Request { method: "PATCH", ..Request::post(self.route(""), request)? };
        self.client.operate(&Call::new(control), patch)
    }

    /// What it used over the last hour, oldest first. The last sample is taken now.
    pub fn metrics(&self, control: &Control) -> Result<Vec<Metrics>> {
        self.get("/metrics", control)
    }

    /// Has the sandbox time out this long from now; with `None`, never.
    pub fn set_timeout(&self, timeout: Option<Duration>, control: &Control) -> Result<SandboxInfo> {
        let timeout = timeout.map(|timeout| timeout.as_secs_f64());
        self.post("/timeout", &SetTimeout { timeout }, control)
    }

    /// Ends its processes, waits for its uploads to buckets, and deletes its files.
    pub fn delete(&self, control: &Control) -> Result<()> {
        self.client.operate(&Call::new(control), Request::new("DELETE", self.route("")))
    }

    /// Deletes a new sandbox that `error` keeps from its caller. Gives the error to report.
    pub fn delete_after(&self, error: Error, control: &Control) -> Error {
        match self.delete(&control.for_cleanup()) {
            Ok(()) => error,
            Err(cause) => {
                error.after_changing(format_args!("the sandbox {} is left: {cause}", self.id))
            }
        }
    }

    /// A JSON call that changes nothing.
    pub(crate) fn get<T: DeserializeOwned>(&self, below: &str, control: &Control) -> Result<T> {
        self.client.fetch(&Call::new(control), Request::get(self.route(below)))
    }

    /// A JSON call that changes something.
    pub(crate) fn post<T: DeserializeOwned>(
        &self,
        below: &str,
        body: &impl Serialize,
        control: &Control,
    ) -> Result<T> {
        self.client.operate(&Call::new(control), Request::post(self.route(below), body)?)
    }
}
