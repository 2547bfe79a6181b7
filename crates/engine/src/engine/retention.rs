//! Keeps the store sound and small.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{ErrorCode, GcReport, LogEvent, Result, VerifyReport, now_ms};
use sandbank_store::Snapshot;

use super::Engine;
use super::copies::pinned_by;
use super::prune::free_unused;
use crate::Cancel;
use crate::record::Step;
use crate::services::Services;

/// In the data folder. Its time says when the hourly check last ran, across the lives of private
/// servers. It holds the store's fingerprint from before the last collection.
const MARK_FILE: &str = "last-retention";
const RETENTION_INTERVAL: Duration = Duration::from_secs(3600);
/// Every sandbox waits for the database meanwhile.
const STEPS_AT_ONCE: u32 = 64;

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
        let all = store.snapshots()?;
        let surplus = self.surplus(&all)?;
        let (due, staying): (Vec<_>, Vec<_>) =
            all.into_iter().rev().partition(|Snapshot { info, .. }| {
                let is_thinned = surplus.contains(&info.id) || info.created_at_ms < oldest_kept;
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

    /// The automatic snapshots past the number that a sandbox keeps. Those of its steps are counted
    /// apart from the rest, or to watch a busy sandbox would crowd out what an undo needs.
    fn surplus(&self, oldest_first: &[Snapshot]) -> Result<HashSet<String>> {
        let (keep, mut by_sandbox) = (self.settings.keep_automatic, HashMap::<_, Vec<_>>::new());
        for Snapshot { info, .. } in oldest_first.iter().rev().filter(|it| it.info.automatic) {
            by_sandbox.entry(info.sandbox.as_deref()).or_default().push(&info.id);
        }
        by_sandbox.retain(|_, ids| ids.len() > keep);
        let records = self.state.sandboxes()?;
        let own: HashSet<_> = records.iter().map(|it| it.0.id.clone()).collect();
        if let Some(cluster) = &self.cluster {
            // Only a sandbox's own node has its log.
            let others: HashSet<_> = &HashSet::from_iter(cluster.claims.ids()?) - &own;
            by_sandbox.retain(|sandbox, _| sandbox.is_none_or(|id| !others.contains(id)));
        }
        // A deleted sandbox's steps live on in the logs of its forks.
        let mut inherited = HashSet::new();
        if by_sandbox.keys().flatten().any(|id| !own.contains(*id)) {
            for (fork, _) in records.iter().filter(|it| it.0.forked_from.is_some()) {
                inherited.extend(self.snapshots_of_steps(&fork.id)?);
            }
        }
        let mut surplus = HashSet::new();
        for (sandbox, ids) in by_sandbox {
            let of_steps = self.snapshots_of_steps(sandbox.unwrap_or_default())?;
            let is_of_step = |id: &&String| of_steps.contains(*id) || inherited.contains(*id);
            let kinds: (Vec<_>, Vec<_>) = ids.into_iter().partition(is_of_step);
            surplus.extend(kinds.0.into_iter().skip(keep).cloned());
            surplus.extend(kinds.1.into_iter().skip(keep).cloned());
        }
        Ok(surplus)
    }

    /// Each look at the log can add an unexplained step, so those are left out.
    fn snapshots_of_steps(&self, sandbox: &str) -> Result<HashSet<String>> {
        let (mut found, mut end) = (HashSet::new(), (u64::MAX, String::new()));
        loop {
            let rows = self.state.steps_before(sandbox, &end, STEPS_AT_ONCE, false)?;
            let Some((last, _)) = rows.last() else { return Ok(found) };
            end = last.clone();
            for Step { entry, spans } in rows.into_iter().filter_map(|(_, step)| step) {
                if entry.event != LogEvent::Unexplained {
                    found.extend(entry.before.into_iter().chain(entry.after));
                    found.extend(spans.into_iter().flat_map(|span| [span.before, span.after]));
                }
            }
        }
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
