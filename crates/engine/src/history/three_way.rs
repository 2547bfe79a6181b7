//! What undo and merge share: the merged tree becomes a snapshot, which is then restored.

use sandbank_api::{
    Ancestor, Context, Lineage, LogEvent, OnConflict, RawPath, RestoreReport, RestoreSnapshot,
    Result, SnapshotInfo,
};
use sandbank_history::{Exclusions, MergeOptions, Sides, View, merge};
use sandbank_store::{Snapshot, Store};

use super::in_use::open_logs;
use super::session::Session;

/// The merges that one call has made so far. Dropping it removes their snapshots.
pub struct Merges {
    store: Store,
    /// That of their results.
    lineage: Lineage,
    made: Vec<Snapshot>,
    conflicts: Vec<RawPath>,
    kept: Vec<RawPath>,
    refs: Vec<RawPath>,
}

impl Drop for Merges {
    fn drop(&mut self) {
        for snapshot in &self.made {
            // One that stays is automatic, and goes in time.
            let _ = self.store.remove_snapshot(&snapshot.info.id);
        }
    }
}

impl Session {
    /// `ancestors` are those that the sandbox has once it takes the result.
    pub(super) fn merges(&self, mut ancestors: Vec<Ancestor>) -> Merges {
        let own = self.record.own_line().line;
        ancestors.retain(|ancestor| ancestor.line != own);
        let (made, conflicts, kept, refs) = Default::default();
        let lineage = Lineage { ancestors, ..self.record.lineage() };
        Merges { store: self.image.bare.store.clone(), lineage, made, conflicts, kept, refs }
    }

    /// What a merge leaves alone: our mounts, `more`, and what `theirs` did not take in.
    pub(super) fn unmergeable(
        &self,
        theirs: &SnapshotInfo,
        more: &[RawPath],
    ) -> Result<Exclusions> {
        let by_rules = Exclusions::new(&[&theirs.exclude], Vec::new())?;
        let skipped = theirs.skipped.iter().map(|skipped| &skipped.path);
        let skipped = skipped.filter(|path| by_rules.reason(path, true).is_none());
        let paths = self.record.mounted_paths().into_iter().chain(skipped.chain(more).cloned());
        Exclusions::new(&[&theirs.exclude], paths.collect())
    }

    /// Gives the result, which can be read for as long as `merges` lives.
    pub(super) fn merge_trees(
        &self,
        merges: &mut Merges,
        sides: Sides,
        options: &MergeOptions,
    ) -> Result<View> {
        let stop = self.stop();
        let writer = merges.store.writer(&stop)?;
        // A log must not fail the call. With any other `on_conflict`, it cannot.
        let machine =
            self.history.slot.current().filter(|_| options.on_conflict == OnConflict::Fail);
        let merged = merge(sides, options, &open_logs(&self.files, machine), &writer, &stop)?;
        merges.conflicts.extend(merged.conflicts);
        merges.kept.extend(merged.kept);
        merges.refs.extend(merged.refs);
        let info = self.describe(merges.lineage.clone());
        let made = writer.commit_unless(Snapshot { info, root: merged.root }, &stop)?;
        let view = self.image.under(&made);
        merges.made.push(made);
        Ok(view)
    }

    /// Gives the sandbox the files of the last merge. It must have been held still since `before`.
    pub(super) fn adopt(
        &mut self,
        mut merges: Merges,
        before: Snapshot,
        event: LogEvent,
        stop_processes: bool,
    ) -> Result<RestoreReport> {
        let result = merges.made.last().unwrap_or(&before).clone();
        let mut request = RestoreSnapshot::default();
        request.stop_processes = stop_processes;
        let services = &self.history.services;
        if services.settings.store.is_some()
            && services.cluster.is_none()
            && merges.lineage != self.record.lineage()
        {
            merges
                .store
                .hold(&self.record.merge_holder(), &result)
                .during("cannot keep its base")?;
        }
        let report = self.put_in_place(self.target(result, request, true)?, before.into(), event);
        if report.as_ref().err().is_none_or(|error| error.partial) {
            merges.made.pop();
        }
        let [conflicts, kept, refs] = [&mut merges.conflicts, &mut merges.kept, &mut merges.refs]
            .map(|paths| {
                paths.sort();
                paths.dedup();
                std::mem::take(paths)
            });
        Ok(RestoreReport { conflicts, kept, refs, ..report? })
    }
}
