//! Checking every byte of a store. It takes no lease, so it works on a read-only store, and it
//! must not mistake the work of a writer or of gc for damage.

use std::collections::{BTreeSet, HashSet};

use sandbank_api::{Error, Result, VerifyReport};

use crate::blobs::{Blobs, damaged_blob, in_pack};
use crate::format::pack::{PackName, decode_slots};
use crate::index::Damage;
use crate::records::snapshot_of;
use crate::walk::Walk;
use crate::{Stop, Store, check_stop, parallel, unless_corrupt};

const MAX_PROBLEMS: usize = 1000;

impl Store {
    /// Reads all packs from the backend itself, then checks that each snapshot and hold is whole.
    pub fn verify(&self, stop: Stop) -> Result<VerifyReport> {
        let blobs = &*self.blobs;
        let mut report = VerifyReport::default();
        // Listed first, so that the packs of each are among those checked.
        let keys = self.root_keys()?;
        blobs.refresh(stop)?;
        let check = |(pack, _): &_| check_stop(stop).and_then(|()| check_pack(blobs, *pack));
        for (size, fault) in parallel::map(&blobs.list_packs()?, parallel::WHOLE_PACKS, check)? {
            report.bytes += size;
            report.problems.extend(fault.map(|fault| fault.message));
        }
        blobs.refresh_all(stop)?;

        let mut walk = Walk::new(blobs);
        let mut damaged = BTreeSet::new();
        for key in &keys {
            check_stop(stop)?;
            let (id, fault) = match unless_corrupt(self.read_record(key))? {
                Ok(None) => continue,
                Ok(Some((snapshot, _))) => {
                    let checked = walk.check(&snapshot.root, &|_| Ok(true), stop);
                    let fault = unless_corrupt(checked)?.err();
                    (Some(snapshot.info.id), fault.map(|fault| fault.during(key)))
                }
                Err(fault) => (snapshot_of(key).map(str::to_owned), Some(fault)),
            };
            report.snapshots += u64::from(snapshot_of(key).is_some());
            // What was removed meanwhile may well have lost its data.
            if let Some(fault) = fault
                && self.backend().size(key)?.is_some()
            {
                report.problems.push(fault.message);
                damaged.extend(id);
            }
        }
        report.problems.truncate(MAX_PROBLEMS);
        report.damaged_snapshots = damaged.into_iter().collect();
        Ok(report)
    }
}

/// Returns the pack's size and its first fault, and makes the notes about it true.
fn check_pack(blobs: &Blobs, pack: PackName) -> Result<(u64, Option<Error>)> {
    let mut size = 0;
    let mut read = || {
        let Some(bytes) = blobs.download(pack)? else { return Ok(Vec::new()) };
        size = bytes.len() as u64;
        let slots = decode_slots(&bytes, size).map_err(in_pack(pack))?.into_iter();
        Ok(slots.filter(|(id, slot)| slot.unpack_from(id, &bytes).is_none()).collect())
    };
    let (found, fault): (HashSet<_>, _) = match unless_corrupt(read())? {
        Ok(bad) => (
            bad.iter().map(|(id, _)| Damage { pack, blob: Some(*id) }).collect(),
            bad.first().map(|(id, _)| damaged_blob(pack, id)),
        ),
        Err(fault) => ([Damage { pack, blob: None }].into(), Some(fault)),
    };
    found.iter().for_each(|damage| blobs.note(*damage));
    let noted: Vec<_> =
        blobs.index.read().damage().iter().filter(|note| note.pack == pack).copied().collect();
    noted.into_iter().filter(|note| !found.contains(note)).for_each(|note| blobs.withdraw(note));
    Ok((size, fault))
}
