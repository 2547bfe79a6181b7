//! What a snapshot is made of.

use std::fmt::{self, Debug, Display};

use sandbank_api::{RawPath, SnapshotInfo, hex, random_hex};

use crate::format::unhex;

/// The BLAKE3 hash of a blob.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub [u8; 32]);

impl Id {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

impl Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex(&self.0))
    }
}

impl Debug for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, formatter)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Meta {
    /// Permission bits only: at most `0o7777`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified_ns: i64,
    /// Names and values. They come back from the store sorted by name.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The bytes and holes of a file, or of a stretch of one. The same bytes and holes are equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Content {
    pub(crate) size: u64,
    /// [`Self::HOLE`], [`Self::CHUNK`], or more for a list of parts of lower levels.
    pub(crate) level: u8,
    /// Zeros for a hole.
    pub(crate) id: Id,
}

impl Content {
    pub(crate) const HOLE: u8 = 0;
    pub(crate) const CHUNK: u8 = 1;

    pub(crate) fn hole(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    /// In bytes, holes included.
    pub fn size(&self) -> u64 {
        self.size
    }
}

/// Which folder of the image shows through a folder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Under {
    Nothing,
    /// The one of the same name in what the parent lies over.
    Same,
    /// The one at this absolute path.
    At(RawPath),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    File(Content),
    Symlink(Vec<u8>),
    Fifo,
    Folder {
        tree: Id,
        under: Under,
    },
    /// Hides what the image has under this name.
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub name: Vec<u8>,
    pub meta: Meta,
    pub kind: Kind,
}

/// Groups of two or more absolute paths that are hard links of one inode, sorted.
pub type Links = Vec<Vec<RawPath>>;

/// A snapshot's `/`, which lies over the image's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Root {
    pub meta: Meta,
    pub tree: Id,
    pub links: Id,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub info: SnapshotInfo,
    pub root: Root,
}

const SNAPSHOT_ID_BYTES: usize = 8;

pub fn new_snapshot_id() -> String {
    format!("sn{}", random_hex(SNAPSHOT_ID_BYTES))
}

/// Whether `text` is `sn` and 16 lowercase hex digits.
pub fn is_snapshot_id(text: &str) -> bool {
    text.strip_prefix("sn").and_then(unhex::<SNAPSHOT_ID_BYTES>).is_some()
}
