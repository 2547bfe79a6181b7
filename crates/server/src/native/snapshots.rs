//! Snapshots and their store, with no sandbox involved.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use sandbank_api::{
    ExportSnapshot, FileInfo, GcReport, ImportSnapshot, ListFolder, ListLine, ListSnapshots,
    NameSnapshot, ReadFile, SnapshotInfo, StatFile, VerifyReport,
};
use sandbank_engine::Engine;
use utoipa_axum::routes;

use super::extract::{Document, Id, Incoming, Query, Tracked};
use super::reply::{BYTES, Failure, LINES, Reply, archive, file, listing};
use crate::routes::{Node, Routes};

type WithEngine = State<Arc<Engine>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::OfSandboxInQuery("sandbox"), routes!(list_snapshots))
        .routes(Node::Any, routes!(import_snapshot))
        .routes(Node::Any, routes!(get_snapshot, delete_snapshot))
        .routes(Node::Any, routes!(name_snapshot))
        .routes(Node::Any, routes!(export_snapshot))
        .routes(Node::Any, routes!(stat_in_snapshot))
        .routes(Node::Any, routes!(list_in_snapshot))
        .routes(Node::Any, routes!(read_in_snapshot))
        .routes(Node::Any, routes!(collect_garbage))
        .routes(Node::Any, routes!(verify))
}

/// Lists the snapshots in the store, oldest first.
#[utoipa::path(get, path = "/snapshots", params(ListSnapshots), responses((status = OK, body = Vec<SnapshotInfo>)))]
async fn list_snapshots(
    State(engine): WithEngine,
    Query(request): Query<ListSnapshots>,
) -> Reply<Vec<SnapshotInfo>> {
    Ok(Json(engine.list_snapshots(request).await?))
}

/// Makes a snapshot of the tar in the body.
#[utoipa::path(put, path = "/snapshots", params(ImportSnapshot), request_body(content_type = BYTES), responses((status = OK, body = SnapshotInfo)))]
async fn import_snapshot(
    State(engine): WithEngine,
    Query(request): Query<ImportSnapshot>,
    tracked: Tracked,
    Incoming(body): Incoming,
) -> Reply<SnapshotInfo> {
    tracked.run(|cancel| async move { engine.import_snapshot(request, body, cancel).await }).await
}

/// Describes a snapshot, found by its id or its name.
#[utoipa::path(get, path = "/snapshots/{snapshot}", responses((status = OK, body = SnapshotInfo)))]
async fn get_snapshot(State(engine): WithEngine, Id(snapshot): Id) -> Reply<SnapshotInfo> {
    Ok(Json(engine.snapshot_info(snapshot).await?))
}

/// Keeps a snapshot's files under a name, as a new snapshot that retention leaves alone.
#[utoipa::path(post, path = "/snapshots/{snapshot}/name", request_body = NameSnapshot, responses((status = OK, body = SnapshotInfo)))]
async fn name_snapshot(
    State(engine): WithEngine,
    Id(snapshot): Id,
    tracked: Tracked,
    Document(request): Document<NameSnapshot>,
) -> Reply<SnapshotInfo> {
    tracked.run(|cancel| async move { engine.name_snapshot(snapshot, request, cancel).await }).await
}

/// Deletes a snapshot. Sandboxes that started from it go on working.
#[utoipa::path(delete, path = "/snapshots/{snapshot}", responses((status = OK)))]
async fn delete_snapshot(
    State(engine): WithEngine,
    Id(snapshot): Id,
    tracked: Tracked,
) -> Reply<()> {
    tracked.run(|_| async move { engine.delete_snapshot(snapshot).await }).await
}

/// Streams a snapshot as a tar. The operation's status has the report, or why the stream broke.
#[utoipa::path(get, path = "/snapshots/{snapshot}/tar", params(ExportSnapshot), responses((
    status = OK,
    content(("application/x-tar"), ("application/gzip"), ("application/zstd")),
)))]
async fn export_snapshot(
    State(engine): WithEngine,
    Id(snapshot): Id,
    Query(request): Query<ExportSnapshot>,
    tracked: Tracked,
) -> Result<Response, Failure> {
    Ok(archive(
        request.compression,
        engine.export_snapshot(snapshot, request, tracked.begin()?).await?,
    ))
}

/// Describes a path in a snapshot.
///
/// Here, and to list and read, a snapshot's id with `^image` after it means the bare image below it.
#[utoipa::path(get, path = "/snapshots/{snapshot}/files/stat", params(StatFile), responses((status = OK, body = FileInfo)))]
async fn stat_in_snapshot(
    State(engine): WithEngine,
    Id(snapshot): Id,
    Query(request): Query<StatFile>,
) -> Reply<FileInfo> {
    Ok(Json(engine.stat_in_snapshot(snapshot, request).await?))
}

/// Lists a folder in a snapshot, one line of JSON for each entry.
#[utoipa::path(get, path = "/snapshots/{snapshot}/files/list", params(ListFolder), responses((status = OK, body = ListLine, content_type = LINES)))]
async fn list_in_snapshot(
    State(engine): WithEngine,
    Id(snapshot): Id,
    Query(request): Query<ListFolder>,
) -> Result<Response, Failure> {
    Ok(listing(engine.list_in_snapshot(snapshot, request).await?))
}

/// Streams a file of a snapshot, with the same headers as a sandbox's.
#[utoipa::path(get, path = "/snapshots/{snapshot}/files/content", params(ReadFile), responses((status = OK, content_type = BYTES)))]
async fn read_in_snapshot(
    State(engine): WithEngine,
    Id(snapshot): Id,
    Query(request): Query<ReadFile>,
) -> Result<Response, Failure> {
    file(engine.read_in_snapshot(snapshot, request).await?)
}

/// Removes expired automatic snapshots, and the data that nothing needs.
#[utoipa::path(post, path = "/store/gc", responses((status = OK, body = GcReport)))]
async fn collect_garbage(State(engine): WithEngine, tracked: Tracked) -> Reply<GcReport> {
    tracked.run(|cancel| async move { engine.collect_garbage(cancel).await }).await
}

/// Reads and checks the whole store.
#[utoipa::path(post, path = "/store/verify", responses((status = OK, body = VerifyReport)))]
async fn verify(State(engine): WithEngine, tracked: Tracked) -> Reply<VerifyReport> {
    tracked.run(|cancel| async move { engine.verify(cancel).await }).await
}
