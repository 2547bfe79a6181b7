//! Snapshots and holds: the records from which everything that is kept hangs.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::Arc;

use sandbank_api::{Error, ErrorCode, RawPath, Result};

use crate::backend::{HOLDS, SNAPSHOTS, key};
use crate::format::record::{self, MAX_RECORD_BYTES};
use crate::store::DECODED_GROWTH;
use crate::{
    Snapshot, Stop, Store, check_stop, corrupt, is_snapshot_id, lease, parallel, unless_corrupt,
};

pub fn no_such_snapshot(id: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no snapshot {:?}", RawPath::from(id)))
}

fn snapshot_key(id: &str) -> Result<String> {
    is_snapshot_id(id).then(|| key(SNAPSHOTS, id)).ok_or_else(|| no_such_snapshot(id))
}

fn is_holder(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=128).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(is_plain)
}

fn hold_key(holder: &str) -> Result<String> {
    let refusal = || Error::invalid(format!("{holder:?} cannot be the name of a hold"));
    is_holder(holder).then(|| key(HOLDS, holder)).ok_or_else(refusal)
}

fn by_age(one: &Snapshot, other: &Snapshot) -> Ordering {
    (one.info.created_at_ms, &one.info.id).cmp(&(other.info.created_at_ms, &other.info.id))
}

impl Store {
    pub(crate) fn record_keys(&self, group: &str) -> Result<Vec<String>> {
        let is_record = if group == HOLDS { is_holder } else { is_snapshot_id };
        let names = self.backend().list(group)?.into_iter().map(|listed| listed.name);
        Ok(names.filter(|name| is_record(name)).map(|name| key(group, name)).collect())
    }

    /// The keys of all snapshots and holds.
    pub(crate) fn root_keys(&self) -> Result<Vec<String>> {
        Ok([self.record_keys(SNAPSHOTS)?, self.record_keys(HOLDS)?].concat())
    }

    /// A record and its bytes.
    pub(crate) fn read_record(&self, key: &str) -> Result<Option<(Snapshot, Vec<u8>)>> {
        let read = || {
            let Some(bytes) = self.backend().get(key, MAX_RECORD_BYTES)? else { return Ok(None) };
            let snapshot = record::decode(&bytes)?;
            if snapshot_of(key).is_some_and(|id| id != snapshot.info.id) {
                return Err(corrupt("it describes another snapshot"));
            }
            Ok(Some((snapshot, bytes)))
        };
        read().map_err(|error| error.during(format_args!("the record {key}")))
    }

    /// The key and the bytes of a sound record that keeps this snapshot: its own, or a hold.
    pub(crate) fn find_record(&self, wanted: &Snapshot) -> Result<Option<(String, Vec<u8>)>> {
        let probe = |key: &String| {
            let found = unless_corrupt(self.read_record(key))?.ok().flatten();
            let found =
                found.filter(|(it, _)| it.info.id == wanted.info.id && it.root == wanted.root);
            Ok(found.map(|(_, bytes)| (key.clone(), bytes)))
        };
        let id = &wanted.info.id;
        for key in snapshot_key(id).into_iter().chain(self.held_by.get(id)) {
            if let Some(found) = probe(&key)? {
                return Ok(Some(found));
            }
        }
        let holds = parallel::map(&self.record_keys(HOLDS)?, self.blobs.readers(), probe)?;
        let found = holds.into_iter().flatten().next();
        Ok(found.inspect(|(key, _)| self.held_by.insert(id.clone(), key.clone(), 1)))
    }

    /// The records that are there now, less the snapshots in `known`, to which it adds. Those never
    /// change, and a hold may.
    pub(crate) fn new_roots(
        &self,
        known: &mut HashSet<String>,
        stop: Stop,
    ) -> Result<Vec<Result<Arc<Snapshot>>>> {
        let mut keys = self.root_keys()?;
        keys.retain(|key| snapshot_of(key).is_none() || known.insert(key.clone()));
        self.recall(&keys, stop)
    }

