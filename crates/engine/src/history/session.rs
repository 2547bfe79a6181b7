//! One snapshot or restore, on a blocking thread.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{
    Context, Error, ErrorCode, Lineage, LogEntry, LogEvent, RawPath, RestoreReport,
    RestoreSnapshot, Result, SnapshotInfo, TakeSnapshot, now_ms,
};
use sandbank_history::{
    Captured, Draft, Exclusions, Files, Partial, Recollection, Scope, Subject, capture,
    capture_partly,
};
use sandbank_store::{Root, Snapshot, Writer, new_snapshot_id};
use tokio::runtime::Handle;
use tokio::sync::OwnedMutexGuard;

use super::in_use::InUse;
use super::{History, Occasion, full_disk};
use crate::Cancel;
use crate::lender::Lifecycle;
use crate::machine::Stillness;
use crate::record::{Record, lineage};
use crate::room::Bound;
use crate::services::OpenImage;
use crate::settings::settings_to_keep;
use crate::tenant::Viewer;

/// An automatic snapshot serves again while nothing changes, but not so long that it might expire.
pub const REUSE_WITHIN: Duration = Duration::from_secs(600);

/// What the last snapshot learnt, which spares the next from looking at unchanged files.
#[derive(Default)]
pub struct ScanCache {
    files: Recollection,
    last: Option<Snapshot>,
}

pub struct Session {
    pub owner: Arc<dyn Lifecycle>,
    pub history: Arc<History>,
    pub cache: OwnedMutexGuard<ScanCache>,
    pub record: Record,
    pub files: Files,
    pub image: OpenImage,
    pub cancel: Cancel,
    /// `None` if the store is elsewhere, or a restore may use the reserve.
    pub bound: Option<Arc<Bound>>,
    /// The machine's slot.
    pub _lock: OwnedMutexGuard<()>,
}

/// What a restore puts in place.
pub struct Target {
    wanted: Snapshot,
    /// It names the snapshot by its id.
    request: RestoreSnapshot,
    warning: Option<String>,
    /// It is the result of an undo or a merge, so the sandbox stays on its line.
    is_merged: bool,
}

/// The files just before a restore.
pub struct Present {
    before: Snapshot,
    /// All of them, even where the disk had no room for all of `before`.
    root: Root,
    /// On a full disk: what `before` lacks.
    left_out: Option<Vec<RawPath>>,
}

impl From<Snapshot> for Present {
    fn from(before: Snapshot) -> Self {
        Self { root: before.root.clone(), before, left_out: None }
    }
}

/// Absolute, and free of `..`, which a snapshot cannot resolve without following links.
pub fn plain_path(path: &RawPath) -> Result<RawPath> {
    path.check()?;
    if path.names().any(|name| name == b"..") {
        return Err(Error::new(
            ErrorCode::InvalidPath,
            format!("{path} has .. in it; give the path itself"),
        ));
    }
    Ok(path.absolute())
}

impl Session {
    pub fn take(&mut self, mut request: TakeSnapshot, occasion: Occasion) -> Result<Snapshot> {
        let (services, tenant) = (&self.history.services, &self.record.tenant);
        if !matches!(occasion, Occasion::Upkeep | Occasion::Rescue) {
            services.require_snapshot_room(tenant, occasion != Occasion::Asked)?;
        }
        let _loan =
            (self.bound.is_some() && services.room.is_used_up()).then(|| services.room.lend());
        if let Some(cwd) = &self.record.settings.cwd {
            request.exclude = Exclusions::anchored(&request.exclude, cwd);
        }
        let exclusions = Exclusions::new(&[&request.exclude], self.mounts())?;
        let writer = self.writer()?;
        // The sandbox runs on while the store makes the snapshot durable.
        let (captured, idle) = self
            .hold_still()
            .and_then(|_still| Ok((self.capture(&exclusions, &writer)?, self.idle())))?;
        self.commit(writer, captured, request, occasion)
            .inspect(|taken| self.note_idle(taken, idle))
    }

    /// A passing snapshot, for a caller that holds the sandbox still.
    pub fn take_while_still(&mut self) -> Result<Snapshot> {
        let writer = self.writer()?;
        let captured = self.capture(&Exclusions::new(&[], self.mounts())?, &writer)?;
        let taken = self.commit(writer, captured, TakeSnapshot::default(), Occasion::Passing)?;
        self.note_idle(&taken, self.idle());
        Ok(taken)
    }

