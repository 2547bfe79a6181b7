//! E2B's control plane: sandboxes, snapshots and templates.

mod create;
mod describe;
pub mod extract;
mod lifecycle;
mod list;
mod network;
mod page;
mod reference;
mod snapshots;
mod templates;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::middleware::from_fn;
use axum::routing::{any, delete, get, post, put};
use axum::{Extension, Router};
pub use describe::metric;
pub use list::one_page;
use sandbank_engine::{Cancel, Engine};

use super::failure::{Failure, Outcome, require_key};

pub fn router() -> Router<Arc<Engine>> {
    Router::new()
        .route("/v2/sandboxes", post(create::create).get(list::all))
        .route("/sandboxes", post(create::create).get(list::running))
        .route("/sandboxes/{id}", get(describe::get).delete(lifecycle::kill))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/metrics", get(describe::metrics))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/fork", post(create::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::take))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::delete))
        .route("/templates/tags", post(snapshots::assign_tags).delete(snapshots::remove_tags))
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/{id}/builds", get(templates::builds))
        .route("/templates/aliases/{id}", get(templates::alias))
        .route("/v2/templates", get(templates::list))
        .route("/v2/templates/{id}", get(templates::get))
        .route("/v3/templates", any(refuse_builds))
        .route("/templates/{id}/files/{*rest}", any(refuse_builds))
        .route("/templates/{id}/builds/{*rest}", any(refuse_builds))
        .route("/v2/templates/{id}/builds/{*rest}", any(refuse_builds))
        .route("/secrets", any(refuse_secrets))
        .route("/secrets/{id}", any(refuse_secrets))
        .route_layer(Extension(Arc::new(create::Turns::default())))
        .route_layer(from_fn(require_key))
}

async fn refuse_builds() -> Failure {
    let instead = "set a sandbox up and call create_snapshot(name=...), or add an OCI image with \
        `sandbank image pull` or `sandbank image import`; either name serves as a template";
    Failure::unsupported("template builds", instead)
}

async fn refuse_secrets() -> Failure {
    let instead = "pass values in envs, or mount a bucket, whose keys stay on the server";
    Failure::unsupported("secrets", instead)
}

/// Runs a call that changes something to its end, even if its client goes away.
pub async fn to_the_end<T, F>(engine: &Engine, work: impl FnOnce(Cancel) -> F) -> Outcome<T>
where
    T: Send + 'static,
    F: Future<Output = Outcome<T>> + Send + 'static,
{
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let run = engine.operations.run(None, |cancel| {
        let work = work(cancel);
        async move { Ok(sender.send(work.await).is_ok()) }
    });
    run.await?;
    outcome.await.map_err(|_| sandbank_api::Error::internal("the call ended abnormally"))?
}

/// RFC 3339, from milliseconds since the Unix epoch.
fn time(milliseconds: u64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(milliseconds)).to_string()
}
