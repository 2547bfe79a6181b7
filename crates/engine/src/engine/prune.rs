//! Makes deletions final: removes deleted sandboxes' automatic snapshots, and every copy of their
//! data that nothing else needs.

use std::collections::{BTreeSet, HashMap, HashSet};

use sandbank_api::{Error, ErrorCode, Kept, PruneReport, Result, SnapshotInfo};
use sandbank_store::{Snapshot, Stop};

use super::Engine;
use super::copies::{folders_of, is_sent_folder};
use crate::Cancel;
use crate::sandbox::gone;
use crate::services::{Services, Tombstones, built_name, is_build_cache};
use crate::tenant::Viewer;

impl Engine {
    /// For all of the caller's deleted sandboxes.
    pub async fn prune(&self, cancel: Cancel) -> Result<PruneReport> {
        self.prune_only(None, cancel).await
    }

    /// Deletes a sandbox, unless it is deleted already, and prunes what it left.
    pub async fn purge(&self, id_or_name: &str, cancel: Cancel) -> Result<PruneReport> {
        let found = self.find(id_or_name).await.ok();
        let origin = found.as_ref().and_then(|one| Some(one.record().base.as_ref()?.info.clone()));
        let id = found.map_or(id_or_name.to_owned(), |found| found.id.clone());
        match self.delete(&id, &cancel).await {
            Ok(()) => {
                let only = Only { id, origin, was_here: true };
                let pruned = self.prune_only(Some(only), cancel).await;
                pruned.map_err(|error| error.after_changing("the sandbox is deleted"))
            }
            Err(error) if error.code == ErrorCode::SandboxGone => {
                self.prune_only(Some(Only { id, origin, was_here: false }), cancel).await
            }
            Err(error) => Err(error),
        }
    }

    async fn prune_only(&self, only: Option<Only>, cancel: Cancel) -> Result<PruneReport> {
        self.with_snapshots(move |access| {
            Prune::survey(access, &access.viewer, only)?.run(&|| cancel.is_cancelled())
        })
        .await
    }
}

/// The one sandbox that a purge is for.
struct Only {
    id: String,
    /// The snapshot that it started from.
    origin: Option<SnapshotInfo>,
    was_here: bool,
}

struct Prune<'a> {
    services: &'a Services,
    viewer: &'a Viewer,
    /// The caller's, oldest first.
    snapshots: Vec<SnapshotInfo>,
    /// Each sandbox of the caller's that stands on a snapshot, and that snapshot.
    holds: Vec<(String, SnapshotInfo)>,
    /// The deleted sandboxes to clear up after.
    targets: HashSet<String>,
    /// For a purge, the only folders whose sent copies go.
    folders: Option<HashSet<String>>,
    kept: BTreeSet<Kept>,
}

