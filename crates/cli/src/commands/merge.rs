//! `sandbank undo` and `sandbank merge`

use std::ffi::OsString;

use rmcp::schemars::{self, JsonSchema};
use sandbank_api::{MergeFrom, OnConflict, RawPath, RestoreReport, Result, UndoStep};
use serde::Deserialize;

use super::restore::remarks;
use crate::arguments::raw;
use crate::signals;
use crate::stdio::{counted, print_json, print_line, printable};

/// How many paths of each list are shown.
const MAX_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Undo {
    /// The sandbox
    id: String,
    /// The step's id, from `sandbank log` [default: the latest that is not undone yet]
    step: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Merge {
    /// The sandbox to change
    id: String,
    /// The sandbox or the snapshot whose changes it gets
    other: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// Only these files and folders [default: everything]
    #[arg(value_name = "PATH")]
    paths: Vec<OsString>,
    /// The same as a PATH; may be repeated
    #[arg(long = "path", value_name = "PATH")]
    named_paths: Vec<OsString>,
    /// What to do where both sides changed the same thing; ours is the sandbox as it is now
    #[arg(long, value_enum, default_value = "fail")]
    on_conflict: Choice,
    /// End the processes that hold something which would be replaced
    #[arg(long)]
    stop_processes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Default, clap::ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum Choice {
    #[default]
    Fail,
    Ours,
    Theirs,
    Markers,
}

impl From<Choice> for OnConflict {
    fn from(choice: Choice) -> Self {
        match choice {
            Choice::Fail => Self::Fail,
            Choice::Ours => Self::Ours,
            Choice::Theirs => Self::Theirs,
            Choice::Markers => Self::Markers,
        }
    }
}

impl Options {
    fn fields(&self) -> (Option<Vec<RawPath>>, OnConflict, bool) {
        let paths: Vec<_> = self.paths.iter().chain(&self.named_paths).map(|it| raw(it)).collect();
        ((!paths.is_empty()).then_some(paths), self.on_conflict.into(), self.stop_processes)
    }

    fn print(&self, id: &str, report: &RestoreReport) -> Result<u8> {
        let undo = printable(&format!("sandbank undo {id} {}", report.step));
        let changed = counted(report.changed, "path");
        let text = format!("changed {changed}; to take that back: {undo}{}", notes(report));
        if self.json { print_json(report) } else { print_line(text) }.map(|()| 0)
    }
}

/// What an undo or a merge has to say besides, each line after a newline.
pub fn notes(report: &RestoreReport) -> String {
    let mut text = String::new();
    for (label, paths) in
        [("conflict in", &report.conflicts), ("kept our", &report.kept), ("new ref", &report.refs)]
    {
        text.extend(paths.iter().take(MAX_SHOWN).map(|path| format!("\n{label} {path}")));
        if paths.len() > MAX_SHOWN {
            text += &format!("\n  and {} more", paths.len() - MAX_SHOWN);
        }
    }
    text + &remarks(report)
}

pub fn undo(Undo { id, step, options }: Undo) -> Result<u8> {
    let mut request = UndoStep::default();
    (request.paths, request.on_conflict, request.stop_processes) = options.fields();
    request.step = step;
    options.print(&id, &crate::client()?.sandbox(&id).undo(&request, &signals::control())?)
}

pub fn merge(Merge { id, other, options }: Merge) -> Result<u8> {
    let mut request = MergeFrom::default();
    (request.paths, request.on_conflict, request.stop_processes) = options.fields();
    request.other = other;
    options.print(&id, &crate::client()?.sandbox(&id).merge(&request, &signals::control())?)
}
