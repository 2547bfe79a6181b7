//! Sandboxes and the server that holds them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Mount, NetworkRules, RawPath, SandboxSecret, SecretInfo, VolumeMount};

/// What a sandbox may use. In a request, an absent limit means the server's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// Cores' worth of processor time; may be a fraction.
    pub cpus: Option<f64>,
    /// Processes and threads.
    pub processes: Option<u64>,
    /// Bytes of disk, set aside when the sandbox is made.
    pub disk: Option<u64>,
}

/// A folder of the server's machine, shown inside a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// Must be inside a folder that the server's config allows.
    pub host_path: RawPath,
    pub path: RawPath,
    #[serde(default = "crate::yes")]
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateSandbox {
    /// No two sandboxes have the same one. It serves wherever the id does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// An OCI image, pulled if it is missing, or the name of a snapshot. The default is `host`: the
    /// system folders of the server's machine.
    pub image: Option<String>,
    /// Start with this snapshot's files.
    pub snapshot: Option<String>,
    /// Start with these sent folders too, in this order. They belong to `user`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<crate::FolderCopy>,
    /// Given to every command.
    pub env: BTreeMap<String, String>,
    /// By the name of the variable that holds each one's placeholder.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, SandboxSecret>,
    /// Whom commands and file calls act as by default. Without it: the image's `USER`, or `user`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Where commands and relative paths start. Without it: the image's `WORKDIR`, or `/workspace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<RawPath>,
    /// With false, no process can gain another user's rights. Calls can still name root. The
    /// default is as the snapshot has it, or true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sudo: Option<bool>,
    /// Added to the snapshot's, by name. Null leaves one of those out.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, crate::Service>)]
    pub services: BTreeMap<String, Option<crate::Service>>,
    /// Run the image's `ENTRYPOINT` and `CMD`, as the service `entrypoint`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub entrypoint: bool,
    /// Leave out all of the snapshot's services.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_services: bool,
    /// Start no service until a call says so, since the files that they need are still to come.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub defer_services: bool,
    /// The caller's own notes, shown in listings.
    pub metadata: BTreeMap<String, String>,
    pub grants: Vec<Grant>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<crate::Tool>,
    pub mounts: Vec<Mount>,
    // Left out when there are none, so that an older server takes the request.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    /// The default is the internet, where the machine allows a network.
    pub network: Option<NetworkRules>,
    /// Rules that only deny add to those of `snapshot`, unless this is set. Others replace them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replace_network: bool,
    pub limits: Limits,
    /// Let commands make user namespaces and mounts of their own, as bubblewrap and Chromium do.
    /// It puts more of the kernel within their reach.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub nested: bool,
    /// The default is true: what is synced outlives a power cut, and other writes are whole or
    /// absent after one. False is quicker, and promises nothing after a crash of the machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durable: Option<bool>,
    /// Make every command and file call a step of the log, with what it changed. The default is
    /// the server's, which is false unless its config says otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub track: Option<bool>,
    /// Delete the sandbox, or do what `lifetime` says, after this many seconds. The default is never.
    pub timeout: Option<f64>,
    #[serde(skip_serializing_if = "Lifetime::is_default")]
    pub lifetime: Lifetime,
}

/// What happens to a sandbox at its timeout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    #[default]
    Delete,
    Pause,
    Stop,
}

/// How a sandbox's timeout and its state bear on each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Lifetime {
    pub on_timeout: OnTimeout,
    /// A command, or a connection to a port, resumes the sandbox if it is paused or stopped.
    pub auto_resume: bool,
    /// A pause or a stop ends the timeout, and a resume starts it afresh. Always so unless
    /// `on_timeout` is `delete`.
    pub timeout_per_run: bool,
    /// Delete the sandbox once it has been paused or stopped for this many seconds. This sets
    /// `timeout_per_run`.
    pub retention: Option<f64>,
}

