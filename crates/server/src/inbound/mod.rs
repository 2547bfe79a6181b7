//! Requests for a port in a sandbox. They are told apart by `Host`, and never reach the API.

mod access;
mod forward;
mod headers;
mod inner_tls;
mod tunnel;
mod urls;

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, SET_COOKIE};
use axum::response::{IntoResponse, Response};
use sandbank_api::{Error, ErrorCode};
use sandbank_engine::{Engine, Sandbox};

use crate::connection::Peer;
pub use access::Address;
pub use forward::Upstream;
pub use headers::{host_of, upgrade_of};
pub use tunnel::join_when_upgraded;
pub use urls::PortUrls;

/// A port that a request has been found to be for, and may reach.
pub struct Target {
    pub sandbox: Arc<Sandbox>,
    pub port: u16,
}

/// As a request's extension: how another front door wants it passed on.
#[derive(Clone, Default)]
pub struct Manner {
    /// It came with a token of that door's, which opens every port.
    pub is_vouched_for: bool,
    /// The `Host` that the sandbox is to see.
    pub host: Option<String>,
    /// The port speaks TLS.
    pub is_secure: bool,
}

pub async fn serve(
    engine: &Engine,
    peer: &Arc<Peer>,
    address: Address,
    request: Request,
) -> Response {
    serve_or(engine, peer, &address, request, failure).await
}

/// `failure` words the reply when there is none from the sandbox.
pub async fn serve_or(
    engine: &Engine,
    peer: &Arc<Peer>,
    address: &Address,
    mut request: Request,
    failure: impl FnOnce(Error) -> Response,
) -> Response {
    let admitted = match access::admit(engine, address, &mut request, peer.is_secure) {
        Ok(admitted) => admitted,
        Err(error) => return failure(error),
    };
    let mut response =
        forward::forward(&admitted.target, peer, request).await.unwrap_or_else(failure);
    if let Some(cookie) = admitted.cookie {
        response.headers_mut().append(SET_COOKIE, cookie);
    }
    response
}

/// The statuses are a gateway's, which browsers and health checks understand.
fn failure(error: Error) -> Response {
    let status = match error.code {
        ErrorCode::InvalidArgument => StatusCode::BAD_REQUEST,
        ErrorCode::Unauthorized => StatusCode::UNAUTHORIZED,
        ErrorCode::SandboxGone => StatusCode::NOT_FOUND,
        ErrorCode::NotRunning => StatusCode::SERVICE_UNAVAILABLE,
        ErrorCode::Timeout => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::BAD_GATEWAY,
    };
    tracing::debug!(status = status.as_u16(), %error, "a request for a port failed");
    (status, [(CACHE_CONTROL, "no-store")], Json(error)).into_response()
}
