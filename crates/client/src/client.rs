//! The handle on a server.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use sandbank_api::{
    CreateSandbox, Error, Health, Result, SandboxInfo, ServerAddress, ServerStatus,
};

use crate::call::Call;
use crate::http::{Endpoint, Pool, Request};
use crate::mounts::check_mount;
use crate::{Control, Sandbox};

pub(crate) const SANDBOXES: &str = "/api/v1/sandboxes";
const SERVER_PORT: &str = "/api/v1/server/port";

/// Which server to use. What is absent comes from the environment.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ClientOptions {
    /// `http://`, `https://` or `unix://`; else `SANDBANK_URL`; else a private local server.
    pub url: Option<String>,
    /// Else `SANDBANK_API_KEY`. The private server needs none.
    pub api_key: Option<String>,
    /// PEM certificates to trust besides the system's; else `SANDBANK_CA_FILE`.
    pub ca_file: Option<PathBuf>,
    /// The private server's folder; else `SANDBANK_DATA_DIR`; else the XDG data folder.
    pub data_dir: Option<PathBuf>,
    /// The `sandbank` program that is the private server; else `SANDBANK_PROGRAM`; else `PATH`.
    pub program: Option<PathBuf>,
}

/// A server. Clones share their connections, and are safe across threads and `fork`.
#[derive(Clone)]
pub struct Client(Arc<(Endpoint, Pool)>);

impl Client {
    /// Checks the options. Nothing is connected or started until the first call.
    pub fn new(options: ClientOptions) -> Result<Self> {
        Ok(Self(Arc::new((Endpoint::new(options)?, Pool::default()))))
    }

    pub fn from_env() -> Result<Self> {
        Self::new(ClientOptions::default())
    }

    pub fn url(&self) -> &str {
        &self.endpoint().url
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.0.0
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.1
    }

    pub fn health(&self, control: &Control) -> Result<Health> {
        self.fetch(&Call::new(control), Request::get("/health".into()))
    }

    pub fn status(&self, control: &Control) -> Result<ServerStatus> {
        self.fetch(&Call::new(control), Request::get("/api/v1/server".into()))
    }

    /// Where programs that need a URL reach the server. A private one opens a port on loopback for
    /// them, and from then on ends only after a day without a connection.
    pub fn open_port(&self, control: &Control) -> Result<ServerAddress> {
        self.operate(&Call::new(control), Request::new("POST", SERVER_PORT.into()))
    }

    /// Undoes [`Self::open_port`].
    pub fn close_port(&self, control: &Control) -> Result<()> {
        self.operate(&Call::new(control), Request::new("DELETE", SERVER_PORT.into()))
    }

    /// The key that it sends. A private server has one only once it has started.
    pub fn api_key(&self) -> Result<Option<String>> {
        self.endpoint().key()
    }

    /// Makes a sandbox. If the call is stopped, none is left behind.
    pub fn create(&self, request: &CreateSandbox, control: &Control) -> Result<Sandbox> {
        check_finite("timeout", request.timeout)?;
        check_finite("cpus", request.limits.cpus)?;
        check_finite("retention", request.lifetime.retention)?;
        request.mounts.iter().try_for_each(check_mount)?;
        let mut services = request.services.values().flatten();
        services.try_for_each(|service| check_finite("ready_timeout", service.ready_timeout))?;
        self.make_sandbox(Request::post(SANDBOXES.into(), request)?, control)
    }

    pub(crate) fn make_sandbox(&self, request: Request, control: &Control) -> Result<Sandbox> {
        let call = Call::new(control);
        let info: SandboxInfo = self.operate(&call, request)?;
        let sandbox = self.sandbox(&info.id).with_warnings(info.warnings);
        match call.check_now() {
            Ok(()) => Ok(sandbox),
            Err(stopped) => Err(sandbox.delete_after(stopped, control)),
        }
    }

    /// The handle on the sandbox with this id or name. It stays with that one if the name is reused.
    pub fn connect(&self, id: &str, control: &Control) -> Result<Sandbox> {
        Ok(self.sandbox(&self.sandbox(id).info(control)?.id))
    }

    /// The handle on a sandbox, without asking the server whether it exists.
    pub fn sandbox(&self, id: &str) -> Sandbox {
        Sandbox::new(self.clone(), id)
    }

    pub fn list(&self, control: &Control) -> Result<Vec<SandboxInfo>> {
        self.fetch(&Call::new(control), Request::get(SANDBOXES.into()))
    }
}

/// JSON would turn NaN and infinity into null, and so drop the option in silence.
pub(crate) fn check_finite(name: &str, number: Option<f64>) -> Result<()> {
    match number.filter(|number| !number.is_finite()) {
        Some(number) => {
            Err(Error::invalid(format!("{name} must be a finite number, not {number}")))
        }
        None => Ok(()),
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Client").field(&self.url()).finish()
    }
}
