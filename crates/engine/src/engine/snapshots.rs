//! What can be done with snapshots while no sandbox runs.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandbank_api::limits::MAX_TENANT_SNAPSHOT_CALLS;
use sandbank_api::{
    Change, Compare, Error, ErrorCode, ExportSnapshot, FileInfo, FileRequest, ImportSnapshot,
    ListFolder, ListSnapshots, NameSnapshot, RawPath, ReadFile, Result, SnapshotInfo, StatFile,
    TakeSnapshot, is_sandbox_id, now_ms,
};
use sandbank_history::browse::Opened;
use sandbank_history::{Exclusions, Scope, Stop, View, archive, browse, changes, write_patch_in};
use sandbank_store::{Snapshot, is_snapshot_id, new_snapshot_id};
use tokio::sync::OwnedSemaphorePermit;

use super::Engine;
use crate::files::FileContent;
use crate::history::{Occasion, plain_path};
use crate::operations::Operation;
use crate::outlet::{Inlet, PIECE_BYTES, on_own_thread, outflow};
use crate::sandbox::Sandbox;
use crate::services::{BaseImage, HOST_IMAGE, OpenImage, Scans, Services, check_name};
use crate::tenant::Viewer;
use crate::{Cancel, Outflow, Source, blocking};

/// The snapshots as one caller sees them.
pub(crate) struct SnapshotAccess {
    services: Arc<Services>,
    pub viewer: Viewer,
    _counted: OwnedSemaphorePermit,
}

impl Deref for SnapshotAccess {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.services
    }
}

impl SnapshotAccess {
    fn find(&self, id_or_name: &str) -> Result<Snapshot> {
        self.history.find(&self.viewer, id_or_name)
    }

    fn view_with_image(&self, id_or_name: &str) -> Result<(Snapshot, View, BaseImage)> {
        let snapshot = self.find(id_or_name)?;
        let base_image = self.image_under(&snapshot.info, &|| self.stopping.is_cancelled())?;
        let view = self.history.image(&self.jail, &base_image)?.under(&snapshot);
        Ok((snapshot, view, base_image))
    }

    fn view(&self, id_or_name: &str) -> Result<(Snapshot, View)> {
        self.view_with_image(id_or_name).map(|(snapshot, view, _)| (snapshot, view))
    }

    /// The files that `request` is about. A relative path then starts at the snapshot's folder.
    fn view_for(&self, id_or_name: &str, request: &mut impl FileRequest) -> Result<View> {
        let over_image = id_or_name.strip_suffix("^image").filter(|id| is_snapshot_id(id));
        let (snapshot, view) = self.view(over_image.unwrap_or(id_or_name))?;
        let view = if over_image.is_some() { view.with_root(None) } else { view };
        let cwd = snapshot.info.settings.cwd.as_ref();
        *request.path_mut() = request.path().clone().starting_at(cwd);
        Ok(view)
    }

    /// Both sides of a comparison whose `to` is set, and what neither may be asked about. Its
    /// relative paths then start where the newer side's do.
    fn sides(&self, request: &mut Compare) -> Result<(View, View, Exclusions)> {
        let to = request.to.as_deref().unwrap_or_default();
        let (from, old, base_image) =
            self.view_with_image(if request.from_image { to } else { &request.from })?;
        let (old, to) =
            (if request.from_image { old.with_root(None) } else { old }, self.find(to)?);
        base_image.require_carries(&to.info)?;
        for path in request.paths.iter_mut().chain(&mut request.root) {
            *path = path.clone().starting_at(to.info.settings.cwd.as_ref());
        }
        let exclusions = Exclusions::new(&[&from.info.exclude, &to.info.exclude], Vec::new())?;
        let new = old.with_root(Some(to.root));
        Ok((old, new, exclusions))
    }
}

fn chosen_paths(request: &Compare) -> Result<Option<Vec<RawPath>>> {
    let paths = request.paths.iter().map(plain_path).collect::<Result<Vec<_>>>()?;
    Ok(Some(paths).filter(|paths| !paths.is_empty()))
}

async fn present_of(sandbox: &Sandbox, cancel: &Cancel) -> Result<String> {
    sandbox.tell_of_rollback().await?;
    let taken = sandbox.history.take_snapshot(TakeSnapshot::default(), Occasion::Passing, cancel);
    Ok(taken.await?.info.id)
}

impl Engine {
    pub(crate) fn access(&self) -> Result<SnapshotAccess> {
        let _counted = Arc::clone(&self.snapshot_calls).try_acquire_owned().map_err(|_| {
            let message =
                format!("this key has {MAX_TENANT_SNAPSHOT_CALLS} calls on snapshots under way");
            Error::new(ErrorCode::LimitExceeded, message)
        })?;
        Ok(SnapshotAccess {
            services: Arc::clone(&self.services),
            viewer: self.viewer.clone(),
            _counted,
        })
    }

