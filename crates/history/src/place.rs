//! A folder or file below a handle, reached without following any link, however deep it is.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result};

/// The kernel takes paths of 4,095 bytes. Past this many, a new handle becomes the start.
const LONGEST_STRETCH: usize = 3072;
/// Bounds the descriptors that one tree can hold open.
const MAX_ANCHORS: usize = 1024;

pub const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);

#[derive(Clone)]
pub struct Place {
    anchor: Arc<Anchor>,
    stretch: RawPath,
}

struct Anchor {
    handle: OwnedFd,
    path: RawPath,
    /// Shared by all the anchors of a tree, so that its count is theirs.
    family: Arc<()>,
}

impl Place {
    /// The folder that stands for `/`.
    pub fn top(handle: OwnedFd) -> Self {
        let anchor = Anchor { handle, path: "/".into(), family: Arc::default() };
        Self { anchor: Arc::new(anchor), stretch: RawPath::default() }
    }

    pub fn path(&self) -> RawPath {
        if self.stretch.is_empty() {
            self.anchor.path.clone()
        } else {
            self.anchor.path.join(&self.stretch)
        }
    }

    pub fn open(&self, flags: OFlags) -> Result<OwnedFd, Errno> {
        open_below(self.anchor.handle.as_fd(), self.stretch.as_bytes(), flags)
    }

    /// Something in this folder, which must have come from [`Self::shortened`] or [`Self::top`].
    pub fn child(&self, name: &[u8]) -> Self {
        Self { anchor: Arc::clone(&self.anchor), stretch: self.stretch.join(name) }
    }

    /// This folder, with room for one more name.
    pub fn shortened(self) -> Result<Self> {
        if self.stretch.as_bytes().len() <= LONGEST_STRETCH {
            return Ok(self);
        }
        let family = Arc::clone(&self.anchor.family);
        if Arc::strong_count(&family) > MAX_ANCHORS {
            let message = format!(
                "over {MAX_ANCHORS} branches of the tree have paths past {LONGEST_STRETCH} bytes"
            );
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let anchor = Anchor { handle: self.open(FOLDER).typed()?, path: self.path(), family };
        Ok(Self { anchor: Arc::new(anchor), stretch: RawPath::default() })
    }

    /// Whether some place in the same tree holds a handle besides the top's.
    pub fn is_in_deep_tree(&self) -> bool {
        Arc::strong_count(&self.anchor.family) > 1
    }

    /// What is at an absolute path, of any length, in the tree whose top this is.
    pub fn at(&self, path: &RawPath) -> Result<Self> {
        path.names().try_fold(self.clone(), |place, name| Ok(place.shortened()?.child(name)))
    }
}

/// With `O_PATH`, a link at the last name is opened itself.
pub fn open_below(folder: BorrowedFd, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
    let path = if path.is_empty() { b"." } else { path };
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(folder, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}
