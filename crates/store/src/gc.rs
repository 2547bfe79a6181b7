//! Collecting garbage. A pack is deleted only while no writer runs, and only if every blob in it
//! that a record needs has a copy that is durable elsewhere and that this collection has checked.
//! So it may stop or crash at any point.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use sandbank_api::{Error, ErrorCode, GcReport, Result};

use crate::backend::{HOLDS, PACKS, SNAPSHOTS, key};
use crate::blobs::Blobs;
use crate::format::pack::{PackName, Slots};
use crate::hints::Listing;
use crate::index::{Damage, Place};
use crate::packer::{Class, PACK_BYTES, Packer};
use crate::walk::Walk;
use crate::{Id, Stop, Store, check_stop, lease, parallel, unless_corrupt};

/// A pack is rewritten once more than one part in this many is garbage.
const TOLERATED_WASTE: u64 = 20;
/// Packs under this size are merged, once there are this many.
const SMALL_PACK_BYTES: u64 = PACK_BYTES as u64 / 8;
const SMALL_PACKS: usize = 16;
/// A snapshot that is taken meanwhile can come to need a pack that was to go.
const THOROUGH_TRIES: usize = 4;

struct Pack {
    name: PackName,
    size: u64,
    /// Absent if its list of blobs is damaged.
    slots: Option<Slots>,
}

impl Pack {
    fn ids(&self) -> impl Iterator<Item = &Id> {
        self.slots.iter().flatten().map(|(id, _)| id)
    }
}

struct Collection<'a> {
    store: &'a Store,
    blobs: &'a Blobs,
    stop: Stop<'a>,
    walk: Walk<'a>,
    /// The keys of the snapshots that `needed` covers.
    marked: HashSet<String>,
    needed: HashMap<Id, Class>,
    /// Where needed blobs are in the packs that stay.
    staying: HashMap<Id, Place>,
    /// Needed blobs with a checked copy in a pack that stays, or in a new one.
    safe: HashSet<Id>,
}

impl Store {
    /// Frees what no snapshot or hold needs. It waits for another collection, and for a moment
    /// without writers. It deletes nothing if it cannot tell what some snapshot needs.
    pub fn gc(&self, stop: Stop) -> Result<GcReport> {
        self.collect(false, stop).map(|(report, _)| report)
    }

    /// As [`Self::gc`], but rewrites every pack that has any garbage, and fails if one stays. Gives
    /// the bytes freed.
    pub fn gc_all(&self, stop: Stop) -> Result<u64> {
        let mut freed = 0;
        for _ in 0..THOROUGH_TRIES {
            let (report, is_complete) = self.collect(true, stop)?;
            freed += report.bytes_freed;
            if is_complete {
                return Ok(freed);
            }
        }
        let message = "some packs could not be rewritten: the store is full, damaged or very busy";
        Err(Error::new(ErrorCode::Busy, message))
    }

    /// Also says whether every pack that was to go has gone.
    fn collect(&self, is_thorough: bool, stop: Stop) -> Result<(GcReport, bool)> {
        let (backend, blobs) = (self.backend(), &*self.blobs);
        let collecting = lease::to_collect(backend, stop)?;
        let leftover_bytes = backend.remove_leftovers()?;
        blobs.refresh(stop)?;
        let mut collection = Collection {
            store: self,
            blobs,
            stop,
            walk: Walk::new(blobs),
            marked: HashSet::new(),
            needed: HashMap::new(),
            staying: HashMap::new(),
            safe: HashSet::new(),
        };
        let packs = collection.survey()?;
        let bytes_before: u64 = packs.iter().map(|pack| pack.size).sum();
        collection.mark()?;
        let mut doomed = collection.choose(packs, is_thorough);
        let chosen = doomed.len();
        let mut bytes_after = bytes_before + collection.rescue(&doomed)?;

        if !doomed.is_empty() {
            let sweeping = lease::to_sweep(backend, &*collecting, stop)?;
            collection.mark()?;
            doomed.retain(|pack| collection.can_spare(pack));
            // A removed record must not come back after a power cut, when its data is gone.
            backend.sync(SNAPSHOTS)?;
            backend.sync(HOLDS)?;
            parallel::map(&doomed, parallel::SMALL_REQUESTS, |pack| {
                check_stop(stop)?;
                collecting.check()?;
                sweeping.check()?;
                backend.delete(&key(PACKS, pack.name))
            })?;
            backend.sync(PACKS)?;
            bytes_after -= doomed.iter().map(|pack| pack.size).sum::<u64>();
            self.remember_only(|id| collection.needed.contains_key(id));
        }

        // Another server's collection may have dropped the hints of a pack that was lost.
        blobs.index.write().note_loss();
        blobs.refresh_all(stop)?;
        let indexed = self.reindex(stop).and_then(|()| self.relabel(stop));
        let flagged = blobs.refresh(stop)?;
        match indexed {
            // The other packs have hints now, so their memory can go back.
            Ok(()) => blobs.trim(&flagged),
            Err(error) if error.code == ErrorCode::NoSpace => {}
            Err(error) => return Err(error),
        }
        let notes = blobs.index.read().damage().clone();
        let present: HashSet<_> = blobs.list_packs()?.into_iter().map(|(pack, _)| pack).collect();
        let hints = Listing::of(backend)?.files;
        blobs.cache_only(|name| present.contains(name) || hints.contains(name));
        notes
            .into_iter()
            .filter(|note| !present.contains(&note.pack))
            .for_each(|note| blobs.withdraw(note));
        let bytes_freed = bytes_before.saturating_sub(bytes_after) + leftover_bytes;
        let report = GcReport { bytes_freed, bytes_kept: bytes_after, ..GcReport::default() };
        Ok((report, doomed.len() == chosen))
    }
}

