//! What callers read of a sandbox's log, and what a fork inherits of it.

use std::sync::Arc;

use sandbank_api::{Error, LogEntry, RawPath, ReadLog, Result};
use sandbank_history::{Exclusions, Scope};
use sandbank_store::Snapshot;

use super::History;
use super::tip::list_changes;
use crate::log::{ChangeList, LISTED_WHILE_RUNNING, cut};
use crate::record::{Position, Span, Step};
use crate::tenant::Viewer;
use crate::{blocking, detached};

impl History {
    /// Oldest first. In a tracked sandbox, the newest page adds up to the files as they are now.
    pub async fn read_log(self: &Arc<Self>, request: ReadLog) -> Result<Vec<LogEntry>> {
        let path = request.path.as_ref().map(|path| self.resolve(path)).transpose()?;
        let wants_present = request.older_than.is_none() && !request.as_recorded;
        if wants_present && self.is_tracked() && self.may_be_behind().await? {
            let history = Arc::clone(self);
            // On a task of its own, so that a caller who goes away cannot leave a mount half done.
            detached(async move { history.catch_up(&history.services.stopping).await }).await?;
        }
        let history = Arc::clone(self);
        blocking(move || {
            let end = request.older_than.as_ref().map(|id| history.log.step(id)).transpose()?;
            history.page(end.as_ref().map(Step::position), &request, path.as_ref())
        })
        .await
    }

    /// As the log has it, with no new look at the files.
    pub async fn read_step(
        self: &Arc<Self>,
        id: String,
        max_changes: Option<u64>,
    ) -> Result<LogEntry> {
        let (history, mut request) = (Arc::clone(self), ReadLog::default());
        (request.limit, request.max_changes) = (Some(1), max_changes);
        blocking(move || {
            let just_after = (history.log.step(&id)?.entry.at_ms, format!("{id} "));
            let found = history.page(Some(just_after), &request, None)?.pop();
            found.ok_or_else(|| Error::internal(format!("the step {id} cannot be read")))
        })
        .await
    }

    /// Without a tip, no step has begun, so nothing can have changed a file.
    pub(crate) async fn may_be_behind(self: &Arc<Self>) -> Result<bool> {
        let log = Arc::clone(&self.log);
        let tip = blocking(move || log.tip()).await?;
        Ok(tip.is_some_and(|tip| self.unmoved().is_none_or(|now| now.root != tip.root)))
    }

    fn page(
        &self,
        end: Option<Position>,
        request: &ReadLog,
        path: Option<&RawPath>,
    ) -> Result<Vec<LogEntry>> {
        let with_changes = path.is_some() || request.max_changes != Some(0);
        let mut steps = self.log.before(end, with_changes);
        let mut page = Vec::new();
        while request.limit.is_none_or(|limit| (page.len() as u64) < limit)
            && let Some(Step { mut entry, spans }) = steps.next().transpose()?
        {
            // The first release stored a command's snapshots, but not its changes.
            let is_of_first_release = entry.change_count == 0 && spans.len() == 1;
            let is_abridged = entry.changes.len() == LISTED_WHILE_RUNNING
                && entry.change_count > LISTED_WHILE_RUNNING as u64;
            if (is_abridged || is_of_first_release && entry.gap.is_none())
                && let Ok(lists) =
                    spans.iter().map(|span| self.compare(span, None)).collect::<Result<Vec<_>>>()
            {
                (entry.changes, entry.change_count) = (Vec::new(), 0);
                lists.into_iter().for_each(|changes| changes.add_to(&mut entry));
            }
            // Where the list is cut and the snapshots are gone, the step may have changed it.
            let is_unlisted = |path| {
                let differs =
                    |span| self.compare(span, Some(path)).map_or(true, |it| !it.is_empty());
                entry.change_count > entry.changes.len() as u64 && spans.iter().any(differs)
            };
            let is_listed = |path| entry.changes.iter().any(|change| change.path.is_within(path));
            if path.is_none_or(|path| is_listed(path) || is_unlisted(path)) {
                cut(
                    &mut entry.changes,
                    request.max_changes.map_or(usize::MAX, |most| most as usize),
                );
                entry.changes.shrink_to_fit();
                page.push(entry);
            }
        }
        page.reverse();
        Ok(page)
    }

    fn compare(&self, span: &Span, path: Option<&RawPath>) -> Result<ChangeList> {
        let (record, services) = (self.owner.get()?.current_record(), &self.services);
        let image = services.history.image(&services.jail, &services.image_of(&record)?)?;
        let view = |id: &str| services.history.store.snapshot(id).map(|found| image.under(&found));
        let except = Exclusions::new(&[], span.except.clone())?;
        let scope = Scope::new(path.map(|path| vec![path.clone()]), except);
        let stop = || self.slot.closing.is_cancelled();
        list_changes(&view(&span.before)?, &view(&span.after)?, &scope, &stop)
    }

    /// The time of the last step that led to a snapshot, or 0 if none of this log's did.
    pub(crate) async fn log_time_of(self: &Arc<Self>, snapshot: String) -> Result<u64> {
        let history = Arc::clone(self);
        blocking(move || {
            let (record, store) =
                (history.owner.get()?.current_record(), &history.services.history);
            let Snapshot { info, root } = store.find(&Viewer::Of(record.tenant), &snapshot)?;
            // Naming a snapshot makes a copy, whose parent is the one that steps know.
            let original = info.parent.as_ref().and_then(|id| store.store.snapshot(id).ok());
            let original = original.filter(|it| it.root == root).map(|it| it.info.id);
            let is_it = |id: Option<&String>| id.is_some_and(|id| *id == info.id);
            let mut by_original = None;
            for step in history.log.newest_first() {
                let LogEntry { id, at_ms, before, after, .. } = step?.entry;
                if is_it(Some(&id)) || is_it(after.as_ref()) {
                    return Ok(at_ms);
                } else if is_it(before.as_ref()) {
                    return Ok(at_ms.saturating_sub(1));
                } else if original.is_some() && by_original.is_none() {
                    by_original = match original.as_ref() {
                        it if it == Some(&id) || it == after.as_ref() => Some(at_ms),
                        it => (it == before.as_ref()).then(|| at_ms.saturating_sub(1)),
                    };
                }
            }
            let by_time = (info.sandbox == Some(record.id)).then_some(info.created_at_ms);
            Ok(by_original.or(by_time).unwrap_or(0))
        })
        .await
    }

    /// Begins a fork's log with the steps that `parent` had begun by that time.
    pub(crate) async fn inherit_log(&self, parent: &Self, until_ms: u64) -> Result<()> {
        let (log, parent) = (Arc::clone(&self.log), Arc::clone(&parent.log));
        blocking(move || log.inherit(&parent, until_ms)).await
    }
}
