//! The steps of a log, as they are stored.

use sandbank_api::{LogEntry, RawPath};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    #[serde(flatten)]
    pub entry: LogEntry,
    /// What the step itself changed, oldest first. A command has several if other steps
    /// fell within it, and a step that changed nothing has none.
    #[serde(default)]
    pub spans: Vec<Span>,
}

/// The difference between two snapshots, or a part of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Span {
    pub before: String,
    pub after: String,
    /// Only these paths, with all that is below them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only: Option<Vec<RawPath>>,
    /// Not these paths, nor what is below them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<RawPath>,
    /// While its step is open: when the youngest of the commands that share it began.
    #[serde(skip)]
    pub youngest_ms: u64,
}

/// A step's place in its log: its time, and its id.
pub type Position = (u64, String);

impl Step {
    pub fn position(&self) -> Position {
        (self.entry.at_ms, self.entry.id.clone())
    }
}
