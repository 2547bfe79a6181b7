//! Learning which packs hold a blob: from memory, from the hints, and as a last resort from a
//! listing of all packs.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use sandbank_api::{Error, Result};

use super::{Blobs, ListedPack, damaged_blob};
use crate::backend::DAMAGED;
use crate::format::hint::MAX_FILE_BYTES;
use crate::format::pack::PackName;
use crate::hints::{HintFile, Listing, file_key};
use crate::index::Damage;
use crate::{Id, Stop, check_stop, corrupt, parallel, unless_corrupt};

/// If other servers have flagged more packs than this, a writer reads their lists only once in a
/// while. Otherwise every node of a cluster would read every pack's.
const FEW_PACKS: usize = 16;
const CATCH_UP_EVERY: Duration = Duration::from_secs(60);

/// Asks whether a pack is still in the store.
pub type IsThere<'a> = &'a (dyn Fn(PackName) -> Result<bool> + Sync);

impl Blobs {
    /// Reads the lists of those packs that the index lacks.
    fn load(&self, mut packs: Vec<ListedPack>, stop: Stop) -> Result<()> {
        packs.retain(|(pack, _)| !self.index.read().packs().contains(pack));
        let load = |listed: &ListedPack| {
            check_stop(stop)?;
            match self.read_slots(*listed)? {
                Some((_, Ok(slots))) => self.index.write().add(listed.0, slots),
                Some((_, Err(fault))) => *self.unreadable.lock() = Some(fault),
                None => {}
            }
            Ok(())
        };
        parallel::map(&packs, parallel::SMALL_REQUESTS, load).map(drop)
    }

    fn open_hints(&self, name: PackName) -> Result<Option<HintFile>> {
        let (key, check) = (file_key(name), |file| HintFile::new(name, file));
        let Some(cache) = &self.cache else { return Ok(self.backend.open(&key).and_then(check)) };
        let filled = unless_corrupt(cache.fill(name, || self.backend.get(&key, MAX_FILE_BYTES)))?;
        let opened = filled.ok().and_then(|()| cache.open_file(name)).and_then(check);
        if opened.is_none() {
            cache.forget(name);
        }
        Ok(opened)
    }

    /// Learns of new hints and notes of damage, and gives the flagged packs.
    fn follow_store(&self) -> Result<Vec<PackName>> {
        let unsaved = self.unsaved.lock();
        let Listing { files, flagged } = Listing::of(&*self.backend)?;
        let notes = self.backend.list(DAMAGED)?;
        let notes = notes.iter().filter_map(|note| Damage::parse(&note.name));
        self.index.write().set_damage(notes.chain(unsaved.iter().copied()).collect());
        for name in self.hints.follow(&files, |name| self.open_hints(name))? {
            self.cache.iter().for_each(|cache| cache.forget(name));
        }
        Ok(flagged)
    }

    fn load_flagged(&self, flagged: &[PackName], stop: Stop) -> Result<()> {
        self.load(flagged.iter().map(|pack| (*pack, None)).collect(), stop)?;
        *self.caught_up_at.lock() = Some(Instant::now());
        Ok(())
    }

    /// Learns what is new, at a cost that does not grow with the store. Gives the flagged packs.
    pub fn refresh(&self, stop: Stop) -> Result<Vec<PackName>> {
        let flagged = self.follow_store()?;
        self.load_flagged(&flagged, stop).map(|()| flagged)
    }

    /// Gives back the memory of all packs but these.
    pub fn trim(&self, flagged: &[PackName]) {
        self.index.write().trim(flagged);
        // More may have been flagged since that listing.
        *self.caught_up_at.lock() = None;
    }

    /// As [`Self::refresh`], for a writer, which at worst stores again a blob that it missed.
    pub fn refresh_to_write(&self, stop: Stop) -> Result<Vec<PackName>> {
        let flagged = self.follow_store()?;
        if self.index.read().is_full() {
            self.trim(&flagged);
        }
        let is_unknown = |pack: &&PackName| !self.index.read().packs().contains(pack);
        let unknown = flagged.iter().filter(is_unknown).count();
        let is_due = self.caught_up_at.lock().is_none_or(|at| at.elapsed() > CATCH_UP_EVERY);
        if is_due || unknown <= FEW_PACKS {
            self.load_flagged(&flagged, stop)?;
        }
        Ok(flagged)
    }

