//! Moves the staged tree into the target.
//!
//! A name that is new moves with all that is below it, in one rename. A folder that exists is
//! merged into. A replaced file goes into the staging folder, so every step can be undone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Stat, renameat, statat};
use rustix::io::Errno;
use sandbank_api::limits::MAX_LINKS_FOLLOWED;
use sandbank_api::{Context, Error, ErrorCode, ImportRules, Result, TransferReport};
use sandbank_folder::{
    Descent, Identity, STAGING_PREFIX, names, open_folder, open_own_folder, read_xattrs,
};

use super::create::{finish_folder, set_mode};
use super::folders::{FolderId, Folders};
use super::journal::{Action, Facts, Journal};
use super::rename::{exchange, move_new};
use super::replace::Kept;
use super::staging::Staging;
use super::undo::{Position, Step, Way, restore};
use super::{Target, failed};
use crate::member::{Attributes, shown};
use crate::tar_format::Owner;

const OWNER_ALL: u32 = 0o700;
/// How often a name is tried when another process keeps creating and removing it.
const ATTEMPTS: usize = 16;

/// A folder that is being merged.
struct Level {
    id: FolderId,
    way: Way,
    names: std::vec::IntoIter<Vec<u8>>,
    /// What it had and the archive lacks is set aside.
    is_replaced: bool,
}

pub struct Commit<'a> {
    target: &'a Target<'a>,
    folders: &'a Folders,
    /// If the target's content is replaced: what stays even so.
    kept: Option<&'a Kept>,
    rules: ImportRules,
    report: &'a mut TransferReport,
    at: Position<'a>,
    levels: Vec<Level>,
    steps: Vec<Step>,
    journal: Journal,
}

impl<'a> Commit<'a> {
    pub fn new(
        staging: &'a Staging,
        target: &'a Target,
        folders: &'a Folders,
        kept: Option<&'a Kept>,
        journal: Journal,
        report: &'a mut TransferReport,
    ) -> Self {
        let at = Position {
            staged: Descent::new(staging.tree(), ()),
            target: Descent::new(target.folder, ()),
            scratch: staging.scratch(),
        };
        let rules = staging.creator().rules;
        let (levels, steps) = (Vec::new(), Vec::new());
        Self { target, folders, kept, rules, report, at, levels, steps, journal }
    }

    pub fn run(&mut self) -> Result<()> {
        self.start_level(Folders::TOP, Way::AsItIs).map_err(failed(b""))?;
        while let Some(level) = self.levels.last_mut() {
            let id = level.id;
            match level.names.next() {
                Some(name) => {
                    let path = self.path_of(&name);
                    self.place(&name, self.folders.child(id, &name), &path)
                        .map_err(failed(&path))?;
                }
                None => self.end_level()?,
            }
        }
        Ok(())
    }

    pub fn undo(mut self) -> Result<()> {
        self.at.undo(self.steps)
    }

    fn announce(&self, action: Action, name: &[u8]) -> io::Result<()> {
        self.journal.announce(action, self.at.target.path(), name)
    }

    fn staged_facts(&self, name: &[u8]) -> io::Result<Facts> {
        Ok(Facts::of(&statat(self.at.staged.folder(), name, AtFlags::SYMLINK_NOFOLLOW)?))
    }

    /// The path of `name` in the archive.
    fn path_of(&self, name: &[u8]) -> Vec<u8> {
        let path = self.at.target.path_of(name);
        let mut parts = path.splitn(self.target.missing.len() + 1, |byte| *byte == b'/');
        parts.nth(self.target.missing.len()).unwrap_or_default().to_vec()
    }

    fn start_level(&mut self, id: FolderId, way: Way) -> io::Result<()> {
        let staged = names(self.at.staged.folder())?;
        let is_replaced = self.levels.last().is_none_or(|above| above.is_replaced)
            && self.kept.is_some_and(|kept| !kept.contains(self.at.target.path()));
        if is_replaced {
            self.clear(id, &staged)?;
        }
        self.levels.push(Level { id, way, names: staged.into_iter(), is_replaced });
        Ok(())
    }

