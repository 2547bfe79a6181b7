//! Code that keeps its state between calls, and the contexts that hold that state.

use axum::Json;
use axum::response::Response;
use futures_util::StreamExt;
use sandbank_api::{CodeContext, CodeEvent, CreateContext, RunCode};
use sandbank_engine::ContextStyle;
use utoipa_axum::routes;

use super::extract::{Document, Id, InSandbox, Tracked};
use super::reply::{Failure, LINES, Reply, json_lines, streamed};
use crate::routes::{Node, Routes};

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::OfSandbox, routes!(run_code))
        .routes(Node::OfSandbox, routes!(list_contexts, create_context))
        .routes(Node::OfSandbox, routes!(remove_context))
        .routes(Node::OfSandbox, routes!(restart_context))
        .routes(Node::OfSandbox, routes!(interrupt_context))
}

/// Runs code in a Jupyter kernel, with one line of JSON for each event.
///
/// Hanging up, or cancelling the operation, interrupts the code.
#[utoipa::path(post, path = "/code", request_body = RunCode, responses((status = OK, body = CodeEvent, content_type = LINES)))]
async fn run_code(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<RunCode>,
) -> Result<Response, Failure> {
    let events = crate::code::events(sandbox, request, ContextStyle::default(), tracked.begin()?);
    Ok(streamed(LINES, events.await?.map(|event| json_lines([event]))))
}

/// Lists a sandbox's contexts, oldest first.
#[utoipa::path(get, path = "/contexts", responses((status = OK, body = Vec<CodeContext>)))]
async fn list_contexts(InSandbox(sandbox): InSandbox) -> Json<Vec<CodeContext>> {
    Json(sandbox.code.list())
}

/// Makes a context, and starts its kernel.
#[utoipa::path(post, path = "/contexts", request_body = CreateContext, responses((status = OK, body = CodeContext)))]
async fn create_context(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<CreateContext>,
) -> Reply<CodeContext> {
    let style = ContextStyle::default();
    tracked.run(|cancel| async move { sandbox.code.create(request, &style, &cancel).await }).await
}

/// Ends a context's kernel, and removes the context.
#[utoipa::path(delete, path = "/contexts/{context}", responses((status = OK)))]
async fn remove_context(InSandbox(sandbox): InSandbox, Id(id): Id, tracked: Tracked) -> Reply<()> {
    tracked.run(|_| async move { sandbox.code.remove(&id).await }).await
}

/// Ends a context's kernel, so that its next run starts with no variables.
#[utoipa::path(post, path = "/contexts/{context}/restart", responses((status = OK, body = CodeContext)))]
async fn restart_context(
    InSandbox(sandbox): InSandbox,
    Id(id): Id,
    tracked: Tracked,
) -> Reply<CodeContext> {
    tracked.run(|_| async move { sandbox.code.restart(&id).await }).await
}

/// Interrupts the code that runs in a context, and answers once it has stopped.
#[utoipa::path(post, path = "/contexts/{context}/interrupt", responses((status = OK, body = CodeContext)))]
async fn interrupt_context(
    InSandbox(sandbox): InSandbox,
    Id(id): Id,
    tracked: Tracked,
) -> Reply<CodeContext> {
    tracked.run(|cancel| async move { sandbox.code.interrupt(&id, &cancel).await }).await
}
