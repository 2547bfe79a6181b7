//! `sandbank log`

use sandbank_api::{LogEntry, LogEvent, Result};

use super::exec::{command_line, state};
use crate::signals;
use crate::stdio::{print_json, print_table, printable, timestamp};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { id, json }: Arguments) -> Result<u8> {
    let log = crate::client()?.sandbox(&id).log(&signals::control())?;
    let heading = ["TIME", "EVENT", "BEFORE", "AFTER", "DETAIL"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(log.iter().map(row)).collect();
    if json { print_json(&log) } else { print_table(&rows) }.map(|()| 0)
}

fn row(entry: &LogEntry) -> [String; 5] {
    let (event, before, after, detail) = match &entry.event {
        LogEvent::Command { command } => {
            let tracking = command.tracking.as_deref();
            let before = tracking.map(|tracking| &tracking.before.id);
            let after = tracking.and_then(|tracking| tracking.after.as_ref());
            let detail = format!("{} ({})", command_line(command), state(command));
            ("command", before, after.map(|after| &after.id), detail)
        }
        LogEvent::Snapshot { snapshot } => {
            let name = printable(snapshot.name.as_deref().unwrap_or("-"));
            ("snapshot", None, Some(&snapshot.id), name)
        }
        LogEvent::Restore { snapshot, paths, before } => {
            let paths: Vec<_> = paths.iter().flatten().map(ToString::to_string).collect();
            let what = if paths.is_empty() { "everything".into() } else { paths.join(" ") };
            ("restore", Some(before), None, format!("{what} from {}", printable(snapshot)))
        }
    };
    let id = |id: Option<&String>| printable(id.map_or("-", String::as_str));
    [timestamp(entry.at_ms as i64), event.into(), id(before), id(after), detail]
}
