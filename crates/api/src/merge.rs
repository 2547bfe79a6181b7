//! Undo and merge, which are one three-way merge of files.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::RawPath;

/// What to do where both sides changed the same thing. Ours is the sandbox as it is now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    /// Change nothing, and fail with `conflict`.
    #[default]
    Fail,
    Ours,
    Theirs,
    /// Put both versions in a text file, between git's markers. Of anything else, keep ours.
    Markers,
}

/// Takes back one step's changes, and keeps all later ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UndoStep {
    /// Its id in the log. The default is the latest step that is not undone yet.
    pub step: Option<String>,
    /// With no `step`: look no further back than this `at_ms`.
    pub since_ms: u64,
    /// Only these paths, with all that is below them. The default is everything.
    pub paths: Option<Vec<RawPath>>,
    pub on_conflict: OnConflict,
    /// End the processes that would make the call `busy`.
    pub stop_processes: bool,
}

/// Brings in what another sandbox or a snapshot has changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MergeFrom {
    /// Required: an id or a name. Where a sandbox and a snapshot have one name, it means the sandbox.
    pub other: String,
    /// Only these paths, with all that is below them. The default is everything.
    pub paths: Option<Vec<RawPath>>,
    pub on_conflict: OnConflict,
    /// End the processes that would make the call `busy`.
    pub stop_processes: bool,
}

/// What a snapshot descends from, by which a merge finds its base.
///
/// A *line* is a run of one sandbox's snapshots. A fork starts one, and so does a whole restore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Lineage {
    /// The line that it is on. The default is the sandbox's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<String>,
    /// Its place on that line, for a snapshot that names another. The default is `created_at_ms`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_ms: Option<u64>,
    /// The last snapshot of each other line whose changes it has, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<Ancestor>,
}

impl Lineage {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Ancestor {
    pub line: String,
    pub at_ms: u64,
    pub snapshot: String,
    /// Only its changes to these were merged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<RawPath>>,
}
