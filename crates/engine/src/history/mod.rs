//! Snapshots and restores of one sandbox. They take turns, and hold the sandbox still.

mod full_disk;
mod in_use;
mod merge;
mod pages;
mod recording;
mod scan_cache;
mod session;
mod taking;
mod three_way;
mod tip;
mod undo;

use std::sync::Arc;

use sandbank_api::{
    Context, ErrorCode, MergeFrom, RawPath, RestoreReport, RestoreSnapshot, Result, TakeSnapshot,
    UndoStep,
};
use sandbank_store::Snapshot;

use crate::lender::{Lifecycle, OwnerRef};
use crate::log::EventLog;
use crate::machine::MachineSlot;
use crate::services::{Services, has_unfinished_writes};
use crate::{Cancel, blocking, unless_cancelled};
pub use full_disk::rule_for;
pub use recording::{OpenStep, cut_short};
use scan_cache::ScanCache;
use session::Session;
pub use session::plain_path;

pub struct History {
    owner: OwnerRef<dyn Lifecycle>,
    services: Arc<Services>,
    slot: Arc<MachineSlot>,
    pub(crate) log: Arc<EventLog>,
    cache: Arc<tokio::sync::Mutex<ScanCache>>,
    /// The last automatic snapshot that was taken with no process running.
    last_idle: parking_lot::Mutex<Option<(Snapshot, tip::Idle)>>,
    /// Held by a tracked file call from its first snapshot to its last.
    call_turn: Arc<tokio::sync::Mutex<()>>,
}

/// Why a snapshot is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Asked,
    /// Around a tracked step.
    Tracking,
    /// For a fork, a diff or a restore. It becomes no later snapshot's parent.
    Passing,
    /// As a passing one, but lacking files that the disk has no room for.
    Incomplete,
    /// As a passing one, for a cluster to resume from. No quota refuses it, or the next.
    Upkeep,
    /// Of files that another node has gone on without.
    Rescue,
}

impl History {
    pub(crate) fn new(
        owner: OwnerRef<dyn Lifecycle>,
        services: Arc<Services>,
        slot: Arc<MachineSlot>,
        log: Arc<EventLog>,
    ) -> Arc<Self> {
        let (cache, last_idle, call_turn) = Default::default();
        Arc::new(Self { owner, services, slot, log, cache, last_idle, call_turn })
    }

    /// Its handles would keep the sandbox's disk mounted. Dropping it blocks.
    pub(crate) async fn take_cache(&self) -> ScanCache {
        std::mem::take(&mut *self.cache.lock().await)
    }

    pub(crate) async fn take_snapshot(
        self: &Arc<Self>,
        request: TakeSnapshot,
        occasion: Occasion,
        cancel: &Cancel,
    ) -> Result<Snapshot> {
        let take = move |session: &mut Session| {
            session.take(request, occasion).inspect(|_| session.history.log.save())
        };
        self.with_snapshot(cancel, take).await
    }

    /// Runs a session whose work is to take a snapshot.
    async fn with_snapshot<T: Send + 'static>(
        self: &Arc<Self>,
        cancel: &Cancel,
        take: impl FnOnce(&mut Session) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let taken = async {
            match self.in_session(cancel, take.clone()).await {
                // Its own room is back, so another writer was taking the rest, and is stopped by now.
                Err(error) if error.code == ErrorCode::NoSpace && self.services.room.is_short() => {
                    self.in_session(cancel, take).await
                }
                taken => taken,
            }
        };
        taken.await.map_err(|error| error.during("cannot take a snapshot"))
    }

    pub async fn restore(
        self: &Arc<Self>,
        mut request: RestoreSnapshot,
        cancel: &Cancel,
    ) -> Result<RestoreReport> {
        self.prepare_change(&mut request.paths).await?;
        let first = request.clone();
        let mut restored = self.in_session(cancel, |session| session.restore(first, false)).await;
        if restored.as_ref().is_err_and(|error| error.code == ErrorCode::NoSpace && !error.partial)
        {
            let again = |session: &mut Session| session.restore_on_full_disk(request);
            restored = self.in_session(cancel, again).await;
        }
        self.with_services_back(restored.during("cannot restore")?).await
    }

    /// A caller's path, as a snapshot has it.
    fn resolve(&self, path: &RawPath) -> Result<RawPath> {
        plain_path(&path.clone().starting_at(self.owner.get()?.defaults().cwd.as_ref()))
    }

    async fn with_services_back(&self, report: RestoreReport) -> Result<RestoreReport> {
        if !report.stopped.is_empty() {
            self.owner.get()?.recover_services().await;
        }
        Ok(report)
    }

    pub async fn undo(
        self: &Arc<Self>,
        mut request: UndoStep,
        cancel: &Cancel,
    ) -> Result<RestoreReport> {
        self.prepare_change(&mut request.paths).await?;
        let undone = self.in_session(cancel, |session| session.undo(request)).await;
        self.with_services_back(undone.during("cannot undo")?).await
    }

    /// `request.other` is a snapshot. With `is_of_sandbox`, it was just taken for this call.
    pub async fn merge(
        self: &Arc<Self>,
        mut request: MergeFrom,
        is_of_sandbox: bool,
        cancel: &Cancel,
    ) -> Result<RestoreReport> {
        self.prepare_change(&mut request.paths).await?;
        let merge = move |session: &mut Session| session.merge(request, is_of_sandbox);
        self.with_services_back(self.in_session(cancel, merge).await.during("cannot merge")?).await
    }

    pub(crate) async fn bring_in(
        self: &Arc<Self>,
        top: RawPath,
        sides: [Snapshot; 2],
        cancel: &Cancel,
    ) -> Result<RestoreReport> {
        self.prepare_change(&mut None).await?;
        self.in_session(cancel, move |session| session.bring_in(top, sides)).await
    }

    async fn prepare_change(&self, paths: &mut Option<Vec<RawPath>>) -> Result<()> {
        for path in paths.iter_mut().flatten() {
            *path = self.resolve(path)?;
        }
        self.owner.get()?.tell_of_rollback().await
    }

    async fn in_session<T: Send + 'static>(
        self: &Arc<Self>,
        cancel: &Cancel,
        work: impl FnOnce(&mut Session) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.services.room.settled().await;
        let lock = unless_cancelled(cancel, async { Ok(self.slot.lock().await) }).await?;
        let (owner, mut cache) = (self.owner.get()?, Arc::clone(&self.cache).lock_owned().await);
        let root = owner.root(cancel).await?;
        if self.slot.current().is_none() {
            let root = Arc::clone(&root);
            // A guest finishes them as it starts.
            if blocking(move || has_unfinished_writes(&root)).await? {
                Arc::clone(&owner).lend().await?;
            }
        }
        let (history, cancel) = (Arc::clone(self), cancel.clone());
        let outcome = blocking(move || {
            let (record, services) = (owner.current_record(), &history.services);
            let image = services.history.image(&services.jail, &services.image_of(&record)?)?;
            let files = cache.folders(&root)?;
            let bound = services.settings.store.is_none().then(|| Arc::new(services.room.bound()));
            let mut session =
                Session { owner, history, cache, record, files, image, cancel, bound, _lock: lock };
            work(&mut session).map_err(|error| match &session.bound {
                Some(bound) => bound.explain(error),
                None => error,
            })
        });
        outcome.await.map_err(|error| {
            if self.slot.closing.is_cancelled() { self.owner.when_gone.clone() } else { error }
        })
    }
}
