//! E2B's control plane: sandboxes, snapshots and templates.

mod builds;
mod built;
mod create;
mod describe;
pub mod extract;
mod lifecycle;
mod list;
mod network;
mod page;
mod reference;
mod rules;
mod secrets;
mod snapshots;
mod templates;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Extension;
use axum::middleware::from_fn;
pub use builds::runs_on;
pub use describe::metric;
pub use list::one_page;
use sandbank_engine::{Cancel, Engine};

use super::failure::{Outcome, require_key};
use crate::routes::{Listing, Node, Routes};

const NEWEST_FIRST: Listing = Listing::Descending(["startedAt", "sandboxID"]);

pub fn router() -> Routes {
    Routes::new()
        .post("/v2/sandboxes", Node::ForNewSandbox, create::create)
        .get("/v2/sandboxes", Node::AllListing(Listing::E2bPages), list::all)
        .post("/sandboxes", Node::ForNewSandbox, create::create)
        .get("/sandboxes", Node::AllListing(NEWEST_FIRST), list::running)
        .get("/sandboxes/{id}", Node::OfSandbox, describe::get)
        .delete("/sandboxes/{id}", Node::OfSandbox, lifecycle::kill)
        .post("/v2/sandboxes/{id}/connect", Node::OfSandbox, lifecycle::connect)
        .post("/sandboxes/{id}/connect", Node::OfSandbox, lifecycle::connect)
        .post("/sandboxes/{id}/resume", Node::OfSandbox, lifecycle::resume)
        .post("/sandboxes/{id}/pause", Node::OfSandbox, lifecycle::pause)
        .post("/sandboxes/{id}/timeout", Node::OfSandbox, lifecycle::set_timeout)
        .put("/sandboxes/{id}/paused-retention", Node::OfSandbox, lifecycle::set_retention)
        .get("/sandboxes/{id}/metrics", Node::OfSandbox, describe::metrics)
        .put("/sandboxes/{id}/network", Node::OfSandbox, network::update)
        .post("/sandboxes/{id}/fork", Node::OfSandbox, create::fork)
        .post("/sandboxes/{id}/snapshots", Node::OfSandbox, snapshots::take)
        .get("/snapshots", Node::Any, snapshots::list)
        .delete("/templates/{id}", Node::Any, snapshots::delete)
        .post("/templates/tags", Node::Any, snapshots::assign_tags)
        .delete("/templates/tags", Node::Any, snapshots::remove_tags)
        .get("/templates/{id}/tags", Node::Any, templates::tags)
        .get("/templates/{id}/builds", Node::Any, templates::builds)
        .get("/templates/aliases/{id}", Node::Any, templates::alias)
        .get("/v2/templates", Node::Any, templates::list)
        .get("/v2/templates/{id}", Node::Any, templates::get)
        .post("/v3/templates", Node::Any, builds::request)
        .get("/templates/{id}/files/{hash}", Node::Any, builds::uploads::link)
        .put("/templates/{id}/files/{hash}", Node::Any, builds::uploads::put)
        .post("/v2/templates/{id}/builds/{build}", Node::OfBuild, builds::start)
        .get("/templates/{id}/builds/{build}/status", Node::OfBuild, builds::status)
        .post("/secrets", Node::Any, secrets::create)
        .get("/secrets", Node::Any, secrets::list)
        .get("/secrets/{id}", Node::Any, secrets::get)
        .post("/secrets/{id}", Node::Any, secrets::update)
        .delete("/secrets/{id}", Node::Any, secrets::destroy)
        .route_layer(Extension(Arc::new(create::Turns::default())))
        .route_layer(Extension(Arc::new(builds::Builds::default())))
        .route_layer(from_fn(require_key))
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
