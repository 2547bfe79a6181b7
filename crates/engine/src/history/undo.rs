//! Takes back one step of the log, by merging in the change from after it to before it.

use std::collections::HashSet;

use sandbank_api::{
    Error, ErrorCode, FileKind, LogEntry, LogEvent, RawPath, RestoreReport, Result, UndoStep,
};
use sandbank_history::{Diff, MergeOptions, Noise, Scope, Sides};
use sandbank_store::Snapshot;

use super::session::Session;
use crate::record::lineage::Ancestry;
use crate::record::{Span, Step};
use crate::tenant::Viewer;

/// The paths that are within both. `None` is everything.
fn overlap(one: &Option<Vec<RawPath>>, other: &Option<Vec<RawPath>>) -> Option<Vec<RawPath>> {
    let (Some(one), Some(other)) = (one, other) else { return one.clone().or(other.clone()) };
    let is_within = |path: &RawPath, all: &[RawPath]| all.iter().any(|it| path.is_within(it));
    let of_one = one.iter().filter(|path| is_within(path, other));
    Some(of_one.chain(other.iter().filter(|path| is_within(path, one))).cloned().collect())
}

fn require_recorded(LogEntry { id, event, running, before, gap, .. }: &LogEntry) -> Result<()> {
    Err(match (gap, before) {
        _ if *running => Error::new(ErrorCode::Busy, format!("the step {id} is still running")),
        (Some(gap), _) => Error::invalid(format!("the step {id} was not recorded: {gap}")),
        (None, None) if !matches!(event, LogEvent::Snapshot { .. }) => {
            Error::invalid(format!("the step {id} was not tracked; turn on `track` first"))
        }
        _ => return Ok(()),
    })
}

impl Session {
    pub fn undo(&mut self, request: UndoStep) -> Result<RestoreReport> {
        self.owner.require_staying()?;
        // First, since it can add a step of unexplained changes.
        let (_still, before) = self.hold_and_take()?;
        let step = match &request.step {
            Some(id) => self.history.log.step(id)?,
            None => self.latest_step(&request)?,
        };
        require_recorded(&step.entry)?;
        let ends = step.spans.iter().map(|span| self.ends_of(&step, span));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        let mut ours = self.image.under(&before);
        let (first, last) = (ends.first().map(|[it, _]| it), ends.last().map(|[_, it]| it));
        let [theirs, base] = [first, last].map(|it| self.image.under(it.unwrap_or(&before)));
        let asked = Scope::new(request.paths.clone(), self.unmergeable(&before.info, &[])?);
        Sides { base: &base, ours: &ours, theirs: &theirs }.require_paths(&asked)?;

        // So that a fork whose merge is undone can be merged again.
        let ancestry = Ancestry(self.record.lineage().ancestors);
        let ancestry = match (&step.entry.event, first.zip(last).filter(|_| asked.paths.is_none()))
        {
            (LogEvent::Merge { .. } | LogEvent::Undo { .. }, Some((old, new))) => {
                ancestry.reverted(&old.info.lineage.ancestors, &new.info.lineage.ancestors)
            }
            (LogEvent::Restore { snapshot, paths: None }, Some((old, new))) => {
                let restored = match new.info.id == *snapshot {
                    true => Ancestry::of(&new.info).0,
                    false => new.info.lineage.ancestors.clone(),
                };
                ancestry.reverted(&Ancestry::of(&old.info).0, &restored)
            }
            _ => ancestry,
        };
        let mut merges = self.merges(ancestry.0);
        for (span, ends) in step.spans.iter().zip(&ends).rev() {
            let scope = self.scope_of(span, ends, &request.paths)?;
            let options =
                MergeOptions { scope, on_conflict: request.on_conflict, ..Default::default() };
            let [theirs, base] = ends.each_ref().map(|snapshot| self.image.under(snapshot));
            let sides = Sides { base: &base, ours: &ours, theirs: &theirs };
            ours = self.merge_trees(&mut merges, sides, &options)?;
        }
        let event = LogEvent::Undo { step: step.entry.id, paths: request.paths };
        let mut report = self.adopt(merges, before, event, request.stop_processes)?;
        report.uncovered.extend(step.entry.uncovered);
        report.uncovered.sort();
        report.uncovered.dedup();
        Ok(report)
    }

    /// The snapshots before and after a span.
    fn ends_of(&self, step: &Step, span: &Span) -> Result<[Snapshot; 2]> {
        let viewer = Viewer::Of(self.record.tenant.clone());
        let [before, after] = [&span.before, &span.after].map(|id| {
            let found = self.history.services.history.find(&viewer, id);
            found.map_err(|error| match error.code {
                ErrorCode::NotFound => {
                    error.during(format!("the step {} is too old", step.entry.id))
                }
                _ => error,
            })
        });
        Ok([before?, after?])
    }

    fn scope_of(
        &self,
        span: &Span,
        [before, _]: &[Snapshot; 2],
        paths: &Option<Vec<RawPath>>,
    ) -> Result<Scope> {
        Ok(Scope::new(overlap(&span.only, paths), self.unmergeable(&before.info, &span.except)?))
    }

    /// The latest that has ended, changed something in `paths`, and is not undone. An undo is passed
    /// over, so that each call goes one step further back.
    fn latest_step(&self, UndoStep { paths, since_ms, .. }: &UndoStep) -> Result<Step> {
        let mut undone = HashSet::new();
        for step in self.history.log.newest_first() {
            let step = step?;
            match &step.entry.event {
                _ if step.entry.at_ms < *since_ms => break,
                _ if undone.contains(&step.entry.id) || step.entry.running => {}
                LogEvent::Undo { step, paths: its_paths } => {
                    let is_all = |its: &Vec<RawPath>| {
                        let is_among = |path: &RawPath| its.iter().any(|it| path.is_within(it));
                        paths.as_ref().is_some_and(|paths| paths.iter().all(is_among))
                    };
                    undone.extend(its_paths.as_ref().is_none_or(is_all).then(|| step.clone()));
                }
                _ if self.is_worth_undoing(&step, paths)? => return Ok(step),
                _ => {}
            }
        }
        let advice = if self.owner.is_tracked() { "" } else { "; turn on `track` to record them" };
        Err(Error::new(ErrorCode::NotFound, format!("there is no step to undo{advice}")))
    }

    /// A server that writes its log in the background must not hide the user's last step.
    fn is_worth_undoing(&self, step: &Step, paths: &Option<Vec<RawPath>>) -> Result<bool> {
        let is_unexplained = step.entry.event == LogEvent::Unexplained;
        if !is_unexplained && paths.is_none() {
            return Ok(!step.spans.is_empty());
        }
        for span in &step.spans {
            let ends = self.ends_of(step, span)?;
            let [old, new] = ends.each_ref().map(|snapshot| self.image.under(snapshot));
            let (scope, mut noise) =
                (self.scope_of(span, &ends, paths)?, Noise::new(&[&old, &new]));
            for difference in Diff::new(&old, &new, &scope, &self.stop()) {
                let Some(change) = difference?.change() else { continue };
                let is_folder = change.file_kind == FileKind::Directory;
                if paths.is_some() || noise.of(&change.path, is_folder)?.is_none() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
