//! Walks an overlay's upper folder: all of it, or only where a journal says that something was touched.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, OFlags, fstat, readlinkat, statat};
use rustix::io::Errno;
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::{STAGING_PREFIX, names, open_folder, read_xattrs};
use sandbank_store::Kind;

use super::folder::{FolderId, Inode, Item, LiesOver, Stamp, TOP, UpperFolder};
use super::upper::Upper;
use super::{Files, ROOT_NAME};
use crate::attributes::{Xattrs, xattrs_at};
use crate::journal::{Journal, Key};
use crate::place::{FOLDER, Place};
use crate::{Exclusions, Stop, View, check_stop, parallel};

const OPAQUE: &[u8] = b"trusted.overlay.opaque";
const REDIRECT: &[u8] = b"trusted.overlay.redirect";

pub struct Scanner<'a> {
    pub files: &'a Files,
    pub base: &'a View,
    pub exclusions: &'a Exclusions,
    pub stop: Stop<'a>,
    /// How many names have been looked up on disk.
    pub examined: AtomicUsize,
}

struct Walk<'a> {
    scanner: &'a Scanner<'a>,
    journal: Option<&'a Journal>,
    before: &'a Upper,
    touched: &'a HashSet<Key>,
    /// The folders that were touched, or hold a file that was.
    stale: HashSet<FolderId>,
    /// Those, and all above them.
    on_the_way: BTreeSet<FolderId>,
    last_id: AtomicUsize,
    listed: AtomicUsize,
    max_listed: usize,
    found: Mutex<Vec<(FolderId, UpperFolder)>>,
}

struct Job {
    id: FolderId,
    parent: FolderId,
    name: Vec<u8>,
    key: Option<Key>,
    place: Place,
}

impl Scanner<'_> {
    /// Looks at everything, and has `journal` watch it.
    pub fn all(&self, journal: Option<&Journal>) -> Result<Upper> {
        let mut upper = Upper::default();
        self.scan(&mut upper, journal, &HashSet::new(), usize::MAX)?;
        Ok(upper)
    }

    /// Gives up on finding more than `max_names`.
    pub fn all_if_within(&self, max_names: usize) -> Result<Option<Upper>> {
        let mut upper = Upper::default();
        Ok(self.scan(&mut upper, None, &HashSet::new(), max_names)?.then_some(upper))
    }

    /// Brings `upper` up to date, given all that `journal` says was touched since it last was.
    pub fn again(
        &self,
        upper: &mut Upper,
        journal: &Journal,
        touched: &HashSet<Key>,
    ) -> Result<()> {
        self.scan(upper, Some(journal), touched, usize::MAX).map(drop)
    }

    fn scan(
        &self,
        upper: &mut Upper,
        journal: Option<&Journal>,
        touched: &HashSet<Key>,
        max_listed: usize,
    ) -> Result<bool> {
        let stale: HashSet<_> = touched.iter().flat_map(|key| upper.homes_of(*key)).collect();
        let mut on_the_way = BTreeSet::new();
        stale.iter().for_each(|id| upper.add_way_to(*id, &mut on_the_way));
        let walk = Walk {
            scanner: self,
            journal,
            before: upper,
            touched,
            stale,
            on_the_way,
            last_id: upper.last_id.into(),
            listed: 0.into(),
            max_listed,
            found: Mutex::default(),
        };
        parallel::run(walk.top()?.into_iter().collect(), |job| {
            check_stop(self.stop)?;
            let place = job.place.clone();
            walk.visit(job).map_err(|error| error.during(place.path()))
        })?;
        let Walk { found, last_id, listed, .. } = walk;
        if listed.into_inner() > max_listed {
            return Ok(false);
        }
        upper.last_id = last_id.into_inner();
        upper.update(found.into_inner(), (self.files, self.base), self.exclusions, self.stop)?;
        // Even if nothing has changed, so that every capture ends alike.
        upper.unstored.insert(TOP);
        Ok(true)
    }
}

fn lies_over(name: &[u8], xattrs: &Xattrs) -> LiesOver {
    let xattr =
        |wanted| xattrs.iter().find(|(name, _)| name == wanted).map(|(_, value)| &value[..]);
    match (xattr(OPAQUE), xattr(REDIRECT)) {
        (Some(b"y"), _) => LiesOver::Nothing,
        (_, Some([b'/', path @ ..])) => {
            path.strip_prefix(ROOT_NAME).map_or(LiesOver::Nothing, |at| LiesOver::Path(at.into()))
        }
        (_, renamed) => LiesOver::Name(renamed.unwrap_or(name).to_vec()),
    }
}

