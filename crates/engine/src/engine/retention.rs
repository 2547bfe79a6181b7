//! Keeps the store sound and small.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{ErrorCode, GcReport, Result, VerifyReport, now_ms};
use sandbank_store::Snapshot;

use super::Engine;
use super::copies::pinned_by;
use super::prune::free_unused;
use crate::Cancel;
use crate::services::Services;

/// In the data folder. Its time says when the hourly check last ran, across the lives of private
/// servers. It holds the store's fingerprint from before the last collection.
const MARK_FILE: &str = "last-retention";
const RETENTION_INTERVAL: Duration = Duration::from_secs(3600);

impl Engine {
    /// Removes the snapshots that are past their retention, then all data that no
    /// snapshot or sandbox needs.
    pub async fn collect_garbage(&self, cancel: Cancel) -> Result<GcReport> {
        self.require_main_key("collect garbage")?;
        self.with_services(move |services| {
            let snapshots_removed = services.apply_retention()?;
            services.history.layers.trim()?;
            let collected = services.history.store.gc(&|| cancel.is_cancelled()).map_err(|error| {
                match snapshots_removed {
                    0 => error,
                    count => {
                        error.after_changing(format_args!("{count} expired snapshots were removed"))
                    }
                }
            });
            services.state.shrink();
            Ok(GcReport { snapshots_removed, ..collected? })
        })
        .await
    }

    /// Reads the whole store.
    pub async fn verify(&self, cancel: Cancel) -> Result<VerifyReport> {
        self.require_main_key("verify the store")?;
        self.with_services(move |services| services.history.store.verify(&|| cancel.is_cancelled()))
            .await
    }

    /// Once an hour, shrinks the database, applies retention, and collects garbage if the store has changed.
    pub(crate) async fn retain_if_due(&self, cancel: Cancel) -> Result<()> {
        self.with_services(move |services| {
            let (mark, store) =
                (services.settings.data_dir.join(MARK_FILE), &services.history.store);
            match fs::metadata(&mark).and_then(|mark| mark.modified()).map(|time| time.elapsed()) {
                Ok(Ok(age)) if age < RETENTION_INTERVAL => return Ok(()),
                Ok(_) => {}
                Err(_) => return Ok(fs::write(&mark, "")?),
            }
            services.state.shrink();
            services.apply_retention()?;
            let fingerprint = store.fingerprint()?;
            if fs::read(&mark)? != fingerprint.as_bytes() {
                let report = store.gc(&|| cancel.is_cancelled())?;
                tracing::info!(bytes_freed = report.bytes_freed, "collected garbage");
            }
            // Last, so that a check that failed or was cut short is made again.
            Ok(fs::write(&mark, fingerprint)?)
        })
        .await
    }

    /// For a disk that is nearly full: removes unused layers and whole packs of garbage, in the background.
    pub(crate) fn clear_for_room(&self) {
        let services = Arc::clone(&self.services);
        tokio::task::spawn_blocking(move || {
            let history = &services.history;
            let Some(mut swept) = history.swept.try_lock() else { return };
            let mut clear = || {
                history.layers.empty()?;
                if services.settings.store.is_none() {
                    let fingerprint = history.store.fingerprint()?;
                    if fingerprint != *swept {
                        history.store.sweep(&|| services.stopping.is_cancelled())?;
                        *swept = fingerprint;
                    }
                }
                Ok::<_, sandbank_api::Error>(())
            };
            if let Err(error) = clear() {
                tracing::debug!(%error, "cannot make room");
            }
        });
    }
}

impl Services {
    fn apply_retention(&self) -> Result<u64> {
        let (store, settings) = (&self.history.store, &self.settings);
        self.release_stray_holds()?;
        let oldest_kept = now_ms().saturating_sub(settings.automatic_max_age.as_millis() as u64);
        let mut newer_by_sandbox = HashMap::new();
        let (due, staying): (Vec<_>, Vec<_>) =
            store.snapshots()?.into_iter().rev().partition(|Snapshot { info, .. }| {
                let newer = newer_by_sandbox.entry(info.sandbox.clone()).or_insert(0);
                *newer += usize::from(info.automatic);
                let is_thinned =
                    *newer > settings.keep_automatic || info.created_at_ms < oldest_kept;
                if info.automatic { is_thinned } else { info.has_expired() }
            });
        let (pinned, mut removed) = (self.pinned(&staying, &due)?, 0);
        for Snapshot { info, .. } in due {
            if !(info.automatic && pinned.contains(&info.id)) {
                match store.remove_snapshot(&info.id) {
                    Ok(()) => removed += 1,
                    // Another server was quicker.
                    Err(error) if error.code == ErrorCode::NotFound => {}
                    Err(error) => return Err(error),
                }
            }
        }
        free_unused(self)?;
        Ok(removed)
    }

    /// The snapshots that outlast thinning: merge bases, those that were given a name, and the one
    /// that each log adds up to. Holds speak for the sandboxes of other servers.
    fn pinned(&self, staying: &[Snapshot], due: &[Snapshot]) -> Result<HashSet<String>> {
        let mut pinned: HashSet<_> = self.state.log_tips()?.into_iter().collect();
        let (holds, records) = (self.history.store.holds()?, self.state.sandboxes()?);
        let held = holds.iter().map(|(_, held)| held);
        let of_snapshots = staying.iter().chain(held).map(|it| it.info.lineage.clone());
        let lineages = of_snapshots.chain(records.iter().map(|(record, _)| record.lineage()));
        pinned.extend(lineages.flat_map(|lineage| lineage.ancestors).map(|it| it.snapshot));
        pinned.extend(records.iter().flat_map(|(record, _)| record.linked_snapshots()).cloned());
        pinned.extend(holds.iter().flat_map(|(_, held)| pinned_by(&held.info)));

        // To name a snapshot is to make a child of it with the same files.
        let roots: HashMap<_, _> = due.iter().map(|it| (&it.info.id, &it.root)).collect();
        for Snapshot { info, root } in staying.iter().filter(|it| it.info.name.is_some()) {
            pinned.extend(info.parent.clone().filter(|parent| roots.get(parent) == Some(&root)));
        }
        Ok(pinned)
    }
}
