//! Chooses between the journal and a walk, and carries what a capture has learnt to the next.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{OFlags, fstat};
use sandbank_api::{Context, Result};

use super::Files;
use super::contents::{KnownFiles, may_have_writer};
use super::folder::{Item, TOP};
use super::scan::Scanner;
use super::upper::Upper;
use crate::exclusions::Terms;
use crate::journal::{Journal, Journals, Key};
use crate::place::Place;
use crate::{Stop, check_stop, parallel};

/// Up to this many names, a walk is as quick as a journal, and costs nothing between snapshots.
const SMALL_TREE_NAMES: usize = 500;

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
    followed: Option<Followed>,
}

/// What a capture adds to a [`Recollection`]. It refers to blobs that only a commit makes safe.
pub struct Lesson {
    known: KnownFiles,
    /// The numbers of the files that are gone. `None` if `known` has all that are not.
    departed: Option<Vec<u64>>,
    followed: Option<Followed>,
}

struct Followed {
    upper: Upper,
    journal: Journal,
    terms: Terms,
    /// Files that may change with no event, since they are open for writing.
    unsettled: HashSet<Key>,
}

/// The sandbox's files as they are now.
pub struct Survey {
    pub upper: Upper,
    pub method: Method,
    journal: Option<Journal>,
    /// `None` if the journal is newer than the last capture, so that any file may have been.
    touched: Option<HashSet<Key>>,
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
    pub fn learn(&mut self, Lesson { known, departed, followed }: Lesson) {
        self.followed = followed;
        let Some(departed) = departed else { return self.known = known };
        departed.iter().for_each(|number| drop(self.known.0.remove(number)));
        self.known.0.extend(known.0);
    }
}

impl Survey {
    /// Takes the journal out of `memory`, so that after any failure the next capture walks.
    pub fn new(
        scanner: &Scanner,
        memory: &mut Recollection,
        journals: Option<&Journals>,
    ) -> Result<Self> {
        let walked = |upper, method, journal| Ok(Self { upper, method, journal, touched: None });
        let (Files::Overlay(overlay), Some(journals)) = (scanner.files, journals) else {
            return walked(scanner.all(None)?, Method::Unavailable, None);
        };
        let method = match memory.followed.take() {
            Some(followed) if followed.terms != *scanner.exclusions.terms() => Method::Exclusions,
            Some(Followed { mut upper, journal, unsettled, .. }) => match journal.take() {
                Some(mut touched) => {
                    touched.extend(unsettled);
                    scanner.again(&mut upper, &journal, &touched)?;
                    let (journal, touched) = (Some(journal), Some(touched));
                    return Ok(Self { upper, method: Method::Journal, journal, touched });
                }
                None => Method::Overflow,
            },
            None => match scanner.all_if_within(SMALL_TREE_NAMES)? {
                Some(upper) => return walked(upper, Method::Small, None),
                None => Method::First,
            },
        };
        let journal = journals.open(overlay).ok();
        let method = if journal.is_some() { method } else { Method::Unavailable };
        walked(scanner.all(journal.as_ref())?, method, journal)
    }

    /// After the capture itself has changed the upper folder.
    pub fn repeat(&mut self, scanner: &Scanner) -> Result<()> {
        if let Some(journal) = &self.journal {
            if let Some(touched) = journal.take() {
                scanner.again(&mut self.upper, journal, &touched)?;
                self.touched.iter_mut().for_each(|earlier| earlier.extend(&touched));
                return Ok(());
            }
            (self.method, self.journal, self.touched) = (Method::Overflow, None, None);
        }
        self.upper = scanner.all(None)?;
        Ok(())
    }

    /// `now` has the files of the folders that were stored, and `before` is what spared reading some.
    pub fn into_lesson(
        mut self,
        scanner: &Scanner,
        (before, now): (&KnownFiles, KnownFiles),
        has_processes: bool,
    ) -> Result<Lesson> {
        let mut departed = self.touched.as_ref().map(|_| Vec::new());
        let Some(journal) = self.journal.take() else {
            return Ok(Lesson { known: now, departed, followed: None });
        };
        for (key, number) in self.upper.take_departed() {
            journal.unwatch(key);
            departed.iter_mut().for_each(|departed| departed.extend(number));
        }
        let unsettled = self.unsettled((before, &now), has_processes, scanner.stop)?;
        let (mut upper, terms) = (self.upper, scanner.exclusions.terms().clone());
        upper.unstored.clear();
        // A very deep tree would keep many descriptors open.
        let is_kept = !upper.folders[&TOP].place.is_in_deep_tree();
        let followed = is_kept.then_some(Followed { upper, journal, terms, unsettled });
        Ok(Lesson { known: now, departed, followed })
    }

    /// A file that was opened but has not changed yet was not read, so nothing has asked whether it
    /// is still open. With no process in the sandbox, nobody is left who could map it.
    fn unsettled(
        &self,
        (before, now): (&KnownFiles, &KnownFiles),
        has_processes: bool,
        stop: Stop,
    ) -> Result<HashSet<Key>> {
        let (mut unsettled, mut opened) = (HashSet::new(), Vec::new());
        for (folder, name, item) in self.upper.unstored_entries() {
            let Item::File(inode) = item else { continue };
            let (Some(key), Some(file)) = (inode.key, now.0.get(&inode.number)) else { continue };
            if file.stamp.is_none() {
                unsettled.insert(key);
            } else if has_processes
                && self.touched.as_ref().is_none_or(|touched| touched.contains(&key))
                && before.0.get(&inode.number).is_some_and(|known| Arc::ptr_eq(known, file))
            {
                opened.push((&folder.place, name, key));
            }
        }
        let unsettled = Mutex::new(unsettled);
        let check = |(folder, name, key): &(&Place, &Vec<u8>, Key)| {
            check_stop(stop)?;
            let place = folder.child(name);
            let file = place.open(OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOATIME);
            let file = File::from(file.during(place.path())?);
            if may_have_writer(&file, fstat(&file).typed()?.st_uid) {
                unsettled.lock().insert(*key);
            }
            Ok(())
        };
        parallel::in_batches(&opened, |_| 0, |batch| batch.iter().try_for_each(check))?;
        Ok(unsettled.into_inner())
    }
}
