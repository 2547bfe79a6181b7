//! Programs that a sandbox keeps running.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Exit, RawPath};

/// Give `command` or `argv`. With neither, it is the image's `ENTRYPOINT` and `CMD`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    /// Text for `bash -c`, or for `sh -c` in an image without bash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// A program, looked up in `PATH`, and its arguments.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub argv: Vec<String>,
    /// Without it, the service is ready once it has run for a moment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready: Option<Ready>,
    /// How many seconds it may take to get ready. The default is 60.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_timeout: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<RawPath>,
    /// Added to the sandbox's environment.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

// JSON has no NaN.
impl Eq for Service {}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "ready is a command, or a port from 1 to 65535")]
pub enum Ready {
    /// Something accepts connections on this port of the sandbox's loopback.
    Port(u16),
    /// This text for the shell exits with 0.
    Command(String),
}

impl Ready {
    /// Digits are a port, and any other text is a command.
    pub fn parse(text: &str) -> crate::Result<Self> {
        let digits = text.trim();
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Ok(Self::Command(text.into()));
        }
        let port = digits.parse().map(Self::Port);
        port.map_err(|_| crate::Error::invalid("a port is from 1 to 65535"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServiceState {
    /// It runs, and is not ready yet.
    Starting,
    Ready,
    /// It has ended, and is about to be started again.
    Restarting,
    /// It exited with 0 and left nothing to keep running.
    Finished,
    /// Its sandbox is stopped, or has not started its services yet.
    #[default]
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ServiceInfo {
    pub name: String,
    /// Its text, or its words with spaces between them.
    pub command: String,
    pub state: ServiceState,
    /// Of its first process, as seen inside the sandbox.
    pub pid: Option<u32>,
    /// When it last started, in milliseconds since the Unix epoch.
    pub started_at_ms: Option<u64>,
    /// How often it was started again since the sandbox last started.
    pub restarts: u64,
    /// How it last ended.
    pub exit: Option<Exit>,
    /// Why it has not got ready.
    pub error: Option<String>,
    /// The end of its standard output and error together, across restarts.
    pub output: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StartServices {
    /// End the service of this name, and start it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<String>,
}
