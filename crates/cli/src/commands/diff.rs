//! `sandbank diff`

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use sandbank_api::{Compare, Context, Error, ErrorCode, Result};

use super::apply::{WaitingArguments, show_waiting};
use crate::arguments::raw;
use crate::holder::Holder;
use crate::stdio::{STDOUT, print_json, printable};
use crate::summary::{Folds, line};
use crate::{changes, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// The older state: a snapshot, or a sandbox as it is now [default: show what is waiting in
    /// this checkout's sandbox; a path shows a part of that]
    #[arg(value_name = "SNAPSHOT|ID")]
    from: Option<String>,
    /// The newer one [default: the sandbox that the first was taken of]
    #[arg(value_name = "SNAPSHOT|ID")]
    to: Option<String>,
    /// Only what is in this folder. A patch's paths start there [default: /, or for a patch
    /// where the work was]
    #[arg(long, value_name = "PATH", requires = "from")]
    root: Option<OsString>,
    /// Print a patch that `git apply` accepts
    #[arg(long, conflicts_with = "json")]
    patch: bool,
    /// List each path in .git, caches and what git ignores, in place of one line for each kind
    #[arg(long, conflicts_with = "patch", requires = "from")]
    all: bool,
    /// Print JSON, with every path
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    waiting: WaitingArguments,
}

pub fn main(Arguments { from, to, root, patch, all, json, mut waiting }: Arguments) -> Result<u8> {
    let Some(from) = from else { return show_waiting(waiting, json) };
    let (client, control) = (crate::client()?, signals::control());
    let may_be_a_path =
        (from.contains('/') || Path::new(&from).exists()) && (root.is_none() && !all);
    let older = match Holder::find(&client, &from) {
        Err(error) if error.code == ErrorCode::SandboxGone && may_be_a_path => {
            waiting.paths.extend([from].into_iter().chain(to).map(PathBuf::from));
            return show_waiting(waiting, json);
        }
        found => found?,
    };
    if waiting.has_options() {
        let message = "--name, --stat, --color and --no-pager go with no snapshot or sandbox";
        return Err(Error::invalid(message));
    }
    let (from, to) = match (older, to) {
        (Holder::Sandbox(older), Some(to)) => (older.id().to_owned(), to),
        (Holder::Sandbox(_), None) => {
            let id = printable(&from);
            return Err(Error::invalid(format!(
                "{id} is a sandbox; name another, or write `sandbank diff SNAPSHOT {id}`, with one from `sandbank log {id}`"
            )));
        }
        (Holder::Snapshot(older), to) => {
            let older = older.info(&control)?;
            let imported =
                "the snapshot was imported; name a snapshot or sandbox to compare it with";
            (older.id, to.or(older.sandbox).ok_or_else(|| Error::invalid(imported))?)
        }
    };
    let mut request = Compare::default();
    (request.from, request.root) = (from, root.as_deref().map(raw));
    match Holder::find(&client, &to)? {
        Holder::Sandbox(_) => request.sandbox = Some(to),
        Holder::Snapshot(_) => request.to = Some(to),
    }
    if patch {
        return changes::print_patch(&client, &request, STDOUT).map(|()| 0);
    }
    let (mut listed, mut lines) = (Vec::new(), BufWriter::new(STDOUT));
    let mut folds = Folds::default();
    let mut show = |change| {
        if json {
            listed.push(change);
        } else if all || !folds.take(&change) {
            writeln!(lines, "{}", line(&change)).typed()?;
        }
        Ok(())
    };
    client.diff(&request, &mut show, &control)?;
    folds.lines().iter().try_for_each(|line| writeln!(lines, "{line}")).typed()?;
    if json { print_json(&listed) } else { lines.flush().typed() }.map(|()| 0)
}
