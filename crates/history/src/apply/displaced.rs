//! Finds the inodes that a plan would take from their names.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, FileType, Stat, statat};
use rustix::io::Errno;
use sandbank_api::{RawPath, Result};
use sandbank_folder::{Descent, Identity, names, open_folder};

use super::plan::{Action, Plan};
use crate::{Body, Stop, check_stop};

pub struct Displaced {
    pub path: RawPath,
    pub file: Identity,
    /// How the restore could do without displacing it, if it could.
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    /// It stays as it is, with the folders above it.
    Leave,
    /// It takes the wanted content and attributes itself. It could be left too.
    Rewrite,
}

/// Those below `root` for which `is_sought` holds.
pub fn find(
    plan: &Plan,
    root: BorrowedFd,
    is_sought: &dyn Fn(&Identity) -> bool,
    stop: Stop,
) -> Result<Vec<Displaced>> {
    let (mut found, mut live) = (Vec::new(), Descent::new(root, ()));
    let mut steps = plan.steps.iter().skip(1).peekable();
    while let Some(step) = steps.next() {
        check_stop(stop)?;
        while live.depth() >= step.depth {
            live.leave()?;
        }
        let name = &*step.name;
        let put = match &step.action {
            Action::Enter(_) => {
                live.enter(name, open_folder(live.folder(), name)?, ())?;
                continue;
            }
            Action::Put(node, shared) => Some((&node.body, shared)),
            Action::Remove => None,
        };
        while steps.next_if(|below| below.depth > step.depth).is_some() {}
        let Some(status) = status_of(live.folder(), name)? else { continue };
        let kind = FileType::from_raw_mode(status.st_mode);
        let remedy = match put {
            None => Some(Remedy::Leave),
            Some((Body::File(_), None)) if kind.is_file() && status.st_nlink == 1 => {
                Some(Remedy::Rewrite)
            }
            Some((Body::Folder(_), _)) => None,
            Some(_) => (!kind.is_dir()).then_some(Remedy::Leave),
        };
        let path = RawPath::from("/").join(live.path_of(name));
        if is_sought(&Identity::from(&status)) {
            found.push(Displaced { path: path.clone(), file: Identity::from(&status), remedy });
        }
        if !kind.is_dir() {
            continue;
        }
        let top = open_folder(live.folder(), name)?;
        let mut inside = Descent::new(top.as_fd(), names(top.as_fd())?);
        loop {
            check_stop(stop)?;
            let Some(name) = inside.state().pop() else {
                match inside.leave()? {
                    Some(_) => continue,
                    None => break,
                }
            };
            let Some(status) = status_of(inside.folder(), &name)? else { continue };
            let file = Identity::from(&status);
            if is_sought(&file) {
                found.push(Displaced { path: path.join(inside.path_of(&name)), file, remedy });
            }
            if FileType::from_raw_mode(status.st_mode).is_dir() {
                let folder = open_folder(inside.folder(), &name)?;
                let names = names(folder.as_fd())?;
                inside.enter(&name, folder, names)?;
            }
        }
    }
    Ok(found)
}

fn status_of(folder: BorrowedFd, name: &[u8]) -> io::Result<Option<Stat>> {
    match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        status => Ok(Some(status?)),
    }
}
