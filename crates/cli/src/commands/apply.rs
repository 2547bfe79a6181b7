//! `sandbank apply`, and the half of `sandbank diff` that shows what it would do.

use std::path::PathBuf;

use sandbank_api::Result;

use super::merge::Choice;
use crate::copy_back::{Checkout, Choices};
use crate::patch_view::{Colour, show_patch, show_stat};
use crate::stdio::print_json;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only these files and folders. An ignored one comes only if it is named [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The checkout's sandbox of this name, as given to `sandbank work`
    #[arg(long)]
    name: Option<String>,
    /// Show each file's change, and ask whether to take it
    #[arg(short, long)]
    interactive: bool,
    /// Take back the last apply, and keep your edits since
    #[arg(long, conflicts_with_all = ["paths", "interactive", "no_hold_back", "no_commits"])]
    undo: bool,
    /// What to do where you and the sandbox changed the same thing. Ours is your version
    #[arg(long, value_name = "CHOICE", default_value = "fail")]
    on_conflict: Choice,
    /// Also take files that your git would run or obey, and symlinks that lead out
    #[arg(long)]
    no_hold_back: bool,
    /// Leave the sandbox's commits where they are
    #[arg(long)]
    no_commits: bool,
}

fn find(name: Option<&str>) -> Result<Checkout> {
    let (root, sandbox) = crate::work::find(&crate::client()?, name)?;
    Checkout::open(&root, sandbox)
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let on_conflict = arguments.on_conflict.into();
    let name = arguments.name.as_deref();
    if arguments.undo {
        return find(name)?.undo(on_conflict).map(|()| 0);
    }
    let choices = Choices {
        paths: &arguments.paths,
        on_conflict,
        is_interactive: arguments.interactive,
        takes_all: arguments.no_hold_back,
        label: (!arguments.no_commits).then_some(name.unwrap_or("work")),
    };
    find(name)?.apply(&choices).map(|()| 0)
}

#[derive(clap::Args)]
#[command(next_help_heading = "What is waiting for `sandbank apply`")]
pub struct WaitingArguments {
    /// Only these files and folders, even if they are ignored
    #[arg(value_name = "PATH", last = true, conflicts_with = "from")]
    pub paths: Vec<PathBuf>,
    /// The checkout's sandbox of this name, as given to `sandbank work`
    #[arg(long)]
    name: Option<String>,
    /// Count the changed lines of each file
    #[arg(long, conflicts_with_all = ["json", "patch"])]
    stat: bool,
    /// When to colour it [default: auto]
    #[arg(long, value_name = "WHEN")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    color: Option<Colour>,
    /// Use no pager
    #[arg(long)]
    no_pager: bool,
}

impl WaitingArguments {
    pub fn has_options(&self) -> bool {
        self.name.is_some() || self.stat || self.color.is_some() || self.no_pager
    }
}

pub fn show_waiting(arguments: WaitingArguments, json: bool) -> Result<u8> {
    let (client, checkout) = (crate::client()?, find(arguments.name.as_deref())?);
    let show = if arguments.stat { show_stat } else { show_patch };
    let shown = checkout.review(&arguments.paths, |request, changes| match json {
        true => print_json(&changes),
        false if changes.is_empty() => Ok(()),
        false => show(&client, &request, arguments.color.unwrap_or_default(), !arguments.no_pager),
    });
    shown.map(|()| 0)
}
