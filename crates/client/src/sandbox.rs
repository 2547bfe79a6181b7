//! The handle on a sandbox. Its file and command calls are in their own modules.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{Result, SandboxInfo, SetTimeout};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call::Call;
use crate::client::SANDBOXES;
use crate::http::{Request, segment};
use crate::{Client, Control};

/// A sandbox. Dropping the handle deletes nothing.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) client: Client,
    id: Arc<str>,
    root: Arc<str>,
}

impl Sandbox {
    pub(crate) fn new(client: Client, id: &str) -> Self {
        Self { client, id: id.into(), root: format!("{SANDBOXES}/{}", segment(id)).into() }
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

    /// Has the sandbox deleted this long from now; with `None`, only by [`Self::delete`].
    pub fn set_timeout(&self, timeout: Option<Duration>, control: &Control) -> Result<SandboxInfo> {
        let timeout = timeout.map(|timeout| timeout.as_secs_f64());
        self.post("/timeout", &SetTimeout { timeout }, control)
    }

    /// Ends its processes and deletes its files.
    pub fn delete(&self, control: &Control) -> Result<()> {
        self.client.operate(&Call::new(control), Request::new("DELETE", self.route("")))
    }

    pub(crate) fn route(&self, below: &str) -> String {
        [&self.root, below].concat()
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
