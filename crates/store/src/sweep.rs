//! Deleting the packs that hold only garbage. Unlike a collection it copies nothing, so it needs no room.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandbank_api::Result;

use crate::backend::{HOLDS, PACKS, SNAPSHOTS, key};
use crate::format::pack::PackName;
use crate::hints::flag_key;
use crate::walk::Walk;
use crate::{Id, Stop, Store, check_stop, lease};

/// How long a failed writer tries to delete its packs, while others write.
const PATIENCE: Duration = Duration::from_secs(5);

/// The packs of a writer that has not committed. Dropped after its lease, this deletes them.
pub struct Uncommitted {
    pub store: Store,
    pub packs: Arc<Mutex<Vec<PackName>>>,
}

impl Drop for Uncommitted {
    fn drop(&mut self) {
        let (packs, start) = (std::mem::take(&mut *self.packs.lock()), Instant::now());
        // A bucket may be what failed, and does not fill up. What stays is for the next collection.
        if !packs.is_empty() && self.store.backend().as_bucket().is_none() {
            let _ =
                self.store.sweep_among(|pack| packs.contains(pack), &|| start.elapsed() > PATIENCE);
        }
    }
}

impl Store {
    /// Deletes the packs of which no snapshot or hold needs anything.
    pub fn sweep(&self, stop: Stop) -> Result<()> {
        self.sweep_among(|_| true, stop)
    }

    /// Another writer may have found its data in a failed writer's pack, so every record is read.
    fn sweep_among(&self, is_candidate: impl Fn(&PackName) -> bool, stop: Stop) -> Result<()> {
        let (backend, blobs) = (self.backend(), &*self.blobs);
        let collecting = lease::to_collect(backend, stop)?;
        let mut doomed = Vec::new();
        for listed in blobs.list_packs()?.into_iter().filter(|(pack, _)| is_candidate(pack)) {
            check_stop(stop)?;
            if let Some((_, Ok(slots))) = blobs.read_slots(listed)? {
                doomed.push((listed.0, slots));
            }
        }
        let (mut walk, mut needed, mut marked) = (Walk::new(blobs), HashSet::new(), HashSet::new());
        let mut keep_what_is_needed = || -> Result<Vec<PackName>> {
            for snapshot in self.new_roots(&mut marked, stop)? {
                walk.visit(&snapshot?.root, stop, &mut |id: &Id, _| {
                    needed.insert(*id);
                    Ok(())
                })?;
            }
            doomed.retain(|(_, slots)| !slots.iter().any(|(id, _)| needed.contains(id)));
            Ok(doomed.iter().map(|(pack, _)| *pack).collect())
        };
        // Most of the reading is done before writers are kept waiting.
        if keep_what_is_needed()?.is_empty() {
            return Ok(());
        }
        let sweeping = lease::to_sweep(backend, &*collecting, stop)?;
        let doomed = keep_what_is_needed()?;
        // A removed record must not come back after a power cut, when its data is gone.
        backend.sync(SNAPSHOTS)?;
        backend.sync(HOLDS)?;
        for pack in doomed {
            collecting.check()?;
            sweeping.check()?;
            backend.delete(&key(PACKS, pack))?;
            backend.delete(&flag_key(pack))?;
        }
        backend.sync(PACKS)?;
        blobs.refresh_all(stop)
    }

    /// Changes whenever a pack, a snapshot or a hold comes or goes, and so whenever garbage may arise.
    pub fn fingerprint(&self) -> Result<String> {
        let mut keys = self.root_keys()?;
        keys.extend(self.blobs.list_packs()?.into_iter().map(|(pack, _)| key(PACKS, pack)));
        keys.sort();
        Ok(Id::of(keys.join("\n").as_bytes()).to_string())
    }
}