    /// Sets aside all in the present folder that the sorted names `staged` cannot go over.
    fn clear(&mut self, id: FolderId, staged: &[Vec<u8>]) -> io::Result<()> {
        for name in names(self.at.target.folder())? {
            let is_kept =
                self.kept.is_some_and(|kept| kept.contains(&self.at.target.path_of(&name)));
            if is_kept || name.starts_with(STAGING_PREFIX.as_bytes()) {
                continue;
            }
            let status = match statat(self.at.target.folder(), &name[..], AtFlags::SYMLINK_NOFOLLOW)
            {
                Err(Errno::NOENT) => continue,
                other => other?,
            };
            let is_folder = FileType::from_raw_mode(status.st_mode).is_dir();
            let is_same_kind = is_folder == self.folders.child(id, &name).is_some();
            if is_same_kind && staged.binary_search(&name).is_ok() {
                continue;
            }
            let mode = Attributes::of(&status).mode;
            // Moving a folder rewrites its `..`, which needs write permission on it.
            if is_folder && mode & OWNER_ALL != OWNER_ALL {
                self.announce(Action::Alter(Facts::of(&status)), &name)?;
                open_own_folder(self.at.target.folder(), &name)?;
                self.steps.push(Step::Unlocked(name.clone(), mode));
            }
            self.set_aside(&name)?;
        }
        Ok(())
    }

    /// Gives its name in the scratch folder.
    fn set_aside(&mut self, name: &[u8]) -> io::Result<String> {
        let aside = self.steps.len().to_string();
        self.announce(Action::SetAside(self.steps.len()), name)?;
        if let Err(errno) = renameat(self.at.target.folder(), name, self.at.scratch, &aside) {
            return self.journal.retract().and(Err(errno.into()));
        }
        self.steps.push(Step::SetAside(name.to_vec()));
        Ok(aside)
    }

    fn end_level(&mut self) -> Result<()> {
        let Some(Level { id, way, .. }) =
            self.levels.pop().filter(|level| level.id != Folders::TOP)
        else {
            return Ok(());
        };
        let left = Identity::of(self.at.target.folder()).and_then(|id| Ok((id, self.at.leave()?)));
        let (identity, (name, folder)) = left.map_err(failed(self.at.target.path()))?;
        let path = self.path_of(&name);
        self.steps.push(Step::Left { name, identity: Box::new(identity), way });
        if let (Way::Listed, Some(attributes)) = (way, self.folders.attributes(id))
            && let Err(cause) =
                finish_folder(folder.as_fd(), &path, attributes, self.report).typed()
        {
            self.report.skip(shown(&path), format!("the folder's mode and time: {cause}"));
        }
        Ok(())
    }

    /// Puts the staged `name`, which is the folder `id` if it is one, into the target.
    fn place(&mut self, name: &[u8], id: Option<FolderId>, path: &[u8]) -> io::Result<()> {
        for _ in 0..ATTEMPTS {
            let existing = match statat(self.at.target.folder(), name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => None,
                other => Some(other?),
            };
            let outcome = match (id, existing) {
                (None, None) => self.add(name),
                (None, Some(status)) => self.replace(name, &status),
                (Some(id), None) => self.add_folder(name, id, path),
                (Some(id), Some(status)) => return self.merge(name, id, &status),
            };
            match outcome.as_ref().map_err(io::Error::kind) {
                Err(io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound) => {}
                _ => return outcome,
            }
        }
        Err(Error::new(ErrorCode::Busy, "another process keeps changing it").into())
    }

    fn add(&mut self, name: &[u8]) -> io::Result<()> {
        self.announce(Action::Add(self.staged_facts(name)?), name)?;
        if let Err(errno) = move_new(self.at.staged.folder(), self.at.target.folder(), name) {
            return self.journal.retract().and(Err(errno.into()));
        }
        self.steps.push(Step::Added(name.to_vec()));
        Ok(())
    }

    fn replace(&mut self, name: &[u8], existing: &Stat) -> io::Result<()> {
        let refuse_folder = |status: &Stat| match FileType::from_raw_mode(status.st_mode) {
            FileType::Directory => Err(io::Error::from(Errno::ISDIR)),
            _ => Ok(()),
        };
        refuse_folder(existing)?;
        // What is taken away is looked at again, in case a folder has just taken the name.
        let (staged, target) = (self.at.staged.folder(), self.at.target.folder());
        self.announce(Action::Exchange(self.staged_facts(name)?), name)?;
        let exchanged = exchange(staged, target, name);
        if exchanged != Ok(true) {
            self.journal.retract()?;
        }
        if exchanged? {
            self.steps.push(Step::Exchanged(name.to_vec()));
            return refuse_folder(&statat(staged, name, AtFlags::SYMLINK_NOFOLLOW)?);
        }
        let aside = self.set_aside(name)?;
        refuse_folder(&statat(self.at.scratch, &aside, AtFlags::SYMLINK_NOFOLLOW)?)?;
        self.add(name)
    }

