//! A sandbox's log: the steps that were taken in it, and what each one changed.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Change, CommandInfo, Error, RawPath, SnapshotInfo};

/// One step: something that was done in a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LogEntry {
    /// For a command or a snapshot, that one's id. A fork's inherited steps keep theirs.
    pub id: String,
    /// When it began, in milliseconds since the Unix epoch.
    pub at_ms: u64,
    #[serde(flatten)]
    pub event: LogEvent,
    /// The id of a snapshot of the files just before it. Absent if it was not tracked.
    #[serde(default)]
    pub before: Option<String>,
    /// The same, for just after it.
    #[serde(default)]
    pub after: Option<String>,
    /// It has not ended, so its changes are those so far.
    #[serde(default)]
    pub running: bool,
    /// Up to 100,000, each folder before its content. Noise is left out before source is.
    #[serde(default)]
    pub changes: Vec<Change>,
    #[serde(default)]
    pub change_count: u64,
    /// The first 100 other steps that were under way meanwhile. Commands that overlap each list
    /// all that changed while both ran.
    #[serde(default)]
    pub overlaps: Vec<String>,
    /// Where a volume, a bucket or a grant was mounted. What changed there is not recorded.
    #[serde(default)]
    pub uncovered: Vec<RawPath>,
    /// The hosts that the sandbox connected to meanwhile.
    #[serde(default)]
    pub contacted: Vec<String>,
    /// The hosts that it was refused meanwhile.
    #[serde(default)]
    pub refused: Vec<String>,
    /// Why its changes could not be recorded. They show in a later step, once recording works.
    #[serde(default)]
    pub gap: Option<Error>,
}

impl LogEntry {
    /// One that has changed nothing yet.
    pub fn new(id: String, at_ms: u64, event: LogEvent) -> Self {
        Self {
            id,
            at_ms,
            event,
            before: None,
            after: None,
            running: false,
            changes: Vec::new(),
            change_count: 0,
            overlaps: Vec::new(),
            uncovered: Vec::new(),
            contacted: Vec::new(),
            refused: Vec::new(),
            gap: None,
        }
    }
}

/// What caused a step. `paths` is absent where a call was not limited to some.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "a box would break programs that build one")]
pub enum LogEvent {
    Command {
        command: Box<CommandInfo>,
    },
    File {
        call: FileCall,
        /// Absolute, as the call named them. A rename has its source and its target.
        paths: Vec<RawPath>,
    },
    Snapshot {
        snapshot: SnapshotInfo,
    },
    Restore {
        snapshot: String,
        paths: Option<Vec<RawPath>>,
    },
    Undo {
        /// The step that it took back.
        step: String,
        paths: Option<Vec<RawPath>>,
    },
    Merge {
        /// Absent if a snapshot was merged.
        sandbox: Option<String>,
        snapshot: String,
        paths: Option<Vec<RawPath>>,
    },
    /// Changes that no other step explains, such as those of a process that a command left behind.
    Unexplained,
}

/// A file call that changes something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileCall {
    /// Also an upload of a file, and a batch.
    Write,
    /// Also an upload of a folder.
    Import,
    Remove,
    MakeDir,
    Rename,
    Chmod,
    Chown,
    Symlink,
    AddUser,
    AddGroup,
}

impl FileCall {
    /// As JSON spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Write => "write",
            Self::Import => "import",
            Self::Remove => "remove",
            Self::MakeDir => "make_dir",
            Self::Rename => "rename",
            Self::Chmod => "chmod",
            Self::Chown => "chown",
            Self::Symlink => "symlink",
            Self::AddUser => "add_user",
            Self::AddGroup => "add_group",
        }
    }
}

/// Which steps to list. They always come oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ReadLog {
    /// Only the steps that changed this path, or something below it. No link is followed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<RawPath>,
    /// Only this many: the newest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
    /// Only the steps before the one with this id. The first of one page leads to the next page.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub older_than: Option<String>,
    /// List at most this many changes of each step. `change_count` counts them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_changes: Option<u64>,
    /// Take no new look at the files, which costs a snapshot while a process writes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub as_recorded: bool,
}
