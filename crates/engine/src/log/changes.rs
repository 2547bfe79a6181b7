//! Lists of changes: how they are cut, split and added up.

use std::collections::{BTreeMap, HashSet};

use sandbank_api::{Change, ChangeKind, LogEntry, RawPath};

/// The most that one step lists.
const MAX_CHANGES: usize = 100_000;
const MAX_PATH_BYTES: usize = 16 << 20;

/// Each folder comes before its content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChangeList {
    listed: Vec<Change>,
    /// How many more there were.
    unlisted: u64,
    path_bytes: usize,
}

/// The path itself, and each folder above it but `/`.
fn lineage(path: &RawPath) -> impl Iterator<Item = &[u8]> {
    let bytes = path.as_bytes();
    (1..=bytes.len())
        .filter(|end| matches!(bytes.get(*end), None | Some(b'/')))
        .map(|end| &bytes[..end])
}

impl ChangeList {
    pub fn push(&mut self, change: Change) {
        self.path_bytes += change.path.as_bytes().len();
        match self.listed.len() < MAX_CHANGES && self.path_bytes <= MAX_PATH_BYTES {
            true => self.listed.push(change),
            false => self.unlisted += 1,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.listed.is_empty()
    }

    /// Takes out what a file call on `paths` can have done: all that is in them, and new folders
    /// above them. Also gives the topmost of the paths taken. `None` if all may be the call's.
    pub fn split_off(&mut self, paths: &[RawPath]) -> Option<(Self, Vec<RawPath>)> {
        if self.unlisted > 0 || paths.iter().any(|path| path.names().next().is_none()) {
            return None;
        }
        let named: HashSet<_> = paths.iter().map(RawPath::as_bytes).collect();
        let above: HashSet<_> = paths.iter().flat_map(lineage).collect();
        let (mut own, mut tops) = (Self::default(), Vec::<RawPath>::new());
        for change in std::mem::take(&mut self.listed) {
            let path = &change.path;
            let top = lineage(path).find(|part| named.contains(part)).map(RawPath::from);
            if tops.last().is_some_and(|top| path.is_within(top)) {
                own.push(change);
            } else if let Some(top) = top {
                tops.push(top);
                own.push(change);
            } else if change.kind == ChangeKind::Added && above.contains(path.as_bytes()) {
                tops.push(path.clone());
                own.push(change);
            } else {
                self.listed.push(change);
            }
        }
        Some((own, tops))
    }

    /// Adds these to a step's earlier changes.
    pub fn add_to(self, entry: &mut LogEntry) {
        let unlisted = self.unlisted + entry.change_count - entry.changes.len() as u64;
        if entry.changes.is_empty() {
            entry.changes = self.listed;
        } else {
            let earlier = std::mem::take(&mut entry.changes).into_iter();
            let mut sum: BTreeMap<_, _> = earlier.map(|one| (one.path.clone(), one)).collect();
            for later in self.listed {
                let kind = match (sum.remove(&later.path).map(|one| one.kind), later.kind) {
                    // Unless another step has seen the path, it is as if it had never been there.
                    (Some(ChangeKind::Added), ChangeKind::Removed) if entry.overlaps.is_empty() => {
                        continue;
                    }
                    (Some(ChangeKind::Added), ChangeKind::Modified) => ChangeKind::Added,
                    (Some(ChangeKind::Removed), ChangeKind::Added) => ChangeKind::Modified,
                    (_, kind) => kind,
                };
                sum.insert(later.path.clone(), Change { kind, ..later });
            }
            entry.changes = sum.into_values().collect();
        }
        entry.change_count = unlisted + entry.changes.len() as u64;
        entry.changes.truncate(MAX_CHANGES);
    }
}
