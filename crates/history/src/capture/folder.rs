//! One folder of an overlay's upper folder, as a scan found it.

use rustix::fs::Stat;
use sandbank_api::RawPath;
use sandbank_store::{Entry, Kind, Meta};

use crate::Folder;
use crate::journal::Key;
use crate::place::Place;

/// A folder's is greater than its parent's. One that is moved gets a new one.
pub type FolderId = usize;
pub const TOP: FolderId = 0;

pub struct UpperFolder {
    pub parent: FolderId,
    pub name: Vec<u8>,
    pub place: Place,
    pub key: Option<Key>,
    pub meta: Meta,
    /// Sorted by name.
    pub entries: Vec<(Vec<u8>, Item)>,
    pub skipped: Vec<(RawPath, &'static str)>,
    pub lies_over: LiesOver,
    /// What shows through it. Empty if nothing does.
    pub lower: Folder,
    pub lower_path: Option<RawPath>,
    /// It is in a plain folder, and has the attributes of the image's.
    pub looks_like_image: bool,
    /// What its parent's tree says of it, once its own is stored.
    pub stored: Option<Box<Entry>>,
}

#[derive(PartialEq, Eq)]
pub enum LiesOver {
    Nothing,
    /// A name in the parent's lower folder: its own, unless it was renamed.
    Name(Vec<u8>),
    /// It was moved here from this path.
    Path(RawPath),
}

#[derive(Clone)]
pub enum Item {
    File(Inode),
    /// A link or a FIFO.
    Other(Inode, Box<(Meta, Kind)>),
    /// It has an [`UpperFolder`] of its own.
    Folder(FolderId, Option<Key>),
    /// The same, but only the lower layers have it. Exclusions reach into it.
    LowerFolder(FolderId),
    /// Nothing that a snapshot can hold is here, whatever is below.
    Absent,
    /// The snapshot must say nothing of this name.
    LeftOut,
}

#[derive(Clone, Copy)]
pub struct Inode {
    pub number: u64,
    /// `None` if no journal watches it.
    pub key: Option<Key>,
    pub has_other_names: bool,
    pub stamp: Stamp,
}

/// Any change to a file moves its change time; the rest guards against a clock that was set back.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub size: u64,
    pub modified_ns: i128,
    pub changed_ns: i128,
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        let nanoseconds = |seconds, rest| i128::from(seconds) * 1_000_000_000 + i128::from(rest);
        Self {
            size: stat.st_size as u64,
            modified_ns: nanoseconds(stat.st_mtime, stat.st_mtime_nsec),
            changed_ns: nanoseconds(stat.st_ctime, stat.st_ctime_nsec),
        }
    }
}

impl Item {
    pub fn inode(&self) -> Option<&Inode> {
        if let Self::File(inode) | Self::Other(inode, _) = self { Some(inode) } else { None }
    }

    pub fn folder(&self) -> Option<FolderId> {
        if let Self::Folder(id, _) | Self::LowerFolder(id) = self { Some(*id) } else { None }
    }
}

impl UpperFolder {
    /// One that only the lower layers have. Its place gives its path, and is never opened.
    pub fn untouched(parent: FolderId, name: Vec<u8>, place: Place, meta: Meta) -> Self {
        Self {
            parent,
            lies_over: LiesOver::Name(name.clone()),
            name,
            place,
            key: None,
            meta,
            entries: Vec::new(),
            skipped: Vec::new(),
            lower: Folder::default(),
            lower_path: None,
            looks_like_image: false,
            stored: None,
        }
    }

    pub fn get(&self, name: &[u8]) -> Option<&Item> {
        let index = self.entries.binary_search_by(|entry| (*entry.0).cmp(name)).ok()?;
        Some(&self.entries[index].1)
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.get(name).is_some()
    }

    pub fn inodes(&self) -> impl Iterator<Item = &Inode> {
        self.entries.iter().filter_map(|(_, item)| item.inode())
    }

    /// The names that are not their inode's only one, each with its inode.
    pub fn linked(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.entries.iter().filter_map(|(name, item)| {
            let inode = item.inode().filter(|inode| inode.has_other_names)?;
            Some((&name[..], inode.number))
        })
    }

    /// Those whose touch calls for a new look at this folder.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.inodes().filter_map(|inode| inode.key).chain(self.key)
    }
}
