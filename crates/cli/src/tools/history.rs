//! Snapshots, diffs and forks.

use rmcp::schemars::{self, JsonSchema};
use sandbank_api::{Change, Compare, ForkSandbox, RawPath, Result, TakeSnapshot, WORKSPACE};
use sandbank_client::Control;
use serde::Deserialize;

use super::bounded::{Lines, clipped};
use super::{Action, Bench};
use crate::summary::{self, Folds};

const MAX_CHANGES: usize = 100;
const MAX_NAMES: usize = 500;

fn comparison(bench: &Bench, from: &str, to: Option<String>) -> Compare {
    let mut request = Compare::default();
    request.sandbox = to.is_none().then(|| bench.sandbox.id().into());
    (request.from, request.to) = (from.into(), to);
    request
}

fn listed(bench: &Bench, request: &Compare, control: &Control) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    let mut keep = |change| {
        changes.push(change);
        Ok(())
    };
    bench.sandbox.client().diff(request, &mut keep, control)?;
    Ok(changes)
}

/// A summary of the paths that differ, if any does. With no `to`, up to now.
pub fn changes(
    bench: &Bench,
    from: &str,
    to: Option<String>,
    control: &Control,
) -> Result<Option<String>> {
    let changes = listed(bench, &comparison(bench, from, to), control)?;
    Ok((!changes.is_empty()).then(|| summarized(&changes, MAX_CHANGES)))
}

/// New and removed folders are folded too, if there would else be over `most` lines.
pub fn summarized(changes: &[Change], most: usize) -> String {
    let mut lines = summary::all_lines(changes);
    if lines.len() > most {
        let cut = |count| format!("[cut: {count} more paths changed]");
        lines = summary::lines(changes, &WORKSPACE.into(), most, cut);
    }
    clipped(&(lines.join("\n") + "\n"))
}

pub fn paths(given: Vec<String>) -> Vec<RawPath> {
    given.into_iter().map(Into::into).collect()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    /// Serves wherever the id does, until this server ends.
    name: Option<String>,
}

impl Action for Snapshot {
    const NAME: &str = "snapshot";
    const DESCRIPTION: &str = "Save the files as they are now, for a later diff, undo or fork.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let id = bench.sandbox.snapshot(&TakeSnapshot::default(), control)?.id;
        self.name.into_iter().for_each(|name| bench.name(name, id.clone()));
        Ok(format!("took the snapshot {id}"))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// An id or a name. The default is the sandbox as you found it.
    snapshot: Option<String>,
    /// Only these files and folders.
    #[serde(default)]
    paths: Vec<String>,
    /// List the paths, and leave out the lines.
    #[serde(default)]
    names_only: bool,
}

impl Action for Diff {
    const NAME: &str = "diff";
    const DESCRIPTION: &str = "Show what has changed since a snapshot, as a unified diff. Caches, logs, temporary and ignored files are only named, unless they are among the paths.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let from = bench.own_snapshot(self.snapshot.as_ref().unwrap_or(&bench.start), control)?;
        let mut request = comparison(bench, &from, None);
        request.paths = paths(self.paths);
        let changes = listed(bench, &request, control)?;
        let text = if self.names_only {
            if changes.is_empty() { String::new() } else { summarized(&changes, MAX_NAMES) }
        } else {
            (request.root, request.brief) = (Some("/".into()), true);
            let (mut lines, mut folds) = (Lines::new(0, u64::MAX, false), Folds::default());
            let written = bench.sandbox.client().patch(&request, &mut lines, control);
            lines.finish(written)?;
            if lines.is_cut {
                lines.text += "[cut: there is more; give paths, or names_only]\n";
            }
            changes.iter().for_each(|change| _ = folds.take(change));
            folds.lines().iter().fold(lines.text, |text, line| text + "# " + line + "\n")
        };
        Ok(if text.is_empty() { "[nothing has changed]".into() } else { text })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// Start from this snapshot. The default is the files as they are now.
    snapshot: Option<String>,
}

impl Action for Fork {
    const NAME: &str = "fork";
    const DESCRIPTION: &str =
        "Make an independent copy of the sandbox's files, with none of its processes.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let mut request = ForkSandbox::default();
        request.snapshot =
            self.snapshot.map(|given| bench.own_snapshot(&given, control)).transpose()?;
        Ok(format!(
            "to work in the fork, give any tool the sandbox {}",
            bench.fork(&request, control)?
        ))
    }
}
