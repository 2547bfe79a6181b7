//! Writes the files of hints. Each has all of a pack's blobs or none, and whatever it replaces is
//! deleted only once it is durable.

use std::collections::HashSet;
use std::mem::take;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use sandbank_api::{ErrorCode, Result};

use crate::backend::HINTS;
use crate::blobs::Blobs;
use crate::format::hint::{self, HINT_BYTES, Hint, MAX_FILE_BYTES, pack_of};
use crate::format::pack::PackName;
use crate::hints::{Listing, file_key, flag_key};
use crate::{Stop, Store, check_stop, lease, parallel, unless_corrupt};

/// Each writer lists the flags, so there must be few.
pub const MAX_FLAGS: usize = 128;
/// A file is made in memory.
const FILE_HINTS: usize = 1 << 20;
/// A new file takes in the old ones that are up to this many times its size, so few stay small.
const MERGE_RATIO: usize = 4;
const PACKS_AT_ONCE: usize = 1024;

struct Indexer<'a> {
    blobs: &'a Blobs,
    stop: Stop<'a>,
    hints: Vec<Hint>,
    /// The files that were there before it.
    old: Vec<PackName>,
    written: Vec<PackName>,
    /// The keys of the flags and files that it makes needless.
    replaced: Vec<String>,
}

impl<'a> Indexer<'a> {
    fn new(blobs: &'a Blobs, listing: &Listing, stop: Stop<'a>) -> Self {
        let replaced = listing.flagged.iter().copied().map(flag_key).collect();
        Self {
            blobs,
            stop,
            hints: Vec::new(),
            old: listing.files.clone(),
            written: Vec::new(),
            replaced,
        }
    }

    /// Nothing if the file is gone or damaged.
    fn read(&self, name: PackName) -> Result<Vec<Hint>> {
        check_stop(self.stop)?;
        let read = unless_corrupt(self.blobs.backend.get(&file_key(name), MAX_FILE_BYTES))?;
        let bytes = read.ok().flatten().unwrap_or_default();
        Ok(hint::decode(name, &bytes).unwrap_or_default().to_vec())
    }

    /// Adds hints that must stay together.
    fn add(&mut self, hints: Vec<Hint>) -> Result<()> {
        if self.hints.len() + hints.len() > FILE_HINTS {
            self.write()?;
        }
        self.hints.extend(hints);
        Ok(())
    }

    fn add_packs(&mut self, packs: &[PackName]) -> Result<()> {
        let (blobs, stop) = (self.blobs, self.stop);
        let hints_of = |pack: &PackName| {
            check_stop(stop)?;
            let slots = blobs.read_slots((*pack, None))?.and_then(|(_, slots)| slots.ok());
            Ok(slots.iter().flatten().map(|(id, _)| hint::hint(id, *pack)).collect())
        };
        packs.chunks(PACKS_AT_ONCE).try_for_each(|packs| {
            let all = parallel::map(packs, parallel::SMALL_REQUESTS, hints_of)?;
            all.into_iter().try_for_each(|hints| self.add(hints))
        })
    }

    fn write(&mut self) -> Result<()> {
        if self.hints.is_empty() {
            return Ok(());
        }
        let (backend, (name, bytes)) = (&self.blobs.backend, hint::encode(take(&mut self.hints)));
        let stored = backend.put(&file_key(name), bytes.into());
        self.written.push(name);
        // The old files stay, so a full disk has no room for the new ones too.
        if stored.as_ref().is_err_and(|error| error.code == ErrorCode::NoSpace) {
            let new = self.written.iter().filter(|name| !self.old.contains(name));
            new.for_each(|name| drop(backend.delete(&file_key(*name))));
        }
        stored
    }

    fn finish(mut self) -> Result<()> {
        self.write()?;
        let backend = &self.blobs.backend;
        backend.sync(HINTS)?;
        // An old file may have come out the same.
        let written: HashSet<_> = self.written.into_iter().map(file_key).collect();
        self.replaced.retain(|key| !written.contains(key));
        parallel::map(&self.replaced, self.blobs.readers(), |key| backend.delete(key)).map(drop)
    }
}

impl Store {
    /// Has a thread put the flagged packs in a file, unless that is under way.
    pub(crate) fn index_flagged_soon(&self) {
        let blobs = self.blobs.clone();
        if blobs.is_indexing.swap(true, SeqCst) {
            return;
        }
        let work = move || {
            // After a failure the flags stay, and the next writer tries again.
            let _ = index_flagged(&blobs);
            blobs.is_indexing.store(false, SeqCst);
        };
        if thread::Builder::new().name("store-index".into()).spawn(work).is_err() {
            self.blobs.is_indexing.store(false, SeqCst);
        }
    }

    /// Makes the files name each pack that is there, once, and no other.
    pub(crate) fn reindex(&self, stop: Stop) -> Result<()> {
        // First, so that a pack which it names and the next listing lacks is really gone.
        let listing = Listing::of(self.backend())?;
        let mut left: HashSet<_> = self.blobs.list_packs()?.into_iter().map(|it| it.0).collect();
        let mut indexer = Indexer::new(&self.blobs, &listing, stop);
        for name in listing.files {
            let mut hints = indexer.read(name)?;
            let count = hints.len();
            hints.retain(|hint| left.contains(&pack_of(hint)));
            hints.iter().for_each(|hint| _ = left.remove(&pack_of(hint)));
            if hints.len() < count.max(FILE_HINTS / 2) {
                indexer.replaced.push(file_key(name));
                indexer.add(hints)?;
            }
        }
        indexer.add_packs(&Vec::from_iter(left))?;
        indexer.finish()
    }
}

fn index_flagged(blobs: &Blobs) -> Result<()> {
    let backend = &*blobs.backend;
    let Some(_lease) = lease::to_index(backend)? else { return Ok(()) };
    let listing = Listing::of(backend)?;
    if listing.flagged.len() < MAX_FLAGS {
        return Ok(());
    }
    let mut indexer = Indexer::new(blobs, &listing, &|| false);
    indexer.add_packs(&listing.flagged)?;
    let mut files = parallel::map(&listing.files, blobs.readers(), |name| {
        Ok((backend.size(&file_key(*name))?.unwrap_or(0) as usize / HINT_BYTES, *name))
    })?;
    files.sort();
    for (count, name) in files {
        let own = indexer.hints.len();
        if count <= MERGE_RATIO * own && own + count <= FILE_HINTS {
            indexer.replaced.push(file_key(name));
            indexer.add(indexer.read(name)?)?;
        }
    }
    indexer.finish()
}
