//! Folders of a client's machine, and their copies in sandboxes.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use sandbank_api::{
    ApplyPlan, BroughtIn, FolderCopy, LinkedFolder, PlanApply, RecordApply, SendFolder, SentFolder,
};
use sandbank_engine::Engine;
use utoipa_axum::routes;

use super::extract::{Document, Id, Incoming, Query, Tracked};
use super::reply::{BYTES, Reply};
use crate::routes::{Node, Routes};

type WithEngine = State<Arc<Engine>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::Any, routes!(send_folder))
        .routes(Node::OfSandbox, routes!(linked_folders))
        .routes(Node::OfSandbox, routes!(bring_in))
        .routes(Node::OfSandbox, routes!(plan_apply))
        .routes(Node::OfSandbox, routes!(record_apply))
}

/// Stores a version of a client's folder. The body is `{"removed": [PATH]}` on one line, and then a
/// tar of what is new or changed. If the server has dropped `since`, the call is `not_found`.
#[utoipa::path(put, path = "/folders", params(SendFolder), request_body(content_type = BYTES), responses((status = OK, body = SentFolder)))]
async fn send_folder(
    State(engine): WithEngine,
    Query(request): Query<SendFolder>,
    tracked: Tracked,
    Incoming(body): Incoming,
) -> Reply<SentFolder> {
    tracked.run(|cancel| async move { engine.send_folder(request, body, cancel).await }).await
}

/// Lists the folders of a client that a sandbox has a linked copy of.
#[utoipa::path(get, path = "/sandboxes/{sandbox}/folders", responses((status = OK, body = Vec<LinkedFolder>)))]
async fn linked_folders(State(engine): WithEngine, Id(id): Id) -> Reply<Vec<LinkedFolder>> {
    Ok(Json(engine.linked_folders(&id).await?))
}

/// Merges a linked folder's changes into its copy.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/folders/bring-in", request_body = FolderCopy, responses((status = OK, body = BroughtIn)))]
async fn bring_in(
    State(engine): WithEngine,
    Id(id): Id,
    tracked: Tracked,
    Document(request): Document<FolderCopy>,
) -> Reply<BroughtIn> {
    tracked.run(|cancel| async move { engine.bring_in(&id, request, &cancel).await }).await
}

/// Merges a copy's changes into a sent folder, and gives the result as a snapshot.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/folders/plan", request_body = PlanApply, responses((status = OK, body = ApplyPlan)))]
async fn plan_apply(
    State(engine): WithEngine,
    Id(id): Id,
    tracked: Tracked,
    Document(request): Document<PlanApply>,
) -> Reply<ApplyPlan> {
    tracked.run(|cancel| async move { engine.plan_apply(&id, request, &cancel).await }).await
}

/// Records that the client has carried out a plan, so that those changes no longer wait.
#[utoipa::path(post, path = "/sandboxes/{sandbox}/folders/applied", request_body = RecordApply, responses((status = OK)))]
async fn record_apply(
    State(engine): WithEngine,
    Id(id): Id,
    tracked: Tracked,
    Document(request): Document<RecordApply>,
) -> Reply<()> {
    tracked.run(|cancel| async move { engine.record_apply(&id, request, &cancel).await }).await
}
