//! Trees on the same disk with which new files can share their blocks.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{FileType, Mode, OFlags, fstat, ioctl_ficlone, open};
use sandbank_api::RawPath;
use sandbank_folder::proc_path;

use crate::place::Place;

/// A smaller file is quicker to write than to clone and check.
pub const MIN_CLONED_BYTES: u64 = 1 << 20;

/// Nothing in them is trusted, and they may change at any time.
#[derive(Default)]
pub struct Donors(Vec<Place>);

impl Donors {
    /// Each stands for `/`. The likeliest comes first.
    pub fn new(tops: impl IntoIterator<Item = OwnedFd>) -> Self {
        Self(tops.into_iter().map(Place::top).collect())
    }

    /// Makes an empty file a clone of the first one at `path`, if the filesystem can.
    pub(super) fn clone_into(&self, path: &RawPath, file: &File) {
        let regular = |top: &Place| {
            let found = top.at(path).ok()?.open(OFlags::PATH).ok()?;
            FileType::from_raw_mode(fstat(&found).ok()?.st_mode).is_file().then_some(found)
        };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOATIME | OFlags::CLOEXEC;
        let found = self.0.iter().find_map(regular);
        let donor =
            found.and_then(|found| open(proc_path(found.as_fd()), flags, Mode::empty()).ok());
        let _ = donor.map(|donor| ioctl_ficlone(file, donor));
    }
}
