//! The two renames of a commit, with stand-ins for filesystems that lack their flags, such as NFS.

use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, RenameFlags, renameat, renameat_with, statat};
use rustix::io::{Errno, Result};

/// Moves `name` from one folder to another, unless it is taken there.
pub fn move_new(from: BorrowedFd, to: BorrowedFd, name: &[u8]) -> Result<()> {
    move_new_as(from, name, to, name)
}

pub fn move_new_as(from: BorrowedFd, name: &[u8], to: BorrowedFd, new_name: &[u8]) -> Result<()> {
    match renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {}
        other => return other,
    }
    match statat(to, new_name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(_) => Err(Errno::EXIST),
        Err(Errno::NOENT) => renameat(from, name, to, new_name),
        Err(errno) => Err(errno),
    }
}

/// Swaps `name` between two folders. `Ok(false)` means that the filesystem cannot.
pub fn exchange(one: BorrowedFd, other: BorrowedFd, name: &[u8]) -> Result<bool> {
    match renameat_with(one, name, other, name, RenameFlags::EXCHANGE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => Ok(false),
        other => other.map(|()| true),
    }
}
