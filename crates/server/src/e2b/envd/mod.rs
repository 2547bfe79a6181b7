//! What E2B's daemon serves in each sandbox: files and processes.

use std::sync::Arc;

use axum::Router;
use sandbank_engine::Engine;

pub fn router() -> Router<Arc<Engine>> {
    Router::new()
}

pub fn is_meant(request: &axum::extract::Request) -> bool {
    request.headers().contains_key("e2b-sandbox-id")
}
