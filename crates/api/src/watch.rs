//! Changes to files, as they happen.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::RawPath;
use crate::file::file_request;

file_request! {
    /// Streams the changes in a folder, or to one file.
    WatchFiles {
        /// Watch the folders below too. The default is true.
        recursive: Option<bool>,
        /// Replay what came after the event with this cursor.
        cursor: Option<String>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Created,
    Modified,
    Removed,
    /// Moved from `old_path` to `path`, both inside the watch.
    Renamed,
    /// The mode, owner, times or extended attributes changed.
    Metadata,
    /// Events under `path` were lost. List it again.
    Overflow,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FileEvent {
    pub kind: EventKind,
    /// Absolute.
    pub path: RawPath,
    pub old_path: Option<RawPath>,
    pub is_directory: bool,
    /// With `removed`: it was not deleted, but moved out of the watch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moved_out: bool,
    /// Pass this to a new watch to receive what came after this event.
    pub cursor: String,
}

/// One line of a watch's stream. A stream that ends without `end` or `error` was cut.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WatchLine {
    /// Always first: the watch is armed, and stands at this cursor.
    Armed {
        cursor: String,
    },
    Event(FileEvent),
    Keepalive {},
    Error(crate::Error),
    /// The watched folder is gone, so nothing more can happen.
    End {},
}