impl Walk<'_> {
    fn watch(&self, folder: BorrowedFd, name: &[u8]) -> Option<Key> {
        self.journal?.watch(folder, name)
    }

    /// `None` if the sandbox has changed nothing at all.
    fn top(&self) -> Result<Option<Job>> {
        let written = self.scanner.files.as_written();
        let place = match (self.before.folders.get(&TOP), open_folder(written, ROOT_NAME)) {
            (Some(top), _) => top.place.clone(),
            (None, Err(error)) if error.kind() == std::io::ErrorKind::NotFound => {
                let nowhere = Place::top(written.try_clone_to_owned()?);
                let meta = self.scanner.base.root()?.meta;
                self.found.lock().push((TOP, UpperFolder::untouched(TOP, vec![], nowhere, meta)));
                return Ok(None);
            }
            (None, top) => Place::top(top?),
        };
        let key = self.watch(written, ROOT_NAME);
        Ok(Some(Job { id: TOP, parent: TOP, name: Vec::new(), key, place }))
    }

    /// Records one folder unless it is as it was, and returns those in it that need a visit.
    fn visit(&self, job: Job) -> Result<Vec<Job>> {
        let (id, before) = (job.id, self.before.folders.get(&job.id));
        if let Some(folder) = before.filter(|_| !self.stale.contains(&id)) {
            return Ok(self.jobs_in(id, folder));
        }
        let Some(folder) = self.list(job, before)? else { return Ok(Vec::new()) };
        let below = self.jobs_in(id, &folder);
        self.found.lock().push((id, folder));
        Ok(below)
    }

    fn jobs_in(&self, parent: FolderId, folder: &UpperFolder) -> Vec<Job> {
        let job = |(name, item): &(Vec<u8>, Item)| {
            let Item::Folder(id, key) = *item else { return None };
            let is_due = id > self.before.last_id || self.on_the_way.contains(&id);
            let place = is_due.then(|| folder.place.child(name))?;
            Some(Job { id, parent, name: name.clone(), key, place })
        };
        folder.entries.iter().rev().filter_map(job).collect()
    }

    /// `None` once there are too many names.
    fn list(&self, job: Job, before: Option<&UpperFolder>) -> Result<Option<UpperFolder>> {
        let place = job.place.shortened()?;
        let handle = place.open(FOLDER | OFlags::NOATIME).typed()?;
        let xattrs = read_xattrs(handle.as_fd())?;
        let lies_over = lies_over(&job.name, &xattrs);
        // Over another lower folder, nothing in it means what it did.
        let before = before.filter(|before| before.lies_over == lies_over);
        let meta = self.scanner.base.image.ids.meta(&fstat(&handle).typed()?, xattrs);
        let (path, mut listed) = (place.path(), names(handle.as_fd())?);
        if self.listed.fetch_add(listed.len(), Relaxed) + listed.len() > self.max_listed {
            return Ok(None);
        }
        if let (Files::Plain(plain), TOP) = (self.scanner.files, job.id) {
            listed.retain(|name| !plain.read_only.contains(name));
        }
        let untouched = UpperFolder::untouched(job.parent, job.name, place, meta);
        let mut folder = UpperFolder { key: job.key, lies_over, ..untouched };
        folder.entries.reserve_exact(listed.len());
        for name in listed {
            let item = match before.and_then(|before| before.get(&name)) {
                Some(item) if self.is_untouched(item) => item.clone(),
                was => self.item(handle.as_fd(), (&path, &name), was, &mut folder.skipped)?,
            };
            folder.entries.push((name, item));
        }
        let still_lower = (before.iter().flat_map(|before| &before.entries))
            .filter(|(name, item)| matches!(item, Item::LowerFolder(_)) && !folder.has(name));
        let still_lower: Vec<_> = still_lower.cloned().collect();
        folder.entries.extend(still_lower);
        folder.entries.sort_by(|one, other| one.0.cmp(&other.0));
        Ok(Some(folder))
    }

    /// A file that is moved, removed or replaced is touched too, so this one still has its name.
    fn is_untouched(&self, item: &Item) -> bool {
        item.inode().and_then(|inode| inode.key).is_some_and(|key| !self.touched.contains(&key))
    }

    fn item(
        &self,
        folder: BorrowedFd,
        (path, name): (&RawPath, &[u8]),
        before: Option<&Item>,
        skipped: &mut Vec<(RawPath, &'static str)>,
    ) -> Result<Item> {
        let Scanner { files, base, exclusions, examined, .. } = self.scanner;
        let mut skip = |reason, item| {
            skipped.push((path.join(name), reason));
            Ok(item)
        };
        // An import may be filling or removing this even now.
        if name.starts_with(STAGING_PREFIX.as_bytes()) {
            return skip("an unfinished import", Item::Absent);
        }
        examined.fetch_add(1, Relaxed);
        let stat = match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(Item::Absent),
            stat => stat.during(RawPath::from(name))?,
        };
        let kind = FileType::from_raw_mode(stat.st_mode);
        if !exclusions.is_empty()
            && let Some(reason) = exclusions.reason(&path.join(name), kind.is_dir())
        {
            return skip(reason, Item::LeftOut);
        }
        let inode = || Inode {
            number: stat.st_ino,
            key: self.watch(folder, name),
            has_other_names: stat.st_nlink > 1,
            stamp: Stamp::of(&stat),
        };
        let other = |kind, xattrs| {
            Ok(Item::Other(inode(), Box::new((base.image.ids.meta(&stat, xattrs), kind))))
        };
        match kind {
            FileType::RegularFile => Ok(Item::File(inode())),
            FileType::Directory => Ok(match (before, self.watch(folder, name)) {
                (Some(same @ Item::Folder(_, was)), key) if key.is_some() && key == *was => {
                    same.clone()
                }
                (_, key) => Item::Folder(self.last_id.fetch_add(1, Relaxed) + 1, key),
            }),
            FileType::Symlink => other(
                Kind::Symlink(readlinkat(folder, name, Vec::new()).typed()?.into_bytes()),
                Vec::new(),
            ),
            FileType::Fifo => other(Kind::Fifo, xattrs_at(folder, name)?),
            // The overlay's mark of a deletion.
            FileType::CharacterDevice
                if stat.st_rdev == 0 && matches!(files, Files::Overlay(_)) =>
            {
                Ok(Item::Absent)
            }
            FileType::Socket => skip("a socket", Item::Absent),
            _ => skip("a device", Item::Absent),
        }
    }
}