    pub(crate) async fn with_snapshots<T: Send + 'static>(
        &self,
        work: impl FnOnce(&SnapshotAccess) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let access = self.access()?;
        blocking(move || work(&access)).await
    }

    /// Oldest first.
    pub async fn list_snapshots(&self, mut request: ListSnapshots) -> Result<Vec<SnapshotInfo>> {
        request.sandbox =
            request.sandbox.map(|name| self.sandbox(&name).map_or(name, |found| found.id.clone()));
        let all = self.with_snapshots(|access| access.history.store.snapshots()).await?;
        let is_wanted = |info: &SnapshotInfo| {
            (request.all || !info.automatic)
                && self.viewer.sees(&info.tenant)
                && !info.has_expired()
                && (request.sandbox.is_none() || info.sandbox == request.sandbox)
        };
        Ok(all.into_iter().map(|snapshot| snapshot.info).filter(is_wanted).collect())
    }

    pub async fn snapshot_info(&self, snapshot: String) -> Result<SnapshotInfo> {
        self.with_snapshots(move |access| Ok(access.find(&snapshot)?.info)).await
    }

    /// Keeps a snapshot's files under a name. Snapshots never change, so this makes a new one.
    pub async fn name_snapshot(
        &self,
        snapshot: String,
        request: NameSnapshot,
        cancel: Cancel,
    ) -> Result<SnapshotInfo> {
        self.name_snapshot_with(snapshot, request.name, BTreeMap::new(), cancel).await
    }

    pub async fn name_snapshot_with(
        &self,
        snapshot: String,
        name: String,
        metadata: BTreeMap<String, String>,
        cancel: Cancel,
    ) -> Result<SnapshotInfo> {
        check_name(Some(&name))?;
        self.with_snapshots(move |access| {
            access.require_snapshot_room(&access.viewer.owner(), false)?;
            let writer = access.history.store.writer(&|| cancel.is_cancelled())?;
            let original = access.find(&snapshot)?;
            if !writer.vouches_for(&original)? {
                let message = format!("the store has lost data of {}", original.info.id);
                return Err(Error::new(ErrorCode::Corrupt, message));
            }
            let info = SnapshotInfo {
                id: new_snapshot_id(),
                name: Some(name),
                parent: Some(original.info.id.clone()),
                automatic: false,
                created_at_ms: now_ms(),
                metadata,
                expires_at_ms: None,
                lineage: crate::record::lineage::of_copy(&original.info),
                ..original.info
            };
            Ok(writer.commit(Snapshot { info, root: original.root })?.info)
        })
        .await
    }

    /// Its data goes at the next collection of garbage, unless a sandbox stands on it.
    pub async fn delete_snapshot(&self, snapshot: String) -> Result<()> {
        self.with_snapshots(move |access| {
            access.history.store.remove_snapshot(&access.find(&snapshot)?.info.id)
        })
        .await
    }

    /// The snapshots for a comparison's `from` and `to`. For a sandbox, that takes one.
    pub async fn sides_of(&self, request: &Compare, cancel: &Cancel) -> Result<[String; 2]> {
        request.root.as_ref().map(plain_path).transpose()?;
        let newer = match (&request.to, &request.sandbox) {
            (Some(to), None) if !is_sandbox_id(to) => {
                return Ok([self.older_side(request, cancel).await?, to.clone()]);
            }
            (Some(sandbox), None) | (None, Some(sandbox)) => self.find(sandbox).await?,
            _ => return Err(Error::invalid("compare with either another snapshot or a sandbox")),
        };
        Ok([self.older_side(request, cancel).await?, present_of(&newer, cancel).await?])
    }

    async fn older_side(
        &self,
        Compare { from, from_image, .. }: &Compare,
        cancel: &Cancel,
    ) -> Result<String> {
        if *from_image {
            let both = || Error::invalid("give either from or from_image");
            return from.is_empty().then(String::new).ok_or_else(both);
        }
        match is_sandbox_id(from) {
            true => present_of(&*self.find(from).await?, cancel).await,
            false => Ok(self.snapshot_info(from.clone()).await?.id),
        }
    }

    /// The changes, in batches. The request's sides must come from [`Self::sides_of`].
    pub async fn diff(&self, mut request: Compare) -> Result<Outflow<Vec<Change>>> {
        let access = self.access()?;
        outflow(access.stopping.clone(), move |outlet| {
            let (old, new, exclusions) = access.sides(&mut request)?;
            let paths = match (&request.root, chosen_paths(&request)?) {
                (Some(_), Some(_)) => return Err(Error::invalid("give either root or paths")),
                (Some(root), None) => Some(browse::real_paths([&old, &new], root)?),
                (None, paths) => paths,
            };
            let scope = Scope::new(paths, exclusions);
            outlet.batches(|emit| {
                let mut walk = |is_wanted: fn(&Change) -> bool| {
                    changes(&old, &new, &scope, &|| outlet.is_stopped()).try_for_each(|change| {
                        Some(change?).filter(is_wanted).map_or(Ok(()), &mut *emit)
                    })
                };
                if !request.brief {
                    return walk(|_| true);
                }
                walk(|change| change.noise.is_none())?;
                walk(|change| change.noise.is_some())
            })
        })
        .await
    }

    /// As [`Self::diff`], as a patch.
    pub async fn patch(&self, mut request: Compare) -> Result<Outflow<Bytes>> {
        let access = self.access()?;
        outflow(access.stopping.clone(), move |outlet| {
            let (old, new, exclusions) = access.sides(&mut request)?;
            let scope = Scope::new(chosen_paths(&request)?, exclusions);
            let cwd = access.find(request.to.as_deref().unwrap_or_default())?.info.settings.cwd;
            let root = request.root.map(|root| root.absolute()).or(cwd);
            outlet.bytes(|into| {
                let stop = || outlet.is_stopped();
                write_patch_in(scope, (&old, &new), root.as_ref(), request.brief, into, &stop)
            })
        })
        .await
    }

    pub async fn stat_in_snapshot(
        &self,
        snapshot: String,
        mut request: StatFile,
    ) -> Result<FileInfo> {
        self.with_snapshots(move |access| {
            browse::stat(&access.view_for(&snapshot, &mut request)?, &request)
        })
        .await
    }

    pub async fn list_in_snapshot(
        &self,
        snapshot: String,
        mut request: ListFolder,
    ) -> Result<Outflow<Vec<FileInfo>>> {
        let access = self.access()?;
        outflow(access.stopping.clone(), move |outlet| {
            outlet.batches(|emit| {
                browse::list(&access.view_for(&snapshot, &mut request)?, &request, emit)
            })
        })
        .await
    }

    pub async fn read_in_snapshot(
        &self,
        snapshot: String,
        mut request: ReadFile,
    ) -> Result<FileContent> {
        let opened = self.with_snapshots(move |access| {
            let mut opened = browse::open(&access.view_for(&snapshot, &mut request)?, &request)?;
            // Most files are small, and not worth a thread.
            let mut whole = Vec::new();
            if opened.range.limit() <= PIECE_BYTES as u64 {
                opened.range.read_to_end(&mut whole)?;
            }
            Ok((opened, whole))
        });
        let (Opened { size, mode, modified_ns, version, mut range }, whole) = opened.await?;
        let length = Some(whole.len() as u64 + range.limit());
        let bytes = if range.limit() == 0 {
            stream::iter((!whole.is_empty()).then(|| Ok(whole.into()))).boxed()
        } else {
            let access = self.access()?;
            outflow(access.stopping.clone(), move |outlet| {
                let _counted = access;
                outlet.bytes(|into| Ok(std::io::copy(&mut range, into).map(drop)?))
            })
            .await?
        };
        Ok(FileContent { size: Some(size), length, mode, modified_ns, version, bytes })
    }

    /// The tar. `operation` ends, with the report, once all of it has been made.
    pub async fn export_snapshot(
        &self,
        snapshot: String,
        mut request: ExportSnapshot,
        operation: Operation,
    ) -> Result<Outflow<Bytes>> {
        let access = self.access()?;
        outflow(operation.cancel.clone(), move |outlet| {
            let report = access.view(&snapshot).and_then(|(snapshot, view)| {
                request.path =
                    request.path.map(|path| path.starting_at(snapshot.info.settings.cwd.as_ref()));
                outlet.bytes(|into| {
                    archive::export(&snapshot, &view, &request, into, &|| outlet.is_stopped())
                })
            });
            operation.finish(report.as_ref());
            report.map(drop)
        })
        .await
    }

    pub async fn import_snapshot(
        &self,
        request: ImportSnapshot,
        source: impl Source + 'static,
        cancel: Cancel,
    ) -> Result<SnapshotInfo> {
        check_name(request.name.as_deref())?;
        let access = self.access()?;
        on_own_thread(move || {
            let tenant = access.viewer.owner();
            access.require_snapshot_room(&tenant, false)?;
            let OpenImage { bare, fingerprint } =
                access.history.image(&access.jail, &access.host_image()?)?;
            let info = SnapshotInfo {
                id: new_snapshot_id(),
                name: request.name,
                image: HOST_IMAGE.into(),
                image_fingerprint: fingerprint,
                created_at_ms: now_ms(),
                tenant,
                ..SnapshotInfo::default()
            };
            let mut source = Inlet::new(source, cancel.clone());
            let import = |stop: Stop| archive::import(&bare.store, &bare, info, &mut source, stop);
            let stop = || cancel.is_cancelled();
            let imported = match access.settings.store {
                None => access.room.bounded(&stop, import),
                Some(_) => ({ import })(&stop),
            };
            Ok(imported?.info)
        })?
        .await
    }
}

impl Engine {
    pub fn scans(&self) -> Scans {
        self.services.history.scans.lock().clone()
    }
}
