//! Makes steps of commands and file calls: a snapshot at each end, and none while they run.

use std::sync::Arc;

use sandbank_api::{
    CommandInfo, Error, ErrorCode, FileCall, LogEntry, LogEvent, RawPath, Result, SnapshotInfo,
    TakeSnapshot, Tracking,
};
use tokio::sync::OwnedMutexGuard;

use super::session::Session;
use super::{History, Occasion};
use crate::log::Role;
use crate::{Cancel, blocking};

/// A step that is under way. Dropping it ends it, with the changes that it has so far.
pub struct OpenStep {
    history: Arc<History>,
    at_ms: u64,
    /// The snapshot before it, if it is tracked, or why there is none.
    before: Option<Result<SnapshotInfo>>,
    /// A failure to record is only a gap in the log.
    is_lenient: bool,
    _turn: Option<OwnedMutexGuard<()>>,
}

impl Drop for OpenStep {
    fn drop(&mut self) {
        self.history.log.close(self.at_ms);
    }
}

impl History {
    pub(super) fn is_tracked(&self) -> bool {
        self.owner.get().is_ok_and(|owner| owner.is_tracked())
    }

    /// Begins a command's step, and fills in what `info` says of it.
    pub(crate) async fn begin_command(
        self: &Arc<Self>,
        info: &mut CommandInfo,
        is_asked_for: bool,
        cancel: &Cancel,
    ) -> Result<OpenStep> {
        let (event, is_tracked) =
            (LogEvent::Command { command: Box::new(info.clone()) }, self.is_tracked());
        let step = match is_tracked || is_asked_for {
            true => self.begin(event, is_tracked, cancel).await?,
            false => self.opened(self.log.open(event, Role::Untracked, |_| {}), None, false),
        };
        info.started_at_ms = step.at_ms;
        match step.before.clone() {
            Some(Ok(before)) => {
                let uncovered = self.owner.get()?.current_record().mounted_paths();
                info.tracking =
                    Some(Box::new(Tracking { before, after: None, error: None, uncovered }));
            }
            other => info.gap = other.and_then(Result::err).map(Box::new),
        }
        Ok(step)
    }

    /// Begins a file call's step, if the sandbox is tracked. Calls take turns from here to their
    /// end, so that each has its own changes: begin only once all of the content has arrived.
    pub(crate) async fn begin_call(
        self: &Arc<Self>,
        call: FileCall,
        paths: &[&RawPath],
        cancel: &Cancel,
    ) -> Result<Option<OpenStep>> {
        if !self.is_tracked() {
            return Ok(None);
        }
        let turn = cancel.run_until_cancelled(Arc::clone(&self.call_turn).lock_owned()).await;
        let turn = turn.ok_or_else(Error::cancelled)?;
        let paths = paths.iter().map(|path| path.absolute()).collect();
        let mut step = self.begin(LogEvent::File { call, paths }, true, cancel).await?;
        step._turn = Some(turn);
        Ok(Some(step))
    }

    fn opened(
        self: &Arc<Self>,
        at_ms: u64,
        before: Option<Result<SnapshotInfo>>,
        is_lenient: bool,
    ) -> OpenStep {
        OpenStep { history: Arc::clone(self), at_ms, before, is_lenient, _turn: None }
    }

    async fn begin(
        self: &Arc<Self>,
        event: LogEvent,
        is_lenient: bool,
        cancel: &Cancel,
    ) -> Result<OpenStep> {
        let cause = event.clone();
        // It opens within the session, so that no other snapshot comes between.
        let open = move |session: &mut Session| {
            let before = session.present()?;
            let history = &session.history;
            let role = match cause {
                LogEvent::File { .. } => Role::Call {
                    is_alone: history.unmoved().is_some() || !history.slot.has_processes(),
                },
                _ => Role::Command,
            };
            let at_ms = history.log.open(cause, role, |entry| {
                entry.before = Some(before.info.id.clone());
                entry.uncovered = session.record.mounted_paths();
            });
            Ok(history.opened(at_ms, Some(Ok(before.info)), is_lenient))
        };
        match self.with_snapshot(cancel, open).await {
            Err(error) if is_lenient && is_gap(&error, cancel) => {
                let gap = |entry: &mut LogEntry| entry.gap = Some(error.clone());
                let at_ms = self.log.open(event, Role::Untracked, gap);
                Ok(self.opened(at_ms, Some(Err(error)), is_lenient))
            }
            opened => opened,
        }
    }

