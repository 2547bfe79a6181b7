//! Clears up after an unpack whose process was killed.
//!
//! Much time may have passed, so a step is taken back only where that destroys nobody's later
//! work. Each can be taken back twice, since this may be killed too.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat, openat, renameat, statat};
use rustix::io::Errno;
use sandbank_api::{RawPath, Result};
use sandbank_folder::{
    Descent, STAGING_PREFIX, names, open_folder, open_own_folder, read_xattrs, remove_own_tree,
};

use super::commit::is_inside;
use super::journal::{self, Action, Entry, Facts, Unfinished};
use super::rename::{move_new, move_new_as};
use super::staging::TREE;
use super::undo::{restore, take_back};
use crate::member::Attributes;

const KEPT_PREFIX: &str = "sandbank-import-";

#[derive(Debug, PartialEq)]
pub enum Recovered {
    /// No commit was under way: the target has none of the archive, or all of it.
    Cleared,
    Undone,
    /// The originals are back, but some of what was added has been changed since, and stays.
    PartlyUndone,
    /// The staging folder may still hold originals, so it now has this visible name.
    Kept(RawPath),
}

/// Removes the staging folder `name` from `parent`, after undoing its commit. `may_lack_writes` is
/// for when the machine has restarted, so that the journal may list less than was done.
pub fn recover(parent: BorrowedFd, name: &str, may_lack_writes: bool) -> Result<Recovered> {
    let scratch = open_own_folder(parent, name.as_bytes())?;
    let mut outcome = Recovered::Cleared;
    if let Some(unfinished) = journal::read(scratch.as_fd())? {
        let replay = Replay { parent, scratch: scratch.as_fd(), unfinished: &unfinished };
        match replay.run() {
            Ok(found) if !may_lack_writes && !unfinished.is_damaged => outcome = found,
            _ => {
                let kept = name.replacen(STAGING_PREFIX, KEPT_PREFIX, 1);
                move_new_as(parent, name.as_bytes(), parent, kept.as_bytes())
                    .map_err(io::Error::from)?;
                return Ok(Recovered::Kept(kept.into()));
            }
        }
        journal::remove(scratch.as_fd())?;
    }
    remove_own_tree(parent, name.as_bytes())?;
    Ok(outcome)
}

struct Replay<'a> {
    parent: BorrowedFd<'a>,
    scratch: BorrowedFd<'a>,
    unfinished: &'a Unfinished,
}

