//! `sandbank log`

use std::ffi::OsString;

use sandbank_api::{LogEntry, ReadLog, Result};

use crate::arguments::raw;
use crate::signals;
use crate::stdio::{print_json, print_table, printable, timestamp};
use crate::steps::{describe, remarks};
use crate::summary::of_step;

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// Only the steps that changed this file, or something in this folder
    path: Option<OsString>,
    /// Only this many steps: the newest
    #[arg(short = 'n', long, value_name = "COUNT")]
    limit: Option<u64>,
    /// Only the steps before this one
    #[arg(long, value_name = "STEP")]
    older_than: Option<String>,
    /// List the changed paths below each step
    #[arg(long)]
    changes: bool,
    /// List at most this many paths of each step
    #[arg(long, value_name = "COUNT")]
    max_changes: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let Arguments { id, path, limit, older_than, changes, max_changes, json } = arguments;
    let changes = changes || max_changes.is_some();
    let mut request = ReadLog::default();
    (request.path, request.limit, request.older_than) =
        (path.as_deref().map(raw), limit, older_than);
    request.max_changes = max_changes.or((!json && !changes).then_some(0));
    let log = crate::client()?.sandbox(&id).log(&request, &signals::control())?;
    if json {
        return print_json(&log).map(|()| 0);
    }
    let heading = ["STEP", "TIME", "CHANGES", "EVENT", "BEFORE", "AFTER", "DETAIL"];
    let mut rows = vec![heading.map(String::from)];
    for entry in &log {
        rows.push(row(entry));
        let listed = if changes { of_step(entry, usize::MAX) } else { Vec::new() };
        for text in remarks(entry).into_iter().chain(listed) {
            let mut below: [String; 7] = Default::default();
            below[6] = format!("  {text}");
            rows.push(below);
        }
    }
    print_table(&rows).map(|()| 0)
}

fn row(entry: &LogEntry) -> [String; 7] {
    let (event, detail) = describe(entry);
    let after = entry.after.as_ref().or((event == "snapshot").then_some(&entry.id));
    let id = |id: Option<&String>| printable(id.map_or("-", String::as_str));
    let count = match (&entry.before, entry.change_count, &entry.gap) {
        (_, 0, Some(_)) => "?".into(),
        (None, 0, None) => "-".into(),
        (_, count, _) => count.to_string(),
    };
    let (step, time) = (printable(&entry.id), timestamp(entry.at_ms as i64));
    [step, time, count, event.into(), id(entry.before.as_ref()), id(after), detail]
}
