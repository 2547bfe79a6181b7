//! Joins the front doors.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use sandbank_api::{Error, ErrorCode, Health, VERSION};
use sandbank_engine::Engine;

use crate::inbound::PortUrls;
use crate::metrics::Metrics;
use crate::native::{self, Failure};
use crate::{e2b, keys, vercel};

pub fn doors(engine: &Arc<Engine>, port_urls: Arc<PortUrls>) -> Doors {
    let metrics = Arc::new(Metrics::new(Arc::clone(engine)));
    let native = native::router()
        .route("/metrics", get(Metrics::render).with_state(Arc::clone(&metrics)))
        .fallback(async |uri: Uri| {
            let message = format!("there is no route {}; see /api/v1/openapi.json", uri.path());
            Failure(Error::new(ErrorCode::NotFound, message))
        })
        .method_not_allowed_fallback(async |method: Method| {
            let error = Error::invalid(format!("this route does not take {method}"));
            (StatusCode::METHOD_NOT_ALLOWED, Json(error))
        })
        .layer(from_fn(require_key));
    let finish = |routes: Router<Arc<Engine>>| {
        routes
            .layer(Extension(Arc::clone(&port_urls)))
            .layer(from_fn_with_state(Arc::clone(&metrics), record))
            .with_state(Arc::clone(engine))
    };
    let api = native
        .route("/health", get(async || Json(Health { version: VERSION.into() })))
        .merge(e2b::control::router())
        .merge(e2b::volumes::router())
        .nest("/vercel", vercel::router());
    Doors { api: finish(api), envd: finish(e2b::envd::router()) }
}

/// Each door checks its own credentials.
#[derive(Clone)]
pub struct Doors {
    pub api: Router,
    /// What E2B serves from inside a sandbox. Its paths overlap the API's.
    pub envd: Router,
}

async fn require_key(request: Request, next: Next) -> Response {
    match keys::check(&request, keys::bearer(request.headers())) {
        Ok(()) => next.run(request).await,
        Err(error) => Failure(error).into_response(),
    }
}

/// Only the route's pattern is recorded: queries, headers and bodies may hold secrets.
async fn record(State(metrics): State<Arc<Metrics>>, request: Request, next: Next) -> Response {
    let started = Instant::now();
    let (method, route) =
        (request.method().clone(), request.extensions().get::<MatchedPath>().cloned());
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    let response = next.run(request).await;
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
