//! Keeps each claim up to date, so that its sandbox can resume on another node.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::iter;
use sandbank_api::{Error, Result, TakeSnapshot};
use sandbank_store::Snapshot;

use super::claims::hold_of;
use super::{Presence, moved};
use crate::history::Occasion;
use crate::{Cancel, Engine, Sandbox, blocking};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const RECORDS_AT_ONCE: usize = 16;
const SNAPSHOTS_AT_ONCE: usize = 4;

/// What a sandbox's claim has, as far as this node knows.
pub struct Saving {
    pub is_record_behind: bool,
    snapshot: Option<String>,
    tried_at: Instant,
}

impl Default for Saving {
    fn default() -> Self {
        Self { is_record_behind: false, snapshot: None, tried_at: Instant::now() }
    }
}

impl Sandbox {
    /// Makes `snapshot` the one to resume from. It fails if another node has the sandbox. It blocks.
    pub(crate) fn resume_from(&self, snapshot: &Snapshot) -> Result<()> {
        let (Some(cluster), id) = (&self.shared.cluster, &snapshot.info.id) else { return Ok(()) };
        if self.presence() == Some(Presence::Disowned)
            || self.saving.lock().snapshot.as_ref() == Some(id)
        {
            return Ok(());
        }
        let (store, moves) = (&self.shared.history.store, self.record.lock().moves.unwrap_or(0));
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
    pub(super) async fn save_record(self: &Arc<Self>) -> Result<bool> {
        let (sandbox, moves) = (Arc::clone(self), self.record.lock().moves.unwrap_or(0));
        self.saving.lock().is_record_behind = false;
        let saved = blocking(move || {
            let claims = &sandbox.shared.cluster()?.claims;
            claims.update(&sandbox.id, moves, |claim| {
                claim.record = Some(sandbox.record.lock().clone())
            })
        });
        let saved = saved.await.inspect_err(|_| self.saving.lock().is_record_behind = true);
        Ok(saved?.is_some())
    }

    /// One that was taken over and never used has no files here.
    pub(crate) fn has_files(&self) -> bool {
        self.shared.settings.data_dir.join(self.folder()).exists()
    }

    pub(super) async fn save_files(self: &Arc<Self>, cancel: &Cancel) -> Result<()> {
        let sandbox = Arc::clone(self);
        // A process can change files after the snapshot, and end before the next look.
        let may_change = blocking(move || Ok(sandbox.has_processes())).await?;
        self.is_touched.store(may_change, Ordering::Release);
        self.saving.lock().tried_at = Instant::now();
        let taken = self.take_snapshot(TakeSnapshot::default(), Occasion::Upkeep, cancel).await;
        self.is_touched.fetch_or(taken.is_err() || self.has_processes(), Ordering::AcqRel);
        taken.map(drop)
    }
}

/// Runs `save` on those that are due, again and again.
async fn repeat<F: Future<Output = Result<()>>>(
    engine: &Weak<Engine>,
    at_once: usize,
    is_due: impl Fn(&Sandbox) -> bool,
    save: impl Fn(Arc<Sandbox>, Cancel) -> F,
) {
    while let Some(engine) =
        engine.upgrade().filter(|engine| !engine.shared.stopping.is_cancelled())
    {
        let mut due = engine.all();
        due.retain(|one| !engine.is_cut_off() && one.require_staying().is_ok() && is_due(one));
        let work = iter(due).for_each_concurrent(at_once, |sandbox| async {
            let (id, deleting) = (sandbox.id.clone(), sandbox.deleting.clone());
            if let Err(error) = save(sandbox, engine.shared.stopping.clone()).await
                && !deleting.is_cancelled()
            {
                tracing::warn!(sandbox = id, %error, "cannot save a sandbox to the store");
            }
        });
        work.await;
        drop(engine);
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

pub async fn keep_saved(engine: Weak<Engine>, interval: Duration) {
    let is_behind = |sandbox: &Sandbox| sandbox.saving.lock().is_record_behind;
    let has_changed = |sandbox: &Sandbox| {
        sandbox.is_touched.load(Ordering::Acquire)
            && sandbox.saving.lock().tried_at.elapsed() >= interval
    };
    let save_record = |sandbox, _| async {
        engine.upgrade().ok_or_else(Error::cancelled)?.keep_or_disown(sandbox).await
    };
    let save_files = |one: Arc<Sandbox>, cancel| async move { one.save_files(&cancel).await };
    tokio::join!(
        repeat(&engine, RECORDS_AT_ONCE, is_behind, save_record),
        repeat(&engine, SNAPSHOTS_AT_ONCE, has_changed, save_files),
    );
}
