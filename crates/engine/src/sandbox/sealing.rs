//! Spares a large sandbox's first fork a copy: its upper folder becomes a layer that both stand on.
//!
//! No overlay can change its upper folder while it is mounted, so the sandbox gets a new one, and a
//! new guest. That is done only where nothing could notice.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{Error, Result};
use sandbank_jail::RootFs;
use sandbank_store::Snapshot;

use super::{RootState, Sandbox};
use crate::state::{State, seal_note};
use crate::{Cancel, blocking};

/// The server's own chores borrow a machine for a moment.
const BORROWED_WAITS: [Duration; 4] = [Duration::from_millis(2); 4];

impl Sandbox {
    /// Does nothing unless `snapshot` still is its files.
    pub(super) async fn seal_if_idle(&self, snapshot: &Snapshot, cancel: &Cancel) -> Result<()> {
        let (services, record) = (Arc::clone(&self.services), self.record.lock().clone());
        let layers = Arc::clone(&services.history.layers);
        let may_seal = record.sealed.is_none()
            && services.cluster.is_none()
            && record.limits.disk.is_none()
            && record.tools.is_empty()
            && record.settings.services.is_empty()
            && self.history.is_unmoved_since(snapshot)
            && layers.can_seal(snapshot, &record.image_layer, &record.layers);
        if !may_seal {
            return Ok(());
        }
        let _no_snapshot = self.slot.lock().await;
        let Some(bytes) = self.history.size_as_layer(snapshot).await? else { return Ok(()) };
        let _gate = self.slot.gate.close(cancel).await?;
        let mut held = self.changing.lock().await;
        let record = self.record.lock().clone();
        if record.sealed.is_some()
            || !record.mounted_paths().is_empty()
            || !self.history.is_unmoved_since(snapshot)
            || held.root.as_ref().is_none_or(|root| Arc::strong_count(root) > 1)
            || !self.end_machine_unnoticed().await?
        {
            return Ok(());
        }

        // From here a crash is harmless: the layer is built from the store, and what is left of the
        // upper folder hides nothing but its own copies.
        self.record_seal(&held, snapshot).await?;
        let parts = (self.history.take_cache().await, held.root.take());
        let (snapshot, below) = (snapshot.clone(), record.layers.clone());
        let folder = services.settings.data_dir.join(record.folder());
        let upper = RootFs::upper_in(&folder);
        let (own_files, old_layers, noted) = (upper.join("fs"), below.clone(), folder.clone());
        let stack = blocking(move || {
            drop(parts);
            services.state.flush()?;
            seal_note::write(&noted, &snapshot.clone().into())?;
            let bare = services.history.image(&services.jail, &services.image_of(&record)?)?.bare;
            layers.seal(&upper, (&snapshot, bytes), (&*record.image_layer, &bare), &below)
        });
        let stack = stack.await;
        if own_files.exists() {
            self.revoke_seal(&held, old_layers).await?;
        }
        let Some(stack) = stack? else { return Ok(()) };
        let layers = held.stack.insert(stack).names.clone();
        blocking(move || RootFs::discard_upper_in(&folder)).await?;
        // Or a restart before its next use would take the layer for an unused one.
        self.store_change(&held, |record| record.layers = layers).await
    }

    /// For when no file has moved. What stopped the seal could stop a layer from being built too.
    async fn revoke_seal(&self, held: &RootState, layers: Vec<String>) -> Result<()> {
        let folder = self.services.settings.data_dir.join(self.folder());
        blocking(move || seal_note::remove(&folder)).await?;
        self.store_change(held, |record| (record.sealed, record.layers) = (None, layers)).await?;
        let (services, holder) = (Arc::clone(&self.services), self.record().seal_holder());
        blocking(move || {
            // Before the files change again, or a power cut would lay them over the wrong snapshot.
            services.state.flush()?;
            services.history.store.release(&holder)
        })
        .await
    }

    /// False if a caller uses the machine, or it holds something that a new one would lack.
    async fn end_machine_unnoticed(&self) -> Result<bool> {
        let Some(machine) = self.slot.current() else {
            self.end_machine(Error::cancelled()).await;
            return Ok(true);
        };
        if blocking(move || Ok(machine.is_paused() || machine.has_leftovers())).await? {
            return Ok(false);
        }
        for wait in BORROWED_WAITS {
            if self.slot.end_if_unused().await {
                return Ok(true);
            }
            tokio::time::sleep(wait).await;
        }
        Ok(false)
    }

    /// The next mount finds the layers, or builds them.
    async fn record_seal(&self, held: &RootState, snapshot: &Snapshot) -> Result<()> {
        let (store, holder) = (self.services.history.store.clone(), self.record().seal_holder());
        let (kept, name, sealed) = (store.clone(), holder.clone(), snapshot.clone());
        blocking(move || kept.hold(&name, &sealed)).await?;
        let seal = |record: &mut crate::record::Record| {
            (record.sealed, record.layers) = (Some(snapshot.clone().into()), Vec::new());
        };
        let recorded = self.change_record(held, seal, State::save).await;
        if recorded.is_err() {
            blocking(move || store.release(&holder)).await?;
        }
        recorded
    }
}
