//! Learning which packs hold a blob: from memory, from the hints, and as a last resort from a
//! listing of all packs.

use std::collections::HashSet;
use std::fs::File;

use sandbank_api::{Error, Result};

use super::{Blobs, ListedPack, damaged_blob};
use crate::backend::DAMAGED;
use crate::format::hint::MAX_FILE_BYTES;
use crate::format::pack::PackName;
use crate::hints::{Listing, file_key};
use crate::index::Damage;
use crate::{Id, Stop, check_stop, corrupt, parallel, unless_corrupt};

/// Asks whether a pack is still in the store.
pub type IsThere<'a> = &'a dyn Fn(PackName) -> Result<bool>;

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

    fn open_hints(&self, name: PackName) -> Result<Option<File>> {
        let key = file_key(name);
        let Some(cache) = &self.cache else { return Ok(self.backend.open(&key)) };
        let filled = unless_corrupt(cache.fill(name, || self.backend.get(&key, MAX_FILE_BYTES)))?;
        Ok(filled.ok().and_then(|()| cache.open_file(name)))
    }

    /// Learns of new packs, hints and notes of damage, at a cost that does not grow with the store.
    /// Gives the count of flagged packs.
    pub fn refresh(&self, stop: Stop) -> Result<usize> {
        let unsaved = self.unsaved.lock();
        let Listing { files, flagged } = Listing::of(&*self.backend)?;
        let notes = self.backend.list(DAMAGED)?;
        let notes = notes.iter().filter_map(|note| Damage::parse(&note.name));
        self.index.write().set_damage(notes.chain(unsaved.iter().copied()).collect());
        for name in self.hints.follow(&files, |name| self.open_hints(name))? {
            self.cache.iter().for_each(|cache| cache.forget(name));
        }
        self.load(flagged.iter().map(|pack| (*pack, None)).collect(), stop)?;
        Ok(flagged.len())
    }

    /// As [`Self::refresh`], but lists all packs, to find those that have gone or have no hints.
    pub fn refresh_all(&self, stop: Stop) -> Result<()> {
        *self.unreadable.lock() = None;
        self.refresh(stop)?;
        let _turn = self.unsaved.lock();
        // Taken before the listing, which may miss a pack that a writer adds meanwhile.
        let mut gone = self.hints.covered();
        gone.extend(self.index.read().packs());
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

    /// Fails if the store has no such copy at all.
    pub fn require(&self, id: &Id, is_there: IsThere) -> Result<()> {
        let found = self.search(id, || Ok(self.has_known_copy(id, is_there)?.then_some(())))?;
        found.ok_or_else(|| self.lost(id))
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
