//! One member of an archive, whatever the format.

use std::fmt::Display;
use std::ops::Range;

use rustix::fs::{Stat, Timespec};
use sandbank_api::{Error, ErrorCode, RawPath};

use crate::limits::MAX_SPARSE_RANGES;
use crate::tar_format::{BLOCK, Owner};

pub struct Member {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
}

pub enum Kind {
    File(Layout),
    Folder,
    Symlink(Vec<u8>),
    /// Another name for the earlier member with this path.
    HardLink(Vec<u8>),
    Fifo,
}

/// Where a file's stored bytes go.
#[derive(PartialEq)]
pub struct Layout {
    pub size: u64,
    /// For a sparse file, the parts that are stored: in order, apart, and within `size`.
    pub sparse: Option<Vec<Range<u64>>>,
}

impl Layout {
    pub fn dense(size: u64) -> Self {
        Self { size, sparse: None }
    }

    /// The layout that a tar gives a file whose data is in `data`, which is in order.
    pub fn holding(size: u64, data: Vec<Range<u64>>) -> Self {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for range in data {
            // GNU tar reads each piece as whole blocks.
            let start = range.start - range.start % BLOCK as u64;
            let end = range.end.checked_next_multiple_of(BLOCK as u64).unwrap_or(size).min(size);
            match ranges.last_mut() {
                Some(last) if last.end >= start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        // The map needs one more entry if the file ends in a hole.
        if ranges.len() >= MAX_SPARSE_RANGES {
            ranges.truncate(MAX_SPARSE_RANGES);
            ranges[MAX_SPARSE_RANGES - 1].end = size;
        }
        let has_holes = size > 0 && ranges.first() != Some(&(0..size));
        Self { size, sparse: has_holes.then_some(ranges) }
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let whole = self.sparse.is_none().then_some(0..self.size);
        self.sparse.iter().flatten().cloned().chain(whole)
    }

    pub fn stored_bytes(&self) -> u64 {
        self.ranges().map(|range| range.end - range.start).sum()
    }
}

#[derive(Clone)]
pub struct Attributes {
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    pub modified: Timespec,
    /// Sorted by name.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// Whom an unpack gives it to, if not to the caller.
    pub owner: Option<Owner>,
}

impl Attributes {
    /// The mode and the time in `status`.
    #[allow(clippy::unnecessary_cast, reason = "the types differ between platforms")]
    pub fn of(status: &Stat) -> Self {
        let modified =
            Timespec { tv_sec: status.st_mtime as _, tv_nsec: status.st_mtime_nsec as _ };
        Self { mode: status.st_mode as u32 & 0o7777, modified, xattrs: Vec::new(), owner: None }
    }

    /// The memory that the xattrs take.
    pub fn xattr_bytes(&self) -> usize {
        self.xattrs.iter().map(|xattr| size_of_val(xattr) + xattr.0.len() + xattr.1.len()).sum()
    }
}

/// What a reader finds next in an archive.
pub enum Found {
    Member(Member),
    /// Something that is never unpacked, and what it is.
    Other {
        path: Vec<u8>,
        what: &'static str,
    },
}

/// A member's path as messages and reports show it.
pub fn shown(path: &[u8]) -> RawPath {
    if path.is_empty() { ".".into() } else { path.into() }
}

pub fn corrupt(fault: impl Display) -> Error {
    Error::new(ErrorCode::Corrupt, format!("the archive is damaged: {fault}"))
}

pub fn too_large(what: impl Display, limit: impl Display) -> Error {
    Error::new(ErrorCode::LimitExceeded, format!("{what}; the limit is {limit}"))
}

/// `path` with single slashes and no `.` or `..`. `None` if it climbs above where it starts.
pub fn without_dots(path: &[u8]) -> Option<Vec<u8>> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop()?,
            _ => names.push(name),
        }
    }
    Some(names.join(&b'/'))
}
