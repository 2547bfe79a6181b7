//! What descends from what, so that a merge can find its base.
//!
//! Each snapshot and each record lists the last snapshot that it has of every other line, as a
//! version vector does. So no chain of parents is walked, and thinning one breaks nothing. A
//! snapshot is always later than its ancestors, whatever the nodes' clocks say.

use sandbank_api::limits::MAX_ANCESTORS;
use sandbank_api::{Ancestor, Lineage, RawPath, SnapshotInfo, random_hex};

use super::Record;

/// When there are too many, these oldest stay: they are where the sandbox was forked.
const KEPT_OLDEST: usize = 32;

#[derive(Clone, Default)]
pub struct Ancestry(pub Vec<Ancestor>);

/// A snapshot, as those that descend from it list it.
pub fn as_ancestor(info: &SnapshotInfo, paths: Option<Vec<RawPath>>) -> Ancestor {
    let line = info.lineage.line.as_ref().or(info.sandbox.as_ref()).unwrap_or(&info.id).clone();
    let at_ms = info.lineage.at_ms.unwrap_or(info.created_at_ms);
    Ancestor { line, at_ms, snapshot: info.id.clone(), paths }
}

/// For a copy of a snapshot, which takes the original's place on its line.
pub fn of_copy(original: &SnapshotInfo) -> Lineage {
    let Ancestor { line, at_ms, .. } = as_ancestor(original, None);
    Lineage { line: Some(line), at_ms: Some(at_ms), ..original.lineage.clone() }
}

/// For a sandbox that is wholly restored. What it did since is no longer in its files.
pub fn after_restore(wanted: &SnapshotInfo) -> Lineage {
    Lineage { line: Some(random_hex(8)), at_ms: None, ancestors: Ancestry::of(wanted).0 }
}

fn includes(one: &Ancestor, other: &Ancestor) -> bool {
    one.line == other.line
        && one.at_ms >= other.at_ms
        && (one.paths.is_none() || one.paths == other.paths)
}

impl Ancestry {
    /// The snapshot itself, and its ancestors.
    pub fn of(info: &SnapshotInfo) -> Self {
        Self(info.lineage.ancestors.clone()).with([as_ancestor(info, None)])
    }

    pub fn has(&self, wanted: &Ancestor) -> bool {
        self.0.iter().any(|own| includes(own, wanted))
    }

    pub fn with(mut self, others: impl IntoIterator<Item = Ancestor>) -> Self {
        for other in others {
            if !self.has(&other) {
                self.0.retain(|own| !includes(&other, own));
                self.0.push(other);
            }
        }
        self.0.sort_by_key(|ancestor| ancestor.at_ms);
        if let Some(excess) = self.0.len().checked_sub(MAX_ANCESTORS) {
            self.0.drain(KEPT_OLDEST..KEPT_OLDEST + excess);
        }
        self
    }

    /// What both descend from, oldest first.
    pub fn shared_with(&self, other: &Self) -> Vec<Ancestor> {
        let ours = self.0.iter().filter(|it| other.has(it));
        let mut shared: Vec<_> = ours.chain(other.0.iter().filter(|it| self.has(it))).collect();
        shared.sort_by_key(|ancestor| ancestor.at_ms);
        shared.into_iter().cloned().collect()
    }

    /// As if the step that led from `before` to `after` had not been, unless another built on it.
    pub fn reverted(mut self, before: &[Ancestor], after: &[Ancestor]) -> Self {
        let gained: Vec<_> = after.iter().filter(|it| !before.contains(it)).collect();
        if !gained.iter().all(|it| self.0.contains(it)) {
            return self;
        }
        self.0.retain(|own| !gained.contains(&own));
        self.with(before.iter().filter(|it| !after.contains(it)).cloned())
    }
}

impl Record {
    /// That of its next snapshot.
    pub fn lineage(&self) -> Lineage {
        self.lineage.clone().unwrap_or_else(|| Lineage {
            // A sandbox that changes nodes may have lost its latest changes.
            line: self.moves.filter(|moves| *moves > 0).map(|_| self.holder()),
            at_ms: None,
            ancestors: self
                .base
                .as_ref()
                .map(|base| Ancestry::of(&base.info).0)
                .unwrap_or_default(),
        })
    }

    /// The line that it is on, as far as it goes.
    pub fn own_line(&self) -> Ancestor {
        let line = self.lineage().line.unwrap_or_else(|| self.id.clone());
        Ancestor { line, at_ms: u64::MAX, snapshot: String::new(), paths: None }
    }

    /// Holds the result of its last merge, where other servers cannot read this record.
    pub fn merge_holder(&self) -> String {
        format!("{}.merged", self.id)
    }
}