    fn add_folder(&mut self, name: &[u8], id: FolderId, path: &[u8]) -> io::Result<()> {
        let folder = open_own_folder(self.at.staged.folder(), name)?;
        self.finish_below(folder.as_fd(), id, name)?;
        let Some(attributes) = self.folders.attributes(id) else { return self.add(name) };
        // Moving a folder rewrites its `..`, which needs write permission on it.
        let movable = Attributes { mode: attributes.mode | OWNER_ALL, ..attributes.clone() };
        finish_folder(folder.as_fd(), path, &movable, self.report)?;
        self.add(name)?;
        if movable.mode != attributes.mode {
            set_mode(folder.as_fd(), attributes.mode)?;
        }
        Ok(())
    }

    /// Gives the folders below the staged folder `top` their attributes, the deepest first.
    fn finish_below(&mut self, top: BorrowedFd, id: FolderId, top_name: &[u8]) -> io::Result<()> {
        let folders = self.folders;
        let mut descent = Descent::new(top, (id, folders.children(id)));
        loop {
            if let Some((name, id)) = descent.state().1.next() {
                let parent = descent.folder();
                // An earlier attempt may have locked it.
                let folder =
                    open_folder(parent, name).or_else(|_| open_own_folder(parent, name))?;
                descent.enter(name, folder, (id, folders.children(id)))?;
                continue;
            }
            let Some(left) = descent.leave()? else { return Ok(()) };
            if let Some(attributes) = folders.attributes(left.state.0) {
                let path = self.path_of(&[top_name, &descent.path_of(&left.name)].join(&b'/'));
                finish_folder(left.folder.as_fd(), &path, attributes, self.report)?;
            }
        }
    }

    fn merge(&mut self, name: &[u8], id: FolderId, existing: &Stat) -> io::Result<()> {
        let way = match FileType::from_raw_mode(existing.st_mode) {
            FileType::Symlink if self.rules == ImportRules::Plain => {
                let fault = "the target has a link there";
                return Err(Error::new(ErrorCode::UnsafeArchive, fault).into());
            }
            FileType::Symlink => Way::Link,
            FileType::Directory if self.folders.attributes(id).is_some() => Way::Listed,
            FileType::Directory => Way::AsItIs,
            _ => return Err(Errno::NOTDIR.into()),
        };
        if way == Way::Listed {
            self.announce(Action::Alter(Facts::of(existing)), name)?;
        }
        let folder = if way == Way::Link { self.follow(name)? } else { self.at.open(name, way)? };
        let status = if way == Way::Link { rustix::fs::fstat(&folder)? } else { *existing };
        let (xattrs, owner) = (read_xattrs(folder.as_fd())?, Some(Owner::of(&status)));
        let before = Attributes { xattrs, owner, ..Attributes::of(&status) };
        if let Err(error) = folder.try_clone().and_then(|copy| self.at.enter(name, copy, way)) {
            restore(folder.as_fd(), &before)?;
            return Err(error);
        }
        self.steps.push(Step::Entered(Box::new(before)));
        self.start_level(id, way)
    }

    /// Opens the folder that the target's link `name` leads to, if that is inside the target.
    fn follow(&self, name: &[u8]) -> io::Result<OwnedFd> {
        if self.levels.iter().filter(|level| level.way == Way::Link).count() >= MAX_LINKS_FOLLOWED {
            return Err(Errno::LOOP.into());
        }
        let (top, staging) = (self.target.folder, self.at.scratch);
        match self.at.open(name, Way::Link) {
            // A target that was missing a moment ago has no links of its own to go through.
            Ok(folder) if self.target.missing.is_empty() && is_inside(&folder, top, staging)? => {
                Ok(folder)
            }
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => Err(error),
            _ => {
                let fault = "the target has a link there, which leads to no folder inside it";
                Err(Error::new(ErrorCode::UnsafeArchive, fault).into())
            }
        }
    }
}

/// Climbs from `folder`, so that the answer is about the open folder and not about any path.
pub fn is_inside(folder: &OwnedFd, top: BorrowedFd, staging: BorrowedFd) -> io::Result<bool> {
    let (top, staging) = (Identity::of(top)?, Identity::of(staging)?);
    let (mut folder, mut below) = (folder.try_clone()?, None);
    loop {
        let identity = Identity::of(folder.as_fd())?;
        if identity == top || identity == staging || below.replace(identity) == Some(identity) {
            return Ok(identity == top);
        }
        match open_folder(folder.as_fd(), b"..") {
            Ok(parent) => folder = parent,
            Err(_) => return Ok(false),
        }
    }
}
