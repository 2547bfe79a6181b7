//! E2B's control plane: sandboxes, snapshots and volumes.

use std::sync::Arc;

use axum::Router;
use sandbank_engine::Engine;

pub fn router() -> Router<Arc<Engine>> {
    Router::new()
}
