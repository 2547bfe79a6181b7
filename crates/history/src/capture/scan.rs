//! Finds how an overlay's upper folder differs from the last picture of it.
//!
//! With a journal it looks only where something was touched. Without one it compares the stamp of
//! everything, and lists only the folders whose stamps have moved.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, OFlags, Stat, fstat, readlinkat, statat};
use rustix::io::Errno;
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::{STAGING_PREFIX, names, open_folder, read_xattrs};
use sandbank_store::Kind;

use super::folder::{FolderId, Inode, Item, LiesOver, Name, TOP, UpperFolder, tick_ns};
use super::known::KnownFiles;
use super::leads::{Lead, Leads};
use super::upper::{Found, Upper};
use super::{Files, ROOT_NAME};
use crate::attributes::{Xattrs, xattrs_at};
use crate::journal::{Journal, Key};
use crate::place::{FOLDER, Place};
use crate::{Exclusions, Stop, View, check_stop, parallel};

pub const OPAQUE: &[u8] = b"trusted.overlay.opaque";
const REDIRECT: &[u8] = b"trusted.overlay.redirect";

pub struct Scanner<'a> {
    pub files: &'a Files,
    pub base: &'a View,
    pub exclusions: &'a Exclusions,
    pub known: &'a KnownFiles,
    pub stop: Stop<'a>,
    /// How many names have been looked up on disk.
    pub examined: AtomicUsize,
}

struct Walk<'a> {
    scanner: &'a Scanner<'a>,
    journal: Option<&'a Journal>,
    before: &'a Upper,
    /// `None` to look everywhere.
    leads: Option<&'a Leads>,
    /// For each folder, those in it that have a lead or are above one.
    ways: HashMap<FolderId, Vec<FolderId>>,
    now_ns: i128,
    last_id: AtomicUsize,
    listed: AtomicUsize,
    max_listed: usize,
    found: Mutex<Vec<(FolderId, Found)>>,
    opened: Mutex<Vec<(FolderId, Name)>>,
}

struct Job {
    id: FolderId,
    parent: FolderId,
    name: Name,
    key: Option<Key>,
    place: Place,
}

