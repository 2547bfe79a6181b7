//! Sandbank's own API, under `/api/v1`.

mod accounts;
mod code;
mod commands;
mod copies;
mod emulator;
mod extract;
mod files;
mod history;
mod images;
mod merge;
mod mounts;
mod network;
mod openapi;
mod operations;
mod reply;
mod sandboxes;
mod screen;
mod server;
mod services;
mod snapshots;
mod storage;
mod tenants;
mod transfers;
mod uploads;
mod volumes;

use std::sync::LazyLock;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;

use crate::routes::{Node, Routes};
pub use extract::Admin;
pub use reply::{BYTES, Failure, LINES, file, json_lines, streamed};

/// Built once, since its description is large.
pub static ROUTES: LazyLock<Routes> = LazyLock::new(routes);

fn routes() -> Routes {
    let file_calls =
        |node| files::routes(node).merge(transfers::routes(node)).merge(uploads::routes(node));
    let in_sandbox = file_calls(Node::OfSandbox)
        .merge(mounts::routes())
        .merge(network::routes())
        .merge(services::routes())
        .merge(code::routes())
        .merge(commands::routes());
    let in_sandbox = in_sandbox.merge(accounts::routes()).merge(screen::routes());
    let routes = sandboxes::routes()
        .merge(operations::routes())
        .merge(history::routes())
        .merge(merge::routes())
        .merge(snapshots::routes())
        .merge(copies::routes())
        .merge(images::routes())
        .merge(server::routes())
        .merge(storage::routes())
        .merge(tenants::routes())
        .merge(volumes::routes())
        .nest("/volumes/{volume}", file_calls(Node::OfVolume))
        .nest("/sandboxes/{sandbox}", in_sandbox);
    let mut routes = Routes::new().nest("/api/v1", routes);
    // As text, which takes a fraction of the memory that the tree of values does.
    let description = Bytes::from(openapi::complete(routes.take_description()).to_string());
    let reply = ([(CONTENT_TYPE, "application/json")], description);
    routes.get("/api/v1/openapi.json", Node::Any, async move || reply)
}
