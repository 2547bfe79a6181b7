//! `sandbank snapshot`

use sandbank_api::{ListSnapshots, Result, SnapshotInfo, TakeSnapshot, TransferReport};

use crate::progress::tell_skipped;
use crate::stdio::{note, print_json, print_line, print_table, printable, size, timestamp};
use crate::{failure, signals};

#[derive(clap::Args)]
#[command(
    override_usage = "sandbank snapshot [OPTIONS] <ID>\n       sandbank snapshot --from <SNAPSHOT> --name <NAME>\n       sandbank snapshot --list [--all] [ID]\n       sandbank snapshot --rm <SNAPSHOT>..."
)]
pub struct Arguments {
    /// The sandbox
    #[arg(required_unless_present_any = ["from", "list", "rm"])]
    id: Option<String>,
    /// A name that serves wherever the snapshot's id does; of several, the newest is meant
    #[arg(long)]
    name: Option<String>,
    /// Leave out what this .gitignore line matches; a leading / is the sandbox's root
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Keep this variable in it, although it looks like a credential
    #[arg(long, value_name = "NAME", conflicts_with_all = ["from", "list", "rm"])]
    keep_env: Vec<String>,
    /// Give --name to a new snapshot with this one's files
    #[arg(long, value_name = "SNAPSHOT", requires = "name")]
    #[arg(conflicts_with_all = ["id", "exclude", "list", "rm"])]
    from: Option<String>,
    /// List the snapshots, or those of one sandbox
    #[arg(long, conflicts_with_all = ["name", "exclude"])]
    list: bool,
    /// List the automatic ones too
    #[arg(long, requires = "list")]
    all: bool,
    /// Remove snapshots; `gc` then frees their space
    #[arg(long, value_name = "SNAPSHOT", num_args = 1..)]
    #[arg(conflicts_with_all = ["id", "name", "exclude", "list", "all", "json"])]
    rm: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let Arguments { id, name, exclude, keep_env, from, list, all, rm, json } = arguments;
    let (client, control) = (crate::client()?, signals::control());
    if let (Some(from), Some(name)) = (&from, &name) {
        return tell(&client.snapshot(from).name(name, &control)?, json);
    }
    match id {
        _ if list => {
            let mut request = ListSnapshots::default();
            (request.sandbox, request.all) = (id, all);
            let snapshots = client.snapshots(&request, &control)?;
            let heading = ["ID", "CREATED", "SANDBOX", "STORED", "NAME"].map(String::from);
            let rows: Vec<_> = [heading].into_iter().chain(snapshots.iter().map(row)).collect();
            if json { print_json(&snapshots) } else { print_table(&rows) }.map(|()| 0)
        }
        Some(id) => {
            let mut request = TakeSnapshot::default();
            (request.name, request.exclude, request.keep_env) = (name, exclude, keep_env);
            tell(&client.sandbox(&id).snapshot(&request, &control)?, json)
        }
        None => failure::for_each(&rm, |snapshot| client.snapshot(snapshot).delete(&control)),
    }
}

/// Prints the id of a new snapshot, and what it left out.
pub fn tell(snapshot: &SnapshotInfo, json: bool) -> Result<u8> {
    if json {
        return print_json(snapshot).map(|()| 0);
    }
    print_line(printable(&snapshot.id))?;
    if !snapshot.settings.withheld.is_empty() {
        let names = printable(&snapshot.settings.withheld.join(", "));
        note(format_args!("left out as credentials: {names}; --keep-env NAME keeps one"));
    }
    let (skipped, skipped_count) = (snapshot.skipped.clone(), snapshot.skipped_count);
    tell_skipped(&TransferReport { skipped, skipped_count, ..TransferReport::default() });
    Ok(0)
}

fn row(snapshot: &SnapshotInfo) -> [String; 5] {
    let unnamed = if snapshot.automatic { "(automatic)" } else { "-" };
    [
        printable(&snapshot.id),
        timestamp(snapshot.created_at_ms as i64),
        printable(snapshot.sandbox.as_deref().unwrap_or("-")),
        size(snapshot.stored_bytes),
        printable(snapshot.name.as_deref().unwrap_or(unnamed)),
    ]
}