impl Scanner<'_> {
    /// Looks at everything, and has `journal` watch it.
    pub fn all(&self, journal: Option<&Journal>) -> Result<Upper> {
        let mut upper = Upper::default();
        self.scan(&mut upper, journal, None, usize::MAX)?;
        Ok(upper)
    }

    /// Brings `upper` up to date with no journal. Gives up on finding more than `max_names`.
    pub fn sweep(&self, upper: &mut Upper, max_names: usize) -> Result<bool> {
        self.scan(upper, None, None, max_names)
    }

    /// Brings `upper` up to date, given all that `journal` says was touched since it last was.
    pub fn follow(&self, upper: &mut Upper, journal: &Journal, leads: &Leads) -> Result<()> {
        self.scan(upper, Some(journal), Some(leads), usize::MAX).map(drop)
    }

    fn scan(
        &self,
        upper: &mut Upper,
        journal: Option<&Journal>,
        leads: Option<&Leads>,
        max_listed: usize,
    ) -> Result<bool> {
        let (mut on_the_way, mut ways) = (BTreeSet::from([TOP]), HashMap::<_, Vec<_>>::new());
        for id in leads.iter().flat_map(|leads| leads.0.keys()) {
            upper.add_way_to(*id, &mut on_the_way);
        }
        for id in on_the_way.into_iter().skip(1) {
            ways.entry(upper.folders[&id].parent).or_default().push(id);
        }
        let walk = Walk {
            scanner: self,
            journal,
            before: upper,
            leads,
            ways,
            now_ns: tick_ns(),
            last_id: upper.last_id.into(),
            listed: 0.into(),
            max_listed,
            found: Mutex::default(),
            opened: Mutex::default(),
        };
        parallel::run(walk.top()?.into_iter().collect(), |job| {
            check_stop(self.stop)?;
            let place = job.place.clone();
            walk.visit(job).map_err(|error| error.during(place.path()))
        })?;
        let Walk { found, opened, last_id, listed, .. } = walk;
        if listed.into_inner() > max_listed {
            return Ok(false);
        }
        upper.last_id = last_id.into_inner();
        upper.opened.extend(opened.into_inner());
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
        if let Some(top) = self.before.folders.get(&TOP).filter(|top| top.inode.is_some()) {
            return Ok(Some(Job::again(TOP, top)));
        }
        let name = Name::default();
        match open_folder(written, ROOT_NAME) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                let nowhere = Place::top(written.try_clone_to_owned()?);
                let top =
                    UpperFolder::untouched(TOP, name, nowhere, self.scanner.base.root()?.meta);
                self.found.lock().push((TOP, Found::New(top.into())));
                Ok(None)
            }
            top => {
                let (place, key) = (Place::top(top?), self.watch(written, ROOT_NAME));
                Ok(Some(Job { id: TOP, parent: TOP, name, key, place }))
            }
        }
    }

    /// Records how one folder differs, and returns those in it that need a visit.
    fn visit(&self, Job { id, parent, name, key, place }: Job) -> Result<Vec<Job>> {
        let before = self.before.folders.get(&id).filter(|before| before.inode.is_some());
        let lead = self.leads.and_then(|leads| leads.0.get(&id));
        if let (Some(before), Some(_), None) = (before, self.leads, lead) {
            return Ok(self.known_jobs_in(id, before, &[]));
        }
        let place = place.shortened()?;
        let handle = place.open(FOLDER | OFlags::NOATIME).typed()?;
        let stat = fstat(&handle).typed()?;
        let mut own = None;
        if !before.and_then(|before| before.inode).is_some_and(|inode| inode.is_still(&stat)) {
            let xattrs = read_xattrs(handle.as_fd())?;
            let lies_over = lies_over(&name, &xattrs);
            let meta = self.scanner.base.image.ids.meta(&stat, xattrs);
            own = Some((Inode::new(&stat, key, self.now_ns), meta, lies_over));
        }
        // Over another lower folder, nothing in it means what it did.
        let before = before.filter(|it| own.as_ref().is_none_or(|own| own.2 == it.lies_over));
        let names = self.names_to_check(id, handle.as_fd(), before, lead, own.is_some())?;
        if self.listed.fetch_add(names.len(), Relaxed) + names.len() > self.max_listed {
            return Ok(Vec::new());
        }
        let entries = self.differences((id, handle.as_fd(), &place.path()), names, before)?;
        let mut jobs = before.map_or(Vec::new(), |before| self.known_jobs_in(id, before, &entries));
        jobs.extend(entries.iter().rev().filter_map(|(name, item)| {
            let Some(Item::Folder(child, key)) = *item else { return None };
            Some(Job { id: child, parent: id, name: name.clone(), key, place: place.child(name) })
        }));
        let found = match (before, own) {
            (None, Some((inode, meta, lies_over))) => Found::New(Box::new(UpperFolder {
                inode: Some(inode),
                lies_over,
                entries: entries.into_iter().filter_map(|(name, it)| Some((name, it?))).collect(),
                ..UpperFolder::untouched(parent, name, place, meta)
            })),
            (_, None) if entries.is_empty() => return Ok(jobs),
            (_, own) => Found::Changed { own: own.map(|own| (own.0, own.1)), entries },
        };
        self.found.lock().push((id, found));
        Ok(jobs)
    }

    /// For the folders in `before` that are still there and need a visit.
    fn known_jobs_in(
        &self,
        id: FolderId,
        before: &UpperFolder,
        changed: &[(Name, Option<Item>)],
    ) -> Vec<Job> {
        let due: Vec<_> = match self.leads {
            Some(_) => self.ways.get(&id).cloned().unwrap_or_default(),
            None => before.entries.values().filter_map(Item::folder).collect(),
        };
        let job = |id| {
            let folder = &self.before.folders[&id];
            let is_same = changed.binary_search_by(|entry| entry.0.cmp(&folder.name)).is_err();
            (is_same && folder.inode.is_some()).then(|| Job::again(id, folder))
        };
        due.into_iter().filter_map(job).collect()
    }

    /// In order, each with what it was.
    fn names_to_check<'a>(
        &self,
        id: FolderId,
        folder: BorrowedFd,
        before: Option<&'a UpperFolder>,
        lead: Option<&Lead>,
        has_new_stamp: bool,
    ) -> Result<Vec<(Name, Option<&'a Item>)>> {
        let with_item = |name: Name| {
            let item = before.and_then(|before| before.entries.get(&name));
            (name, item)
        };
        match (before, lead) {
            (Some(_), Some(lead)) if !lead.is_crowded => {
                return Ok(lead.names.iter().cloned().map(with_item).collect());
            }
            (Some(before), None) if !has_new_stamp => {
                let with_inodes = before.entries.iter().filter(|(_, item)| item.inode().is_some());
                return Ok(with_inodes.map(|(name, item)| (name.clone(), Some(item))).collect());
            }
            _ => {}
        }
        let mut listed = names(folder)?;
        if let (Files::Plain(plain), TOP) = (self.scanner.files, id) {
            listed.retain(|name| !plain.read_only.contains(name));
        }
        let mut all: Vec<_> = before.iter().flat_map(|it| it.entries.keys().cloned()).collect();
        all.extend(listed.into_iter().map(Name::from));
        all.sort();
        all.dedup();
        // A file that is moved, removed or replaced is touched too, so the others keep their names.
        let is_due = |(name, item): &(Name, Option<&Item>)| {
            item.and_then(Item::inode).is_none() || lead.is_none_or(|it| it.names.contains(name))
        };
        Ok(all.into_iter().map(with_item).filter(is_due).collect())
    }

    fn differences(
        &self,
        (id, folder, path): (FolderId, BorrowedFd, &RawPath),
        names: Vec<(Name, Option<&Item>)>,
        before: Option<&UpperFolder>,
    ) -> Result<Vec<(Name, Option<Item>)>> {
        self.scanner.examined.fetch_add(names.len(), Relaxed);
        let mut differences = Vec::with_capacity(if before.is_none() { names.len() } else { 0 });
        for (name, was) in names {
            let stat = match statat(folder, &name[..], AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => None,
                stat => Some(stat.during(RawPath::from(&name[..]))?),
            };
            match (was, stat) {
                (None | Some(Item::LowerFolder(_)), None) => {}
                (_, None) => differences.push((name, None)),
                (Some(was), Some(stat)) if self.scanner.known.vouch_for(was, &stat) => {
                    if self.journal.is_some() {
                        self.opened.lock().push((id, name));
                    }
                }
                // With no journal it may be another by now, which its own visit will show.
                (Some(Item::Folder(_, key)), Some(stat))
                    if FileType::from_raw_mode(stat.st_mode).is_dir()
                        && self.watch(folder, &name) == *key => {}
                (_, Some(stat)) => {
                    let item = self.item(folder, (path, &name), &stat)?;
                    differences.push((name, Some(item)));
                }
            }
        }
        Ok(differences)
    }

    fn item(
        &self,
        folder: BorrowedFd,
        (path, name): (&RawPath, &[u8]),
        stat: &Stat,
    ) -> Result<Item> {
        let Scanner { files, base, exclusions, .. } = self.scanner;
        // An import may be filling or removing this even now.
        if name.starts_with(STAGING_PREFIX.as_bytes()) {
            return Ok(Item::Skipped("an unfinished import"));
        }
        let kind = FileType::from_raw_mode(stat.st_mode);
        if !exclusions.is_empty()
            && let Some(reason) = exclusions.reason(&path.join(name), kind.is_dir())
        {
            return Ok(Item::LeftOut(reason));
        }
        let inode = || Inode::new(stat, self.watch(folder, name), self.now_ns);
        let other = |kind, xattrs| {
            Item::Other(inode(), Box::new((base.image.ids.meta(stat, xattrs), kind)))
        };
        Ok(match kind {
            FileType::RegularFile => Item::File(inode()),
            FileType::Directory => {
                Item::Folder(self.last_id.fetch_add(1, Relaxed) + 1, self.watch(folder, name))
            }
            FileType::Symlink => other(
                Kind::Symlink(readlinkat(folder, name, Vec::new()).typed()?.into_bytes()),
                Vec::new(),
            ),
            FileType::Fifo => other(Kind::Fifo, xattrs_at(folder, name)?),
            // The overlay's mark of a deletion.
            FileType::CharacterDevice
                if stat.st_rdev == 0 && matches!(files, Files::Overlay(_)) =>
            {
                Item::Absent
            }
            FileType::Socket => Item::Skipped("a socket"),
            _ => Item::Skipped("a device"),
        })
    }
}

impl Job {
    fn again(id: FolderId, folder: &UpperFolder) -> Self {
        let (name, place) = (folder.name.clone(), folder.place.clone());
        Self { id, parent: folder.parent, name, key: folder.key(), place }
    }
}
