//! `sandbank run`

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use sandbank_api::{Compare, Context, CreateSandbox, Error, RawPath, Result, WORKSPACE};
use sandbank_client::{Changes, Client, Sandbox};

use super::create::warn;
use super::network::tell_refusals;
use crate::arguments::SandboxArguments;
use crate::copies::{Copies, CopyArguments, Folder};
use crate::copy_back::{Origin, copy_back};
use crate::execution::{self, CommandArguments, Ended, OWN_FAILURE};
use crate::pull::pull_if_missing;
use crate::stdio::{STDERR, STDOUT};
use crate::{changes, failure, lease, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// A program and its arguments. It starts in the first REMOTE
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
    #[command(flatten)]
    copies: CopyArguments,
    /// Merge the command's changes into each LOCAL, except those that conflict with yours
    #[arg(long, requires = "copy")]
    copy_back: bool,
    /// Like --copy-back, but also take what that holds back for review: git's hooks and settings,
    /// and symlinks that lead out of LOCAL
    #[arg(long, requires = "copy")]
    copy_back_all: bool,
    /// Show the changes in the first REMOTE as a patch: on standard error, in FILE, or with - on
    /// standard output
    #[arg(long, value_name = "FILE", require_equals = true)]
    patch: Option<Option<PathBuf>>,
    /// Take no snapshots, so send the copies whole and do not say what the command changed
    #[arg(long, conflicts_with_all = ["copy_back", "copy_back_all", "patch"])]
    no_track: bool,
    /// Keep the sandbox, and print its id on standard error
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    command: CommandArguments,
    #[command(flatten)]
    sandbox: SandboxArguments,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let (mut request, manifest) = arguments.sandbox.request()?;
    let copies = arguments.copies.read(&request, &manifest, !arguments.no_track)?;
    let takes_all = arguments.copy_back_all;
    let origins =
        if arguments.copy_back || takes_all { open_origins(&copies)? } else { Vec::new() };
    if let Some(Some(file)) = &arguments.patch {
        check_patch_file(file)?;
    }
    let mut command = arguments.command.request(&arguments.argv)?;
    command.track = !arguments.no_track;
    let client = crate::client()?;
    pull_if_missing(&client, request.image.as_deref())?;
    // Only then, since the server stores a sandbox's variables, and not a command's.
    if !command.env.is_empty() && has_services(&client, &request) {
        request.env.extend(command.env.clone());
    }
    let is_stock = request.image.is_none() && request.snapshot.is_none() && request.cwd.is_none();
    let work = |sandbox: &Sandbox| {
        warn(sandbox.warnings());
        let targets = copies.finish(sandbox, &signals::control())?;
        let placed = copies.0.iter().zip(&targets);
        let root = match placed.clone().next() {
            Some((first, at)) => first.folder(at),
            None if is_stock => WORKSPACE.into(),
            None => sandbox.info(&signals::control())?.cwd,
        };
        if !targets.is_empty() {
            let relative = command.cwd.take_if(|cwd| !cwd.is_absolute());
            command.cwd.get_or_insert(root.join(relative.unwrap_or_default()).absolute());
        }
        let sources = placed.map(|(copy, at)| Folder { remote: at.clone(), ..copy.source.clone() });
        let origins = origins.into_iter().zip(sources);
        let wanted = Wanted { root, patch: arguments.patch, origins: origins.collect(), takes_all };
        let ended = execution::run(sandbox, &command);
        tell_refusals(sandbox);
        match ended? {
            Ended { status, command: Some(ran) } if command.track => {
                let done = changes::tell(&ran, &wanted.root)?;
                if !targets.is_empty() || done.as_ref().is_some_and(|done| !done.changes.is_empty())
                {
                    changes::tell_retention(sandbox);
                }
                let delivered = wanted.deliver(sandbox, done.as_ref())?;
                Ok(if status == 0 && !delivered { OWN_FAILURE } else { status })
            }
            ended => Ok(ended.status),
        }
    };
    lease::with_sandbox(&client, request, (&manifest, &copies), arguments.keep, work)
}

fn has_services(client: &Client, request: &CreateSandbox) -> bool {
    let template = request.snapshot.as_ref().or(request.image.as_ref());
    let found = |name: &String| client.snapshot(name).info(&signals::control()).ok();
    request.entrypoint
        || !request.services.is_empty()
        || (template.filter(|_| !request.no_services).and_then(found))
            .is_some_and(|info| !info.settings.services.is_empty())
}

fn open_origins(Copies(copies): &Copies) -> Result<Vec<Origin>> {
    let mut remotes = HashSet::new();
    let folders = copies.iter().filter(|copy| copy.is_folder);
    if let Some(shared) = folders
        .map(|copy| copy.source.remote.absolute())
        .find(|remote| !remotes.insert(remote.clone()))
    {
        return Err(Error::invalid(format!(
            "--copy-back cannot tell apart two folders that both go to {shared}; give each a REMOTE of its own"
        )));
    }
    copies.iter().map(|copy| Origin::open(&copy.source.local)).collect()
}

/// A slip in the name should not show only after a long command.
fn check_patch_file(file: &Path) -> Result<()> {
    let step = format!("--patch={}", RawPath::from(file));
    if file.is_dir() || !std::path::absolute(file).during(&step)?.parent().is_some_and(Path::is_dir)
    {
        return Err(Error::invalid(format!("{step}: name a file in a folder that exists")));
    }
    Ok(())
}

/// What is to be done with the command's changes.
struct Wanted {
    root: RawPath,
    patch: Option<Option<PathBuf>>,
    origins: Vec<(Origin, Folder)>,
    takes_all: bool,
}

impl Wanted {
    /// Says whether all of it was done. It has said what was not.
    fn deliver(&self, sandbox: &Sandbox, done: Option<&Changes>) -> Result<bool> {
        let Some(done) = done else { return Ok(self.patch.is_none() && self.origins.is_empty()) };
        // The patch comes first, or a link that was copied back could stand at its file's name.
        let outcome = self.patch(sandbox.client(), done).map_err(|error| error.during("--patch"));
        let outcome =
            outcome.and_then(|()| copy_back(sandbox, &self.origins, done, self.takes_all));
        outcome.or_else(|error| match signals::check() {
            Ok(()) => {
                failure::report(&error);
                Ok(false)
            }
            Err(_) => Err(error),
        })
    }

    fn patch(&self, client: &Client, done: &Changes) -> Result<()> {
        let Some(file) = &self.patch else { return Ok(()) };
        let mut request = Compare::default();
        (request.from, request.to) = (done.before.id.clone(), Some(done.after.id.clone()));
        if let Some(skipped) = done.before.skipped.iter().find(|it| self.root.is_within(&it.path)) {
            let (path, reason) = (&skipped.path, &skipped.reason);
            return Err(Error::invalid(format!("snapshots leave out {path} ({reason})")));
        }
        request.root = Some(self.root.clone());
        match file {
            None => changes::print_patch(client, &request, STDERR),
            Some(file) if file == Path::new("-") => changes::print_patch(client, &request, STDOUT),
            Some(file) => changes::save_patch(client, &request, file),
        }
    }
}
