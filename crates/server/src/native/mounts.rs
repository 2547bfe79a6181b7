//! Buckets, mounted in a sandbox.

use axum::Json;
use sandbank_api::{FlushMounts, Mount, MountInfo, Unmount};
use utoipa_axum::routes;

use super::extract::{Document, InSandbox, Tracked};
use super::reply::Reply;
use crate::routes::{Node, Routes};

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::OfSandbox, routes!(mount, list_mounts))
        .routes(Node::OfSandbox, routes!(flush))
        .routes(Node::OfSandbox, routes!(unmount))
}

/// Mounts a bucket, once it is known to be there.
#[utoipa::path(post, path = "/mounts", request_body = Mount, responses((status = OK, body = MountInfo)))]
async fn mount(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<Mount>,
) -> Reply<MountInfo> {
    tracked.run(|cancel| async move { sandbox.mount_bucket(request, &cancel).await }).await
}

/// Lists the mounts, with what each has still to upload.
#[utoipa::path(get, path = "/mounts", responses((status = OK, body = Vec<MountInfo>)))]
async fn list_mounts(InSandbox(sandbox): InSandbox) -> Json<Vec<MountInfo>> {
    Json(sandbox.mounts.list())
}

/// Waits until what was written is in the bucket, or fails and names the files.
#[utoipa::path(post, path = "/mounts/flush", request_body = FlushMounts, responses((status = OK)))]
async fn flush(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<FlushMounts>,
) -> Reply<()> {
    tracked.run(|cancel| async move { sandbox.flush_buckets(request, &cancel).await }).await
}

/// Flushes a mount and takes it away.
#[utoipa::path(post, path = "/mounts/unmount", request_body = Unmount, responses((status = OK)))]
async fn unmount(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<Unmount>,
) -> Reply<()> {
    tracked.run(|cancel| async move { sandbox.unmount_bucket(request, &cancel).await }).await
}
