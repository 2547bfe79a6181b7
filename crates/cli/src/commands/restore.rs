//! `sandbank restore`

use std::ffi::OsString;

use sandbank_api::{RestoreReport, RestoreSnapshot, Result};

use crate::arguments::raw;
use crate::stdio::{counted, print_json, print_line, printable};
use crate::{signals, steps};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// The snapshot's id or name
    snapshot: String,
    /// Only these files and folders [default: everything]
    #[arg(value_name = "PATH")]
    paths: Vec<OsString>,
    /// Kill the processes that use what would be replaced, where the call would else fail
    #[arg(long)]
    stop_processes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { id, snapshot, paths, stop_processes, json }: Arguments) -> Result<u8> {
    let mut request = RestoreSnapshot::default();
    (request.snapshot, request.stop_processes) = (snapshot, stop_processes);
    request.paths = (!paths.is_empty()).then(|| paths.iter().map(|path| raw(path)).collect());
    let report = crate::client()?.sandbox(&id).restore(&request, &signals::control())?;
    let undo = printable(&format!("sandbank restore {id} {}", report.before.id));
    let text = format!("restored {}; to undo: {undo}", counted(report.changed, "path"));
    if json { print_json(&report) } else { print_line(text + &remarks(&report)) }.map(|()| 0)
}

/// What was done about running processes, and which mounts were left. Each line starts with a line end.
pub fn remarks(report: &RestoreReport) -> String {
    let stopped = (report.stopped.iter()).map(|process| {
        format!("\nkilled process {} ({})", process.pid, printable(&process.command))
    });
    let left = (report.in_use.iter())
        .map(|path| format!("\nleft {path} as it is: a process is writing to it"));
    let mounts = steps::uncovered(&report.uncovered).map(|mounts| format!("\n{mounts}"));
    stopped.chain(left).chain(mounts).collect()
}
