//! One snapshot or restore, on a blocking thread.

use std::sync::Arc;

use sandbank_api::{
    Context, Error, ErrorCode, LogEntry, LogEvent, RawPath, RestoreReport, RestoreSnapshot, Result,
    SnapshotInfo, TakeSnapshot,
};
use sandbank_history::{Draft, Exclusions, Files, Partial, Scope, Subject, capture_partly};
use sandbank_store::{Root, Snapshot, Writer};
use tokio::runtime::Handle;
use tokio::sync::OwnedMutexGuard;

use super::in_use::InUse;
use super::scan_cache::ScanCache;
use super::{History, Occasion, full_disk};
use crate::Cancel;
use crate::lender::Lifecycle;
use crate::record::{Record, lineage};
use crate::room::Bound;
use crate::services::OpenImage;
use crate::tenant::Viewer;

pub struct Session {
    pub owner: Arc<dyn Lifecycle>,
    pub history: Arc<History>,
    pub cache: OwnedMutexGuard<ScanCache>,
    pub record: Record,
    pub files: Arc<Files>,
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

    pub(super) fn mounts(&self) -> Vec<RawPath> {
        let tools = self.record.tools.iter().map(|tool| tool.path.absolute());
        tools.chain(self.record.mounted_paths()).collect()
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Record) + Send) -> Result<()> {
        Handle::current().block_on(self.owner.update(Box::new(change)))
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
            has_direct_writers: &|| true,
            is_mapped: &|_| true,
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
        let warning = match &*self.files {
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
