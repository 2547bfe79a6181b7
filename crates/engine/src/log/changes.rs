//! Lists of changes: how they are cut, split and added up.

use std::collections::{HashMap, HashSet};

use sandbank_api::{Change, ChangeKind, LogEntry, NoiseKind, RawPath};

/// The most that one step lists.
const MAX_CHANGES: usize = 100_000;
const MAX_PATH_BYTES: usize = 16 << 20;

/// Each folder comes before its content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChangeList {
    listed: Vec<Change>,
    /// How many more there were.
    unlisted: u64,
    /// The paths so far, and their bytes, for source and each kind of noise. None crowds another out.
    seen: HashMap<Option<NoiseKind>, (usize, usize)>,
}

fn noise_kind(change: &Change) -> Option<NoiseKind> {
    change.noise.as_ref().map(|noisy| noisy.kind)
}

/// Keeps `most` of them, in their order: source, and then the first of each kind of noise in turn.
pub fn cut(changes: &mut Vec<Change>, most: usize) {
    if changes.len() <= most {
        return;
    }
    let mut counts = HashMap::<_, usize>::new();
    let rank = |kind: Option<NoiseKind>| {
        (kind.is_some(), *counts.entry(kind).and_modify(|count| *count += 1).or_default(), kind)
    };
    let ranks: Vec<_> = changes.iter().map(noise_kind).map(rank).collect();
    let first_to_go = *ranks.clone().select_nth_unstable(most).1;
    let mut ranks = ranks.into_iter();
    changes.retain(|_| ranks.next().is_some_and(|rank| rank < first_to_go));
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
        let (count, bytes) = self.seen.entry(noise_kind(&change)).or_default();
        (*count, *bytes) = (*count + 1, *bytes + change.path.as_bytes().len());
        match *count <= MAX_CHANGES && *bytes <= MAX_PATH_BYTES {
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
            // A command that runs for long gains a few changes at a time, so its list stays in place.
            let (sum, by_path) = (&mut entry.changes, |a: &Change, b: &Change| a.path.cmp(&b.path));
            sum.sort_by(by_path);
            let (mut new, mut undone) = (Vec::new(), HashSet::new());
            for later in self.listed {
                let Ok(index) = sum.binary_search_by(|one| by_path(one, &later)) else {
                    new.push(later);
                    continue;
                };
                let kind = match (sum[index].kind, later.kind) {
                    // Unless another step has seen the path, it is as if it had never been there.
                    (ChangeKind::Added, ChangeKind::Removed) if entry.overlaps.is_empty() => {
                        undone.insert(later.path);
                        continue;
                    }
                    (ChangeKind::Added, ChangeKind::Modified) => ChangeKind::Added,
                    (ChangeKind::Removed, ChangeKind::Added) => ChangeKind::Modified,
                    (_, kind) => kind,
                };
                sum[index] = Change { kind, ..later };
            }
            if !undone.is_empty() {
                sum.retain(|one| !undone.contains(&one.path));
            }
            if !new.is_empty() {
                sum.extend(new);
                sum.sort_by(by_path);
            }
        }
        entry.change_count = unlisted + entry.changes.len() as u64;
        cut(&mut entry.changes, MAX_CHANGES);
    }
}
