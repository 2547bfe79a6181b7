//! Files that a process has open for writing, whose content can change while their times do not.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{FsWord, Mode, OFlags, fstatfs, ioctl_ficlone, openat};

/// These move a file's times at the first store to a page that has been written back.
const REARMING: [FsWord; 3] =
    [libc::EXT4_SUPER_MAGIC as _, libc::XFS_SUPER_MAGIC as _, libc::BTRFS_SUPER_MAGIC as _];

/// Only the first store through a shared mapping moves a file's times, so a file that is mapped
/// now can change with no sign. A mapping keeps its file open for writing, and the kernel
/// grants a read lease only on a file that nobody has open so. The lease ends with the descriptor.
pub fn may_have_writer(file: &File, owner: u32) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: both calls take plain numbers. Should something on the host break the lease, the
    // kernel then sends a signal that is ignored by default, not the fatal SIGIO.
    let lease = || unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    if lease() {
        return false;
    } else if io::Error::last_os_error().kind() != io::ErrorKind::PermissionDenied {
        return true;
    }
    // A lease is only for the machine's root and the file's owner.
    // SAFETY: these calls take plain numbers, and affect only this thread.
    let own = unsafe { libc::setfsuid(owner) };
    let is_leased = lease();
    // SAFETY: as above.
    unsafe { libc::setfsuid(own as u32) };
    !is_leased
}

/// A mapping of an overlay's file keeps only the file beneath open, which no lease on it shows.
pub fn hides_mappings(folder: BorrowedFd) -> bool {
    fstatfs(folder).is_ok_and(|found| found.f_type == libc::OVERLAYFS_SUPER_MAGIC as FsWord)
}

/// Writes the file back, which makes all mappings of it fault at their next store. Says whether
/// that store will then move its times.
pub fn rearm(file: &File) -> bool {
    fstatfs(file).is_ok_and(|found| REARMING.contains(&found.f_type)) && file.sync_data().is_ok()
}

/// An unnamed copy in `folder` that shares the file's blocks, if the filesystem can make one. The
/// kernel first waits for the direct writes that are under way.
pub fn clone(file: &File, folder: BorrowedFd) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let copy = openat(folder, c".", flags, Mode::RUSR).ok()?;
    ioctl_ficlone(&copy, file).ok().map(|()| copy.into())
}
