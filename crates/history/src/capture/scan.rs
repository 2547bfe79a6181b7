//! Walks an overlay's upper folder, and works out which lower folder each of its folders lies over.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, OFlags, Stat, fstat, readlinkat, statat};
use rustix::io::Errno;
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::{STAGING_PREFIX, names, open_folder, read_xattrs};
use sandbank_store::{Kind, Meta};

use super::unchanged::compare_with_image;
use super::{Files, ROOT_NAME};
use crate::attributes::{Ids, xattrs_at};
use crate::place::{FOLDER, Place};
use crate::{Exclusions, Folder, Node, Stop, View, check_stop, parallel};

const OPAQUE: &[u8] = b"trusted.overlay.opaque";
const REDIRECT: &[u8] = b"trusted.overlay.redirect";

pub struct Upper {
    /// `/` first, and each folder after the one that holds it.
    pub folders: Vec<UpperFolder>,
    pub skipped: Vec<(RawPath, &'static str)>,
    /// For each lower folder that shows through one of `folders`: which.
    by_lower_path: HashMap<RawPath, usize>,
}

pub struct UpperFolder {
    pub parent: usize,
    pub name: Vec<u8>,
    pub place: Place,
    pub meta: Meta,
    /// Sorted by name.
    pub entries: Vec<(Vec<u8>, Item)>,
    /// What shows through it. Empty if nothing does.
    pub lower: Folder,
    /// It is in a plain folder, and has the attributes of the image's.
    pub looks_like_image: bool,
    lower_path: Option<RawPath>,
    lies_over: LiesOver,
}

enum LiesOver {
    Nothing,
    /// A name in the parent's lower folder: its own, unless it was renamed.
    Name(Vec<u8>),
    /// It was moved here from this path.
    Path(RawPath),
}

pub enum Item {
    File(Inode),
    /// A link or a FIFO.
    Other(Inode, Box<(Meta, Kind)>),
    /// It has an [`UpperFolder`] of its own.
    Folder,
    /// Nothing that a snapshot can hold is here, whatever is below.
    Absent,
    /// The snapshot must say nothing of this name.
    LeftOut,
}

#[derive(Clone, Copy)]
pub struct Inode {
    pub number: u64,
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

struct Walk<'a> {
    ids: Ids,
    files: &'a Files,
    exclusions: &'a Exclusions,
    found: Mutex<Vec<UpperFolder>>,
    skipped: Mutex<Vec<(RawPath, &'static str)>>,
}

impl Upper {
    pub fn scan(files: &Files, base: &View, exclusions: &Exclusions, stop: Stop) -> Result<Self> {
        let walk = Walk {
            ids: base.image.ids,
            files,
            exclusions,
            found: Mutex::default(),
            skipped: Mutex::default(),
        };
        let top = match open_folder(files.as_written(), ROOT_NAME) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            top => Some(Place::top(top?)),
        };
        match top {
            Some(top) => parallel::run(vec![(0, Vec::new(), top)], |(parent, name, place)| {
                check_stop(stop)?;
                let path = place.clone();
                walk.folder(parent, name, place).map_err(|error| error.during(path.path()))
            })?,
            None => {
                let nowhere = Place::top(files.as_written().try_clone_to_owned()?);
                walk.found.lock().push(UpperFolder::untouched(
                    0,
                    Vec::new(),
                    nowhere,
                    base.root()?.meta,
                ));
            }
        }
        let (folders, skipped) = (walk.found.into_inner(), walk.skipped.into_inner());
        let mut upper = Self { folders, skipped, by_lower_path: HashMap::new() };
        // The list grows meanwhile, by the lower folders that exclusions reach into.
        let mut index = 0;
        while index < upper.folders.len() {
            check_stop(stop)?;
            if let (Some(lower), Files::Plain(plain)) = (upper.find_lower(index, base)?, files) {
                let read_only = if index == 0 { &plain.read_only[..] } else { &[] };
                compare_with_image(&mut upper.folders[index], &lower, base, read_only)?;
            }
            upper.exclude_from_lower(index, base, exclusions)?;
            index += 1;
        }
        Ok(upper)
    }

    /// Gives the lower folder, if there is one.
    fn find_lower(&mut self, index: usize, base: &View) -> Result<Option<Node>> {
        let folder = &self.folders[index];
        let parent = &self.folders[folder.parent];
        let (node, path) = match (&folder.lies_over, &parent.lower_path) {
            _ if index == 0 => (Some(base.root()?), "/".into()),
            (LiesOver::Name(name), Some(above)) => {
                (base.child(&parent.lower, name)?, above.join(name))
            }
            (LiesOver::Path(path), _) => (base.lookup(path)?, path.clone()),
            _ => return Ok(None),
        };
        if let Some(lower) = node.as_ref().and_then(Node::folder) {
            self.by_lower_path.insert(path.clone(), index);
            let folder = &mut self.folders[index];
            (folder.lower, folder.lower_path) = (lower.clone(), Some(path));
        }
        Ok(node.filter(|node| node.folder().is_some()))
    }

