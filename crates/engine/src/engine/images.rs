//! Pulling, importing and removing images.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::StreamExt;
use sandbank_api::{
    Error, ErrorCode, ImageInfo, ImportImage, ListSnapshots, PullEvent, PullImage, RawPath,
    RemoveImage, Result, SnapshotInfo,
};
use sandbank_image::own_platform;
use tokio::sync::mpsc;

use super::Engine;
use crate::operations::Operation;
use crate::outlet::{Inlet, on_own_thread};
use crate::services::{BUILT_SIZE, built_name, without_latest};
use crate::{Cancel, Outflow, Source};

/// Progress that a slow client has not taken is dropped past this.
const QUEUED_EVENTS: usize = 256;

pub fn built_image(info: &SnapshotInfo) -> ImageInfo {
    ImageInfo {
        id: info.id.clone(),
        names: info.name.iter().cloned().collect(),
        platform: own_platform(),
        size: info.metadata.get(BUILT_SIZE).and_then(|size| size.parse().ok()).unwrap_or(0),
        added_at_ms: info.created_at_ms,
        settings: info.settings.clone(),
    }
}

impl Engine {
    /// The caller's builds and the server's OCI images, the newest first. A build that a later one
    /// took the name of has none.
    pub async fn list_images_and_builds(&self) -> Result<Vec<ImageInfo>> {
        let (mut all, mut named) = (self.list_images(), HashSet::new());
        for info in self.list_snapshots(ListSnapshots::default()).await?.iter().rev() {
            if let Some(name) = built_name(info) {
                let mut image = built_image(info);
                image.names.truncate(named.insert(name.to_owned()).into());
                all.push(image);
            }
        }
        all.sort_by_key(|image| std::cmp::Reverse(image.added_at_ms));
        Ok(all)
    }

    /// Removes the caller's build with this id, or all with this name. Gives whether there were any.
    async fn remove_builds(&self, wanted: &str) -> Result<bool> {
        let mut all = self.list_snapshots(ListSnapshots::default()).await?;
        all.retain(|it| {
            built_name(it).is_some_and(|name| name == without_latest(wanted) || it.id == wanted)
        });
        for info in &all {
            match self.delete_snapshot(info.id.clone()).await {
                // Each node of a cluster is asked.
                Err(error) if error.code == ErrorCode::NotFound => {}
                removed => removed?,
            }
        }
        Ok(!all.is_empty())
    }

    pub fn list_images(&self) -> Vec<ImageInfo> {
        self.services.images.list()
    }

    /// Whether a sandbox can start on it with no pull.
    pub fn has_image(&self, name: &str) -> bool {
        self.services.images.find(name).is_some()
    }

    /// The last event says how it ended, as does `operation`. Dropping the events cancels it.
    pub fn pull_image(
        &self,
        mut request: PullImage,
        operation: Operation,
    ) -> Result<Outflow<PullEvent>> {
        // Every tenant can use every image, so none may bring in a private one.
        if request.username.is_some() || request.password.is_some() {
            self.require_main_key("pull an image with credentials")?;
            if self.services.cluster.is_some() {
                let message =
                    "any node may have to pull it again; put the credentials in the config";
                return Err(Error::new(ErrorCode::PermissionDenied, message));
            }
        }
        // Nor change what a name means to the others.
        request.if_missing |= self.viewer.owner().is_some();
        let access = self.access()?;
        let (sender, mut events) = mpsc::channel(QUEUED_EVENTS);
        let outcome = on_own_thread(move || {
            let stop = || operation.cancel.is_cancelled() || sender.is_closed();
            let pulled =
                access.pull(&access.viewer, &request, &|event| drop(sender.try_send(event)), &stop);
            operation.finish(pulled.as_ref());
            pulled
        })?;
        let last = futures_util::stream::once(outcome).map(|outcome| match outcome {
            Ok(image) => PullEvent::Done { image },
            Err(error) => PullEvent::Failed { error },
        });
        let progress = futures_util::stream::poll_fn(move |context| events.poll_recv(context));
        Ok(progress.chain(last).map(Ok).boxed())
    }

    pub async fn import_image(
        &self,
        request: ImportImage,
        source: impl Source + 'static,
        cancel: Cancel,
    ) -> Result<Vec<ImageInfo>> {
        self.require_main_key("import an image")?;
        if self.services.cluster.is_some() {
            let message =
                "a cluster cannot import an image, as its nodes share none; use a registry";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let services = Arc::clone(&self.services);
        on_own_thread(move || {
            let mut source = Inlet::new(source, cancel.clone());
            services.images.import(&request, &mut source, &|| cancel.is_cancelled())
        })?
        .await
    }

    pub async fn remove_image(&self, request: RemoveImage) -> Result<()> {
        let is_here = self.has_image(&request.name);
        if !(is_here && self.viewer.owner().is_none()) && self.remove_builds(&request.name).await? {
            return Ok(());
        } else if is_here {
            self.require_main_key("remove an image")?;
        } else {
            let message = format!("there is no image {:?}", RawPath::from(&*request.name));
            return Err(Error::new(ErrorCode::NotFound, message));
        }
        self.with_services(move |services| {
            services.images.remove(&request.name, &|image| {
                let snapshots =
                    if request.force { Vec::new() } else { services.history.store.snapshots()? };
                let mut kept = snapshots.into_iter().map(|snapshot| snapshot.info);
                if let Some(info) =
                    kept.find(|info| !info.automatic && image.matches(&info.image_fingerprint))
                {
                    let snapshot = info.name.unwrap_or(info.id);
                    let message =
                        format!("the snapshot {snapshot} stands on it; delete that, or use force");
                    return Err(Error::new(ErrorCode::Busy, message));
                }
                services.history.forget_image(&image.layer);
                Ok(())
            })
        })
        .await
    }
}
