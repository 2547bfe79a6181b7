//! How a session takes a snapshot, or finds that the last one still serves.

use std::sync::{Arc, LazyLock};

use sandbank_api::{
    Error, ErrorCode, Lineage, LogEvent, Result, SnapshotInfo, TakeSnapshot, now_ms,
};
use sandbank_history::{Captured, Exclusions, Files, Subject, capture};
use sandbank_store::{Snapshot, Writer, new_snapshot_id};
use tokio::runtime::Handle;

use super::scan_cache::ScanCache;
use super::session::Session;
use super::tip::{Idle, REUSE_WITHIN};
use super::{History, Occasion};
use crate::blocking;
use crate::machine::Stillness;
use crate::settings::settings_to_keep;

impl History {
    /// See [`sandbank_history::Recollection::size_as_layer`]. The caller holds the slot's lock.
    pub(crate) async fn size_as_layer(&self, snapshot: &Snapshot) -> Result<Option<u64>> {
        let (cache, root) = (Arc::clone(&self.cache).lock_owned().await, snapshot.root.clone());
        blocking(move || {
            cache.folders.as_ref().map_or(Ok(None), |open| cache.files.size_as_layer(&root, open))
        })
        .await
    }
}

impl Session {
    pub fn take(&mut self, mut request: TakeSnapshot, occasion: Occasion) -> Result<Snapshot> {
        let services = Arc::clone(&self.history.services);
        if !matches!(occasion, Occasion::Upkeep | Occasion::Rescue) {
            services.require_snapshot_room(&self.record.tenant, occasion != Occasion::Asked)?;
        }
        if let Some(cwd) = &self.record.settings.cwd {
            request.exclude = Exclusions::anchored(&request.exclude, cwd);
        }
        let exclusions = Exclusions::new(&[&request.exclude], self.mounts())?;
        if occasion == Occasion::Passing {
            // Sandboxes may come to stand on it, so the last is forgotten if the store has lost data.
            self.writer()?;
        }
        if matches!(occasion, Occasion::Tracking | Occasion::Passing)
            && let Some((last, idle)) = self.unchanged(&request, &exclusions)?
        {
            self.owner.resume_from(&last)?;
            self.note_taken(&last, occasion);
            self.note_idle(&last, idle);
            return Ok(last);
        }
        let _loan =
            (self.bound.is_some() && services.room.is_used_up()).then(|| services.room.lend());
        let (writer, still) = (self.writer()?, self.hold_still()?);
        let has_processes = self.history.slot.has_processes();
        let idle = self.idle(has_processes);
        // The sandbox runs on while the store makes the snapshot durable.
        let captured = self.capture(&exclusions, &writer, has_processes, || drop(still))?;
        self.commit(writer, captured, request, occasion)
            .inspect(|taken| self.note_idle(taken, idle))
    }

    /// The last snapshot, if it is quick to see that it still serves. That takes no lease on the
    /// store, and freezes nothing.
    fn unchanged(
        &self,
        request: &TakeSnapshot,
        exclusions: &Exclusions,
    ) -> Result<Option<(Snapshot, Option<Idle>)>> {
        let Some(last) = self.cache.last.as_ref().filter(|last| last.info.automatic) else {
            return Ok(None);
        };
        let slot = &self.history.slot;
        let is_still = || self.cache.files.is_still(&last.root, &self.files, exclusions);
        let gate = Handle::current().block_on(slot.gate.close(&self.cancel))?;
        // First, since a process could change a file after the check and then end.
        let idle = self.idle(slot.has_processes());
        if !is_still() {
            return Ok(None);
        }
        drop(gate);
        let settings = settings_to_keep(&self.record, request);
        let info = SnapshotInfo { settings, ..self.describe(self.record.lineage()) };
        Ok(self.serves_as(last, &info).then(|| (last.clone(), idle)))
    }

    /// A passing snapshot, for a caller that holds the sandbox still.
    pub fn take_while_still(&mut self) -> Result<Snapshot> {
        let (writer, has_processes) = (self.writer()?, self.history.slot.has_processes());
        let taken = self.take_passing(writer, has_processes)?;
        self.note_idle(&taken, self.idle(has_processes));
        Ok(taken)
    }

    /// A passing snapshot, from which the files do not change until the guard is dropped.
    pub(super) fn hold_and_take(&mut self) -> Result<(Stillness, Snapshot)> {
        let (writer, still) = (self.writer()?, self.hold_still()?);
        Ok((still, self.take_passing(writer, self.history.slot.has_processes())?))
    }

    fn take_passing(&mut self, writer: Writer, has_processes: bool) -> Result<Snapshot> {
        let exclusions = Exclusions::new(&[], self.mounts())?;
        let captured = self.capture(&exclusions, &writer, has_processes, || ())?;
        self.commit(writer, captured, TakeSnapshot::default(), Occasion::Passing)
    }

    /// For an automatic snapshot that is made now, and leaves out what the last one did.
    pub(super) fn describe(&self, lineage: Lineage) -> SnapshotInfo {
        let last = self.cache.last.as_ref().map(|last| &last.info);
        let earlier = lineage.ancestors.iter().map(|ancestor| ancestor.at_ms);
        let earlier = earlier.chain(last.map(|last| last.created_at_ms));
        SnapshotInfo {
            id: new_snapshot_id(),
            parent: self.record.head.clone(),
            sandbox: Some(self.record.id.clone()),
            automatic: true,
            image: self.record.image.clone(),
            image_fingerprint: self.image.fingerprint.clone(),
            created_at_ms: earlier.fold(now_ms(), |time, other| time.max(other.saturating_add(1))),
            skipped: last.map(|last| last.skipped.clone()).unwrap_or_default(),
            skipped_count: last.map_or(0, |last| last.skipped_count),
            tenant: self.record.tenant.clone(),
            network: self.record.network.rules.clone().filter(|rules| rules.closes_anything()),
            lineage,
            settings: settings_to_keep(&self.record, &TakeSnapshot::default()),
            ..SnapshotInfo::default()
        }
    }