impl Lifetime {
    /// Then it is left out of a request, which a server of the first release would refuse.
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Changes a sandbox. What is absent stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UpdateSandbox {
    /// Replaces all of the metadata.
    pub metadata: Option<BTreeMap<String, String>>,
    /// Set for commands that start from now on. Null removes a variable.
    pub env: BTreeMap<String, Option<String>>,
    /// As in a create, and null removes one. A change holds from the sandbox's next request.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = Object)]
    pub secrets: BTreeMap<String, Option<SandboxSecret>>,
    /// Replaces all of the lifetime.
    pub lifetime: Option<Lifetime>,
    /// Replaces all of the tools: at once if it has no processes, and otherwise when it next starts.
    /// Those that stay show what the host has changed in them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<crate::Tool>>,
    /// They hold at once, for processes that are running too. `disk` cannot change.
    pub limits: Limits,
    /// Whether every command and file call from now on is a step of the log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub track: Option<bool>,
}

/// What a sandbox used at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Metrics {
    /// Milliseconds since the Unix epoch.
    pub at_ms: u64,
    /// Cores' worth of processor time, on average since the sample before.
    pub cpus_used: f64,
    /// Its limit, or else the machine's cores.
    pub cpus_total: f64,
    /// Bytes, less those of `memory_cached`.
    pub memory_used: u64,
    /// Bytes of files that the kernel can drop from memory.
    pub memory_cached: u64,
    /// Its limit, or else the machine's memory.
    pub memory_total: u64,
    /// Bytes that it takes, without its image and layers. With no disk limit, they are measured
    /// only when asked for, and the samples between repeat the last figure.
    pub disk_used: u64,
    /// Its limit, or else the size of the filesystem that it shares with others.
    pub disk_total: u64,
}

/// The time from a sandbox's start, or its resume after a stop, until its next stop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Run {
    /// Counted from 0.
    pub number: u64,
    pub started_at_ms: u64,
    pub stopped_at_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running,
    /// Its processes are frozen.
    Paused,
    /// It has no processes.
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SandboxInfo {
    pub id: String,
    #[serde(default)]
    pub name: Option<String>,
    pub state: SandboxState,
    pub image: String,
    /// Whom calls act as unless they name another user.
    #[serde(default = "default_user")]
    pub user: String,
    /// Where commands and relative paths start.
    #[serde(default = "workspace")]
    pub cwd: RawPath,
    /// Its processes may gain another user's rights.
    #[serde(default = "crate::yes")]
    pub sudo: bool,
    pub metadata: BTreeMap<String, String>,
    pub grants: Vec<Grant>,
    /// As they were last set.
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    #[serde(default)]
    pub secrets: BTreeMap<String, SecretInfo>,
    /// The limits in force.
    pub limits: Limits,
    /// Its commands may make user namespaces and mounts.
    #[serde(default)]
    pub nested: bool,
    /// What is synced in it outlives a power cut.
    #[serde(default)]
    pub durable: bool,
    /// Every command and file call is a step of its log.
    #[serde(default)]
    pub track: bool,
    /// Milliseconds since the Unix epoch.
    pub created_at_ms: u64,
    /// When it last entered its state.
    #[serde(default)]
    pub state_since_ms: u64,
    /// When its timeout or its retention ends, in milliseconds since the Unix epoch.
    pub expires_at_ms: Option<u64>,
    #[serde(default)]
    pub lifetime: Lifetime,
    /// The snapshot that it started from.
    pub snapshot: Option<String>,
    /// For a fork: the id of the sandbox that it was forked from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<String>,
    /// For a fork: the id of the first sandbox in its chain of forks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<String>,
    /// In a cluster: the node that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// What its user should know, such as that its snapshot was taken on a different image.
    pub warnings: Vec<String>,
}

fn default_user() -> String {
    crate::DEFAULT_USER.into()
}

fn workspace() -> RawPath {
    crate::WORKSPACE.into()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    /// Seconds from now until the sandbox's timeout. Null means never.
    pub timeout: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ServerStatus {
    pub version: String,
    /// For how many seconds automatic snapshots are kept.
    pub automatic_max_age: u64,
    /// Only for the server's own key.
    pub process: Option<ServerProcess>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ServerProcess {
    pub pid: i32,
    /// Random, and new at each start.
    pub instance: String,
    pub data_dir: String,
    /// As seen from the server's machine. Absent for a private server.
    pub url: Option<String>,
    /// Of all tenants, as are the running `commands`.
    pub sandboxes: u64,
    pub commands: u64,
}

/// Where a program that cannot use the Unix socket reaches the server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ServerAddress {
    /// As seen from the server's machine.
    pub url: String,
    /// Sandboxes' ports are at `PORT-SANDBOX.` and this, which may end in a port.
    pub domain: String,
    /// Whether the key that the request came with holds there too.
    pub takes_key: bool,
    /// A client started the server, and it ends once idle.
    pub is_private: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Sandboxes run, but without some feature.
    Limited,
    /// Sandboxes cannot run.
    Missing,
}

/// One thing that Sandbank needs of a machine, as `sandbank doctor` found it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Check {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

/// Whether `text` has the form of a sandbox's id.
pub fn is_sandbox_id(text: &str) -> bool {
    crate::is_id("sb", text)
}
