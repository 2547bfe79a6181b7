//! Snapshots, diffs, undo and forks.

use rmcp::schemars::{self, JsonSchema};
use sandbank_api::{Compare, Error, ForkSandbox, RawPath, RestoreSnapshot, Result, TakeSnapshot};
use sandbank_client::Control;
use serde::Deserialize;

use super::bounded::{Lines, MAX_BYTES};
use super::{Action, Bench};
use crate::changes::line;
use crate::commands::restore::remarks;
use crate::stdio::counted;

const MAX_CHANGES: u64 = 100;

fn comparison(bench: &Bench, from: &str, to: Option<String>) -> Compare {
    let mut request = Compare::default();
    request.sandbox = to.is_none().then(|| bench.sandbox.id().into());
    (request.from, request.to) = (from.into(), to);
    request
}

/// One line for each path that differs, if any does. With no `to`, up to now.
pub fn changes(
    bench: &Bench,
    from: &str,
    to: Option<String>,
    control: &Control,
) -> Result<Option<String>> {
    let (mut text, mut shown, mut more) = (String::new(), 0, 0u64);
    let mut keep = |change| {
        if shown < MAX_CHANGES && text.len() < MAX_BYTES {
            text += &(line(&change) + "\n");
            shown += 1;
        } else {
            more += 1;
        }
        Ok(())
    };
    bench.sandbox.client().diff(&comparison(bench, from, to), &mut keep, control)?;
    if more > 0 {
        text += &format!("[cut: {more} more paths changed]\n");
    }
    Ok((shown > 0).then_some(text))
}

fn paths(given: Vec<String>) -> Vec<RawPath> {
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
    const DESCRIPTION: &str = "Show what has changed since a snapshot, as a unified diff.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let from = bench.own_snapshot(self.snapshot.as_ref().unwrap_or(&bench.start), control)?;
        let (mut request, mut lines) =
            (comparison(bench, &from, None), Lines::new(0, u64::MAX, false));
        request.paths = paths(self.paths);
        let client = bench.sandbox.client();
        let written = if self.names_only {
            let mut keep = |change| {
                Ok(std::io::Write::write_all(&mut lines, (line(&change) + "\n").as_bytes())?)
            };
            client.diff(&request, &mut keep, control)
        } else {
            request.root = Some("/".into());
            client.patch(&request, &mut lines, control).map(drop)
        };
        lines.finish(written)?;
        Ok(match lines {
            Lines { is_cut: true, text, .. } => {
                text + "[cut: there is more; give paths, or names_only]"
            }
            Lines { seen: 0, .. } => "[nothing has changed]".into(),
            Lines { text, .. } => text,
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    /// Go back to this snapshot. The default is to before your last change, and on each further
    /// call the one before that.
    snapshot: Option<String>,
    /// Only these files and folders.
    paths: Option<Vec<String>>,
    /// Kill the processes that use what would be replaced. Otherwise they make the call fail.
    #[serde(default)]
    stop_processes: bool,
}

impl Action for Undo {
    const NAME: &str = "undo";
    const DESCRIPTION: &str =
        "Put files back as they were. Mounted buckets, volumes and grants are not affected.";
    const CHANGES_FILES: bool = true;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let is_step_back = self.snapshot.is_none() && self.paths.is_none();
        let last = || {
            bench
                .steps()
                .last()
                .cloned()
                .ok_or_else(|| Error::invalid("there is no change to undo"))
        };
        let mut request = RestoreSnapshot::default();
        request.snapshot =
            self.snapshot.map_or_else(last, |given| bench.own_snapshot(&given, control))?;
        (request.paths, request.stop_processes) = (self.paths.map(paths), self.stop_processes);
        let report = bench.sandbox.restore(&request, control)?;
        let remarks = remarks(&report);
        let (count, before) = (counted(report.changed, "path"), report.before.id);
        match is_step_back {
            true => drop(bench.steps().pop()),
            false => bench.steps().push(before.clone()),
        }
        let lines = changes(bench, &before, None, control).ok().flatten().unwrap_or_default();
        Ok(format!("put {count} back; to redo, undo to the snapshot {before}{remarks}\n{lines}"))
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
