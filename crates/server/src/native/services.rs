//! The programs that a sandbox keeps running.

use axum::Json;
use sandbank_api::{ServiceInfo, StartServices};
use utoipa_axum::routes;

use super::extract::{Document, InSandbox, Tracked};
use super::reply::Reply;
use crate::routes::{Node, Routes};

pub fn routes() -> Routes {
    Routes::new().routes(Node::OfSandbox, routes!(list_services, start_services))
}

/// Lists a sandbox's services by name, each with its state and its recent output.
#[utoipa::path(get, path = "/services", responses((status = OK, body = Vec<ServiceInfo>)))]
async fn list_services(InSandbox(sandbox): InSandbox) -> Json<Vec<ServiceInfo>> {
    Json(sandbox.daemons.list())
}

/// Starts the services that a create deferred, or restarts one. It answers once they are ready.
#[utoipa::path(post, path = "/services", request_body = StartServices, responses((status = OK, body = Vec<ServiceInfo>)))]
async fn start_services(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<StartServices>,
) -> Reply<Vec<ServiceInfo>> {
    tracked.run(|cancel| async move { sandbox.start_services(request, &cancel).await }).await
}
