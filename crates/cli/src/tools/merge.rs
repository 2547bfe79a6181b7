//! Undo and merge.

use rmcp::schemars::{self, JsonSchema};
use sandbank_api::{Error, MergeFrom, RestoreReport, RestoreSnapshot, Result, UndoStep};
use sandbank_client::Control;
use serde::Deserialize;

use super::history::{changes, paths};
use super::{Action, Bench};
use crate::commands::merge::{Choice, notes};
use crate::stdio::counted;

fn tell(bench: &Bench, report: &RestoreReport, control: &Control) -> String {
    let (count, step) = (counted(report.changed, "path"), &report.step);
    let lines = changes(bench, &report.before.id, None, control).ok().flatten().unwrap_or_default();
    format!("changed {count}; to take that back, undo the step {step}{}\n{lines}", notes(report))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    /// Its id, from the log. The default is the last change, and on each further call the one
    /// before that.
    step: Option<String>,
    /// In place of a step: go back to this snapshot, and lose all later changes.
    snapshot: Option<String>,
    /// Only these files and folders.
    paths: Option<Vec<String>>,
    /// For lines or files that were changed again later. Ours is the sandbox as it is now. The
    /// default is to fail, and change nothing.
    on_conflict: Option<Choice>,
    /// Kill the processes that use what would be replaced. Otherwise they make the call fail.
    #[serde(default)]
    stop_processes: bool,
}

impl Action for Undo {
    const NAME: &str = "undo";
    const DESCRIPTION: &str = "Take back the changes of one step, and keep all later ones. \
        Mounted buckets, volumes and grants are not affected.";
    const CHANGES_FILES: bool = true;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let report = match self.snapshot {
            Some(_) if self.step.is_some() || self.on_conflict.is_some() => {
                return Err(Error::invalid("snapshot goes with neither step nor on_conflict"));
            }
            Some(snapshot) => {
                let mut request = RestoreSnapshot::default();
                request.snapshot = bench.own_snapshot(&snapshot, control)?;
                (request.paths, request.stop_processes) =
                    (self.paths.map(paths), self.stop_processes);
                bench.sandbox.restore(&request, control)?
            }
            None => {
                let mut request = UndoStep::default();
                (request.step, request.since_ms) = (self.step, bench.since_ms);
                (request.paths, request.stop_processes) =
                    (self.paths.map(paths), self.stop_processes);
                request.on_conflict = self.on_conflict.unwrap_or_default().into();
                bench.sandbox.undo(&request, control)?
            }
        };
        Ok(tell(bench, &report, control))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Merge {
    /// The id of the fork, or the snapshot, whose changes to bring in.
    other: String,
    /// Only these files and folders.
    paths: Option<Vec<String>>,
    /// For lines or files that both sides changed. Ours is the sandbox that is merged into. The
    /// default is to fail, and change nothing.
    on_conflict: Option<Choice>,
    /// Kill the processes that use what would be replaced. Otherwise they make the call fail.
    #[serde(default)]
    stop_processes: bool,
}

impl Action for Merge {
    const NAME: &str = "merge";
    const DESCRIPTION: &str =
        "Bring in what a fork has changed, line by line, and keep this sandbox's own changes.";
    const CHANGES_FILES: bool = true;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let mut request = MergeFrom::default();
        request.other = match bench.is_own_sandbox(&self.other) {
            true => self.other,
            false => bench.own_snapshot(&self.other, control)?,
        };
        (request.paths, request.stop_processes) = (self.paths.map(paths), self.stop_processes);
        request.on_conflict = self.on_conflict.unwrap_or_default().into();
        Ok(tell(bench, &bench.sandbox.merge(&request, control)?, control))
    }
}
