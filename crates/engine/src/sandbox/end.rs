//! Deleting a sandbox, and putting it away when the server stops.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{Error, ErrorCode, Result, SandboxState, now_ms};
use sandbank_jail::remove_path;

use super::phase::Phase;
use super::{Sandbox, gone};
use crate::services::{Tombstones, moved, settle_links, stopping};
use crate::state::State;
use crate::{Cancel, blocking};

/// How long uploads to buckets may keep the server from stopping.
const LAST_FLUSH: Duration = Duration::from_secs(30);

/// How long an expired sandbox is kept, each time that its changes cannot be put in their bucket.
const REPRIEVE: Duration = Duration::from_secs(600);

impl Sandbox {
    /// Follows [`Self::begin_delete`]. It ends with the sandbox gone, or else whole and usable again.
    pub(crate) async fn delete(self: &Arc<Self>, cancel: &Cancel) -> Result<()> {
        let ready = async { Ok((self.finish_uploads(cancel).await?, self.abandon_claim().await?)) };
        let (conflicts, was_ours) = match ready.await {
            Ok(ready) => ready,
            Err(error) => {
                self.reprieve().await;
                return Err(error);
            }
        };
        let was_handed_on = !was_ours && self.require_staying().is_err();
        self.destroy().await?;
        if was_handed_on {
            return Err(moved(&self.id));
        } else if was_ours {
            let (services, id) = (Arc::clone(&self.services), self.id.clone());
            if let Err(error) = blocking(move || Tombstones::of(&services).add(&id)).await {
                tracing::warn!(sandbox = self.id, %error, "cannot record a deletion");
            }
        }
        conflicts.map_or(Ok(()), |error| Err(error.after_changing("the sandbox is deleted")))
    }

    async fn reprieve(&self) {
        let _changing = self.changing.lock().await;
        let mut record = self.record.lock();
        let least = now_ms() + REPRIEVE.as_millis() as u64;
        record.expires_at_ms = record.expires_at_ms.map(|deadline| deadline.max(least));
        let stored = record.state.into();
        drop(record);
        self.leave_phase(|phase| phase == Phase::Deleting, stored);
    }

    /// For a create that failed.
    pub(crate) async fn undo_create(self: &Arc<Self>) {
        self.log_failure(self.abandon_claim().await.map(drop));
        self.log_failure(self.destroy().await);
    }

    pub(crate) fn log_failure(&self, deleted: Result<()>) {
        if let Err(error) = deleted {
            tracing::error!(sandbox = self.id, %error, "cannot delete a sandbox");
        }
    }

    /// Ends the processes and unmounts the files, for the server's stop.
    pub(crate) async fn shut_down(&self) {
        let _no_snapshot = self.slot.lock().await;
        let mut held = self.changing.lock().await;
        self.end_machine(stopping()).await;
        let never = Cancel::new();
        let flushed = tokio::time::timeout(LAST_FLUSH, self.mounts.flush_all(false, &never)).await;
        if flushed != Ok(Ok(())) {
            tracing::warn!(sandbox = self.id, "uploads to a bucket will go on at the next start");
        }
        self.mounts.close().await;

        let parts = (self.history.take_cache().await, held.root.take());
        let (services, record) = (Arc::clone(&self.services), self.record.lock().clone());
        let settled = blocking(move || {
            let (_cache, root) = parts;
            root.iter().try_for_each(|root| settle_links(&services, &record, root))
        });
        if let Err(error) = settled.await {
            tracing::warn!(sandbox = self.id, %error, "cannot settle the hard links");
        }
    }

    /// Ends the processes and empties the mounts' journals, which a deletion would destroy. After a
    /// failure the sandbox is stopped, and otherwise whole. Gives the conflicts that nobody has heard of.
    async fn finish_uploads(&self, cancel: &Cancel) -> Result<Option<Error>> {
        if !self.mounts.has_writable() {
            return Ok(None);
        }
        let _no_snapshot = self.slot.lock().await;
        let _changing = self.changing.lock().await;
        self.end_machine(gone(&self.id)).await;
        if let Err(error) = self.mounts.flush_all(false, cancel).await {
            // On a full disk, it starts again when it is next used.
            let _ =
                self.write_record(|record| record.enter(SandboxState::Stopped), State::save).await;
            return Err(error.during(format_args!("cannot delete {}", self.id)).after_changing(
                "it is stopped and keeps trying; to give the changes up, unmount with discard",
            ));
        }

        let reported = self.mounts.flush_all(true, cancel).await.err();
        Ok(reported.filter(|error| error.code == ErrorCode::VersionConflict))
    }

    /// Removes all that this node has of it.
    pub(crate) async fn destroy(&self) -> Result<()> {
        self.leave_phase(|phase| phase != Phase::Gone, Phase::Deleting);
        self.slot.closing.cancel();
        let _no_snapshot = self.slot.lock().await;
        let mut held = self.changing.lock().await;

        self.end_machine(gone(&self.id)).await;
        self.mounts.close().await;
        let (services, record) = (Arc::clone(&self.services), self.record.lock().clone());
        let parts = (
            held.root.take(),
            held.stack.take(),
            held.base_image.take(),
            self.history.take_cache().await,
        );
        let folder = services.settings.data_dir.join(self.folder());
        let removed = blocking(move || {
            // On a full disk the mark may fail, and deleting is then how the user makes room.
            let (_, id) = (services.state.save_as_deleted(&record), &record.id);
            drop(parts);
            remove_path(&folder)?;
            tracing::info!(sandbox = id, "deleted a sandbox");
            // The second is from before its server joined a cluster.
            let holders = [record.holder()].into_iter().chain(record.moves.map(|_| id.clone()));
            let merged = record.lineage.as_ref().map(|_| record.merge_holder());
            let linked = record.links.first().map(|_| record.links_holder());
            let sealed = record.sealed.as_ref().map(|_| record.seal_holder());
            let holders = holders.filter(|_| record.base.is_some()).chain(sealed);
            let released = (holders.chain(merged).chain(linked))
                .try_for_each(|holder| services.history.store.release(&holder));
            // The marked row stays if the store is away, and the next start tries again.
            let cleared = released
                .and_then(|()| services.state.forget(id))
                .and(services.history.layers.trim());
            services.cluster.iter().for_each(|cluster| cluster.forget(id));
            if let Err(error) = cleared {
                tracing::warn!(sandbox = id, %error, "cannot clear up after a sandbox");
            }
            Ok(())
        });
        let removed = removed.await;
        self.phase.send_replace(Phase::Gone);
        removed.map_err(|error| {
            error
                .after_changing("the sandbox is gone, and a restart of the server removes the rest")
        })
    }
}
