//! Finds the packs that hold a blob, without a listing of all packs.
//!
//! A new pack gets a flag in the store, and from time to time the flagged ones go into a file of
//! hints. Neither is believed: a pack's own list says what it holds. So they may be stale or lost,
//! and servers need not agree on them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use sandbank_api::Result;

use crate::Id;
use crate::backend::{Backend, HINTS, key, read_open_range};
use crate::format::hint::{self, HINT_BYTES, Hint, MAX_FILE_BYTES, pack_of, prefix};
use crate::format::pack::PackName;

/// A look-up reads this many hints from each file.
const BLOCK: usize = 64;
const FILE_SUFFIX: &str = ".hints";
const RETRY_AFTER: Duration = Duration::from_secs(30);

pub fn flag_key(pack: PackName) -> String {
    key(HINTS, pack)
}

pub fn file_key(name: PackName) -> String {
    key(HINTS, format_args!("{name}{FILE_SUFFIX}"))
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<PackName>,
    /// The packs that are in no file yet.
    pub flagged: Vec<PackName>,
}

impl Listing {
    pub fn of(backend: &dyn Backend) -> Result<Self> {
        let mut listing = Self::default();
        for listed in backend.list(HINTS)? {
            match listed.name.strip_suffix(FILE_SUFFIX) {
                Some(name) => listing.files.extend(PackName::parse(name)),
                None => listing.flagged.extend(PackName::parse(&listed.name)),
            }
        }
        Ok(listing)
    }
}

pub struct HintFile {
    file: File,
    /// The prefix with which each block starts.
    starts: Vec<u64>,
}

/// Lends `take` all of a file's hints, unless it is damaged.
fn read_whole<T>(name: PackName, file: &File, take: impl FnOnce(&[Hint]) -> T) -> Option<T> {
    let size = file.metadata().ok()?.len().min(MAX_FILE_BYTES);
    hint::decode(name, &read_open_range(file, 0..size).ok()?).map(take)
}

impl HintFile {
    pub fn new(name: PackName, file: File) -> Option<Self> {
        let starts = |hints: &[Hint]| hints.iter().step_by(BLOCK).map(prefix).collect();
        Some(Self { starts: read_whole(name, &file, starts)?, file })
    }

    fn look_up(&self, wanted: u64, packs: &mut HashSet<PackName>) {
        let first = self.starts.partition_point(|start| *start < wanted).saturating_sub(1);
        let end = self.starts.partition_point(|start| *start <= wanted);
        let [from, to] = [first, end].map(|block| (block * BLOCK * HINT_BYTES) as u64);
        let bytes = read_open_range(&self.file, from..to).unwrap_or_default();
        let hints = bytes.as_chunks().0.iter();
        packs.extend(hints.filter(|hint| prefix(hint) == wanted).map(pack_of));
    }
}

/// The files of hints that this process has open, or when it last failed to read each.
#[derive(Default)]
pub struct Hints(RwLock<HashMap<PackName, Result<HintFile, Instant>>>);

impl Hints {
    /// Opens the files that are new, and closes those that have gone, whose names it gives.
    pub fn follow(
        &self,
        names: &[PackName],
        open: impl Fn(PackName) -> Result<Option<HintFile>>,
    ) -> Result<Vec<PackName>> {
        let is_due = |name: &&PackName| match self.0.read().get(name) {
            Some(tried) => tried.as_ref().is_err_and(|at| at.elapsed() > RETRY_AFTER),
            None => true,
        };
        for name in names.iter().filter(is_due) {
            let file = open(*name)?.ok_or_else(Instant::now);
            self.0.write().insert(*name, file);
        }
        let mut files = self.0.write();
        Ok(files.extract_if(|name, _| !names.contains(name)).map(|(name, _)| name).collect())
    }

    /// Adds the packs that may hold this blob.
    pub fn look_up(&self, id: &Id, packs: &mut HashSet<PackName>) {
        self.0.read().values().flatten().for_each(|file| file.look_up(prefix(&id.0), packs));
    }

    /// The packs whose every blob a look-up finds. It reads and checks all the files.
    pub fn covered(&self) -> HashSet<PackName> {
        let mut packs = HashSet::new();
        for (name, open) in self.0.read().iter() {
            if let Ok(HintFile { file, .. }) = open {
                read_whole(*name, file, |hints| packs.extend(hints.iter().map(pack_of)));
            }
        }
        packs
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_look_up_finds_every_copy_even_across_blocks() {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in [0, 1, BLOCK, BLOCK + 1, 40 * BLOCK] {
            let mut id = || Id::of(&[rng.u8(..20)]);
            let all = Vec::from_iter((0..count).map(|_| (id(), PackName::random())));
            let (name, bytes) =
                hint::encode(all.iter().map(|it| hint::hint(&it.0, it.1)).collect());
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&bytes).unwrap();
            let file = HintFile::new(name, file).unwrap();
            for id in (0..30).map(|byte| Id::of(&[byte])) {
                let mut found = HashSet::new();
                file.look_up(prefix(&id.0), &mut found);
                assert_eq!(found, all.iter().filter(|it| it.0 == id).map(|it| it.1).collect());
            }
        }
    }
}