    /// As [`Self::refresh`], but lists all packs, to find those that have gone or have no hints.
    pub fn refresh_all(&self, stop: Stop) -> Result<()> {
        *self.unreadable.lock() = None;
        let flagged = self.refresh(stop)?;
        let _turn = self.unsaved.lock();
        // Taken before the listing, which may miss a pack that a writer adds meanwhile.
        let mut gone = self.hints.covered();
        gone.extend(self.index.read().packs());
        gone.extend(flagged);
        let mut new = self.list_packs()?;
        new.retain(|(pack, _)| !gone.remove(pack));
        for pack in gone {
            self.cache.iter().for_each(|cache| cache.forget(pack));
            let mut index = self.index.write();
            index.forget(pack);
            index.note_loss();
        }
        self.load(new, stop)
    }

    /// Reads the lists of the packs that may hold these blobs.
    pub(super) fn follow_hints(&self, ids: &[Id], stop: Stop) -> Result<()> {
        let mut packs = HashSet::new();
        ids.iter().for_each(|id| self.hints.look_up(id, &mut packs));
        self.load(packs.into_iter().map(|pack| (pack, None)).collect(), stop)
    }

    /// Makes `attempt` with what the index has of a blob, and again each time that it has looked
    /// further for it.
    pub(super) fn search<T>(
        &self,
        id: &Id,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let go_on = &|| false;
        for round in 0..5 {
            match round {
                0 | 1 => {}
                2 => drop(self.refresh(go_on)?),
                // One listing can miss both a pack that gc is deleting and the pack that replaces it.
                _ => self.refresh_all(go_on)?,
            }
            if round > 0 {
                self.follow_hints(&[*id], go_on)?;
            }
            if let Some(found) = attempt()? {
                return Ok(Some(found));
            }
        }
        self.index.write().note_loss();
        Ok(None)
    }

    fn has_known_copy(&self, id: &Id, is_there: IsThere) -> Result<bool> {
        let sound_place = || self.index.read().sound_place(id);
        while let Some(place) = sound_place() {
            if is_there(place.pack)? {
                return Ok(true);
            }
            self.index.write().forget(place.pack);
        }
        Ok(false)
    }

    /// Whether it is quick to find a copy of a blob that is not known to be damaged.
    pub fn has(&self, id: &Id, is_there: IsThere) -> Result<bool> {
        if self.has_known_copy(id, is_there)? {
            return Ok(true);
        }
        self.follow_hints(&[*id], &|| false)?;
        self.has_known_copy(id, is_there)
    }

    /// Fails if the store has no such copy at all of one of these.
    pub fn require(&self, ids: &[Id], is_there: IsThere, stop: Stop) -> Result<()> {
        // Side by side first, since a bucket takes a request for each pack.
        let pack_of = |id: &Id| self.index.read().sound_place(id).map(|place| place.pack);
        let unknown = Vec::from_iter(ids.iter().filter(|id| pack_of(id).is_none()).copied());
        self.follow_hints(&unknown, stop)?;
        let packs = Vec::from_iter(ids.iter().filter_map(pack_of).collect::<HashSet<_>>());
        parallel::map(&packs, self.readers(), |pack| is_there(*pack))?;
        ids.iter().try_for_each(|id| {
            let found = self.search(id, || Ok(self.has_known_copy(id, is_there)?.then_some(())))?;
            found.ok_or_else(|| self.lost(id))
        })
    }

    /// Why there is no sound copy of a blob.
    pub(super) fn lost(&self, id: &Id) -> Error {
        let place = self.index.read().places(id).next();
        match (place, &*self.unreadable.lock()) {
            (Some(place), _) => damaged_blob(place.pack, id),
            (None, Some(fault)) => corrupt(format!("no readable pack holds blob {id}; {fault}")),
            (None, None) => corrupt(format!("the pack that held blob {id} is missing")),
        }
    }
}
