//! The door for Vercel's SDK, under `/vercel`.
//!
//! Vercel's sandbox is a named sandbox, its session is one of that sandbox's runs, and its drive is
//! a volume. The engine keeps a stopped sandbox's files, so a resume needs no snapshot.

mod commands;
mod create;
mod door;
mod drives;
mod extract;
mod failure;
mod files;
mod hooks;
mod interactive;
mod logs;
mod note;
mod paging;
mod policy;
mod sandboxes;
mod sessions;
mod settings;
mod shapes;
mod snapshots;
mod source;
pub mod token;
mod transforms;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{Method, Uri};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::poll_fn;
use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode};
use sandbank_engine::Cancel;
use tokio::time::timeout;

use crate::keys;
use crate::routes::{Listing, Node, Routes};
pub use failure::Failure;
pub use hooks::add_hooks;
pub use paging::one_page;

/// Where commands and relative paths start. Programs written for Vercel spell it out.
const WORKING_FOLDER: &str = "/vercel/sandbox";
/// The SDK gives up on a reply after a minute, so longer work goes on behind an earlier one.
const PATIENCE: Duration = Duration::from_secs(45);
/// The longest silence in the body of a request that has already failed.
const SILENCE: Duration = Duration::from_secs(300);

/// A session's id has its sandbox's in the middle.
const OF_SESSION: Node = Node::OfSandboxWithin(|session| session.split('_').nth(1));

pub fn router() -> Routes {
    let pages = |title, order| Node::AllListing(Listing::VercelPages(title, order));
    let in_session = Routes::new()
        .get("/", OF_SESSION, sessions::get)
        .post("/stop", OF_SESSION, sessions::stop)
        .post("/extend-timeout", OF_SESSION, sessions::extend_timeout)
        .post("/network-policy", OF_SESSION, sessions::set_policy)
        .post("/snapshot", OF_SESSION, snapshots::take)
        .post("/cmd", OF_SESSION, commands::start)
        .get("/cmd", OF_SESSION, commands::list)
        .get("/cmd/{command}", OF_SESSION, commands::get)
        .get("/cmd/{command}/logs", OF_SESSION, commands::logs)
        .post("/cmd/{command}/kill", OF_SESSION, commands::kill)
        .post("/cmd/{command}/stdin", OF_SESSION, commands::send_input)
        .post("/interactive", OF_SESSION, interactive::invite)
        .post("/fs/read", OF_SESSION, files::read)
        .post("/fs/write", OF_SESSION, files::write)
        .post("/fs/mkdir", OF_SESSION, files::make_folder);
    let sandboxes = Routes::new()
        .get("/", pages("sandboxes", "createdAt"), sandboxes::list)
        .get("/{name}", Node::OfSandbox, sandboxes::get)
        .patch("/{name}", Node::OfSandbox, sandboxes::update)
        .delete("/{name}", Node::OfSandbox, sandboxes::delete)
        .post("/{name}/fork", Node::OfSandbox, create::fork)
        .get("/sessions", pages("sessions", "requestedAt"), sessions::list)
        .nest("/sessions/{session}", in_session)
        .get("/snapshots", Node::OfSandboxInQuery("name"), snapshots::list)
        .get("/snapshots/{snapshot}", Node::Any, snapshots::get)
        .delete("/snapshots/{snapshot}", Node::Any, snapshots::delete)
        .get("/drives", pages("drives", "createdAt"), drives::list)
        .get("/drives/{name}", Node::OfVolume, drives::get)
        .post("/drives/{name}", Node::OfVolume, drives::get_or_create)
        .delete("/drives/{name}", Node::OfVolume, drives::delete)
        .post("/drives/{name}/fork", Node::OfVolume, drives::fork);
    Routes::new()
        .post("/v3/sandboxes", Node::ForNewSandbox, create::create)
        .nest("/v2/sandboxes", sandboxes)
        .fallbacks(no_route, no_route)
        .layer(from_fn(read_to_the_end))
        .layer(from_fn(require_key))
        // The SDK sends no key here, only the ticket that it was given.
        .merge(
            Routes::new()
                .get("/terminals/{session}", OF_SESSION, interactive::connect)
                .taking_tokens(),
        )
}

async fn require_key(request: Request, next: Next) -> Response {
    match keys::check(&request) {
        Ok(()) => next.run(request).await,
        Err(_) => {
            let message = "the token is missing, wrong or expired; \
                           `sandbank env --vercel` gives a new VERCEL_TOKEN";
            let failure = Failure::from(Error::new(ErrorCode::Unauthorized, message));
            ([(CONNECTION, "close")], failure).into_response()
        }
    }
}

/// Reads what a route left of the body. The SDK sees no reply until it has sent everything, and
/// does not try again on a connection that was closed for an unread body.
async fn read_to_the_end(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let (body, answered) = (Arc::new(Mutex::new(body.into_data_stream().fuse())), Cancel::new());
    let share = || {
        let body = Arc::clone(&body);
        poll_fn(move |context| body.lock().poll_next_unpin(context))
    };
    let lent = Body::from_stream(share().take_until(answered.clone().cancelled_owned()));
    let response = next.run(Request::from_parts(parts, lent)).await;
    answered.cancel();
    let mut rest = share();
    while let Ok(Some(Ok(_))) = timeout(SILENCE, rest.next()).await {}
    response
}

async fn no_route(method: Method, uri: Uri) -> Failure {
    let message = format!("there is no route {method} {} for vercel-sandbox 0.10", uri.path());
    Error::new(ErrorCode::NotFound, message).into()
}
