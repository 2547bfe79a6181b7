//! `sandbank restore`

use std::ffi::OsString;

use sandbank_api::{RestoreSnapshot, Result};

use crate::arguments::raw;
use crate::signals;
use crate::stdio::{counted, print_json, print_line, printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// The snapshot's id or name
    snapshot: String,
    /// Only these files and folders [default: everything]
    #[arg(value_name = "PATH")]
    paths: Vec<OsString>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { id, snapshot, paths, json }: Arguments) -> Result<u8> {
    let mut request = RestoreSnapshot::default();
    request.snapshot = snapshot;
    request.paths = (!paths.is_empty()).then(|| paths.iter().map(|path| raw(path)).collect());
    let report = crate::client()?.sandbox(&id).restore(&request, &signals::control())?;
    let undo = printable(&format!("sandbank restore {id} {}", report.before.id));
    let text = format!("restored {}; to undo: {undo}", counted(report.changed, "path"));
    if json { print_json(&report) } else { print_line(text) }.map(|()| 0)
}