impl Collection<'_> {
    /// Reads the packs' lists afresh: one that was sound when it was indexed may not be now.
    fn survey(&self) -> Result<Vec<Pack>> {
        let packs = parallel::map(&self.blobs.list_packs()?, parallel::SMALL_REQUESTS, |listed| {
            check_stop(self.stop)?;
            let read = self.blobs.read_slots(*listed)?;
            Ok(read.map(|(size, slots)| Pack { name: listed.0, size, slots: slots.ok() }))
        })?;
        Ok(packs.into_iter().flatten().collect())
    }

    /// Adds what the records need now.
    fn mark(&mut self) -> Result<()> {
        let unknown = |error: Error| match error.code {
            ErrorCode::Corrupt => error.during("nothing was deleted, as a snapshot is damaged"),
            _ => error,
        };
        for snapshot in self.store.new_roots(&mut self.marked, self.stop)? {
            let snapshot = snapshot.map_err(unknown)?;
            let mut need = |id: &Id, class| {
                self.needed.insert(*id, class);
                Ok(())
            };
            let walked = self.walk.visit(&snapshot.root, self.stop, &mut need);
            walked.map_err(|error| unknown(error.during(&snapshot.info.id)))?;
        }
        Ok(())
    }

    /// Settles which packs stay as they are, and returns the others.
    fn choose(&mut self, mut packs: Vec<Pack>, is_thorough: bool) -> Vec<Pack> {
        let is_small = |pack: &Pack| pack.size < SMALL_PACK_BYTES;
        let merge = packs.iter().filter(|pack| is_small(pack)).count() >= SMALL_PACKS;
        let damaged: HashSet<_> =
            self.blobs.index.read().damage().iter().map(|damage| damage.pack).collect();
        packs.sort_by_key(|pack| (Reverse(pack.size), pack.name));
        packs.retain(|pack| {
            let Some(slots) = &pack.slots else { return true };
            let (useful, waste): (Vec<_>, Vec<_>) = slots.iter().partition(|(id, _)| {
                self.needed.contains_key(id) && !self.staying.contains_key(id)
            });
            let waste: u64 = waste.iter().map(|(_, slot)| slot.cost()).sum();
            let goes = useful.is_empty()
                || waste * TOLERATED_WASTE > pack.size
                || (is_thorough && pack.ids().any(|id| !self.needed.contains_key(id)))
                || damaged.contains(&pack.name)
                || (merge && is_small(pack));
            if !goes {
                let placed = |(id, slot): (Id, _)| (id, Place { pack: pack.name, slot });
                self.staying.extend(useful.into_iter().map(placed));
            }
            goes
        });
        packs
    }

    /// Copies what is needed out of doomed packs, and returns the size of the new ones.
    fn rescue(&mut self, doomed: &[Pack]) -> Result<u64> {
        let packer = Packer::new(self.store.blobs.clone());
        let copied = doomed.iter().try_for_each(|pack| self.rescue_from(pack, &packer));
        match copied.and_then(|()| packer.finish()) {
            // A full store can still lose the packs that hold nothing but garbage.
            Err(error) if error.code == ErrorCode::NoSpace => {
                self.safe.clear();
                Ok(0)
            }
            other => other,
        }
    }

    fn rescue_from(&mut self, pack: &Pack, packer: &Packer) -> Result<()> {
        let mut bytes = None;
        for (id, slot) in pack.slots.iter().flatten() {
            check_stop(self.stop)?;
            let Some(class) = self.needed.get(id).filter(|_| !self.safe.contains(id)) else {
                continue;
            };
            if let Some(place) = self.staying.get(id)
                && unless_corrupt(self.blobs.read_directly(id, *place))?.is_ok()
            {
                self.safe.insert(*id);
                continue;
            }
            let bytes = match &bytes {
                Some(bytes) => bytes,
                None => bytes.insert(self.blobs.download(pack.name)?.unwrap_or_default()),
            };
            match slot.unpack_from(id, bytes) {
                Some(blob) => {
                    packer.add(*id, &blob, *class)?;
                    self.safe.insert(*id);
                }
                None => self.blobs.note(Damage { pack: pack.name, blob: Some(*id) }),
            }
        }
        Ok(())
    }

    fn can_spare(&self, pack: &Pack) -> bool {
        if pack.slots.is_some() {
            return pack.ids().all(|id| !self.needed.contains_key(id) || self.safe.contains(id));
        }
        // Nobody knows what it holds, so it stays while anything at all is unaccounted for.
        self.needed.keys().all(|id| self.safe.contains(id) || self.staying.contains_key(id))
    }
}
