//! Passes changes between a client's folder and its copy, by the three-way merge.
//!
//! The server merges, and the client writes. A link's base moves only once the client says what it
//! wrote. If that word is lost, both sides have made the same change, which merges to nothing.

use std::sync::Arc;

use sandbank_api::limits::MAX_MERGE_PATHS;
use sandbank_api::{
    ApplyPlan, BroughtIn, Error, ErrorCode, FolderCopy, LinkedFolder, OnConflict, PlanApply,
    PlanSnapshots, RawPath, RecordApply, Result, TakeSnapshot,
};
use sandbank_history::copies::{Wanted, left_behind, place, put_back, real_path};
use sandbank_history::{Diff, Exclusions, MergeOptions, Merged, Scope, Sides, View, merge};
use sandbank_store::Snapshot;

use super::Engine;
use super::copies::Trees;
use crate::Cancel;
use crate::history::{Occasion, plain_path};
use crate::lender::Lifecycle;
use crate::record::{Applied, Link};
use crate::sandbox::Sandbox;

impl Engine {
    pub async fn linked_folders(&self, id: &str) -> Result<Vec<LinkedFolder>> {
        let links = self.find(id).await?.record().links.clone().into_iter();
        Ok(links.map(|Link { path, rules, .. }| LinkedFolder { path, rules }).collect())
    }

    /// Changes nothing but the store.
    pub async fn plan_apply(
        &self,
        id: &str,
        request: PlanApply,
        cancel: &Cancel,
    ) -> Result<ApplyPlan> {
        let sandbox = self.find(id).await?;
        sandbox.tell_of_rollback().await?;
        if request.undo {
            return self
                .with_trees(&sandbox, cancel, move |trees| plan_undo(trees, &request))
                .await;
        }
        let ends = match request.between.clone().map(<[_; 2]>::try_from) {
            Some(ends) => ends.map_err(|_| Error::invalid("between takes two snapshots"))?,
            None => {
                let base = sandbox.record().link(&request.folder.path)?.base.clone();
                let now = sandbox.history.take_snapshot(
                    TakeSnapshot::default(),
                    Occasion::Passing,
                    cancel,
                );
                [base, now.await?.info.id]
            }
        };
        self.with_trees(&sandbox, cancel, move |trees| plan(trees, &request, ends)).await
    }

    pub async fn record_apply(
        &self,
        id: &str,
        request: RecordApply,
        cancel: &Cancel,
    ) -> Result<()> {
        let sandbox = self.find(id).await?;
        self.relink(&sandbox, cancel, |trees| after_apply(trees, request)).await
    }

    /// Where both sides changed the same thing, the sandbox's version stays.
    pub async fn bring_in(
        &self,
        id: &str,
        folder: FolderCopy,
        cancel: &Cancel,
    ) -> Result<BroughtIn> {
        let sandbox = self.find(id).await?;
        let link = sandbox.record().link(&folder.path)?.clone();
        let (base, rules) = (link.base.clone(), folder.link.clone().unwrap_or(link.rules.clone()));
        let is_same_rule = rules == link.rules;
        let sides = self.with_trees(&sandbox, cancel, move |trees| {
            let base = trees.find(&base)?;
            let view = trees.view(&base);
            let placement = trees.placement(&view, &folder, true)?;
            let content = |view: &View, path| Ok::<_, Error>(view.lookup(path)?.map(|it| it.body));
            let (top, sent) = (placement.path.clone(), sandbank_api::WORKSPACE.into());
            if content(&view, &top)? == content(&placement.sent, &sent)? && is_same_rule {
                return Ok(None);
            }
            let theirs = trees.commit(|writer| place(&view, &[placement], writer, trees.stop))?;
            Ok(Some((top, [base, theirs])))
        });
        let Some((top, sides)) = sides.await? else { return Ok(BroughtIn::default()) };
        let report = sandbox.history.bring_in(top.clone(), sides.clone(), cancel).await?;
        let unsettled = (report.conflicts.clone(), report.kept);
        let next = move |trees: &mut Trees| {
            Ok(Link { base: next_base(trees, sides, unsettled)?, rules, ..link })
        };
        let recorded = self.relink(&sandbox, cancel, next);
        recorded.await.map_err(|error| error.after_changing("the changes were brought in"))?;
        Ok(BroughtIn { changed: report.changed, conflicts: report.conflicts, refs: report.refs })
    }

    async fn relink(
        &self,
        sandbox: &Arc<Sandbox>,
        cancel: &Cancel,
        next: impl FnOnce(&mut Trees) -> Result<Link> + Send + 'static,
    ) -> Result<()> {
        let pinned = |trees: &mut Trees| next(trees).and_then(|it| trees.pin(&it).map(|()| it));
        let link = self.with_trees(sandbox, cancel, pinned).await?;
        Lifecycle::update(&**sandbox, Box::new(|record| record.set_link(link))).await
    }

