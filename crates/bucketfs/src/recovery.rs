//! Builds the ledger from the journal that an earlier run left.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use sandbank_api::{Context, Result};
use sandbank_bucket::{Bucket, Object};

use crate::cache::Cache;
use crate::entry::{Body, Entry};
use crate::journal::{Journal, Record, SavedBody, SavedChange, SavedDraft, SavedEntry};
use crate::keys;
use crate::ledger::{Change, Ledger};

pub fn recover(bucket: &dyn Bucket, folder: &Path, limit: u64) -> Result<(Ledger, Arc<Cache>)> {
    let cache = Cache::new(folder.join("data"), limit);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&cache.folder);
    made.during("making the mount's cache")?;

    let path = folder.join("journal");
    let (mut ledger, mut changes, mut drafts) =
        (Ledger::default(), BTreeMap::new(), BTreeMap::new());
    let machine_crashed = Journal::replay(&path, |record| match record {
        Record::Change(key, change) => replace(&mut changes, key, change),
        Record::Draft(ino, draft) => replace(&mut drafts, ino, draft),
        Record::Note(note, is_open) => replace(&mut ledger.notes, note, is_open.then_some(true)),
        Record::Conflict(conflict) => ledger.conflicts.push(conflict),
        Record::ConflictsReported => ledger.conflicts.clear(),
        Record::Synced | Record::End => {}
    })
    .map_err(|error| error.during(format_args!("reading {}", path.display())))?;

    for draft in drafts.into_values() {
        add_draft(bucket, &mut ledger, &mut changes, draft);
    }
    if machine_crashed {
        changes = distrust(bucket, &mut ledger, changes);
    }
    let mut blobs = HashSet::new();
    for (key, saved) in changes {
        let mut change = Box::new(Change::new(saved.base, 0));
        (change.origin, change.token, change.tried) = (saved.origin, saved.token, true);
        if let Some(entry) = saved.want {
            change.want = restore(&cache, entry, &mut blobs).during("reading the mount's cache")?;
            if change.want.is_none() {
                tracing::error!("the content of {key:?} is missing from the mount's cache");
                ledger.add_conflict(&key, None);
                continue;
            }
        }
        ledger.put(&key, change);
    }

    let journal = Journal::create(path, ledger.records()).during("writing the mount's journal")?;
    ledger.start_journal(journal);
    remove_all_but(&cache, &blobs).during("clearing the mount's cache")?;
    cache.keep_files(false);
    Ok((ledger, cache))
}

type Changes = BTreeMap<String, SavedChange>;

fn replace<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

fn fresh(base: Option<String>) -> SavedChange {
    SavedChange { base, want: None, origin: None, token: crate::entry::random() }
}

fn keep_aside(
    bucket: &dyn Bucket,
    ledger: &mut Ledger,
    key: &str,
    entry: SavedEntry,
) -> (String, SavedChange) {
    let sibling = keys::conflict_sibling(bucket, key);
    ledger.add_conflict(key, Some(sibling.clone()));
    (sibling, SavedChange { want: Some(entry), ..fresh(None) })
}

/// Nothing tells whether the file was finished, so it replaces only content that it extends.
fn add_draft(bucket: &dyn Bucket, ledger: &mut Ledger, changes: &mut Changes, draft: SavedDraft) {
    if draft.rewritten {
        changes.extend([keep_aside(bucket, ledger, &draft.key, draft.entry)]);
    } else {
        changes.entry(draft.key).or_insert_with(|| fresh(draft.base)).want = Some(draft.entry);
    }
}

/// Content that never reached the disk reads as zeros, so it may destroy nothing in the bucket.
fn distrust(bucket: &dyn Bucket, ledger: &mut Ledger, changes: Changes) -> Changes {
    let is_local = |entry: &SavedEntry| matches!(entry.body, SavedBody::Local { .. });
    let doubted = changes.values().filter(|change| change.want.as_ref().is_some_and(is_local));
    let origins: HashSet<_> = doubted.filter_map(|change| change.origin.clone()).collect();
    let kept = changes.into_iter().filter_map(|(key, change)| match change.want {
        Some(entry) if is_local(&entry) && change.base.is_some() => {
            Some(keep_aside(bucket, ledger, &key, entry))
        }
        None if origins.contains(&key) => None,
        _ => Some((key, change)),
    });
    kept.collect()
}

/// `None` if its content is not all there.
fn restore(
    cache: &Arc<Cache>,
    saved: SavedEntry,
    blobs: &mut HashSet<u64>,
) -> io::Result<Option<Entry>> {
    let body = match saved.body {
        SavedBody::Empty => Body::Empty,
        SavedBody::Stored { key, version, size } => {
            Body::Stored(Arc::new(Object { key, size, version, stored_ns: 0, attributes: None }))
        }
        SavedBody::Local { blob, size } => {
            let file = match File::options().write(true).open(cache.path(blob)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                file => file?,
            };
            if file.metadata()?.len() < size || !blobs.insert(blob) {
                return Ok(None);
            }
            // What lies beyond was appended and never closed.
            file.set_len(size)?;
            Body::Local(cache.adopt(blob, size).freeze(size))
        }
    };
    Ok(Some(Entry { meta: saved.meta, body }))
}

fn remove_all_but(cache: &Cache, blobs: &HashSet<u64>) -> io::Result<()> {
    for file in fs::read_dir(&cache.folder)? {
        let file = file?;
        let id = file.file_name().to_str().and_then(|name| name.parse().ok());
        if !id.is_some_and(|id| blobs.contains(&id)) {
            fs::remove_file(file.path())?;
        }
    }
    Ok(())
}
