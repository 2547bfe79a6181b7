//! The record of a commit, and its replay backwards.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags, XattrFlags, renameat};
use rustix::io::Errno;
use sandbank_api::{Context, Result};
use sandbank_folder::{Descent, Identity, open_folder, open_own_folder, read_xattrs};

use super::create::{set_mode, set_modified, set_owner};
use super::rename::exchange;
use crate::member::{Attributes, shown};
use crate::tar_format::Owner;

pub enum Step {
    /// Went into a folder that existed, with these attributes.
    Entered(Box<Attributes>),
    Left {
        name: Vec<u8>,
        identity: Box<Identity>,
        way: Way,
    },
    /// Moved this name from the staged folder into the target's.
    Added(Vec<u8>),
    /// Swapped this name between the two, so the old file is in the staged folder.
    Exchanged(Vec<u8>),
    /// Moved this name from the target's folder into the scratch folder, under its step's number.
    SetAside(Vec<u8>),
    /// Let the owner write this folder of the target, which had this mode, in order to move it.
    Unlocked(Vec<u8>, u32),
}

/// How a folder of the target was entered.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    AsItIs,
    /// The archive lists the folder, so its attributes are ours to change.
    Listed,
    Link,
}

/// The same place in the staged tree and in the target.
pub struct Position<'a> {
    pub staged: Descent<'a, ()>,
    pub target: Descent<'a, ()>,
    pub scratch: BorrowedFd<'a>,
}

impl Position<'_> {
    pub fn enter(&mut self, name: &[u8], folder: OwnedFd, way: Way) -> io::Result<()> {
        let staged = open_own_folder(self.staged.folder(), name)?;
        match way {
            Way::Link => self.target.enter_link(name, folder, ())?,
            _ => self.target.enter(name, folder, ())?,
        }
        self.staged.enter(name, staged, ())
    }

    /// Returns the name and the handle of the target's folder that was left.
    pub fn leave(&mut self) -> io::Result<(Vec<u8>, OwnedFd)> {
        let left = self.target.leave()?.ok_or(Errno::INVAL)?;
        self.staged.leave()?;
        Ok((left.name, left.folder))
    }

    /// Opens the target's folder `name`. After [`Way::Link`], the caller checks where it is.
    pub fn open(&self, name: &[u8], way: Way) -> io::Result<OwnedFd> {
        let parent = self.target.folder();
        match way {
            Way::AsItIs => open_folder(parent, name),
            Way::Listed => match open_own_folder(parent, name) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    open_folder(parent, name)
                }
                other => other,
            },
            Way::Link => {
                let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
                Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?)
            }
        }
    }

    /// Takes back every step that it can, and returns the first failure.
    pub fn undo(&mut self, steps: Vec<Step>) -> Result<()> {
        if self.staged.depth() != self.target.depth() {
            return Err(Errno::BUSY).during("the temporary folder was disturbed");
        }
        let mut outcome = Ok(());
        for (number, step) in steps.into_iter().enumerate().rev() {
            let (staged, target) = (self.staged.folder(), self.target.folder());
            let (name, result) = match step {
                Step::Entered(before) => {
                    let (name, folder) = self.leave().during(shown(self.target.path()))?;
                    (name, restore(folder.as_fd(), &before))
                }
                Step::Left { name, identity, way } => {
                    self.enter_again(&name, *identity, way).during(self.shown(&name))?;
                    continue;
                }
                Step::Added(name) => (name.clone(), take_back(target, staged, &name)),
                Step::Exchanged(name) => {
                    let result = match exchange(staged, target, &name) {
                        Ok(true) => Ok(()),
                        _ => renameat(staged, &name[..], target, &name[..]),
                    };
                    (name, result.map_err(Into::into))
                }
                Step::Unlocked(name, mode) => {
                    let result =
                        open_folder(target, &name).and_then(|it| set_mode(it.as_fd(), mode));
                    (name, result)
                }
                Step::SetAside(name) => {
                    let result = renameat(self.scratch, number.to_string(), target, &name[..]);
                    (name, result.map_err(Into::into))
                }
            };
            outcome = outcome.and(result.during(self.shown(&name)));
        }
        outcome
    }

    fn shown(&self, name: &[u8]) -> sandbank_api::RawPath {
        shown(&self.target.path_of(name))
    }

    fn enter_again(&mut self, name: &[u8], identity: Identity, way: Way) -> io::Result<()> {
        let folder = self.open(name, way)?;
        if Identity::of(folder.as_fd())? != identity {
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, "the folder was replaced"));
        }
        self.enter(name, folder, way)
    }
}

pub fn take_back(target: BorrowedFd, staged: BorrowedFd, name: &[u8]) -> io::Result<()> {
    match renameat(target, name, staged, name) {
        // Moving a folder rewrites its `..`, which needs write permission on it.
        Err(Errno::ACCESS) => {
            open_own_folder(target, name)?;
            Ok(renameat(target, name, staged, name)?)
        }
        Err(Errno::NOENT) => Ok(()),
        other => Ok(other?),
    }
}

/// Puts back whatever differs from `before`.
pub fn restore(folder: BorrowedFd, before: &Attributes) -> io::Result<()> {
    let xattrs = read_xattrs(folder)?;
    for (name, _) in xattrs.iter().filter(|xattr| !before.xattrs.contains(xattr)) {
        rustix::fs::fremovexattr(folder, &name[..])?;
    }
    for (name, value) in before.xattrs.iter().filter(|xattr| !xattrs.contains(xattr)) {
        rustix::fs::fsetxattr(folder, &name[..], value, XattrFlags::empty())?;
    }
    let status = rustix::fs::fstat(folder)?;
    set_owner(folder, before.owner.filter(|owner| *owner != Owner::of(&status)))?;
    let now = Attributes::of(&status);
    if now.modified != before.modified {
        // Only the folder's owner may set its time.
        let _ = set_modified(folder, b".", before.modified);
    }
    if now.mode == before.mode { Ok(()) } else { set_mode(folder, before.mode) }
}
