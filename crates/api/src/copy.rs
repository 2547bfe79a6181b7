//! Folders of a client's machine, and the changes that pass between one and its copy in a sandbox.
//!
//! A *sent folder* is an automatic snapshot with the folder as its `/workspace`. It is only a cache:
//! the server may drop it at any time, and the client then sends the folder whole.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{OnConflict, RawPath, TransferReport};

/// The body is a [`Removals`] on one line, and then a tar of what is new or changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SendFolder {
    /// The sent folder that the body has the changes to. The default is an empty one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Removals {
    /// From the top of the folder. They go before the tar is unpacked.
    pub removed: Vec<RawPath>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SentFolder {
    pub snapshot: String,
    /// What was left out.
    pub report: TransferReport,
}

/// A sent folder, and its place in a sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FolderCopy {
    pub snapshot: String,
    pub path: RawPath,
    /// Only the file of this name in the folder, which is then itself at `path`.
    pub file: Option<RawPath>,
    /// What the client has but left out, from the top of the folder. It counts as unchanged.
    pub unsent: Vec<RawPath>,
    /// Links the two, so that changes can pass between them later. The copy then replaces what is
    /// at `path`, and does not merge into it.
    pub link: Option<CopyRules>,
}

/// What the client leaves out of a linked folder. The server only remembers it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CopyRules {
    pub exclude: Vec<String>,
    /// The credentials that are sent.
    pub include: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LinkedFolder {
    pub path: RawPath,
    pub rules: CopyRules,
}

/// Merges a sandbox's changes into a sent folder. All paths but the folder's start at that folder.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PlanApply {
    /// The client's folder as it is now.
    pub folder: FolderCopy,
    /// Take all changes from the first of these snapshots to the second. The default is those to a
    /// linked folder since it was brought in, less `.git`, new caches and what git ignores.
    pub between: Option<Vec<String>>,
    /// Take back the last apply instead.
    pub undo: bool,
    /// Only these, even if they are ignored. The default is everything.
    pub paths: Vec<RawPath>,
    pub except: Vec<RawPath>,
    /// More lines of a `.gitignore` at the top.
    pub ignore: Vec<String>,
    /// Files that git tracks although a rule ignores them.
    pub tracked: Vec<RawPath>,
    pub on_conflict: OnConflict,
}

/// The client is to make the changes from `ours` to `merged`. Paths are absolute, in the sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ApplyPlan {
    /// The copy's path, with no link in it.
    pub top: RawPath,
    pub snapshots: PlanSnapshots,
    /// Those that `on_conflict` settled.
    pub conflicts: Vec<RawPath>,
    /// Caches, logs and the like that both sides changed. The client's stay.
    pub kept: Vec<RawPath>,
    /// The outermost ignored paths that have changes.
    pub ignored: Vec<RawPath>,
    /// Git's hooks and settings that have changes.
    pub git_settings: Vec<RawPath>,
    /// For an undo: the note of that apply.
    pub note: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct PlanSnapshots {
    pub base: String,
    pub ours: String,
    pub merged: String,
    /// For a linked folder: its base once the whole plan is carried out.
    pub next_base: Option<String>,
}

/// Records that the client has carried out a plan for a linked folder.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RecordApply {
    pub path: RawPath,
    pub snapshots: PlanSnapshots,
    /// The changes that it did not make, from the top of the folder. They go on waiting.
    pub except: Vec<RawPath>,
    /// The plan was an undo.
    pub undo: bool,
    /// With one, this is the apply that an undo takes back. It is the client's own text.
    pub note: Option<String>,
}

/// What came of merging the client's changes into a linked folder's copy.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct BroughtIn {
    pub changed: u64,
    /// The sandbox's versions stayed, and these still conflict.
    pub conflicts: Vec<RawPath>,
    /// The files of the git refs under which the client's commits are, if both sides made some.
    pub refs: Vec<RawPath>,
}