    /// What the sandbox started with is left out too, though the upper folder does not have it.
    fn exclude_from_lower(
        &mut self,
        index: usize,
        base: &View,
        exclusions: &Exclusions,
    ) -> Result<()> {
        let folder = &mut self.folders[index];
        if exclusions.is_empty() || folder.lower.tree.is_none() {
            return Ok(());
        }
        let (path, mut added, mut below) = (folder.place.path(), Vec::new(), Vec::new());
        for entry in base.stored(&folder.lower)?.iter().filter(|entry| !folder.has(&entry.name)) {
            let (path, is_folder) =
                (path.join(&entry.name), matches!(entry.kind, Kind::Folder { .. }));
            if let Some(reason) = exclusions.reason(&path, is_folder) {
                self.skipped.push((path, reason));
                added.push((entry.name.clone(), Item::LeftOut));
            } else if is_folder && exclusions.may_match_within(&path) {
                let place = folder.place.child(&entry.name);
                below.push(UpperFolder::untouched(
                    index,
                    entry.name.clone(),
                    place,
                    entry.meta.clone(),
                ));
                added.push((entry.name.clone(), Item::Folder));
            }
        }
        folder.entries.extend(added);
        folder.entries.sort_by(|one, other| one.0.cmp(&other.0));
        self.folders.extend(below);
        Ok(())
    }

    /// Where a file of the lower layers shows now, unless the upper folder hides it.
    pub fn where_is(&self, lower: &RawPath) -> Option<RawPath> {
        let bytes = lower.as_bytes();
        let (slash, index) =
            (0..bytes.len()).rev().filter(|at| bytes[*at] == b'/').find_map(|slash| {
                Some((slash, *self.by_lower_path.get(&RawPath::from(&bytes[..slash.max(1)]))?))
            })?;
        let (folder, rest) = (&self.folders[index], RawPath::from(&bytes[slash + 1..]));
        (!folder.has(rest.names().next()?)).then(|| folder.place.path().join(&rest))
    }
}

impl UpperFolder {
    /// One that only the lower layers have. Its place gives its path, and is never opened.
    fn untouched(parent: usize, name: Vec<u8>, place: Place, meta: Meta) -> Self {
        let (lies_over, lower) = (LiesOver::Name(name.clone()), Folder::default());
        Self {
            parent,
            name,
            place,
            meta,
            entries: Vec::new(),
            lower,
            looks_like_image: false,
            lower_path: None,
            lies_over,
        }
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.entries.binary_search_by(|entry| (*entry.0).cmp(name)).is_ok()
    }
}

impl Walk<'_> {
    /// Records one folder, and returns those in it.
    fn folder(
        &self,
        parent: usize,
        name: Vec<u8>,
        place: Place,
    ) -> Result<Vec<(usize, Vec<u8>, Place)>> {
        let place = place.shortened()?;
        let handle = place.open(FOLDER | OFlags::NOATIME).typed()?;
        let xattrs = read_xattrs(handle.as_fd())?;
        let xattr =
            |wanted| xattrs.iter().find(|(name, _)| name == wanted).map(|(_, value)| &value[..]);
        let lies_over = match (xattr(OPAQUE), xattr(REDIRECT)) {
            (Some(b"y"), _) => LiesOver::Nothing,
            (_, Some([b'/', path @ ..])) => path
                .strip_prefix(ROOT_NAME)
                .map_or(LiesOver::Nothing, |path| LiesOver::Path(path.into())),
            (_, renamed) => LiesOver::Name(renamed.unwrap_or(&name).to_vec()),
        };
        let meta = self.ids.meta(&fstat(&handle).typed()?, xattrs);
        let path = place.path();
        let mut listed = names(handle.as_fd())?;
        if let (Files::Plain(plain), b"/") = (self.files, path.as_bytes()) {
            listed.retain(|name| !plain.read_only.contains(name));
        }
        let entries = listed.into_iter().map(|name| {
            let item = self.item(handle.as_fd(), &path, &name)?;
            Ok((name, item))
        });
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let below = entries.iter().rev().filter(|(_, item)| matches!(item, Item::Folder));
        let below: Vec<_> = below.map(|(name, _)| (name.clone(), place.child(name))).collect();
        let mut found = self.found.lock();
        let index = found.len();
        found.push(UpperFolder {
            entries,
            lies_over,
            ..UpperFolder::untouched(parent, name, place, meta)
        });
        Ok(below.into_iter().map(|(name, place)| (index, name, place)).collect())
    }

    fn item(&self, folder: BorrowedFd, path: &RawPath, name: &[u8]) -> Result<Item> {
        let skip = |reason, item| {
            self.skipped.lock().push((path.join(name), reason));
            Ok(item)
        };
        // An import may be filling or removing this even now.
        if name.starts_with(STAGING_PREFIX.as_bytes()) {
            return skip("an unfinished import", Item::Absent);
        }
        let stat = match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(Item::Absent),
            stat => stat.during(RawPath::from(name))?,
        };
        let kind = FileType::from_raw_mode(stat.st_mode);
        if !self.exclusions.is_empty()
            && let Some(reason) = self.exclusions.reason(&path.join(name), kind.is_dir())
        {
            return skip(reason, Item::LeftOut);
        }
        let inode = Inode {
            number: stat.st_ino,
            has_other_names: stat.st_nlink > 1,
            stamp: Stamp::of(&stat),
        };
        let other =
            |kind, xattrs| Ok(Item::Other(inode, Box::new((self.ids.meta(&stat, xattrs), kind))));
        match kind {
            FileType::RegularFile => Ok(Item::File(inode)),
            FileType::Directory => Ok(Item::Folder),
            FileType::Symlink => other(
                Kind::Symlink(readlinkat(folder, name, Vec::new()).typed()?.into_bytes()),
                Vec::new(),
            ),
            FileType::Fifo => other(Kind::Fifo, xattrs_at(folder, name)?),
            // The overlay's mark of a deletion.
            FileType::CharacterDevice
                if stat.st_rdev == 0 && matches!(self.files, Files::Overlay(_)) =>
            {
                Ok(Item::Absent)
            }
            FileType::Socket => skip("a socket", Item::Absent),
            _ => skip("a device", Item::Absent),
        }
    }
}
