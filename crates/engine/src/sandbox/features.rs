//! What a sandbox lends to its features, and the calls that need several of them.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sandbank_api::{Context, Error, Metrics, Result, SnapshotInfo, TakeSnapshot};
use sandbank_jail::RootFs;
use sandbank_store::Snapshot;

use super::Sandbox;
use super::phase::Phase;
use crate::history::Occasion;
use crate::lender::{Defaults, Lender, Lifecycle, RecordChange};
use crate::machine::Machine;
use crate::record::Record;
use crate::services::check_name;
use crate::settings::{check_settings, check_timeout};
use crate::{Cancel, blocking, detached};

impl Lender for Sandbox {
    fn defaults(&self) -> Defaults {
        Self::defaults(self)
    }

    fn lend(self: Arc<Self>) -> BoxFuture<'static, Result<Arc<Machine>>> {
        Box::pin(async move { self.machine().await })
    }

    fn tell_of_rollback(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(Self::tell_of_rollback(self))
    }
}

impl Lifecycle for Sandbox {
    fn current_record(&self) -> Record {
        self.record.lock().clone()
    }

    fn is_tracked(&self) -> bool {
        self.phase() != Phase::Creating && self.record.lock().track
    }

    fn update<'a>(&'a self, change: RecordChange<'a>) -> BoxFuture<'a, Result<()>> {
        Box::pin(Self::update(self, change))
    }

    fn root<'a>(&'a self, cancel: &'a Cancel) -> BoxFuture<'a, Result<Arc<RootFs>>> {
        Box::pin(Self::root(self, cancel))
    }

    fn ensure_running(self: Arc<Self>) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            self.wake().await?;
            self.await_first_start().await;
            Ok(())
        })
    }

    fn recover_services(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.while_running(self.daemons.recover()))
    }

    fn require_running(&self) -> Result<()> {
        Self::require_running(self)
    }

    fn require_staying(&self) -> Result<()> {
        Self::require_staying(self)
    }

    fn resume_from(&self, snapshot: &Snapshot) -> Result<()> {
        Self::resume_from(self, snapshot)
    }
}

impl Sandbox {
    /// Durable when it returns.
    pub async fn snapshot(&self, request: TakeSnapshot, cancel: &Cancel) -> Result<SnapshotInfo> {
        check_name(request.name.as_deref())?;
        check_timeout(request.retention).during("retention")?;
        request.settings.iter().try_for_each(check_settings)?;
        let is_plain = request.name.is_none()
            && request.keep_env.is_empty()
            && request.retention.is_none()
            && (request.exclude.is_empty() && request.metadata.is_empty());
        let occasion = match (request.automatic, is_plain) {
            (false, _) => Occasion::Asked,
            (true, true) => Occasion::Tracking,
            (true, false) => return Err(Error::invalid("automatic takes no other option")),
        };
        self.tell_of_rollback().await?;
        self.mounts.flush_all(false, cancel).await.during("cannot take a snapshot")?;
        // So that the log has what led to the snapshot before it has the snapshot.
        if occasion == Occasion::Asked && self.is_tracked() && self.history.may_be_behind().await? {
            self.history.catch_up(cancel).await?;
        }
        Ok(self.history.take_snapshot(request, occasion, cancel).await?.info)
    }

    /// The snapshot that forks start from: `chosen`, or else one of the files as they are now.
    pub async fn fork_point(
        self: &Arc<Self>,
        chosen: Option<String>,
        cancel: &Cancel,
    ) -> Result<String> {
        self.tell_of_rollback().await?;
        // A fork sees the original's files in a bucket only once they are there.
        self.mounts.flush_all(false, cancel).await.during("cannot fork")?;
        if let Some(snapshot) = chosen {
            return Ok(snapshot);
        }
        let taken = self.history.take_snapshot(TakeSnapshot::default(), Occasion::Passing, cancel);
        let (taken, sandbox, cancel) = (taken.await?, Arc::clone(self), cancel.clone());
        // On a task of its own, so that a caller who goes away cannot leave it half done.
        detached(async move {
            if let Err(error) = sandbox.seal_if_idle(&taken, &cancel).await {
                tracing::warn!(sandbox = sandbox.id, %error, "cannot make a layer of its files");
            }
            Ok(taken.info.id)
        })
        .await
    }

    /// For a sandbox that the last server left. It blocks.
    pub(crate) fn recall_commands(&self) {
        let created_at_ms = self.record.lock().created_at_ms;
        if let Err(error) = self.commands.recall(&self.services.state, &self.id, created_at_ms) {
            tracing::warn!(sandbox = self.id, %error, "cannot look up its interrupted commands");
        }
    }

    /// Finishes a restore that the last server was killed in, or else tells the sandbox's user.
    pub(crate) async fn finish_interrupted_restore(&self) {
        let Some(request) = self.record.lock().restoring.clone() else { return };
        let snapshot = request.snapshot.clone();
        let Err(error) = self.history.restore(request, &self.services.stopping).await else {
            return;
        };
        let warning = format!(
            "a restore to {snapshot} was interrupted, and may be only partly done: {error}"
        );
        tracing::error!(sandbox = self.id, warning);
        let noted = self.update(|record| {
            record.restoring = None;
            record.warnings.push(warning);
        });
        // Unrecorded, it is tried again at the next start.
        let _ = noted.await;
    }

    /// Oldest first. The last is taken now.
    pub async fn metrics(self: &Arc<Self>) -> Result<Vec<Metrics>> {
        let sandbox = Arc::clone(self);
        // On a task of its own, so that a caller who goes away cannot leave a mount half done.
        detached(async move {
            let limits = sandbox.record.lock().limits;
            let root = match limits.disk {
                Some(_) => Some(sandbox.root(&sandbox.services.stopping).await?),
                None => None,
            };
            blocking(move || sandbox.monitor.sample_now(limits, root.as_deref())).await
        })
        .await
    }

    /// One that is busy starting or ending misses the round. It blocks.
    pub(crate) fn sample_in_round(&self) {
        let limits = self.record.lock().limits;
        let own_disk = self.changing.try_lock().map(|held| limits.disk.and(held.root.clone()));
        if let (Phase::Running, Ok(root)) = (self.phase(), own_disk) {
            let _ = self.monitor.sample_in_round(limits, root.as_deref());
        }
    }
}
