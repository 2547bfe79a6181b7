//! Brings in what another sandbox or a snapshot has changed since the two parted.

use sandbank_api::{
    Ancestor, Error, ErrorCode, LogEvent, MergeFrom, OnConflict, RawPath, RestoreReport, Result,
    SnapshotInfo, now_ms,
};
use sandbank_history::{Exclusions, MergeOptions, Scope, Sides, View};
use sandbank_store::{Snapshot, new_snapshot_id};

use super::session::Session;
use super::three_way::Merges;
use crate::record::lineage::{Ancestry, as_ancestor, of_copy};
use crate::tenant::Viewer;

impl Session {
    pub fn merge(&mut self, request: MergeFrom, is_of_sandbox: bool) -> Result<RestoreReport> {
        self.owner.require_staying()?;
        let services = &self.history.services;
        let other =
            services.history.find(&Viewer::Of(self.record.tenant.clone()), &request.other)?;
        services.image_of(&self.record)?.require_carries(&other.info)?;
        let ancestry = Ancestry(self.record.lineage().ancestors);
        let shared =
            ancestry.clone().with([self.record.own_line()]).shared_with(&Ancestry::of(&other.info));
        let mut for_base = self.merges(Vec::new());
        let base = self.base_among(shared, &mut for_base)?;

        // A merge of some paths is no base for the rest.
        let ancestors = match (&request.paths, self.lasting(&other)?) {
            (None, lasting) => ancestry.with(Ancestry::of(&lasting).0),
            (paths, lasting) => ancestry.with([as_ancestor(&lasting, paths.clone())]),
        };
        let SnapshotInfo { id, sandbox, .. } = &other.info;
        let options = MergeOptions {
            scope: Scope::new(request.paths.clone(), self.unmergeable(&other.info, &[])?),
            on_conflict: request.on_conflict,
            name: Some(sandbox.as_ref().unwrap_or(id)),
            ..MergeOptions::default()
        };
        let (_still, before) = self.hold_and_take()?;
        let [ours, theirs] = [&before, &other].map(|snapshot| self.image.under(snapshot));
        let sides = Sides { base: &base, ours: &ours, theirs: &theirs };
        sides.require_paths(&options.scope)?;
        let mut merges = self.merges(ancestors.0);
        self.merge_trees(&mut merges, sides, &options)?;
        let sandbox = sandbox.clone().filter(|_| is_of_sandbox);
        let event = LogEvent::Merge { sandbox, snapshot: id.clone(), paths: request.paths };
        self.adopt(merges, before, event, request.stop_processes)
    }

    /// Brings in a client's changes to its folder at `top`, but for those that conflict.
    pub fn bring_in(
        &mut self,
        top: RawPath,
        [base, other]: [Snapshot; 2],
    ) -> Result<RestoreReport> {
        self.owner.require_staying()?;
        let paths = Some(vec![top.clone()]);
        // A linked folder inside this one is no part of what was sent for it.
        let linked = self.record.links.iter().map(|link| link.path.clone());
        let inner: Vec<_> = linked.filter(|path| *path != top && path.is_within(&top)).collect();
        let scope = Scope::new(paths.clone(), self.unmergeable(&other.info, &inner)?);
        let options = MergeOptions {
            scope,
            on_conflict: OnConflict::Ours,
            name: Some("host"),
            top: Some(&top),
            ..MergeOptions::default()
        };
        let (_still, before) = self.hold_and_take()?;
        let [base, ours, theirs] = [&base, &before, &other].map(|it| self.image.under(it));
        let mut merges = self.merges(self.record.lineage().ancestors);
        self.merge_trees(
            &mut merges,
            Sides { base: &base, ours: &ours, theirs: &theirs },
            &options,
        )?;
        let event = LogEvent::Merge { sandbox: None, snapshot: other.info.id, paths };
        self.adopt(merges, before, event, false)
    }

    /// The base for the next merge. A user's own snapshot may be deleted by then, so it is copied.
    fn lasting(&self, other: &Snapshot) -> Result<SnapshotInfo> {
        if other.info.automatic {
            return Ok(other.info.clone());
        }
        let info = SnapshotInfo {
            id: new_snapshot_id(),
            name: None,
            automatic: true,
            created_at_ms: now_ms(),
            metadata: Default::default(),
            expires_at_ms: None,
            lineage: of_copy(&other.info),
            ..other.info.clone()
        };
        let store = &self.image.bare.store;
        let writer = store.writer(&self.stop())?;
        // While it is there and the writer has its lease, so is its data.
        store.snapshot(&other.info.id)?;
        Ok(writer.commit(Snapshot { info, root: other.root.clone() })?.info)
    }

    /// All that both sides have. That is nearly always the last of the `shared` snapshots. Any
    /// that it lacks are merged into it, as git does after merges that crossed.
    fn base_among(&self, shared: Vec<Ancestor>, merges: &mut Merges) -> Result<View> {
        let (whole, partial): (Vec<_>, Vec<_>) =
            shared.into_iter().partition(|it| it.paths.is_none());
        let (mut base, mut known) = (self.image.bare.clone(), Ancestry::default());
        for ancestor in whole.iter().rev().chain(&partial) {
            let found = if known.has(ancestor) { None } else { self.recall(ancestor)? };
            let Some(found) = found else { continue };
            let (theirs, ancestry) = (self.image.under(&found), Ancestry::of(&found.info));
            let under = match &ancestor.paths {
                Some(_) => base.clone(),
                None if known.0.is_empty() => {
                    (base, known) = (theirs, ancestry);
                    continue;
                }
                None => {
                    let older = known.shared_with(&ancestry);
                    known = known.with(ancestry.0);
                    let mut older = older.iter().rev().filter(|it| it.paths.is_none());
                    let found = older.find_map(|it| self.recall(it).transpose()).transpose()?;
                    self.image.bare.with_root(found.map(|snapshot| snapshot.root))
                }
            };
            let exclusions = Exclusions::new(&[&found.info.exclude], Vec::new())?;
            let scope = Scope::new(ancestor.paths.clone(), exclusions);
            let options =
                MergeOptions { scope, on_conflict: OnConflict::Markers, ..Default::default() };
            let sides = Sides { base: &under, ours: &base, theirs: &theirs };
            base = self.merge_trees(merges, sides, &options)?;
        }
        match whole.last() {
            Some(last) if known.0.is_empty() => {
                let message = format!("{}, from which both descend, was deleted", last.snapshot);
                Err(Error::new(ErrorCode::NotFound, message))
            }
            _ => Ok(base),
        }
    }

    /// A deleted snapshot is still there while a sandbox stands on it.
    fn recall(&self, ancestor: &Ancestor) -> Result<Option<Snapshot>> {
        let store = &self.image.bare.store;
        match store.snapshot(&ancestor.snapshot) {
            Err(error) if error.code == ErrorCode::NotFound => {
                let mut held = store.holds()?.into_iter().map(|(_, held)| held);
                Ok(held.find(|held| held.info.id == ancestor.snapshot))
            }
            found => found.map(Some),
        }
    }
}