    /// A passing snapshot, from which the files do not change until the guard is dropped.
    pub(super) fn hold_and_take(&mut self) -> Result<(Stillness, Snapshot)> {
        let (writer, still) = (self.writer()?, self.hold_still()?);
        let captured = self.capture(&Exclusions::new(&[], self.mounts())?, &writer)?;
        Ok((still, self.commit(writer, captured, TakeSnapshot::default(), Occasion::Passing)?))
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

    pub fn restore_on_full_disk(&mut self, request: RestoreSnapshot) -> Result<RestoreReport> {
        let _loan = self.history.services.room.lend();
        let is_store_here = self.bound.take().is_some();
        self.restore(request, is_store_here)
    }

    pub(super) fn stop(&self) -> impl Fn() -> bool + Sync + use<> {
        let (cancel, deleting) = (self.cancel.clone(), self.history.slot.closing.clone());
        let bound = self.bound.clone();
        move || {
            cancel.is_cancelled()
                || deleting.is_cancelled()
                || bound.as_ref().is_some_and(|it| it.is_passed())
        }
    }

    fn mounts(&self) -> Vec<RawPath> {
        let tools = self.record.tools.iter().map(|tool| tool.path.absolute());
        tools.chain(self.record.mounted_paths()).collect()
    }

    fn update(&self, change: impl FnOnce(&mut Record) + Send) -> Result<()> {
        Handle::current().block_on(self.owner.update(Box::new(change)))
    }

    /// The snapshot that a capture builds on. A plain folder holds a whole copy, and needs none.
    fn base(&self) -> Option<Snapshot> {
        let base = self.record.base.as_ref().filter(|_| matches!(self.files, Files::Overlay(_)));
        base.map(Snapshot::from)
    }

    /// Got before the sandbox is held still, since the store may make it wait.
    fn writer(&mut self) -> Result<Writer> {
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

    fn hold_still(&self) -> Result<Stillness> {
        self.history.slot.hold_still(&self.cancel)
    }

    fn capture(&mut self, exclusions: &Exclusions, writer: &Writer) -> Result<Captured> {
        let base = self.image.bare.with_root(self.base().map(|base| base.root));
        let (history, stop) = (&self.history.services.history, self.stop());
        // Through a shared folder, another sandbox may have been handed one of its open files.
        let has_processes = self.history.slot.has_processes() || !self.mounts().is_empty();
        let subject = Subject { files: &self.files, base: &base, exclusions, has_processes };
        let captured =
            capture(subject, &mut self.cache.files, history.journals.as_ref(), writer, &stop)?;
        history.count(&captured);
        Ok(captured)
    }

    fn commit(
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
        let serves_again = |last: &Snapshot| {
            (info.automatic
                && last.info.automatic
                && last.root == root
                && last.info.network == info.network
                && last.info.lineage == info.lineage
                && last.info.settings == info.settings
                && last.info.skipped == info.skipped)
                && info.created_at_ms.abs_diff(last.info.created_at_ms)
                    < REUSE_WITHIN.as_millis() as u64
                && self.image.bare.store.snapshot(&last.info.id).is_ok()
        };
        if self.stop()() {
            return Err(Error::cancelled());
        }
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
        if occasion == Occasion::Asked {
            self.history
                .log
                .note(&snapshot.info.id, LogEvent::Snapshot { snapshot: snapshot.info.clone() });
        }
        if snapshot.info.automatic && occasion != Occasion::Incomplete {
            self.advance_log(&snapshot);
        }
        // The snapshot stands whether or not this is recorded; the next would only miss its parent.
        if matches!(occasion, Occasion::Asked | Occasion::Tracking)
            && self.record.head.as_ref() != Some(&snapshot.info.id)
            && let Err(error) = self.update(|record| record.head = Some(snapshot.info.id.clone()))
        {
            tracing::warn!(sandbox = self.record.id, %error, "cannot record a snapshot");
        }
        Ok(snapshot)
    }

    /// The snapshot before a restore, less the files that the disk has no room for. Also gives the
    /// files as they are, and a writer whose lease keeps their trees, which no record holds.
    fn keep_what_fits(
        &mut self,
        writer: Writer,
        paths: Option<&[RawPath]>,
        wanted: &SnapshotInfo,
    ) -> Result<(Snapshot, Root, Vec<RawPath>, Writer)> {
        let base = self.image.bare.with_root(self.base().map(|base| base.root));
        let exclusions = Exclusions::new(&[], self.mounts())?;
        let subject = Subject {
            files: &self.files,
            base: &base,
            exclusions: &exclusions,
            has_processes: true,
        };
        let budget = self.history.services.room.free_bytes() / 2;
        let Partial { captured, present, left_out } =
            capture_partly(subject, budget, &writer, &self.stop())?;
        let mut request = TakeSnapshot::default();
        request.exclude = full_disk::exclusions(&left_out, paths, &wanted.exclude);
        let lease = self.image.bare.store.writer(&self.stop())?;
        *self.cache = ScanCache::default();
        let occasion = if left_out.is_empty() { Occasion::Passing } else { Occasion::Incomplete };
        let before = self.commit(writer, captured, request, occasion);
        *self.cache = ScanCache::default();
        Ok((before?, present, left_out, lease))
    }

    pub fn restore(&mut self, request: RestoreSnapshot, is_full: bool) -> Result<RestoreReport> {
        self.owner.require_staying()?;
        let wanted = self
            .history
            .services
            .history
            .find(&Viewer::Of(self.record.tenant.clone()), &request.snapshot)?;
        self.history.services.image_of(&self.record)?.require_carries(&wanted.info)?;
        let event =
            LogEvent::Restore { snapshot: wanted.info.id.clone(), paths: request.paths.clone() };
        let target = self.target(wanted, request, false)?;
        if !is_full {
            let (_still, before) = self.hold_and_take()?;
            return self.put_in_place(target, before.into(), event);
        }
        let (writer, _still) = (self.writer()?, self.hold_still()?);
        let (before, root, left_out, _lease) =
            self.keep_what_fits(writer, target.request.paths.as_deref(), &target.wanted.info)?;
        self.put_in_place(target, Present { before, root, left_out: Some(left_out) }, event)
    }

    /// Fails if this server cannot show the snapshot.
    pub(super) fn target(
        &self,
        wanted: Snapshot,
        mut request: RestoreSnapshot,
        is_merged: bool,
    ) -> Result<Target> {
        request.snapshot = wanted.info.id.clone();
        let warning = match &self.files {
            Files::Plain(plain) => plain
                .check(&self.image.under(&wanted), request.paths.as_deref(), &self.stop())
                .during(&wanted.info.id)?,
            Files::Overlay(_) => None,
        };
        Ok(Target { wanted, request, warning, is_merged })
    }

    /// Changes the files, and logs that as a step. The sandbox must be held still.
    pub(super) fn put_in_place(
        &mut self,
        Target { wanted, request, warning, is_merged }: Target,
        Present { before, root: present, left_out }: Present,
        event: LogEvent,
    ) -> Result<RestoreReport> {
        let (then, is_full) = (self.image.under(&wanted), left_out.is_some());
        let left_out = left_out.unwrap_or_default();
        // What is read-only is as the snapshot has it, or the check above would have said so.
        let (read_only, mut paths) = (self.files.read_only_paths(), request.paths.clone());
        if let Some(paths) = &mut paths {
            paths.retain(|path| {
                !(read_only.iter().any(|folder| path.is_within(folder))
                    && matches!(then.lookup(path), Ok(Some(_))))
            });
        }
        let scope = Scope::new(
            paths,
            Exclusions::new(&[&wanted.info.exclude], [self.mounts(), read_only].concat())?,
        );
        let (now, stop) = (self.image.bare.with_root(Some(present)), self.stop());
        let draft = Draft::new(&self.files, &now, &then, scope, &stop)?;
        let (ready, in_use) =
            InUse::prepare(draft, self.history.slot.current(), request.stop_processes)?;
        if stop() {
            return Err(Error::cancelled());
        }
        // So that a server that is killed from here on finishes the restore when it starts again.
        self.update(|record| record.restoring = Some(request.clone()))?;
        let changed = in_use.commit(ready);
        self.history.slot.gate.note_change();
        let known = &self.record.warnings;
        let is_whole = changed.is_ok() && request.paths.is_none();
        let lineage = match (is_whole, is_merged) {
            (true, true) => Some(wanted.info.lineage.clone()),
            (true, false) => Some(lineage::after_restore(&wanted.info)),
            (false, _) => self.record.lineage.clone(),
        };
        let recorded = self.update(|record| {
            record.lineage.clone_from(&lineage);
            record.restoring = None;
            let is_news = |warning: &String| !known.contains(warning);
            record.warnings.extend(warning.filter(is_news));
            record.warnings.extend(full_disk::warning(&before.info.id, &left_out));
            record.head = if is_whole { Some(wanted.info.id.clone()) } else { record.head.take() };
        });
        self.record.lineage = lineage;
        if is_whole && is_merged {
            // It then serves as the snapshot after the step, if the files are just as it has them.
            self.cache.last = Some(wanted.clone());
        }
        // A snapshot of the result would read each restored file again, and a full disk has no room.
        let is_known = is_whole && wanted.info.exclude.is_empty() && in_use.left.is_empty();
        let after = match (is_known, is_full) {
            (true, _) if is_full || !(is_merged || self.owner.is_tracked()) => {
                Some(Ok(wanted.clone()))
            }
            (_, true) => Some(Err(Error::new(ErrorCode::NoSpace, "the server's disk is full"))),
            _ => None,
        };
        let LogEntry { id: step, uncovered, .. } = self.note_step(event, &before, after);
        let changed = changed.and_then(|changed| recorded.map(|()| changed)).map_err(|error| {
            error.after_changing(format_args!(
                "files have changed, and {} holds them as they were",
                before.info.id
            ))
        })?;
        Ok(RestoreReport {
            before: before.info,
            changed,
            conflicts: Vec::new(),
            kept: Vec::new(),
            refs: Vec::new(),
            stopped: in_use.stopped,
            in_use: in_use.left,
            step,
            uncovered,
        })
    }
}
