//! The door for Vercel's SDK, under `/vercel`.

use std::sync::Arc;

use axum::Router;
use sandbank_engine::Engine;

pub fn router() -> Router<Arc<Engine>> {
    Router::new()
}
