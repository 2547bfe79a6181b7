//! Work on folder trees through folder handles.
//!
//! Nothing here follows a link or resolves a path of more than one name, so it is safe on a tree
//! that another process is changing, and on one too deep for any path to name.

mod descent;
mod file;
mod flush;
mod listing;
mod remove;
mod size;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};

pub use descent::{Descent, Left};
pub use file::{data_ranges, read_xattrs};
pub use flush::flush_tree;
pub use listing::{Entry, entries, names};
pub use remove::{open_own_folder, remove_own_tree, remove_tree};
pub use size::allocated_bytes;

/// The start of every temporary name that Sandbank makes. Watches and archives hide these names.
pub const STAGING_PREFIX: &str = ".sandbank-staging-";

const READ_FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Opens the folder `name` for reading. A link, even to a folder, is `ENOTDIR`.
pub fn open_folder(parent: BorrowedFd, name: &[u8]) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(parent, name, READ_FOLDER | OFlags::NOFOLLOW, Mode::empty())?)
}

/// A path to the very file that `fd` holds, for calls that refuse an `O_PATH` handle.
pub fn proc_path(fd: BorrowedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Changes whenever the machine restarts, and so may have lost what was not forced to the disk.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// A number that two handles share only if they are on the same mount.
pub fn mount_id(fd: BorrowedFd) -> io::Result<u64> {
    // The device alone would miss a bind mount, so it serves only before Linux 5.8.
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, StatxFlags, statx};
        let status = statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
        if status.stx_mask & StatxFlags::MNT_ID.bits() != 0 {
            return Ok(status.stx_mnt_id);
        }
    }
    Ok(Identity::of(fd)?.device)
}

/// What tells one file from every other that exists at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    device: u64,
    pub inode: u64,
}

impl Identity {
    pub fn new(device: u64, inode: u64) -> Self {
        Self { device, inode }
    }

    pub fn of(fd: BorrowedFd) -> io::Result<Self> {
        Ok(Self::from(&rustix::fs::fstat(fd)?))
    }
}

impl From<&rustix::fs::Stat> for Identity {
    #[allow(clippy::unnecessary_cast, reason = "the types differ between platforms")]
    fn from(status: &rustix::fs::Stat) -> Self {
        Self { device: status.st_dev as u64, inode: status.st_ino as u64 }
    }
}