impl<'a> Prune<'a> {
    fn survey(services: &'a Services, viewer: &'a Viewer, only: Option<Only>) -> Result<Self> {
        let store = &services.history.store;
        // Snapshots first: a sandbox is stored before its first one, so none can be missed as new.
        let (snapshots, others): (Vec<_>, Vec<_>) = store
            .snapshots()?
            .into_iter()
            .map(|one| one.info)
            .partition(|info| viewer.is(&info.tenant));
        let (existing, tombstones) = (existing(services)?, Tombstones::of(services).ids()?);
        let holds = store.holds()?.into_iter().filter(|(_, held)| viewer.is(&held.info.tenant));
        let sandbox_of =
            |holder: String| holder.split(['.', '-']).next().unwrap_or_default().to_owned();
        let mut holds: Vec<_> =
            holds.map(|(holder, held)| (sandbox_of(holder), held.info)).collect();

        // A restore makes another sandbox's snapshot the head, and takes no hold.
        for (record, _) in
            services.state.sandboxes()?.into_iter().filter(|(_, is_deleted)| !is_deleted)
        {
            let head = record.head.and_then(|head| snapshots.iter().find(|info| info.id == head));
            holds.extend(head.map(|head| (record.id, head.clone())));
        }

        let all = snapshots.iter().chain(holds.iter().map(|(_, held)| held));
        let mut absent: HashSet<_> = all.filter_map(|info| info.sandbox.clone()).collect();
        absent
            .retain(|id| !existing.contains(id) && only.as_ref().is_none_or(|only| only.id == *id));
        if let Some(only) = only.as_ref().filter(|only| !only.was_here && absent.is_empty()) {
            let message = format!(
                "{}, and has no snapshots; `sandbank prune` frees whatever else is unused",
                gone(&only.id).message
            );
            return Err(Error::new(ErrorCode::SandboxGone, message));
        }
        let is_deleted = |id: &String| {
            only.as_ref().is_some_and(|only| only.was_here)
                || tombstones.as_ref().is_none_or(|all| all.contains(id))
        };
        let (targets, unknown): (HashSet<_>, HashSet<_>) = absent.into_iter().partition(is_deleted);

        let folders = only.as_ref().map(|only| {
            let is_own = |info: &&SnapshotInfo| info.sandbox.as_ref() == Some(&only.id);
            snapshots.iter().chain(&only.origin).filter(is_own).flat_map(folders_of).collect()
        });
        let kept = BTreeSet::new();
        let mut prune = Self { services, viewer, snapshots, holds, targets, folders, kept };
        for id in unknown {
            let why = "it may be another server's; prune there, or delete them by id";
            prune.keep(&id, format!("the snapshots of {id}: the store is shared, and {why}"));
        }
        if let Some(origin) = only.as_ref().and_then(|only| only.origin.as_ref())
            && let Some(id) = origin.sandbox.as_ref().filter(|id| !existing.contains(*id))
            && !prune.targets.contains(id)
            && prune.snapshots.iter().any(|info| info.id == origin.id)
        {
            let why = format!("that is deleted too; `sandbank rm --purge {id}` removes them");
            prune.keep(id, format!("the files that it inherited from {id}: {why}"));
        }
        if only.is_none() && viewer.is(&None) {
            let is_left = |info: &&SnapshotInfo| {
                let is_orphan = info.sandbox.as_ref().is_some_and(|id| !existing.contains(id));
                (info.automatic && is_orphan) || is_sent_folder(info) || is_build_cache(info)
            };
            for tenant in others.iter().filter(is_left).filter_map(|info| info.tenant.as_ref()) {
                prune.keep(
                    tenant,
                    format!("the snapshots of the tenant {tenant}: prune with its key"),
                );
            }
        }
        if let Some(node) = &services.settings.node {
            let why = "a prune reaches one node, so run it on each";
            prune.keep(&node.name, format!("the caches of nodes other than {}: {why}", node.name));
        }
        Ok(prune)
    }

    fn keep(&mut self, id: &str, reason: String) {
        self.kept.insert(Kept { id: id.into(), reason });
    }

