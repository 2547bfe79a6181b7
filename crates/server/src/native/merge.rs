//! Undo and merge.

use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sandbank_api::{
    Error, ErrorCode, MergeFrom, RestoreReport, Result, SnapshotInfo, TakeSnapshot, UndoStep,
    is_sandbox_id,
};
use sandbank_engine::{Cancel, Engine};
use utoipa_axum::routes;

use super::extract::{Document, InSandbox, Tracked};
use super::reply::Reply;
use crate::body;
use crate::connection::Peer;
use crate::keys::Caller;
use crate::routes::{Node, Routes};

pub fn routes() -> Routes {
    Routes::new().routes(Node::OfSandbox, routes!(undo)).routes(Node::OfSandbox, routes!(merge))
}

/// Takes back the changes of one step, and keeps all later ones.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/undo", request_body = UndoStep, responses((status = OK, body = RestoreReport)))]
async fn undo(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<UndoStep>,
) -> Reply<RestoreReport> {
    tracked.run(|cancel| async move { sandbox.history.undo(request, &cancel).await }).await
}

/// Brings in what another sandbox or a snapshot has changed since the last snapshot that both share.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/merge", request_body = MergeFrom, responses((status = OK, body = RestoreReport)))]
async fn merge(
    State(engine): State<Arc<Engine>>,
    InSandbox(sandbox): InSandbox,
    Extension(peer): Extension<Arc<Peer>>,
    Extension(caller): Extension<Caller>,
    tracked: Tracked,
    Document(mut request): Document<MergeFrom>,
) -> Reply<RestoreReport> {
    let merge = |cancel| async move {
        if request.other.is_empty() {
            return Err(Error::invalid("give the sandbox or the snapshot to merge as `other`"));
        }
        let other = &request.other;
        let taken = match snapshot_of(other, &engine, (peer, caller), &cancel).await {
            Err(error) if error.code == ErrorCode::SandboxGone && !is_sandbox_id(other) => None,
            taken => Some(taken?.id),
        };
        let is_of_sandbox = taken.is_some();
        request.other = taken.unwrap_or(request.other);
        sandbox.history.merge(request, is_of_sandbox, &cancel).await
    };
    tracked.run(merge).await
}

/// Takes an automatic snapshot of a sandbox, on whichever node has it, with the caller's rights.
async fn snapshot_of(
    sandbox: &str,
    engine: &Engine,
    (peer, caller): (Arc<Peer>, Caller),
    cancel: &Cancel,
) -> Result<SnapshotInfo> {
    let mut automatic = TakeSnapshot::default();
    automatic.automatic = true;
    let Some(cluster) = peer.app.cluster.clone() else {
        return engine.find(sandbox).await?.snapshot(automatic, cancel).await;
    };
    let sandbox = utf8_percent_encode(sandbox, NON_ALPHANUMERIC);
    let request = Request::post(format!("/api/v1/sandboxes/{sandbox}/snapshots"))
        .header(CONTENT_TYPE, "application/json")
        .extension(caller)
        .body(Body::from(serde_json::json!(automatic).to_string()));
    let reply = cluster.dispatch(peer, request.map_err(std::io::Error::other)?);
    let reply = cancel.run_until_cancelled(reply).await.ok_or_else(Error::cancelled)??;
    let is_taken = reply.status().is_success();
    let bytes = to_bytes(reply.into_body(), usize::MAX).await.map_err(std::io::Error::other)?;
    if is_taken { body::parse(&bytes) } else { Err(body::parse(&bytes)?) }
}
