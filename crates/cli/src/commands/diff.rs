//! `sandbank diff`

use std::ffi::OsString;
use std::io::{BufWriter, Write};

use sandbank_api::{Compare, Context, Error, Result};

use crate::arguments::raw;
use crate::holder::Holder;
use crate::stdio::{STDOUT, print_json, printable};
use crate::{changes, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// The older state
    #[arg(value_name = "SNAPSHOT")]
    from: String,
    /// The newer one: a snapshot, or a sandbox as it is now [default: the sandbox that the first
    /// was taken of]
    #[arg(value_name = "SNAPSHOT|ID")]
    to: Option<String>,
    /// Only what is in this folder. A patch's paths start there [default: /, or /workspace for a
    /// patch]
    #[arg(long, value_name = "PATH")]
    root: Option<OsString>,
    /// Print a patch that `git apply` accepts
    #[arg(long, conflicts_with = "json")]
    patch: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { from, to, root, patch, json }: Arguments) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    let Holder::Snapshot(older) = Holder::find(&client, &from)? else {
        let id = printable(&from);
        return Err(Error::invalid(format!(
            "{id} is a sandbox; write `sandbank diff SNAPSHOT {id}`, with one from `sandbank log {id}`"
        )));
    };
    let older = older.info(&control)?;
    let to = to.or(older.sandbox).ok_or_else(|| {
        Error::invalid("the snapshot was imported; name a snapshot or sandbox to compare it with")
    })?;
    let mut request = Compare::default();
    (request.from, request.root) = (older.id, root.as_deref().map(raw));
    match Holder::find(&client, &to)? {
        Holder::Sandbox(_) => request.sandbox = Some(to),
        Holder::Snapshot(_) => request.to = Some(to),
    }
    if patch {
        return changes::print_patch(&client, &request, STDOUT).map(|()| 0);
    }
    let (mut listed, mut lines) = (Vec::new(), BufWriter::new(STDOUT));
    let mut show = |change| {
        if !json {
            return writeln!(lines, "{}", changes::line(&change)).typed();
        }
        listed.push(change);
        Ok(())
    };
    client.diff(&request, &mut show, &control)?;
    if json { print_json(&listed) } else { lines.flush().typed() }.map(|()| 0)
}
