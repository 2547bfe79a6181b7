//! One folder of an overlay's upper folder, as a scan found it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustix::fs::Stat;
use rustix::time::{ClockId, clock_gettime};
use sandbank_api::RawPath;
use sandbank_store::{Entry, Id, Kind, Meta};

use crate::Folder;
use crate::journal::Key;
use crate::place::Place;

/// A folder's is greater than its parent's. One that is moved gets a new one.
pub type FolderId = usize;
pub const TOP: FolderId = 0;
const SECOND: i128 = 1_000_000_000;

pub type Name = Arc<[u8]>;

pub struct UpperFolder {
    pub parent: FolderId,
    pub name: Name,
    pub place: Place,
    /// `None` if only the lower layers have it.
    pub inode: Option<Inode>,
    pub meta: Meta,
    pub entries: BTreeMap<Name, Item>,
    /// Its tree, once that is stored.
    pub tree: Option<Id>,
    /// The names that may not be as `tree` has them.
    pub changed: BTreeSet<Name>,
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
    /// A link in a plain folder that is as the image has it, so the snapshot says nothing of it.
    AsInImage(Inode),
    /// It has an [`UpperFolder`] of its own.
    Folder(FolderId, Option<Key>),
    /// The same, but only the lower layers have it. Exclusions reach into it.
    LowerFolder(FolderId),
    /// Nothing is here, whatever is below.
    Absent,
    /// The same for a snapshot, which cannot hold what is here, for this reason.
    Skipped(&'static str),
    /// The snapshot must say nothing of this name, for this reason.
    LeftOut(&'static str),
}

#[derive(Clone, Copy)]
pub struct Inode {
    pub number: u64,
    /// `None` if no journal watches it.
    pub key: Option<Key>,
    pub has_other_names: bool,
    pub stamp: Stamp,
    /// Bytes of the disk.
    pub taken: u64,
    /// It was seen late enough that any further change moves its stamp.
    pub is_settled: bool,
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
        let nanoseconds = |seconds, rest| i128::from(seconds) * SECOND + i128::from(rest);
        Self {
            size: stat.st_size as u64,
            modified_ns: nanoseconds(stat.st_mtime, stat.st_mtime_nsec),
            changed_ns: nanoseconds(stat.st_ctime, stat.st_ctime_nsec),
        }
    }

    /// Two changes within a tick of the clock can get the same time. `now_ns` is from [`tick_ns`].
    pub fn is_settled_at(&self, now_ns: i128) -> bool {
        // Some filesystems keep only whole seconds.
        self.changed_ns + if self.changed_ns % SECOND == 0 { SECOND } else { 0 } < now_ns
    }
}

/// The time by the clock that stamps files. No later change gets an earlier one.
pub fn tick_ns() -> i128 {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    i128::from(now.tv_sec) * SECOND + i128::from(now.tv_nsec)
}

impl Inode {
    /// `now_ns` is from before `stat`.
    pub fn new(stat: &Stat, key: Option<Key>, now_ns: i128) -> Self {
        let (number, stamp) = (stat.st_ino, Stamp::of(stat));
        let (has_other_names, is_settled) = (stat.st_nlink > 1, stamp.is_settled_at(now_ns));
        Self { number, key, has_other_names, stamp, taken: stat.st_blocks as u64 * 512, is_settled }
    }

    /// Whether `stat` is of this inode, with the same attributes and, for a folder, the same names.
    pub fn is_still(&self, stat: &Stat) -> bool {
        self.is_settled && self.number == stat.st_ino && self.stamp == Stamp::of(stat)
    }
}

impl Item {
    pub fn inode(&self) -> Option<&Inode> {
        match self {
            Self::File(inode) | Self::Other(inode, _) | Self::AsInImage(inode) => Some(inode),
            _ => None,
        }
    }

    /// The number of its inode, if that has other names too.
    pub fn shared_inode(&self) -> Option<u64> {
        self.inode().filter(|inode| inode.has_other_names).map(|inode| inode.number)
    }

    pub fn folder(&self) -> Option<FolderId> {
        if let Self::Folder(id, _) | Self::LowerFolder(id) = self { Some(*id) } else { None }
    }

    pub fn reason_to_skip(&self) -> Option<&'static str> {
        if let Self::Skipped(reason) | Self::LeftOut(reason) = self { Some(reason) } else { None }
    }
}

impl UpperFolder {
    /// One that only the lower layers have. Its place gives its path, and is never opened.
    pub fn untouched(parent: FolderId, name: Name, place: Place, meta: Meta) -> Self {
        Self {
            parent,
            lies_over: LiesOver::Name(name.to_vec()),
            name,
            place,
            inode: None,
            meta,
            entries: BTreeMap::new(),
            tree: None,
            changed: BTreeSet::new(),
            lower: Folder::default(),
            lower_path: None,
            looks_like_image: false,
            stored: None,
        }
    }

    pub fn key(&self) -> Option<Key> {
        self.inode?.key
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.entries.contains_key(name)
    }

    /// What its tree has yet to take in, in order. A name that has gone comes with no item.
    pub fn changes(&self) -> impl Iterator<Item = (&Name, Option<&Item>)> {
        let all = self.tree.is_none().then_some(&self.entries).into_iter().flatten();
        let some = self.tree.map(|_| &self.changed).into_iter().flatten();
        all.map(|(name, item)| (name, Some(item)))
            .chain(some.map(|name| (name, self.entries.get(name))))
    }
}
