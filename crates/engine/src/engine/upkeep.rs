//! What the engine does by itself: timeouts, spares, metrics and retention.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sandbank_api::limits::METRICS_INTERVAL;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Engine;
use super::cluster::keep_saved;
use super::disk_watcher::watch_disk;
use super::vaults::follow_vaults;
use crate::operations::Operation;
use crate::sandbox::Sandbox;
use crate::spares::Pool;

/// How often the engine asks whether the retention of snapshots is due.
const RETENTION_CHECK: Duration = Duration::from_secs(600);

/// How often sandboxes and uploads are checked for expiry.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

/// How long after a timeout's pause or stop has failed it is tried again.
const RETRY_REST: Duration = Duration::from_secs(5);

/// Starting a spare would slow a new sandbox's first command, and gains a burst of creates nothing.
const PAUSE_BEFORE_FILLING: Duration = Duration::from_millis(30);

/// A server on which nothing is created keeps no spares.
const KEPT_FOR: Duration = Duration::from_secs(600);

impl Engine {
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        let engine = || Arc::downgrade(self);
        tokio::spawn(follow_timeouts(engine()));
        tokio::spawn(watch_disk(engine()));
        tokio::spawn(keep_filled(engine(), Arc::clone(&self.pool)));
        tokio::spawn(retention(engine()));
        tokio::spawn(sample_all(engine()));
        if let Some(node) = &self.settings().node {
            tokio::spawn(keep_saved(engine(), node.snapshot_interval));
            tokio::spawn(follow_vaults(engine()));
        }
    }

    /// Deletes a sandbox that nobody is waiting for. If the server is stopping, it stays in the
    /// registry, so that its machine is ended with the rest.
    pub(super) fn discard(self: &Arc<Self>, sandbox: Arc<Sandbox>) {
        let Ok(operation) = self.operations.begin(None) else { return };
        if !sandbox.begin_delete() {
            return;
        }
        let engine = Arc::clone(self);
        tokio::spawn(async move {
            sandbox.log_failure(engine.finish_delete(&sandbox, &operation.cancel).await);
            drop(operation);
        });
    }
}

async fn follow_timeouts(engine: Weak<Engine>) {
    // The pauses and stops that are under way, by the sandbox's id.
    let mut resting = HashMap::<String, JoinHandle<()>>::new();
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        let Some(engine) = engine.upgrade().filter(|it| !it.services.stopping.is_cancelled())
        else {
            return;
        };
        if engine.is_cut_off() {
            continue;
        }
        let expiry = engine.settings().upload_expiry;
        for keeper in engine.keepers.all() {
            keeper.files.uploads.expire(expiry);
            keeper.end_idle_machine().await;
        }
        resting.retain(|_, task| !task.is_finished());
        for sandbox in engine.registry.settled() {
            sandbox.files.uploads.expire(expiry);
            sandbox.end_idle_machine().await;
            sandbox.keep_services();
            if sandbox.has_expired() {
                tracing::info!(sandbox = sandbox.id, "a sandbox has reached its timeout");
                engine.discard(sandbox);
            } else if sandbox.record().due().is_some()
                && let Ok(operation) = engine.operations.begin(None)
            {
                let entry = resting.entry(sandbox.id.clone());
                entry.or_insert_with(|| tokio::spawn(put_to_rest(sandbox, operation)));
            }
        }
    }
}

/// Pauses or stops a sandbox at its timeout. After a failure, a later round tries again.
async fn put_to_rest(sandbox: Arc<Sandbox>, operation: Operation) {
    if let Err(error) = sandbox.rest_if_due(&operation.cancel).await {
        tracing::warn!(sandbox = sandbox.id, %error, "cannot pause or stop a sandbox");
        operation.cancel.run_until_cancelled(tokio::time::sleep(RETRY_REST)).await;
    }
}

async fn keep_filled(engine: Weak<Engine>, pool: Arc<Pool>) {
    loop {
        let is_wanted = timeout(KEPT_FOR, pool.wanted.notified()).await.is_ok();
        while is_wanted && timeout(PAUSE_BEFORE_FILLING, pool.wanted.notified()).await.is_ok() {}
        let Some(engine) = engine.upgrade() else { return };
        let Ok(operation) = engine.operations.begin(None) else { return };
        let start = |durable| engine.start_spare(durable, &operation.cancel);
        if !is_wanted {
            pool.empty(&engine.services).await;
        } else if let Err(error) = pool.fill(&engine.services, start).await {
            // The next create meets the same fault, and its caller hears of it.
            tracing::debug!(%error, "cannot start a spare sandbox");
        }
    }
}

async fn sample_all(engine: Weak<Engine>) {
    loop {
        tokio::time::sleep(METRICS_INTERVAL).await;
        let Some(all) = engine.upgrade().map(|engine| engine.registry.settled()) else { return };
        // A round would keep a thread, and its buffers, from ever ending.
        if all.is_empty() {
            continue;
        }

        let round = move || all.iter().for_each(|sandbox| sandbox.sample_in_round());
        let _ = tokio::task::spawn_blocking(round).await;
    }
}

async fn retention(engine: Weak<Engine>) {
    while let Some(engine) = engine.upgrade() {
        let Ok(operation) = engine.operations.begin(None) else { return };
        if let Err(error) = engine.retain_if_due(operation.cancel.clone()).await {
            tracing::warn!(%error, "cannot remove expired snapshots");
        }
        drop((operation, engine));
        tokio::time::sleep(RETENTION_CHECK).await;
    }
}
