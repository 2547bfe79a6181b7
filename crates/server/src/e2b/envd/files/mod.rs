//! The plain routes that move a file's content.

mod compose;
mod download;
mod multipart;
mod negotiation;
mod upload;

use axum::routing::{get, post};

use super::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .route("/files", get(download::serve).post(upload::serve))
        .route("/files/compose", post(compose::serve))
}
