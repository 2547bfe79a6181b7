//! What ended processes can leave in a guest's memory, which a new guest would lack.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use sandbank_api::{Context, Result};
use sandbank_folder::names;

use crate::enter::NAMES_IN_DEV;
use crate::mounts::on_own_thread;

/// Whether there is a file in `/dev` or `/dev/shm`, a message queue or a System V object. `guest` is
/// its pidfd, and `root` its `/`.
pub fn has_leftovers(guest: BorrowedFd, root: &Path) -> Result<bool> {
    let count = |folder| fs::read_dir(root.join(folder)).map(Iterator::count);
    if count("dev")? != NAMES_IN_DEV || count("dev/shm")? > 0 {
        return Ok(true);
    }
    on_own_thread(|| {
        move_into_thread_name_spaces(guest, ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION)
            .typed()?;
        for kind in ["msg", "sem", "shm"] {
            if fs::read_to_string(format!("/proc/sysvipc/{kind}"))?.lines().count() > 1 {
                return Ok(true);
            }
        }
        let context = fsopen("mqueue", FsOpenFlags::FSOPEN_CLOEXEC).typed()?;
        fsconfig_create(&context).typed()?;
        let queues = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty());
        Ok(!names(queues.typed()?.as_fd())?.is_empty())
    })
}
