//! Copies of local folders in sandboxes. The server keeps each folder as it was last sent, and a
//! sandbox starts from that, so only changes travel.

mod arguments;
mod send;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use sandbank_api::{
    BroughtIn, Context, CopyRules, CreateSandbox, ErrorCode, FolderCopy, RawPath, Result,
};
use sandbank_client::{Client, Control, Sandbox};

use crate::progress::with_bar;
use crate::signals;
use crate::stdio::{counted, note, printable};
pub use arguments::{Copies, CopyArguments};
pub use sandbank_client::sent::Stamp;
pub use send::Sent;

#[derive(Clone)]
pub struct Folder {
    pub local: PathBuf,
    pub remote: RawPath,
    /// Lines of a `.gitignore`.
    pub exclude: Vec<String>,
    /// The credentials that are to come in, likewise.
    pub include: Vec<String>,
}

impl Folder {
    fn step(&self) -> String {
        format!("copying {}", RawPath::from(&*self.local))
    }

    fn rules(&self) -> CopyRules {
        CopyRules { exclude: self.exclude.clone(), include: self.include.clone() }
    }

    /// Adds the rules that the sandbox's copy was made with.
    pub fn as_linked_to(&self, sandbox: &Sandbox) -> Result<Self> {
        let links = sandbox.linked_folders(&signals::control())?;
        let link = links.into_iter().find(|link| link.path == self.remote.absolute());
        let CopyRules { exclude, include } = link.map(|link| link.rules).unwrap_or_default();
        let with = |mut old: Vec<String>, new: &[String]| {
            old.retain(|line| !new.contains(line));
            [&old, new].concat()
        };
        let (exclude, include) = (with(exclude, &self.exclude), with(include, &self.include));
        Ok(Self { exclude, include, ..self.clone() })
    }
}

/// Keeps other commands from passing changes to or from the open folder, until it is closed.
pub fn take_turn(folder: &File) -> Result<()> {
    if matches!(folder.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
        note("waiting for another sandbank command in this folder");
        // A signal ends the wait.
        let _ = rustix::fs::flock(folder, rustix::fs::FlockOperation::LockExclusive);
    }
    signals::check()
}

/// Sends the folders, and has `create` make a sandbox that starts with them.
fn start(
    client: &Client,
    mut request: CreateSandbox,
    (folders, is_linked): (&[Folder], bool),
    control: &Control,
    create: impl Fn(CreateSandbox) -> Result<Sandbox>,
) -> Result<(Sandbox, Vec<Sent>)> {
    let mut failure = None;
    loop {
        let send = |it: &Folder| it.send(client, File::open(&it.local)?.as_fd(), control);
        let sent = folders.iter().map(|folder| send(folder).during(folder.step()));
        let sent = sent.collect::<Result<Vec<_>>>()?;
        let is_as_before =
            sent.iter().zip(&request.copies).all(|(now, then)| now.copy.snapshot == then.snapshot);
        if let Some(error) = failure.take_if(|_| is_as_before) {
            return Err(error);
        }
        let copy = |(sent, folder): (&Sent, &Folder)| FolderCopy {
            link: is_linked.then(|| folder.rules()),
            ..sent.copy.clone()
        };
        request.copies = sent.iter().zip(folders).map(copy).collect();
        match create(request.clone()) {
            // A prune may have taken a folder since it was sent.
            Err(error) if error.code == ErrorCode::NotFound && failure.is_none() => {
                failure = Some(error)
            }
            created => return Ok((created?, sent)),
        }
    }
}

/// Makes a sandbox whose copies stay linked to `folders`, for [`bring_in`] and `apply`.
pub fn create_linked(
    client: &Client,
    request: CreateSandbox,
    folders: &[Folder],
) -> Result<Sandbox> {
    let create = |request| client.create(&request, &signals::control());
    let (sandbox, sent) = with_bar(|it| start(client, request, (folders, true), it, create))?;
    sent.iter().for_each(Sent::tell_left_out);
    Ok(sandbox)
}

/// Merges into the sandbox what has changed in its linked folders, and says what came of it.
/// Gives the new names under `refs/sandbank/host`, or `None` if a process holds the changes up.
pub fn bring_in(sandbox: &Sandbox, folders: &[Folder]) -> Result<Option<Vec<String>>> {
    let mut names = Vec::new();
    for folder in folders {
        let folder = folder.as_linked_to(sandbox)?;
        let bring = |control: &Control| {
            let top = File::open(&folder.local)?;
            take_turn(&top)?;
            let sent = folder.send(sandbox.client(), top.as_fd(), control)?;
            let copy = FolderCopy { link: Some(folder.rules()), ..sent.update() };
            Ok((sandbox.bring_in(&copy, control)?, sent))
        };
        let (BroughtIn { changed, conflicts, refs }, sent) = match with_bar(bring) {
            // Entering is the way to end that process.
            Err(error) if error.code == ErrorCode::Busy && !error.partial => {
                let cause = error.message.rsplit_once("; nothing was changed").map(|it| it.0);
                let cause = printable(cause.unwrap_or(&error.message));
                note(format_args!("your changes stay out until the next entry, because {cause}"));
                return Ok(None);
            }
            brought => brought.during(folder.step())?,
        };
        sent.tell_newly_withheld();
        if changed > 0 {
            note(format_args!("brought in {} from {}", counted(changed, "change"), folder.remote));
        }
        for path in refs.iter().map(RawPath::to_string) {
            // The branches that `apply` made hold the sandbox's own commits.
            if let Some((_, name)) = path.split_once("/refs/sandbank/host/")
                && !name.starts_with("heads/sandbank/")
            {
                names.push(name.to_owned());
            }
        }
        for path in &conflicts {
            note(format_args!("conflict in {path}: the sandbox keeps its version"));
        }
        if !conflicts.is_empty() {
            note("to settle a conflict: sandbank apply --on-conflict ours|theirs|markers PATH");
        }
    }
    Ok(Some(names))
}