    async fn with_trees<T: Send + 'static>(
        &self,
        sandbox: &Arc<Sandbox>,
        cancel: &Cancel,
        work: impl FnOnce(&mut Trees) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (record, cancel) = (sandbox.record().clone(), cancel.clone());
        self.with_snapshots(move |access| {
            work(&mut Trees::new(access, &record, &|| cancel.is_cancelled())?)
        })
        .await
    }
}

fn inside(top: &RawPath, paths: &[RawPath]) -> Result<Vec<RawPath>> {
    paths.iter().map(|path| plain_path(&top.join(path))).collect()
}

/// Merges at `paths`, less `except`. The first of the sides is the base, and the second ours.
fn merged(
    trees: &Trees,
    sides: [&Snapshot; 3],
    top: &RawPath,
    (paths, except): (&[RawPath], &[RawPath]),
    on_conflict: OnConflict,
    merges_ignored: bool,
) -> Result<(String, Merged)> {
    let [base, ours, theirs] = sides.map(|side| trees.view(side));
    let scope = Scope::new(Some(paths.to_vec()), Exclusions::new(&[], except.to_vec())?);
    let name = Some(&*trees.record.id);
    let options = MergeOptions { scope, on_conflict, name, top: Some(top), merges_ignored };
    let mut outcome = None;
    let snapshot = trees.commit(|writer| {
        let sides = Sides { base: &base, ours: &ours, theirs: &theirs };
        let merged = outcome.insert(merge(sides, &options, &|_| Ok(false), writer, trees.stop)?);
        match merged.conflicts.len() < MAX_MERGE_PATHS || on_conflict != OnConflict::Ours {
            true => Ok(merged.root.clone()),
            false => Err(Error::conflict(merged.conflicts.clone())),
        }
    })?;
    Ok((snapshot.info.id, outcome.ok_or_else(|| Error::internal("the merge gave nothing"))?))
}

/// The base, with the client's folder in place of its copy. Also gives where that is.
fn with_folder(
    trees: &mut Trees,
    base: &Snapshot,
    folder: &FolderCopy,
) -> Result<(Snapshot, RawPath)> {
    let view = trees.view(base);
    let placement = trees.placement(&view, folder, true)?;
    let top = placement.path.clone();
    if let Some(skipped) = base.info.skipped.iter().find(|skipped| top.is_within(&skipped.path)) {
        let (path, reason) = (&skipped.path, &skipped.reason);
        return Err(Error::invalid(format!("snapshots leave out {path} ({reason})")));
    } else if view.lookup(&top)?.is_none() {
        return Err(Error::invalid(format!("snapshots leave out {top}")));
    }
    Ok((trees.commit(|writer| place(&view, &[placement], writer, trees.stop))?, top))
}

fn plan(trees: &mut Trees, request: &PlanApply, [base, theirs]: [String; 2]) -> Result<ApplyPlan> {
    let (base, theirs) = (trees.find(&base)?, trees.find(&theirs)?);
    let (ours, top) = with_folder(trees, &base, &request.folder)?;
    let views = [&base, &ours, &theirs].map(|side| trees.view(side));
    let named = inside(&top, &request.paths)?;
    let is_nowhere = |path: &&RawPath| views.iter().all(|it| matches!(it.lookup(path), Ok(None)));
    if let Some(path) = named.iter().find(is_nowhere) {
        let message = format!("{path} is on neither side; links are not followed");
        return Err(Error::new(ErrorCode::NotFound, message));
    }
    let paths = if named.is_empty() { vec![top.clone()] } else { named.clone() };
    let mut except = inside(&top, &request.except)?;
    except.extend(theirs.info.skipped.iter().map(|skipped| skipped.path.clone()));
    let wanted = Wanted {
        top: &top,
        everything: request.between.is_some(),
        named: &named,
        tracked: inside(&top, &request.tracked)?.into_iter().collect(),
        ignore: &request.ignore,
    };
    let sides = Sides { base: &views[0], ours: &views[1], theirs: &views[2] };
    let scope = Scope::new(Some(paths.clone()), Exclusions::new(&[], except.clone())?);
    let mut left = left_behind(sides, &scope, &wanted, trees.stop)?;
    except.append(&mut left.all);
    left.ignored.truncate(MAX_MERGE_PATHS);
    left.git_settings.truncate(MAX_MERGE_PATHS);

    // Of what git ignores, only what is tracked or named is left by now.
    let (sides, is_linked) = ([&base, &ours, &theirs], request.between.is_none());
    let (merged_id, Merged { conflicts, kept, .. }) =
        merged(trees, sides, &top, (&paths, &except), request.on_conflict, is_linked)?;
    except.extend(kept.iter().cloned());
    let advance = || {
        merged(trees, [&base, &base, &theirs], &top, (&paths, &except), OnConflict::Theirs, true)
    };
    let next_base = is_linked.then(advance).transpose()?.map(|(id, _)| id);
    let snapshots =
        PlanSnapshots { base: base.info.id, ours: ours.info.id, merged: merged_id, next_base };
    let (ignored, git_settings) = (left.ignored, left.git_settings);
    Ok(ApplyPlan { top, snapshots, conflicts, kept, ignored, git_settings, note: None })
}

