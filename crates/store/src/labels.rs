//! Finds snapshots by name, by note or by tenant, without reading every record.
//!
//! A label is an empty object that comes before its record and goes after it. So none is missing,
//! and one whose record is not there means nothing.

use std::sync::Arc;

use sandbank_api::{Result, SnapshotInfo, hex};

use crate::backend::{LABELS, SNAPSHOTS, key};
use crate::{Id, Snapshot, Stop, Store, check_stop, is_snapshot_id, parallel};

/// The notes in a snapshot's metadata by which it can be found.
const NOTES: [&str; 3] = ["sandbank.folders", "sandbank.label", "sandbank.step"];
const RECORDS_AT_ONCE: usize = 1024;

#[derive(Clone, Copy)]
pub enum Label<'a> {
    Name(&'a str),
    /// A key of the metadata, among those that the format lists, and its value, which is not empty.
    Note(&'a str, &'a str),
}

/// Where the labels of one tenant's snapshots are: all of them, or those with this label.
fn group(tenant: Option<&str>, label: Option<Label>) -> String {
    let (kind, value) = match label {
        None => ("tenant", ""),
        Some(Label::Name(name)) => ("name", name),
        Some(Label::Note(note, value)) => (note, value),
    };
    let text = format!("{}\n{kind}\n{value}", tenant.unwrap_or_default());
    key(LABELS, hex(&Id::of(text.as_bytes()).0[..16]))
}

/// The key of each label of a snapshot, and its group if a power cut must not lose it. A tenant's
/// label only counts towards a quota, and `gc` puts it back.
fn labels_of(info: &SnapshotInfo) -> impl Iterator<Item = (String, Option<String>)> {
    let notes = NOTES.into_iter().filter_map(|note| {
        info.metadata.get(note).filter(|value| !value.is_empty()).map(|it| Label::Note(note, it))
    });
    let labels = info.name.as_deref().map(Label::Name).into_iter().chain(notes);
    labels.map(Some).chain(info.tenant.as_ref().map(|_| None)).map(|label| {
        let group = group(info.tenant.as_deref(), label);
        (
            key(&group, format_args!("{:016x}-{}", info.created_at_ms, info.id)),
            label.and(Some(group)),
        )
    })
}

impl Store {
    pub(crate) fn label(&self, info: &SnapshotInfo) -> Result<()> {
        labels_of(info).try_for_each(|label| self.put_label(label))
    }

    fn put_label(&self, (key, durable_in): (String, Option<String>)) -> Result<()> {
        let backend = self.backend();
        backend.touch(&key)?;
        durable_in.map_or(Ok(()), |group| backend.sync(&group).and_then(|()| backend.sync(LABELS)))
    }

    /// For a snapshot whose record is not there. A label that stays does no harm.
    pub(crate) fn unlabel(&self, info: &SnapshotInfo) {
        labels_of(info).for_each(|(key, _)| drop(self.backend().delete(&key)));
    }

    pub(crate) fn unlabel_if_gone(&self, info: &SnapshotInfo) {
        if self.backend().size(&key(SNAPSHOTS, &info.id)) == Ok(None) {
            self.unlabel(info);
        }
    }

    /// Adds the labels that records lack, as those of version 1 do.
    pub(crate) fn relabel(&self, stop: Stop) -> Result<()> {
        let relabel = |snapshot: &&Arc<Snapshot>| {
            check_stop(stop)?;
            for label in labels_of(&snapshot.info) {
                if self.backend().size(&label.0)?.is_none() {
                    self.put_label(label)?;
                    // It may have lacked them because it was being removed.
                    self.unlabel_if_gone(&snapshot.info);
                }
            }
            Ok(())
        };
        let mut all = self.record_keys(SNAPSHOTS)?;
        all.sort();
        // Or a label that a crash left would keep its record alive in memory.
        self.records.retain(|key| all.binary_search(key).is_ok());
        for keys in all.chunks(RECORDS_AT_ONCE) {
            let records = self.recall(keys, stop)?;
            let sound = Vec::from_iter(records.iter().flatten());
            parallel::map(&sound, self.blobs.readers(), relabel)?;
        }
        Ok(())
    }

    /// The keys of the records that these groups name, oldest first.
    fn labelled(&self, groups: impl Iterator<Item = String>) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for group in groups {
            names.extend(self.backend().list(&group)?.into_iter().map(|listed| listed.name));
        }
        names.sort();
        let ids = names.iter().filter_map(|name| Some(name.split_once('-')?.1));
        Ok(ids.filter(|id| is_snapshot_id(id)).map(|id| key(SNAPSHOTS, id)).collect())
    }

    /// The newest of a tenant's snapshots that has one of these labels and is wanted.
    pub fn newest_snapshot(
        &self,
        tenant: Option<&str>,
        labels: &[Label],
        is_wanted: impl Fn(&SnapshotInfo) -> bool,
    ) -> Result<Option<Snapshot>> {
        let groups = Vec::from_iter(labels.iter().map(|label| group(tenant, Some(*label))));
        if !self.is_upgraded() {
            let has_label = |info: &SnapshotInfo| {
                labels_of(info).any(|(_, group)| group.is_some_and(|it| groups.contains(&it)))
            };
            let mut all = self.snapshots()?.into_iter();
            return Ok(all.rfind(|Snapshot { info, .. }| has_label(info) && is_wanted(info)));
        }
        for keys in self.labelled(groups.into_iter())?.rchunks(self.blobs.readers()) {
            for snapshot in self.recall(keys, &|| false)?.into_iter().flatten().rev() {
                let id = &snapshot.info.id;
                if is_wanted(&snapshot.info) && self.backend().size(&key(SNAPSHOTS, id))?.is_some()
                {
                    return Ok(Some(Arc::unwrap_or_clone(snapshot)));
                }
            }
        }
        Ok(None)
    }

    /// One tenant's, or those of the server's own key. Oldest first.
    pub fn snapshots_of(&self, tenant: Option<&str>) -> Result<Vec<SnapshotInfo>> {
        if tenant.is_none() || !self.is_upgraded() {
            let all = self.snapshots()?.into_iter().map(|snapshot| snapshot.info);
            return Ok(all.filter(|info| info.tenant.as_deref() == tenant).collect());
        }
        let keys = self.labelled([group(tenant, None)].into_iter())?;
        Ok(self.recall(&keys, &|| false)?.iter().flatten().map(|it| it.info.clone()).collect())
    }
}
