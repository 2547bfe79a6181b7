//! What a folder holds.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{Dir, FileType, Mode};
use rustix::io::Errno;

use crate::{READ_FOLDER, proc_path};

/// One name in a folder.
pub struct Entry {
    pub name: Vec<u8>,
    /// Only a hint: some filesystems say `Unknown`, and the name may since have been replaced.
    pub kind: FileType,
}

/// The entries of `folder`, sorted by bytes, without `.` and `..`. Takes an `O_PATH` handle too.
pub fn entries(folder: BorrowedFd) -> io::Result<Vec<Entry>> {
    let reopened = match rustix::fs::openat(folder, c".", READ_FOLDER, Mode::empty()) {
        // Looking up `.` needs search permission, which listing does not.
        Err(Errno::ACCESS) => rustix::fs::open(proc_path(folder), READ_FOLDER, Mode::empty())
            .map_err(|_| Errno::ACCESS)?,
        other => other?,
    };
    let mut entries = Vec::new();
    for entry in Dir::new(reopened)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            entries.push(Entry { name: name.to_vec(), kind: entry.file_type() });
        }
    }
    entries.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    // A name that is replaced during the listing can be returned twice.
    entries.dedup_by(|one, other| one.name == other.name);
    Ok(entries)
}

/// The names of [`entries`].
pub fn names(folder: BorrowedFd) -> io::Result<Vec<Vec<u8>>> {
    Ok(entries(folder)?.into_iter().map(|entry| entry.name).collect())
}