/// The base goes back too, so that the changes wait again, and are not taken for the client's own
/// removals at the next bringing in.
fn plan_undo(trees: &mut Trees, request: &PlanApply) -> Result<ApplyPlan> {
    let link = trees.record.link(&request.folder.path)?;
    let last =
        link.last_apply.as_ref().ok_or_else(|| Error::invalid("there is no apply to undo"))?;
    let base = trees.find(&link.base)?;
    let (ours, top) = with_folder(trees, &base, &request.folder)?;
    let mut revert = |[before, after]: &[String; 2], now: &Snapshot, on_conflict| {
        let (before, after) = (trees.find(before)?, trees.find(after)?);
        let paths = std::slice::from_ref(&top);
        merged(trees, [&after, now, &before], &top, (paths, &[]), on_conflict, true)
    };
    let (merged, Merged { conflicts, kept, .. }) =
        revert(&last.folder, &ours, request.on_conflict)?;
    let next_base = Some(revert(&last.base, &base, OnConflict::Theirs)?.0);
    let snapshots = PlanSnapshots { base: base.info.id, ours: ours.info.id, merged, next_base };
    let note = Some(last.note.clone());
    Ok(ApplyPlan { top, snapshots, conflicts, kept, note, ..ApplyPlan::default() })
}

fn after_apply(trees: &mut Trees, request: RecordApply) -> Result<Link> {
    let mut link = trees.record.link(&request.path)?.clone();
    let PlanSnapshots { base, ours, merged, next_base } = request.snapshots;
    let Some(next_base) = next_base.filter(|_| base == link.base) else {
        let message = "the folder was brought in or applied to meanwhile";
        return Err(Error::new(ErrorCode::VersionConflict, message));
    };
    let mut views = Vec::new();
    for id in [&merged, &ours, &next_base, &base] {
        let found = trees.find(id)?;
        views.push(trees.view(&found));
    }
    let top = real_path(&views[3], &link.path)?;
    let mut except = inside(&top, &request.except)?;
    let without = |id: String, [view, other]: [&View; 2], except: &[RawPath]| match except {
        [] => Ok(id),
        _ => trees
            .commit(|it| put_back([view, other], except, false, it, trees.stop))
            .map(|it| it.info.id),
    };
    let after = without(merged, [&views[0], &views[1]], &except)?;
    // An edit follows a file that the client moved, so it may have been declined by its new name.
    if except.iter().any(|path| matches!(views[2].lookup(path), Ok(None))) {
        let scope = Scope::new(Some(vec![top]), Exclusions::default());
        for edit in Diff::new(&views[3], &views[2], &scope, trees.stop) {
            let edit = edit?;
            if edit.old.and(edit.new).is_some_and(|it| it.folder().is_none())
                && views[1].lookup(&edit.path)?.is_none()
            {
                except.push(edit.path);
            }
        }
    }
    link.base = without(next_base, [&views[2], &views[3]], &except)?;
    if request.undo || request.note.is_some() {
        let (folder, base) = ([ours, after], [base, link.base.clone()]);
        let note = request.note.filter(|_| !request.undo);
        link.last_apply = note.map(|note| Applied { folder, base, note });
    }
    Ok(link)
}

/// Where the sandbox's version stayed, so does the old base. Otherwise the next apply would take
/// that version for an edit of the client's, and overwrite it.
fn next_base(
    trees: &mut Trees,
    [base, theirs]: [Snapshot; 2],
    (mut unsettled, kept): (Vec<RawPath>, Vec<RawPath>),
) -> Result<String> {
    if unsettled.len() >= MAX_MERGE_PATHS {
        return Ok(base.info.id);
    }
    let views =
        [trees.find(&theirs.info.id)?, trees.find(&base.info.id)?].map(|it| trees.view(&it));
    unsettled.extend(kept.into_iter().filter(|path| !path.names().any(|name| name == b".git")));
    if unsettled.is_empty() {
        return Ok(theirs.info.id);
    }
    Ok(trees
        .commit(|writer| put_back(views.each_ref(), &unsettled, true, writer, trees.stop))?
        .info
        .id)
}