    /// Gives the snapshots to remove, and notes what else has the targets' files or descends from it.
    fn choose(&mut self) -> Vec<SnapshotInfo> {
        let (snapshots, holds) =
            (std::mem::take(&mut self.snapshots), std::mem::take(&mut self.holds));
        let targets = std::mem::take(&mut self.targets);
        let is_target =
            |info: &SnapshotInfo| info.sandbox.as_ref().is_some_and(|id| targets.contains(id));
        let newest: HashMap<_, _> = (snapshots.iter())
            .filter_map(|info| Some((built_name(info)?.to_owned(), info.id.clone())))
            .collect();
        let is_replaced =
            |info: &SnapshotInfo| built_name(info).is_some_and(|name| newest[name] != info.id);
        let (mut line, mut doomed) = (HashSet::new(), Vec::new());
        line.extend(
            holds.iter().filter(|(_, held)| is_target(held)).map(|(_, held)| held.id.clone()),
        );
        for info in snapshots {
            if is_sent_folder(&info) {
                let is_own = |own: &HashSet<_>| folders_of(&info).any(|it| own.contains(&it));
                let goes = self.folders.as_ref().is_none_or(is_own);
                doomed.extend(goes.then_some(info));
                continue;
            } else if is_build_cache(&info) || is_replaced(&info) {
                let is_held = holds.iter().any(|(_, held)| held.id == info.id);
                let goes = !is_held && (self.folders.is_none() || is_target(&info));
                doomed.extend(goes.then_some(info));
                continue;
            } else if !is_target(&info)
                && !info.parent.as_ref().is_some_and(|parent| line.contains(parent))
            {
                continue;
            }
            line.insert(info.id.clone());
            let (id, sandbox) = (&info.id, info.sandbox.as_deref().unwrap_or_default());
            if !info.automatic && !info.has_expired() {
                let name = info.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
                let why =
                    format!("it was taken on purpose; `sandbank snapshot --rm {id}` deletes it");
                self.keep(id, format!("the snapshot {id}{name}: {why}"));
            } else if holds.iter().any(|(_, held)| held.id == *id) {
                // Its sandbox is named below.
            } else if is_target(&info) {
                doomed.push(info);
            } else {
                self.keep_for(sandbox);
            }
        }
        for (sandbox, _) in holds.iter().filter(|(_, held)| line.contains(&held.id)) {
            self.keep_for(sandbox);
        }
        doomed
    }

    fn keep_for(&mut self, sandbox: &str) {
        let why = "it descends from a deleted sandbox; delete it if it still exists, and prune";
        self.keep(sandbox, format!("the files that {sandbox} inherited: {why}"));
    }

    fn run(mut self, stop: Stop) -> Result<PruneReport> {
        let (doomed, mut report) = (self.choose(), PruneReport::default());
        self.remove(&doomed, &mut report, stop).map_err(|error| {
            match report.snapshots_removed {
            0 => error,
            count => error.after_changing(format_args!(
                "{count} snapshots were removed, but not all of their data; run `sandbank prune`"
            )),
        }
        })?;
        Ok(PruneReport { kept: self.kept.into_iter().collect(), ..report })
    }

    fn remove(&self, doomed: &[SnapshotInfo], report: &mut PruneReport, stop: Stop) -> Result<()> {
        let history = &self.services.history;
        for info in doomed {
            if stop() {
                return Err(Error::cancelled());
            }
            match history.store.remove_snapshot(&info.id) {
                Err(error) if error.code == ErrorCode::NotFound => {}
                removed => report.snapshots_removed += removed.map(|()| 1)?,
            }
        }
        // Layers first, since rewriting packs needs room.
        history.layers.remove_hidden(&free_unused(self.services)?)?;
        let freed = history.store.gc_all(stop)?;
        report.bytes_freed = match self.viewer.owner() {
            None => freed,
            Some(_) => doomed.iter().map(|info| info.stored_bytes).sum(),
        };
        self.services.state.scrub()
    }
}

/// The sandboxes of this server or its cluster, whatever their state.
fn existing(services: &Services) -> Result<HashSet<String>> {
    let stored = services.state.sandboxes()?.into_iter().filter(|(_, is_deleted)| !is_deleted);
    let claimed = services.cluster.as_ref().map(|cluster| cluster.claimed()).transpose()?;
    Ok(stored.map(|(record, _)| record.id).chain(claimed.into_iter().flatten()).collect())
}

/// Removes the layers and the tombstones whose snapshots are gone, and gives the snapshots that are
/// left. It blocks.
pub fn free_unused(services: &Services) -> Result<Vec<Snapshot>> {
    let tombstones = Tombstones::of(services);
    // In this order, since a sandbox's snapshots come before its tombstone.
    let mut spent = tombstones.ids()?.unwrap_or_default();
    let snapshots = services.history.store.snapshots()?;
    services.history.layers.free_unused(&snapshots)?;
    for id in snapshots.iter().filter_map(|snapshot| snapshot.info.sandbox.as_ref()) {
        spent.remove(id);
    }
    spent.iter().try_for_each(|id| tombstones.remove(id))?;
    Ok(snapshots)
}
