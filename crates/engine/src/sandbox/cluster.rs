//! A sandbox's claim in a cluster, kept up to date so that it can resume on another node.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sandbank_api::{CommandInfo, Error, ErrorCode, Result, TakeSnapshot};
use sandbank_store::Snapshot;

use super::Sandbox;
use crate::history::Occasion;
use crate::services::{Presence, hold_of, moved};
use crate::{Cancel, blocking};

/// What a sandbox's claim has, as far as this node knows.
pub struct Saving {
    pub is_record_behind: bool,
    snapshot: Option<String>,
    /// Those that had not ended when its files were last saved.
    commands: Vec<CommandInfo>,
    tried_at: Instant,
}

impl Default for Saving {
    fn default() -> Self {
        Self {
            is_record_behind: false,
            snapshot: None,
            commands: Vec::new(),
            tried_at: Instant::now(),
        }
    }
}

impl Sandbox {
    pub(crate) fn presence(&self) -> Option<Presence> {
        self.services.cluster.as_ref()?.presence(&self.id)
    }

    pub(crate) fn require_staying(&self) -> Result<()> {
        match self.presence() {
            Some(Presence::Leaving | Presence::Disowned) => Err(moved(&self.id)),
            _ => Ok(()),
        }
    }

    /// Fails once after a loss of files, so that no caller goes on unaware.
    pub(crate) async fn tell_of_rollback(&self) -> Result<()> {
        if self.record.lock().unreported_loss.is_none() {
            return Ok(());
        }
        let mut news = None;
        self.update(|record| news = record.unreported_loss.take()).await?;
        let told =
            |news| Error::new(ErrorCode::RolledBack, format!("{news}; repeat the call to go on"));
        news.map(told).map_or(Ok(()), Err)
    }

    /// For a sandbox that no node has claimed.
    pub(crate) async fn claim(self: &Arc<Self>, quota: Option<u64>) -> Result<()> {
        let Some(cluster) = &self.services.cluster else { return Ok(()) };
        cluster.set(&self.id, Presence::Here);
        let (sandbox, mut record) = (Arc::clone(self), self.record.lock().clone());
        record.moves = Some(0);
        blocking(move || {
            let Sandbox { id, name, tenant, services, .. } = &*sandbox;
            services.cluster()?.claims.stake((id, name.as_deref()), (tenant, quota), Some(record))
        })
        .await
    }

    /// Comes before its files are removed. Says whether it was still this node's.
    pub(crate) async fn abandon_claim(self: &Arc<Self>) -> Result<bool> {
        if self.services.cluster.is_none() {
            return Ok(true);
        }
        let (sandbox, moves) = (Arc::clone(self), self.record.lock().moves.unwrap_or(0));
        blocking(move || sandbox.services.cluster()?.claims.abandon(&sandbox.id, moves)).await
    }

    pub(crate) fn is_record_behind(&self) -> bool {
        self.saving.lock().is_record_behind
    }

    pub(crate) fn needs_snapshot(&self, interval: Duration) -> bool {
        self.slot.gate.is_touched.load(Ordering::Acquire)
            && self.saving.lock().tried_at.elapsed() >= interval
    }

    /// For one from before its server joined a cluster, once it is claimed.
    pub(crate) async fn note_claimed(&self) -> Result<()> {
        self.update(|record| record.moves = Some(0)).await
    }

    /// Ends its processes, and refuses all changes from now on. False if it is being deleted.
    pub(crate) async fn begin_leaving(&self) -> Result<bool> {
        let _changing = self.changing.lock().await;
        if self.phase().is_deleted() {
            return Ok(false);
        }
        self.services.cluster()?.set(&self.id, Presence::Leaving);
        self.end_machine(moved(&self.id)).await;
        Ok(true)
    }

    /// For one whose claim is no longer this node's.
    pub(crate) async fn disown(&self) -> Result<()> {
        self.begin_delete();
        self.services.cluster()?.set(&self.id, Presence::Disowned);
        self.end_machine(moved(&self.id)).await;
        Ok(())
    }

    /// Makes `snapshot` the one to resume from. It fails if another node has the sandbox. It blocks.
    pub(crate) fn resume_from(&self, snapshot: &Snapshot) -> Result<()> {
        let (Some(cluster), id) = (&self.services.cluster, &snapshot.info.id) else {
            return Ok(());
        };
        if self.presence() == Some(Presence::Disowned)
            || self.saving.lock().snapshot.as_ref() == Some(id)
        {
            return Ok(());
        }
        let (store, moves) = (&self.services.history.store, self.record.lock().moves.unwrap_or(0));
        store.hold(&hold_of(&self.id, id), snapshot)?;
        let before = cluster.claims.update(&self.id, moves, |claim| {
            (claim.last, claim.record) =
                (Some(snapshot.clone().into()), Some(self.record.lock().clone()));
        })?;
        let older = before.ok_or_else(|| moved(&self.id))?.last.filter(|last| last.info.id != *id);
        self.saving.lock().snapshot = Some(id.clone());
        if let Some(Err(error)) = older.map(|last| store.release(&hold_of(&self.id, &last.info.id)))
        {
            tracing::warn!(sandbox = self.id, %error, "an old snapshot stays until the sandbox goes");
        }
        Ok(())
    }

    /// Says whether the claim is this node's.
    pub(crate) async fn save_record(self: &Arc<Self>) -> Result<bool> {
        let (sandbox, moves) = (Arc::clone(self), self.record.lock().moves.unwrap_or(0));
        self.saving.lock().is_record_behind = false;
        let saved = blocking(move || {
            let claims = &sandbox.services.cluster()?.claims;
            claims.update(&sandbox.id, moves, |claim| {
                claim.record = Some(sandbox.record.lock().clone());
                claim.commands.clone_from(&sandbox.saving.lock().commands);
            })
        });
        let saved = saved.await.inspect_err(|_| self.saving.lock().is_record_behind = true);
        Ok(saved?.is_some())
    }

    /// One that was taken over and never used has no files here.
    pub(crate) fn has_files(&self) -> bool {
        self.services.settings.data_dir.join(self.folder()).exists()
    }

    pub(crate) async fn save_files(self: &Arc<Self>, cancel: &Cancel) -> Result<()> {
        let sandbox = Arc::clone(self);
        // A process can change files after the snapshot, and end before the next look.
        let may_change = blocking(move || Ok(sandbox.slot.has_processes())).await?;
        self.slot.gate.is_touched.store(may_change, Ordering::Release);
        self.saving.lock().tried_at = Instant::now();
        let taken =
            self.history.take_snapshot(TakeSnapshot::default(), Occasion::Upkeep, cancel).await;
        self.slot
            .gate
            .is_touched
            .fetch_or(taken.is_err() || self.slot.has_processes(), Ordering::AcqRel);
        let (commands, mut saving) = (self.commands.unended(), self.saving.lock());
        saving.is_record_behind |= saving.commands != commands;
        saving.commands = commands;
        taken.map(drop)
    }
}
