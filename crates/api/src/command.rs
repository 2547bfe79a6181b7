//! Commands that run in a sandbox.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::RawPath;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

/// Starts a command. Give either `argv` or `script`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StartCommand {
    /// A program, looked up in `PATH`, and its arguments.
    pub argv: Vec<RawPath>,
    /// Text for `bash -c`, or for `sh -c` in an image without bash.
    pub script: Option<RawPath>,
    /// The default is the sandbox's.
    pub user: Option<String>,
    /// The default is the sandbox's.
    pub cwd: Option<RawPath>,
    /// Added to the sandbox's environment.
    pub env: BTreeMap<String, String>,
    /// Keep standard input open for the `stdin` call. Otherwise it is empty.
    pub stdin: bool,
    /// Run on a terminal of this size. All output then counts as standard output.
    pub pty: Option<TerminalSize>,
    /// Kill the command and all its children after this many seconds.
    pub timeout: Option<f64>,
    /// Take a snapshot before the command and another after it. A tracked sandbox always does.
    pub track: bool,
    /// Keep the output from its first byte, on the server's disk, so that it can be replayed whole
    /// and the command waits for no reader.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_output: bool,
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    /// The exit status; 128 plus the signal's number if a signal ended it.
    pub code: i32,
    pub signal: Option<i32>,
    /// It was killed at its timeout.
    pub timed_out: bool,
    /// It ran into the sandbox's memory limit.
    pub out_of_memory: bool,
    /// It was killed because its sandbox or the server stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CommandInfo {
    /// Also that of its step in the log.
    pub id: String,
    /// As seen inside the sandbox.
    pub pid: u32,
    pub argv: Vec<RawPath>,
    pub script: Option<RawPath>,
    /// For a run of code, which is then the `script`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub language: Option<String>,
    pub user: String,
    pub cwd: RawPath,
    pub pty: bool,
    /// Milliseconds since the Unix epoch.
    pub started_at_ms: u64,
    /// Absent while it runs.
    pub exit: Option<Exit>,
    /// With `track`, here or on the sandbox.
    pub tracking: Option<Box<crate::Tracking>>,
    /// In a tracked sandbox: why its changes could not be recorded. It ran all the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap: Option<Box<crate::Error>>,
}

/// What a command's stream carries besides output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CommandEvent {
    /// Always first.
    Started(CommandInfo),
    /// This many bytes of output are no longer kept. They count toward the offset.
    Dropped {
        bytes: u64,
    },
    Keepalive {},
    /// Last, after all output.
    Exited(Exit),
    /// Last, if the sandbox went away first.
    Error(crate::Error),
}

/// The end of what a command has printed so far.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct OutputTail {
    /// Both outputs together. What is not UTF-8 becomes U+FFFD.
    pub text: String,
    /// How many bytes came before it.
    pub omitted: u64,
}

/// Signals a command and all its children.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SignalCommand {
    /// The default is 9 (`SIGKILL`), and then the call returns only when all of them are gone.
    pub signal: Option<i32>,
}
