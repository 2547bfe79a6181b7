//! FUSE filesystems that the server serves from outside, mounted in a running sandbox.
//!
//! The server never touches a file on one. If it were killed while it waited for its own answer,
//! the waiting thread could not end, and so the device that would release it would never close.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, unmount,
};
use rustix::process::{getegid, geteuid};
use rustix::thread::{
    ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces, unshare_unsafe,
};
use sandbank_api::{Context, Error, ErrorCode, Result};

use crate::mounts::{empty_folder, on_own_thread};

/// A mount that is not yet in a sandbox, or the handle on one that is.
pub struct LateMount(OwnedFd);

impl LateMount {
    /// Also gives the device on which the filesystem is to be served.
    pub fn fuse(read_only: bool) -> Result<(Self, OwnedFd)> {
        let mount = || {
            let device = File::options().read(true).write(true).open("/dev/fuse")?;
            let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
            for (name, value) in [
                ("source", "bucket".to_owned()),
                ("subtype", "sandbank".to_owned()),
                ("fd", device.as_raw_fd().to_string()),
                ("rootmode", "40000".to_owned()),
                ("user_id", geteuid().as_raw().to_string()),
                ("group_id", getegid().as_raw().to_string()),
            ] {
                fsconfig_set_string(&context, name, value)?;
            }
            let flags = ["allow_other", "default_permissions"].into_iter();
            for flag in flags.chain(read_only.then_some("ro")) {
                fsconfig_set_flag(&context, flag)?;
            }
            fsconfig_create(&context)?;
            let mut flags = MountAttrFlags::MOUNT_ATTR_NOSUID
                | MountAttrFlags::MOUNT_ATTR_NODEV
                | MountAttrFlags::MOUNT_ATTR_NOATIME;
            flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, read_only);
            let tree = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
            Ok((Self(tree), device.into()))
        };
        mount().map_err(|error: std::io::Error| {
            let message = format!(
                "bucket mounts need FUSE, and the server cannot use /dev/fuse ({error}); \
                 `sandbank doctor` says what to do"
            );
            Error::new(ErrorCode::Unsupported, message)
        })
    }

    /// An empty, read-only folder, so that writes meant for a bucket fail.
    pub fn placeholder() -> Result<Self> {
        Ok(Self(empty_folder()?))
    }

    /// Lets the kernel read in large pieces. Call it once the filesystem is served, since its first
    /// answer can only lower the amount. Without root it fails, and reads are just slower.
    pub fn widen_read_ahead(&self) {
        // This asks the filesystem nothing.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        if let Ok(found) = statx(&self.0, "", flags, StatxFlags::empty()) {
            let device = format!("{}:{}", found.stx_dev_major, found.stx_dev_minor);
            let _ = std::fs::write(format!("/sys/class/bdi/{device}/read_ahead_kb"), "4096");
        }
    }

    /// `guest` is a pidfd, and `point` a folder that this guest has opened.
    pub fn attach(&self, guest: BorrowedFd, point: BorrowedFd) -> Result<()> {
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        among_mounts_of(guest, || move_mount(&self.0, "", point, "", flags).typed())
    }

    /// Takes it out of the sandbox, wherever its folder has been moved to.
    pub fn detach(&self, guest: BorrowedFd) -> Result<()> {
        let descriptors = File::open("/proc/self/fd")?;
        among_mounts_of(guest, || {
            rustix::process::fchdir(descriptors.as_fd()).typed()?;
            unmount(self.0.as_raw_fd().to_string(), UnmountFlags::DETACH).typed()
        })
    }
}

impl AsFd for LateMount {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `work` must use handles alone: its `/` is the sandbox's.
fn among_mounts_of(guest: BorrowedFd, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    on_own_thread(|| {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::FS) }.typed()?;
        move_into_thread_name_spaces(guest, ThreadNameSpaceType::MOUNT).typed()?;
        work()
    })
}