impl Replay<'_> {
    /// Takes back every step that it can. It fails if an original is not back.
    fn run(&self) -> io::Result<Recovered> {
        let entries = &self.unfinished.entries;
        // The commit may have given these a mode that lets nothing be moved.
        for entry in entries.iter().filter(|entry| matches!(entry.action, Action::Alter(_))) {
            let _ = self.target(entry).and_then(|it| open_own_folder(it.as_fd(), &entry.name));
        }
        let (mut outcome, mut failure) = (Recovered::Undone, Ok(()));
        for entry in entries.iter().rev() {
            match entry.action {
                Action::Add(facts) => {
                    if !self.undo_add(entry, &facts).unwrap_or(false) {
                        outcome = Recovered::PartlyUndone;
                    }
                }
                Action::Exchange(facts) => failure = failure.and(self.undo_exchange(entry, &facts)),
                Action::SetAside(number) => failure = failure.and(self.put_back(entry, number)),
                // No content depends on it.
                Action::Alter(facts) => _ = self.undo_alter(entry, &facts),
            }
        }
        failure.map(|()| outcome)
    }

    /// Returns whether the target is rid of it.
    fn undo_add(&self, entry: &Entry, added: &Facts) -> io::Result<bool> {
        let (staged, target, name) = (self.staged(entry)?, self.target(entry)?, &entry.name[..]);
        if status_of(staged.as_fd(), name)?.is_some() {
            return Ok(true);
        }
        let Some(now) = status_of(target.as_fd(), name)? else { return Ok(true) };
        // Inodes are not compared: in a bucket, they need not outlast the mount.
        if !looks_like(&now, added)
            || (is_folder(&now) && self.has_changed(target.as_fd(), name)?)
        {
            return Ok(false);
        }
        take_back(target.as_fd(), staged.as_fd(), name).map(|()| true)
    }

    fn undo_exchange(&self, entry: &Entry, new: &Facts) -> io::Result<()> {
        let (staged, name) = (self.staged(entry)?, &entry.name[..]);
        let is_new = |status: &Stat| status.st_ino == new.inode && looks_like(status, new);
        if status_of(staged.as_fd(), name)?.as_ref().is_none_or(is_new) {
            return Ok(());
        }
        let target = self.target(entry)?;
        match status_of(target.as_fd(), name)? {
            Some(now) if is_new(&now) => Ok(renameat(&staged, name, &target, name)?),
            _ => Ok(move_new(staged.as_fd(), target.as_fd(), name)?),
        }
    }

    fn put_back(&self, entry: &Entry, number: usize) -> io::Result<()> {
        let aside = number.to_string();
        if status_of(self.scratch, aside.as_bytes())?.is_none() {
            return Ok(());
        }
        let target = self.target(entry)?;
        Ok(move_new_as(self.scratch, aside.as_bytes(), target.as_fd(), &entry.name)?)
    }

    fn undo_alter(&self, entry: &Entry, before: &Facts) -> io::Result<()> {
        let folder = open_folder(self.target(entry)?.as_fd(), &entry.name)?;
        let (xattrs, owner) = (read_xattrs(folder.as_fd())?, Some(before.owner));
        let before = Attributes { mode: before.mode, modified: before.modified, xattrs, owner };
        restore(folder.as_fd(), &before)
    }

    /// Whether anything below the folder `name` was touched after the commit's last step.
    fn has_changed(&self, parent: BorrowedFd, name: &[u8]) -> io::Result<bool> {
        let (top, last) = (open_folder(parent, name)?, &self.unfinished.status);
        let mut descent = Descent::new(top.as_fd(), names(top.as_fd())?);
        loop {
            let Some(name) = descent.state().pop() else {
                match descent.leave()? {
                    Some(_) => continue,
                    None => return Ok(false),
                }
            };
            let status = statat(descent.folder(), &name[..], AtFlags::SYMLINK_NOFOLLOW)?;
            // Moving a file's other name touches it too.
            let touched = match status.st_nlink > 1 && !is_folder(&status) {
                true => (status.st_mtime, status.st_mtime_nsec),
                false => (status.st_ctime, status.st_ctime_nsec),
            };
            if touched > (last.st_ctime, last.st_ctime_nsec) {
                return Ok(true);
            } else if is_folder(&status) {
                let folder = open_folder(descent.folder(), &name)?;
                let inside = names(folder.as_fd())?;
                descent.enter(&name, folder, inside)?;
            }
        }
    }

    fn staged(&self, entry: &Entry) -> io::Result<OwnedFd> {
        let top = open_folder(self.scratch, TREE)?;
        steps(&entry.folder).try_fold(top, |folder, name| open_folder(folder.as_fd(), name))
    }

    /// Follows links as the commit did: only to folders inside the target.
    fn target(&self, entry: &Entry) -> io::Result<OwnedFd> {
        let mut folder = self.parent.try_clone_to_owned()?;
        for name in steps(&entry.folder) {
            folder = match open_folder(folder.as_fd(), name) {
                Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
                    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
                    let linked = openat(&folder, name, flags, Mode::empty())?;
                    if !is_inside(&linked, self.parent, self.scratch)? {
                        return Err(error);
                    }
                    linked
                }
                other => other?,
            };
        }
        Ok(folder)
    }
}

fn steps(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}

fn status_of(folder: BorrowedFd, name: &[u8]) -> io::Result<Option<Stat>> {
    match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn is_folder(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode).is_dir()
}

fn looks_like(status: &Stat, facts: &Facts) -> bool {
    let now = Facts::of(status);
    now.size == facts.size && now.modified == facts.modified
}