    /// The snapshot that a capture builds on. A plain folder holds a whole copy, and needs none.
    pub(super) fn base(&self) -> Option<Snapshot> {
        let base = self.record.lower().filter(|_| matches!(*self.files, Files::Overlay(_)));
        base.map(Snapshot::from)
    }

    /// Got before the sandbox is held still, since the store may make it wait.
    pub(super) fn writer(&mut self) -> Result<Writer> {
        let writer = self.image.bare.store.writer(&self.stop())?;
        if let Some(last) = &self.cache.last
            && !writer.has_all_of(last)?
        {
            *self.cache = ScanCache::default();
        }
        match self.base() {
            Some(base) if !writer.vouches_for(&base)? => Err(Error::new(
                ErrorCode::Corrupt,
                format!(
                    "the store has lost data of {}, which this sandbox started from; its files can still be downloaded",
                    base.info.id
                ),
            )),
            _ => Ok(writer),
        }
    }

    pub(super) fn hold_still(&self) -> Result<Stillness> {
        self.history.slot.hold_still(&self.cancel)
    }

    fn capture(
        &mut self,
        exclusions: &Exclusions,
        writer: &Writer,
        has_processes: bool,
        thaw: impl FnOnce(),
    ) -> Result<Captured> {
        let base = self.image.bare.with_root(self.base().map(|base| base.root));
        let (history, stop) = (&self.history.services.history, self.stop());
        let machine = self.history.slot.current();
        let mapped = LazyLock::new(|| machine.as_ref().map(|it| it.mapped_inodes()).transpose());
        let subject = Subject {
            files: &self.files,
            base: &base,
            exclusions,
            // Through a shared folder, another sandbox may have been handed one of its open files.
            has_processes: has_processes || !self.mounts().is_empty(),
            has_direct_writers: &|| machine.as_ref().is_some_and(|it| it.has_direct_writers()),
            is_mapped: &|number| {
                mapped.as_ref().map_or(true, |all| all.iter().any(|all| all.contains(&number)))
            },
        };
        let journals = history.journals.as_ref();
        let captured = capture(subject, &mut self.cache.files, journals, writer, thaw, &stop)?;
        history.count(&captured);
        Ok(captured)
    }

    /// Whether `last` can stand for a new snapshot of the same files.
    fn serves_as(&self, last: &Snapshot, new: &SnapshotInfo) -> bool {
        new.automatic
            && last.info.automatic
            && last.info.network == new.network
            && last.info.lineage == new.lineage
            && last.info.settings == new.settings
            && last.info.skipped == new.skipped
            && new.created_at_ms.abs_diff(last.info.created_at_ms) < REUSE_WITHIN.as_millis() as u64
            && self.image.bare.store.snapshot(&last.info.id).is_ok()
    }

    pub(super) fn commit(
        &mut self,
        writer: Writer,
        captured: Captured,
        request: TakeSnapshot,
        occasion: Occasion,
    ) -> Result<Snapshot> {
        let Captured { root, report, lesson, .. } = captured;
        let plain = self.describe(self.record.lineage());
        let settings = settings_to_keep(&self.record, &request);
        let info = SnapshotInfo {
            name: request.name,
            automatic: !matches!(occasion, Occasion::Asked | Occasion::Rescue),
            exclude: request.exclude,
            skipped: report.skipped,
            skipped_count: report.skipped_count,
            metadata: request.metadata,
            settings,
            expires_at_ms: (request.retention)
                .map(|seconds| plain.created_at_ms + (seconds * 1000.0).round() as u64),
            ..plain
        };
        if self.stop()() {
            return Err(Error::cancelled());
        }
        let serves_again = |last: &Snapshot| last.root == root && self.serves_as(last, &info);
        let snapshot = match self.cache.last.clone().filter(serves_again) {
            Some(last) => last,
            None => writer.commit_unless(Snapshot { info, root }, &self.stop())?,
        };
        if snapshot.info.exclude.is_empty() {
            self.owner.resume_from(&snapshot).inspect_err(|_| {
                if self.cache.last.as_ref().is_none_or(|last| last.info.id != snapshot.info.id) {
                    let _ = self.image.bare.store.remove_snapshot(&snapshot.info.id);
                }
            })?;
        }
        self.cache.files.learn(lesson);
        self.cache.last = Some(snapshot.clone());
        self.note_taken(&snapshot, occasion);
        Ok(snapshot)
    }

    fn note_taken(&self, snapshot: &Snapshot, occasion: Occasion) {
        if occasion == Occasion::Asked {
            self.history
                .log
                .note(&snapshot.info.id, LogEvent::Snapshot { snapshot: snapshot.info.clone() });
        }
        if snapshot.info.automatic && occasion != Occasion::Incomplete {
            self.advance_log(snapshot);
        }
        // The snapshot stands whether or not this is recorded; the next would only miss its parent.
        if matches!(occasion, Occasion::Asked | Occasion::Tracking)
            && self.record.head.as_ref() != Some(&snapshot.info.id)
            && let Err(error) = self.update(|record| record.head = Some(snapshot.info.id.clone()))
        {
            tracing::warn!(sandbox = self.record.id, %error, "cannot record a snapshot");
        }
    }
}
