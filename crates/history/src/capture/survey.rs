//! Chooses between the journal and a walk, and carries what a capture has learnt to the next.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, OFlags, fstat, statat};
use rustix::io::Errno;
use sandbank_api::Result;
use sandbank_store::Root;

use super::contents::Reading;
use super::folder::{FolderId, Item, LiesOver, Name, TOP, UpperFolder};
use super::known::KnownFiles;
use super::leads::Leads;
use super::links::has_indexed;
use super::scan::Scanner;
use super::upper::Upper;
use super::{Files, ROOT_NAME};
use crate::Exclusions;
use crate::apply::OVERHEAD_BYTES;
use crate::exclusions::Terms;
use crate::journal::{Journal, Journals};

/// Up to this many names, a walk is as quick as a journal, and costs nothing between snapshots.
const SMALL_TREE_NAMES: usize = 500;
/// To check more opened files than this twice for each step costs more than one capture of them.
const MAX_RECHECKED_FILES: usize = 64;

/// A layer with fewer is quick enough to build.
const MIN_SEALED_NAMES: usize = 2000;

/// How a capture found what had changed: by the journal, or else why by a walk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Journal,
    Small,
    /// There was no journal yet, or the last capture was not committed.
    First,
    Overflow,
    /// They are not those of the last capture.
    Exclusions,
    Unavailable,
}

/// What spares a capture from reading and looking at what has not changed since the last one.
#[derive(Default)]
pub struct Recollection {
    pub(super) known: KnownFiles,
    pub(super) picture: Option<Picture>,
}

/// What a capture adds to a [`Recollection`]. It refers to blobs that only a commit makes safe.
#[derive(Default)]
pub struct Lesson {
    known: KnownFiles,
    /// The numbers of the files that may be gone. `None` if `known` has all that are not.
    departed: Option<Vec<u64>>,
    picture: Option<Picture>,
}

/// The files as a capture found them.
pub struct Picture {
    upper: Upper,
    root: Root,
    method: Method,
    journal: Option<Journal>,
    terms: Terms,
    /// Files that may change with no event, since they are open for writing.
    unsettled: Vec<(FolderId, Name)>,
}

/// The sandbox's files as they are now.
pub struct Survey {
    pub upper: Upper,
    pub method: Method,
    journal: Option<Journal>,
    /// It is not built on the last capture's picture.
    is_fresh: bool,
}

impl Method {
    pub const ALL: [(Self, &str); 6] = [
        (Self::Journal, "journal"),
        (Self::Small, "small"),
        (Self::First, "first"),
        (Self::Overflow, "overflow"),
        (Self::Exclusions, "exclusions"),
        (Self::Unavailable, "unavailable"),
    ];
}

impl Recollection {
    /// Call it once the capture has been committed.
    pub fn learn(&mut self, Lesson { known, departed, picture }: Lesson) {
        self.picture = picture;
        let Some(departed) = departed else { return self.known = known };
        departed.iter().for_each(|number| drop(self.known.0.remove(number)));
        self.known.0.extend(known.0);
    }

    /// Whether a capture at the start of this call would have given `root`, where that is quick to
    /// tell. The files need not be held still, since a change during the call can only make it false.
    pub fn is_still(&self, root: &Root, files: &Files, exclusions: &Exclusions) -> bool {
        let is_comparable = |it: &&Picture| it.root == *root && it.terms == *exclusions.terms();
        let Some(Picture { upper, journal, unsettled, .. }) =
            self.picture.as_ref().filter(is_comparable)
        else {
            return false;
        };
        match journal {
            Some(journal) => journal.peek(MAX_RECHECKED_FILES).is_some_and(|touched| {
                let mut leads = Leads::new(upper, touched, unsettled).0.into_iter();
                leads.all(|(id, lead)| self.is_as_found(&upper.folders[&id], lead.names.iter()))
            }),
            None if upper.folders[&TOP].inode.is_none() => matches!(
                statat(files.as_written(), ROOT_NAME, AtFlags::SYMLINK_NOFOLLOW),
                Err(Errno::NOENT)
            ),
            None => {
                upper.name_count <= SMALL_TREE_NAMES
                    && (upper.folders.values().filter(|folder| folder.inode.is_some())).all(|it| {
                        let files = it.entries.iter().filter(|(_, item)| item.inode().is_some());
                        self.is_as_found(it, files.map(|(name, _)| name))
                    })
            }
        }
    }

