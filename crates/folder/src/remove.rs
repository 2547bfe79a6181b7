//! Removing a tree.
//!
//! `std::fs::remove_dir_all` takes a path, recurses, holds a descriptor for each level and crosses
//! mounts; none of that will do for a tree that a sandbox made.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, unlinkat};
use rustix::io::Errno;

use crate::{Descent, mount_id, names, open_folder};

/// How often a tree is emptied again when another process keeps filling it.
const PASSES: usize = 8;

/// Removes a file, a link or a whole folder. A mount in the way is `EBUSY`, and is not entered.
///
/// A missing `name` is `ENOENT`. After a failure, part of the tree may be gone.
pub fn remove_tree(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    remove(parent, name, |parent, name, mount| on_mount(open_folder(parent, name)?, mount))
}

/// Like [`remove_tree`], but first gives the caller's own folders the permissions that it needs.
pub fn remove_own_tree(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    remove(parent, name, open_unlocked)
}

/// Like [`open_folder`], but first gives the caller's own folder all of its owner's permissions.
pub fn open_own_folder(parent: BorrowedFd, name: &[u8]) -> io::Result<OwnedFd> {
    open_unlocked(parent, name, mount_id(parent)?)
}

/// Opens a folder for emptying, provided that it is on the given mount.
type Open = fn(BorrowedFd, &[u8], u64) -> io::Result<OwnedFd>;

fn remove(parent: BorrowedFd, name: &[u8], open: Open) -> io::Result<()> {
    if matches!(name, b"." | b"..") || name.contains(&b'/') {
        return Err(Errno::INVAL.into());
    }
    rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let mut result = Ok(());
    for _ in 0..PASSES {
        result = remove_once(parent, name, open);
        if !result.as_ref().is_err_and(lost_a_race) {
            break;
        }
    }
    result
}

fn lost_a_race(error: &io::Error) -> bool {
    match Errno::from_io_error(error) {
        Some(errno) => matches!(errno, Errno::NOTEMPTY | Errno::NOTDIR | Errno::LOOP),
        None => error.kind() == io::ErrorKind::ResourceBusy,
    }
}

fn remove_once(parent: BorrowedFd, name: &[u8], open: Open) -> io::Result<()> {
    let mount = mount_id(parent)?;
    let mut descent = Descent::new(parent, vec![name.to_vec()]);
    loop {
        let step = match descent.state().pop() {
            Some(name) => remove_or_enter(&mut descent, &name, mount, open),
            None => match descent.leave()? {
                Some(left) => remove_empty(descent.folder(), &left.name),
                None => return Ok(()),
            },
        };
        match step {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other?,
        }
    }
}

fn remove_or_enter(
    descent: &mut Descent<Vec<Vec<u8>>>,
    name: &[u8],
    mount: u64,
    open: Open,
) -> io::Result<()> {
    let parent = descent.folder();
    match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        #[cfg(not(target_os = "linux"))]
        Err(Errno::PERM) => {}
        other => return Ok(other?),
    }
    match open(parent, name, mount) {
        Ok(folder) => {
            let names = names(folder.as_fd())?;
            descent.enter(name, folder, names)
        }
        // An empty folder can be removed even if it cannot be read.
        Err(error) => remove_empty(parent, name).map_err(|_| error),
    }
}

fn remove_empty(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

fn on_mount(folder: OwnedFd, mount: u64) -> io::Result<OwnedFd> {
    if mount_id(folder.as_fd())? == mount { Ok(folder) } else { Err(Errno::BUSY.into()) }
}

fn open_unlocked(parent: BorrowedFd, name: &[u8], mount: u64) -> io::Result<OwnedFd> {
    let folder = match open_folder(parent, name) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            unlock_unreadable(parent, name, mount)?;
            open_folder(parent, name)?
        }
        other => other?,
    };
    let folder = on_mount(folder, mount)?;
    let mode = Mode::from_raw_mode(rustix::fs::fstat(&folder)?.st_mode);
    if !mode.contains(Mode::RWXU) {
        // If the folder is someone else's, the removal itself reports what is denied.
        let _ = rustix::fs::fchmod(&folder, mode | Mode::RWXU);
    }
    Ok(folder)
}

/// Linux's `fchmodat` follows links, so the folder is pinned by a handle first.
#[cfg(target_os = "linux")]
fn unlock_unreadable(parent: BorrowedFd, name: &[u8], mount: u64) -> io::Result<()> {
    use rustix::fs::OFlags;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = on_mount(rustix::fs::openat(parent, name, flags, Mode::empty())?, mount)?;
    Ok(rustix::fs::chmod(crate::proc_path(handle.as_fd()), Mode::RWXU)
        .map_err(|_| Errno::ACCESS)?)
}

#[cfg(not(target_os = "linux"))]
fn unlock_unreadable(parent: BorrowedFd, name: &[u8], _mount: u64) -> io::Result<()> {
    Ok(rustix::fs::chmodat(parent, name, Mode::RWXU, AtFlags::SYMLINK_NOFOLLOW)?)
}