    /// Brings the log of a tracked sandbox up to its files. A failure is a gap in the log.
    pub(crate) async fn catch_up(self: &Arc<Self>, cancel: &Cancel) -> Result<()> {
        if !self.is_tracked() {
            return Ok(());
        }
        let record = |session: &mut Session| session.present().map(|_| session.history.log.save());
        match self.with_snapshot(cancel, record).await {
            Err(error) if is_gap(&error, cancel) => {
                let log = Arc::clone(&self.log);
                blocking(move || {
                    log.note_gap(error);
                    Ok(())
                })
                .await
            }
            outcome => outcome,
        }
    }
}

/// Why a step has no snapshot after it.
pub fn cut_short() -> Error {
    Error::new(ErrorCode::Cancelled, "the sandbox or its server stopped before the step's end")
}

/// Whether the work can go on after this failure to record it.
fn is_gap(error: &Error, cancel: &Cancel) -> bool {
    !cancel.is_cancelled() && error.code != ErrorCode::SandboxGone
}

impl OpenStep {
    /// Takes the snapshot after it, if there was one before.
    async fn snapshot_after(&self) -> Option<Result<SnapshotInfo>> {
        self.before.as_ref()?.as_ref().ok()?;
        let (history, at_ms) = (&self.history, self.at_ms);
        let take = move |session: &mut Session| {
            let after = session.take(TakeSnapshot::default(), Occasion::Tracking)?;
            session.history.log.seal(at_ms);
            Ok(after.info)
        };
        let after = history.with_snapshot(&history.services.stopping, take).await;
        Some(after.map_err(|it| if it.code == ErrorCode::Cancelled { cut_short() } else { it }))
    }

    fn show(&self, after: Option<Result<SnapshotInfo>>, event: Option<LogEvent>) {
        self.history.log.show(self.at_ms, |entry| {
            match after {
                Some(Ok(after)) => entry.after = Some(after.id),
                Some(Err(error)) => entry.gap = Some(error),
                None => {}
            }
            if let Some(event) = event {
                entry.event = event;
            }
        });
    }

    /// Ends it. A tracked step is stored by the time that its caller hears of it.
    async fn close(self) {
        let (log, is_tracked) = (Arc::clone(&self.history.log), self.before.is_some());
        drop(self);
        if is_tracked {
            let _ = tokio::task::spawn_blocking(move || log.save()).await;
        }
    }

    /// Lets readers see a command, once it runs.
    pub fn show_command(&self, info: &CommandInfo) {
        self.show(None, Some(LogEvent::Command { command: Box::new(info.clone()) }));
    }

    /// Ends a command's step, and fills in what `info` says of it.
    pub async fn end_command(self, info: &mut CommandInfo) {
        let after = self.snapshot_after().await;
        if let (Some(tracking), Some(after)) = (&mut info.tracking, after.clone()) {
            (tracking.after, tracking.error) = (after.clone().ok(), after.err());
            info.gap = tracking.error.clone().filter(|_| self.is_lenient).map(Box::new);
        }
        self.show(after, Some(LogEvent::Command { command: Box::new(info.clone()) }));
        self.close().await;
    }

    /// Ends a file call's step. A call that failed, and changed nothing, leaves none.
    pub async fn end_call(self, failure: Option<Error>) {
        let may_have_changed =
            |error: Error| error.partial || error.code == ErrorCode::OutcomeUnknown;
        if failure.is_none_or(may_have_changed) {
            self.show(self.snapshot_after().await, None);
        }
        self.close().await;
    }
}