    /// About how much disk the upper folder takes, if it held `root` at the last capture, is large,
    /// and would as a lower layer show just that.
    pub fn size_as_layer(&self, root: &Root, files: &Files) -> Result<Option<u64>> {
        let (Some(Picture { upper, .. }), Files::Overlay(overlay)) =
            (self.picture.as_ref().filter(|picture| picture.root == *root), files)
        else {
            return Ok(None);
        };
        // A prune takes a layer's folders to lie over those of their own paths.
        let is_in_place = |folder: &UpperFolder| match &folder.lies_over {
            LiesOver::Name(name) => name[..] == folder.name[..],
            other => *other == LiesOver::Nothing,
        };
        if upper.name_count < MIN_SEALED_NAMES
            || !upper.folders.values().all(is_in_place)
            || upper.report().skipped_count > 0
            || has_indexed(overlay)?
        {
            return Ok(None);
        }
        let items = upper.folders.values().flat_map(|folder| folder.entries.values());
        let size = |item: &Item| item.inode().map_or(0, |inode| inode.stamp.size.min(inode.taken));
        Ok(Some(items.map(|item| size(item) + OVERHEAD_BYTES).sum()))
    }

    fn is_as_found<'a>(
        &self,
        folder: &UpperFolder,
        mut names: impl Iterator<Item = &'a Name>,
    ) -> bool {
        let (Some(inode), Ok(handle)) = (folder.inode, folder.place.open(OFlags::PATH)) else {
            return false;
        };
        fstat(&handle).is_ok_and(|stat| inode.is_still(&stat))
            && names.all(|name| {
                let stat = statat(handle.as_fd(), &name[..], AtFlags::SYMLINK_NOFOLLOW).ok();
                let both = folder.entries.get(name).zip(stat);
                both.is_some_and(|(item, stat)| self.known.vouch_for(item, &stat))
            })
    }
}

impl Survey {
    pub fn new(
        scanner: &Scanner,
        last: Option<Picture>,
        journals: Option<&Journals>,
    ) -> Result<Self> {
        let journals = match (scanner.files, journals) {
            (Files::Overlay(overlay), Some(journals)) => Some((overlay, journals)),
            _ => None,
        };
        let is_comparable = |last: &Picture| last.terms == *scanner.exclusions.terms();
        let method = match last {
            Some(last) if last.journal.is_some() && !is_comparable(&last) => Method::Exclusions,
            Some(Picture { mut upper, journal: Some(journal), unsettled, .. }) => {
                match journal.take() {
                    Some(touched) => {
                        let leads = Leads::new(&upper, touched, &unsettled);
                        scanner.follow(&mut upper, &journal, &leads)?;
                        let (method, journal) = (Method::Journal, Some(journal));
                        return Ok(Self { upper, method, journal, is_fresh: false });
                    }
                    None => Method::Overflow,
                }
            }
            last => {
                let was_refused = last.as_ref().is_some_and(|it| it.method == Method::Unavailable);
                let (method, max_names) = match journals.is_none() || was_refused {
                    true => (Method::Unavailable, usize::MAX),
                    false => (Method::Small, SMALL_TREE_NAMES),
                };
                let last = last.filter(is_comparable).map(|last| last.upper);
                let (is_fresh, mut upper) = (last.is_none(), last.unwrap_or_default());
                if scanner.sweep(&mut upper, max_names)? && upper.name_count <= max_names {
                    return Ok(Self { upper, method, journal: None, is_fresh });
                }
                Method::First
            }
        };
        let journal = journals.and_then(|(overlay, journals)| journals.open(overlay).ok());
        let method = if journal.is_some() { method } else { Method::Unavailable };
        Ok(Self { upper: scanner.all(journal.as_ref())?, method, journal, is_fresh: true })
    }

    /// After the capture itself has changed the upper folder.
    pub fn repeat(&mut self, scanner: &Scanner) -> Result<()> {
        if let Some(journal) = &self.journal {
            if let Some(touched) = journal.take() {
                let leads = Leads::new(&self.upper, touched, &[]);
                return scanner.follow(&mut self.upper, journal, &leads);
            }
            (self.method, self.journal, self.is_fresh) = (Method::Overflow, None, true);
            self.upper = Upper::default();
        }
        scanner.sweep(&mut self.upper, usize::MAX).map(drop)
    }

    pub fn into_lesson(self, exclusions: &Exclusions, root: &Root, read: Reading) -> Lesson {
        let Self { mut upper, method, journal, is_fresh } = self;
        let evicted = upper.finish_capture();
        let homeless = (evicted.iter().filter_map(|inode| inode.key))
            .filter(|key| upper.homes_of(*key).next().is_none());
        homeless.for_each(|key| journal.iter().for_each(|journal| journal.unwatch(key)));
        let departed = (!is_fresh).then(|| evicted.iter().map(|inode| inode.number).collect());
        // A very deep tree would keep many descriptors open.
        let is_kept = !upper.folders[&TOP].place.is_in_deep_tree();
        let (root, terms, unsettled) = (root.clone(), exclusions.terms().clone(), read.unsettled);
        let picture = is_kept.then_some(Picture { upper, root, method, journal, terms, unsettled });
        Lesson { known: read.files, departed, picture }
    }
}