    /// The records under `keys` that are still there. That of a snapshot may come from memory.
    pub(crate) fn recall(&self, keys: &[String], stop: Stop) -> Result<Vec<Result<Arc<Snapshot>>>> {
        let recalled = parallel::map(keys, self.blobs.readers(), |key| {
            check_stop(stop)?;
            if let Some(snapshot) = self.records.get(key) {
                return Ok(Some(Ok(snapshot)));
            }
            let remember = |(snapshot, bytes): (Snapshot, Vec<u8>)| {
                let snapshot = Arc::new(snapshot);
                if snapshot_of(key).is_some() {
                    self.records.insert(
                        key.clone(),
                        snapshot.clone(),
                        bytes.len() * DECODED_GROWTH,
                    );
                }
                snapshot
            };
            Ok(unless_corrupt(self.read_record(key))?.transpose().map(|read| read.map(remember)))
        })?;
        Ok(recalled.into_iter().flatten().collect())
    }

    /// Always asks the backend, so it knows what other servers did.
    pub fn snapshot(&self, id: &str) -> Result<Snapshot> {
        Ok(self.read_record(&snapshot_key(id)?)?.ok_or_else(|| no_such_snapshot(id))?.0)
    }

    /// Oldest first. One whose record is damaged is left out; [`Self::verify`] names it.
    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let records = self.recall(&self.record_keys(SNAPSHOTS)?, &|| false)?;
        let mut snapshots: Vec<_> = records.into_iter().flatten().collect();
        snapshots.sort_by(|one, other| by_age(one, other));
        Ok(snapshots.into_iter().map(Arc::unwrap_or_clone).collect())
    }

    /// Removes a snapshot, even a damaged one. Its data stays until [`Self::gc`].
    pub fn remove_snapshot(&self, id: &str) -> Result<()> {
        let (backend, key) = (self.backend(), snapshot_key(id)?);
        backend.size(&key)?.ok_or_else(|| no_such_snapshot(id))?;
        // Holds are made in a hurry, and matter only from now on.
        backend.sync(HOLDS)?;
        let record = self.read_record(&key).ok().flatten();
        backend.delete(&key)?;
        self.records.remove(&key);
        backend.sync(SNAPSHOTS)?;
        record.iter().for_each(|(snapshot, _)| self.unlabel(&snapshot.info));
        Ok(())
    }

    /// Keeps a snapshot's data even if it is removed, in place of what `holder` held before. Fails
    /// with `NotFound`, and changes nothing, if the snapshot is neither there nor held.
    ///
    /// `holder` is up to 128 letters, digits, `-`, `_` and `.`, and does not start with `.`.
    pub fn hold(&self, holder: &str, snapshot: &Snapshot) -> Result<()> {
        let (backend, key) = (self.backend(), hold_key(holder)?);
        let lease = lease::to_write(backend, &|| false)?;
        let (original, bytes) =
            self.find_record(snapshot)?.ok_or_else(|| no_such_snapshot(&snapshot.info.id))?;
        backend.put_copy(&key, bytes.into(), &original)?;
        if snapshot_of(&original).is_none() {
            backend.sync(HOLDS)?;
        }
        lease.check()
    }

    pub fn holders(&self) -> Result<Vec<String>> {
        let names = self.backend().list(HOLDS)?.into_iter().map(|listed| listed.name);
        Ok(names.filter(|name| is_holder(name)).collect())
    }

    /// Each holder, and what it holds. A damaged hold is left out.
    pub fn holds(&self) -> Result<Vec<(String, Snapshot)>> {
        let holds = parallel::map(&self.holders()?, self.blobs.readers(), |holder| {
            let read = unless_corrupt(self.read_record(&key(HOLDS, holder)))?;
            Ok(read.ok().flatten().map(|(snapshot, _)| (holder.clone(), snapshot)))
        })?;
        Ok(holds.into_iter().flatten().collect())
    }

    /// Ends the hold of `holder`, if it has one.
    pub fn release(&self, holder: &str) -> Result<()> {
        self.backend().delete(&hold_key(holder)?)
    }
}

/// The id in the key of a snapshot's own record. `None` for a hold.
pub(crate) fn snapshot_of(key: &str) -> Option<&str> {
    key.strip_prefix(SNAPSHOTS)?.strip_prefix('/')
}
