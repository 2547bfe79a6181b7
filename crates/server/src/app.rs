//! Joins the routes, behind the check of the key.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use sandbank_api::{Error, ErrorCode, Health, VERSION};
use sandbank_engine::Engine;

use crate::connection::Peer;
use crate::inbound::PortUrls;
use crate::metrics::Metrics;
use crate::native::{self, Failure};

const HEALTH: &str = "/health";

pub fn router(engine: &Arc<Engine>, port_urls: Arc<PortUrls>) -> Router {
    let metrics = Arc::new(Metrics::new(Arc::clone(engine)));
    native::router()
        .layer(Extension(port_urls))
        .with_state(Arc::clone(engine))
        .route(HEALTH, get(async || Json(Health { version: VERSION.into() })))
        .route("/metrics", get(Metrics::render).with_state(Arc::clone(&metrics)))
        .fallback(async |uri: Uri| {
            let message = format!("there is no route {}; see /api/v1/openapi.json", uri.path());
            Failure(Error::new(ErrorCode::NotFound, message))
        })
        .method_not_allowed_fallback(async |method: Method| {
            let error = Error::invalid(format!("this route does not take {method}"));
            (StatusCode::METHOD_NOT_ALLOWED, Json(error))
        })
        .layer(from_fn_with_state(metrics, guard_and_record))
}

/// Only the route's pattern is recorded: queries, headers and bodies may hold secrets.
async fn guard_and_record(
    State(metrics): State<Arc<Metrics>>,
    request: Request,
    next: Next,
) -> Response {
    let started = Instant::now();
    let (method, route) =
        (request.method().clone(), request.extensions().get::<MatchedPath>().cloned());
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    let response = if route == HEALTH || has_key(&request) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; set SANDBANK_API_KEY to the server's key";
        Failure(Error::new(ErrorCode::Unauthorized, message)).into_response()
    };
    let (status, elapsed) = (response.status().as_u16(), started.elapsed());
    metrics.record(route, status, elapsed);
    match response.extensions().get::<Error>() {
        Some(error) if error.code == ErrorCode::Internal => {
            tracing::error!(%method, route, status, %error, "a request failed");
        }
        Some(error) if error.code == ErrorCode::Unauthorized => {
            tracing::warn!(%method, route, status, "refused a request without a valid key");
        }
        _ => tracing::debug!(%method, route, status, seconds = elapsed.as_secs_f64(), "answered"),
    }
    response
}

fn has_key(request: &Request) -> bool {
    let credentials =
        request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let keys = request.extensions().get::<Arc<Peer>>().and_then(|peer| peer.keys);
    credentials.zip(keys).is_some_and(|((scheme, key), keys)| {
        scheme.eq_ignore_ascii_case("bearer") && keys.accepts(key.trim())
    })
}
