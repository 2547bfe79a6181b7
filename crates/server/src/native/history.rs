//! A sandbox's history: snapshots, restores, forks, and what changed.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use sandbank_api::{
    ChangeLine, Compare, ForkSandbox, LogEntry, ReadLog, RestoreReport, RestoreSnapshot,
    SandboxInfo, SnapshotInfo, TakeSnapshot,
};
use sandbank_engine::Engine;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::{Document, Id, InSandbox, Query, Tracked};
use super::reply::{Failure, LINES, Reply, batches_as_lines, streamed};
use crate::routes::{Node, Routes};

const PATCH: &str = "text/x-diff";

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::OfSandbox, routes!(take_snapshot))
        .routes(Node::OfSandbox, routes!(restore))
        .routes(Node::OfSandbox, routes!(fork))
        .routes(Node::OfSandbox, routes!(log))
        .routes(Node::OfSandbox, routes!(step))
        .routes(Node::OfSandboxInQuery("sandbox"), routes!(diff))
        .routes(Node::OfSandboxInQuery("sandbox"), routes!(patch))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ReadStep {
    /// List at most this many changes. `change_count` counts them all.
    max_changes: Option<u64>,
}

/// Takes a snapshot of a sandbox's files. It is durable when this answers.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/snapshots", request_body = TakeSnapshot, responses((status = OK, body = SnapshotInfo)))]
async fn take_snapshot(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<TakeSnapshot>,
) -> Reply<SnapshotInfo> {
    tracked.run(|cancel| async move { sandbox.snapshot(request, &cancel).await }).await
}

/// Puts a sandbox's files, or some of them, back as a snapshot has them.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/restore", request_body = RestoreSnapshot, responses((status = OK, body = RestoreReport)))]
async fn restore(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<RestoreSnapshot>,
) -> Reply<RestoreReport> {
    tracked.run(|cancel| async move { sandbox.history.restore(request, &cancel).await }).await
}

/// Makes a new sandbox with this one's files and settings.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/fork", request_body = ForkSandbox, responses((status = OK, body = SandboxInfo)))]
async fn fork(
    State(engine): State<Arc<Engine>>,
    Id(id): Id,
    tracked: Tracked,
    Document(request): Document<ForkSandbox>,
) -> Reply<SandboxInfo> {
    tracked.run(|cancel| async move { engine.fork(&id, request, &cancel).await }).await
}

/// Lists a sandbox's steps, oldest first, each with what it changed.
#[utoipa::path(get, path = "/sandboxes/{sandbox}/log", params(ReadLog), responses((status = OK, body = Vec<LogEntry>)))]
async fn log(
    InSandbox(sandbox): InSandbox,
    Query(request): Query<ReadLog>,
) -> Reply<Vec<LogEntry>> {
    Ok(Json(sandbox.history.read_log(request).await?))
}

/// Describes one step of a sandbox's log.
#[utoipa::path(get, path = "/sandboxes/{sandbox}/log/{step}", params(ReadStep), responses((status = OK, body = LogEntry)))]
async fn step(
    InSandbox(sandbox): InSandbox,
    Id(step): Id,
    Query(ReadStep { max_changes }): Query<ReadStep>,
) -> Reply<LogEntry> {
    Ok(Json(sandbox.history.read_step(step, max_changes).await?))
}

/// Streams the paths that differ between two states, one line of JSON for each.
#[utoipa::path(get, path = "/diff", params(Compare), responses((status = OK, body = ChangeLine, content_type = LINES)))]
async fn diff(
    State(engine): State<Arc<Engine>>,
    Query(request): Query<Compare>,
    tracked: Tracked,
) -> Result<Response, Failure> {
    let changes = engine.diff(with_sides(&engine, request, tracked).await?).await?;
    Ok(batches_as_lines(changes, ChangeLine::Change, |failure| {
        failure.map_or(ChangeLine::End {}, ChangeLine::Error)
    }))
}

/// Streams the difference between two states as a patch that `git apply` accepts.
#[utoipa::path(get, path = "/patch", params(Compare), responses((status = OK, content_type = PATCH)))]
async fn patch(
    State(engine): State<Arc<Engine>>,
    Query(request): Query<Compare>,
    tracked: Tracked,
) -> Result<Response, Failure> {
    Ok(streamed(PATCH, engine.patch(with_sides(&engine, request, tracked).await?).await?))
}

/// The operation is the snapshots that a comparison with "now" takes.
async fn with_sides(
    engine: &Arc<Engine>,
    mut request: Compare,
    tracked: Tracked,
) -> Result<Compare, Failure> {
    let (engine, asked) = (Arc::clone(engine), request.clone());
    let Json([from, to]) =
        tracked.run(|cancel| async move { engine.sides_of(&asked, &cancel).await }).await?;
    (request.from, request.to) = (from, Some(to));
    Ok(request)
}
