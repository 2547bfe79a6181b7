//! Snapshots, and what changed between them.
//!
//! Wherever a request names a snapshot, it takes its id or its name. Of several with one name, the
//! newest is meant.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Compression, FileKind, NetworkRules, RawPath, Skipped};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SnapshotInfo {
    pub id: String,
    pub name: Option<String>,
    /// The snapshot that the sandbox last took, was restored to, or started from.
    pub parent: Option<String>,
    /// The sandbox that it was taken of. Absent for an import.
    pub sandbox: Option<String>,
    /// Taken by another call for its own needs, and removed in time.
    pub automatic: bool,
    pub image: String,
    /// Tells one state of the image from another. A start on a different one warns.
    pub image_fingerprint: String,
    /// Milliseconds since the Unix epoch.
    pub created_at_ms: u64,
    /// What it was told to leave out. A restore or a diff leaves these paths alone.
    pub exclude: Vec<String>,
    /// The first 10,000 things left out, by absolute path.
    pub skipped: Vec<Skipped>,
    pub skipped_count: u64,
    /// How much the store grew by.
    pub stored_bytes: u64,
    /// The caller's own notes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// When its retention ends, in milliseconds since the Unix epoch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at_ms: Option<u64>,
    /// Whose it is. Absent for the server's own key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// The rules that it was taken under, if they closed anything. A sandbox that starts from it
    /// has them, unless it is given others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkRules>,
    #[serde(default, skip_serializing_if = "crate::Lineage::is_empty")]
    pub lineage: crate::Lineage,
    /// What a sandbox that starts from it has, unless it is given others.
    #[serde(default, skip_serializing_if = "crate::TemplateSettings::is_empty")]
    pub settings: crate::TemplateSettings,
}

impl SnapshotInfo {
    pub fn has_expired(&self) -> bool {
        self.expires_at_ms.is_some_and(|deadline| deadline <= crate::now_ms())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TakeSnapshot {
    pub name: Option<String>,
    /// Gitignore rules. One that starts with `/` starts at the sandbox's root, one with a slash
    /// further in at the sandbox's folder, and any other matches anywhere.
    pub exclude: Vec<String>,
    /// The caller's own notes, shown in listings.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// Delete the snapshot after this many seconds. The default is never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<f64>,
    /// Variables to keep although they look like credentials, or although it has no name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub keep_env: Vec<String>,
    /// In place of all of the sandbox's. An automatic one takes them too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<crate::TemplateSettings>,
    /// Make it an automatic one: unlisted, and removed in time. It then takes no other option.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub automatic: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ListSnapshots {
    /// Only those of this sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    /// The automatic ones too.
    pub all: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RestoreSnapshot {
    /// Required.
    pub snapshot: String,
    /// Only these paths, with all that is below them. The default is everything.
    pub paths: Option<Vec<RawPath>>,
    /// Kill the processes that would make the call `busy`, since they use what it replaces.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stop_processes: bool,
}

/// A process, as the sandbox sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ProcessInfo {
    pub pid: u32,
    /// The start of its command line.
    pub command: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RestoreReport {
    /// The files as they were just before. Restoring this undoes the restore.
    pub before: SnapshotInfo,
    /// How many paths were added, changed or removed.
    pub changed: u64,
    /// From an undo or a merge: the conflicts that `on_conflict` settled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<RawPath>,
    /// From an undo or a merge: caches, logs and the like that both sides changed. Ours stayed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<RawPath>,
    /// From a merge: the files of the git refs under which the other side's commits are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refs: Vec<RawPath>,
    /// What `stop_processes` killed.
    #[serde(default)]
    pub stopped: Vec<ProcessInfo>,
    /// Files that were left as they are, because a process is writing to them.
    #[serde(default)]
    pub in_use: Vec<RawPath>,
    /// The id of its own step in the log.
    #[serde(default)]
    pub step: String,
    /// Where a volume, a bucket or a grant is mounted. Nothing there was put back.
    #[serde(default)]
    pub uncovered: Vec<RawPath>,
}

/// Makes a sandbox with the files, environment, grants and limits of another.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ForkSandbox {
    /// The fork's own name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Start from this snapshot, not from the files as they are now.
    pub snapshot: Option<String>,
    /// Added to the original's.
    pub metadata: BTreeMap<String, String>,
    /// Delete the fork after this many seconds. The original's timeout is not inherited.
    pub timeout: Option<f64>,
}

/// Two states to compare. Give either `from` or `from_image`, and either `to` or `sandbox`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct Compare {
    /// The older snapshot, or the id of a sandbox for its files as they are now.
    pub from: String,
    /// In place of `from`: the image, with no sandbox's changes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub from_image: bool,
    /// The newer one, likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// Compare with this sandbox's files as they are now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    /// Only what is under this folder. The default is `/` for a diff. A patch's paths start
    /// there, and its default is where the work was: `/workspace`, unless that is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<RawPath>,
    /// Only these paths, with all that is below them. A diff takes either this or `root`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<RawPath>,
    /// For a reader who may stop early. A diff gives noise last, even after what its folders hold.
    /// A patch only counts noise, and only names binary files.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub brief: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    /// Its content, kind, mode, owner, attributes or, unless it is a folder, time.
    Modified,
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    /// Absolute.
    pub path: RawPath,
    pub kind: ChangeKind,
    /// What is at the path now or, if it was removed, what was.
    pub file_kind: FileKind,
    /// Absent for source, which is all else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub noise: Option<Noisy>,
}

/// Says that a path is one that programs make along the way, which a summary folds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Noisy {
    pub kind: NoiseKind,
    /// The outermost part of the path that is noise, such as the `.git` folder.
    pub top: RawPath,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum NoiseKind {
    /// A `.git` folder.
    Git,
    Cache,
    Temporary,
    Log,
    /// By a `.gitignore`.
    Ignored,
}

/// One line of a streamed diff, in which each folder comes before its content. A stream that ends
/// without `end` was cut.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeLine {
    Change(Change),
    Error(crate::Error),
    End {},
}

/// The snapshots around a tracked command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tracking {
    pub before: SnapshotInfo,
    /// There once the command has ended, unless `error` is.
    pub after: Option<SnapshotInfo>,
    /// Why no snapshot could be taken after the command.
    pub error: Option<crate::Error>,
    /// Where a volume, a bucket or a grant was mounted. The snapshots hold nothing of those.
    #[serde(default)]
    pub uncovered: Vec<RawPath>,
}

/// Streams a snapshot out as a tar.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ExportSnapshot {
    /// All that is in this folder, as a plain tar. The default is the whole snapshot: its changes
    /// to its image, in a form that an import restores exactly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<RawPath>,
    pub compression: Compression,
}

/// Makes a snapshot of a tar: one that an export made, or any other, as the content of `/workspace`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ImportSnapshot {
    /// The default is the name that it was exported with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// What a collection of garbage did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GcReport {
    /// Snapshots that were past their retention.
    pub snapshots_removed: u64,
    /// In the store.
    pub bytes_freed: u64,
    pub bytes_kept: u64,
}

/// What a check of the whole store found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct VerifyReport {
    pub snapshots: u64,
    /// How much was read and checked.
    pub bytes: u64,
    /// The first 1,000 faults. Empty if all is well.
    pub problems: Vec<String>,
    /// The ids of the snapshots that cannot be restored whole.
    pub damaged_snapshots: Vec<String>,
}
