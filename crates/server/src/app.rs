//! Joins the front doors.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::CONTENT_DISPOSITION;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Health, VERSION};
use sandbank_engine::{Engine, Owner};

use crate::cluster::Cluster;
use crate::connection::Peer;
use crate::inbound::{self, Address, PortUrls};
use crate::keys::Caller;
use crate::metrics::Metrics;
use crate::native::{self, Failure};
use crate::routes::{Node, Routes, Table};
use crate::tenants::Tenants;
use crate::{console, e2b, keys, links, vercel};

/// Each tenant has doors of its own, behind which the engine shows nothing of the others. So no
/// route has to ask whose a sandbox is.
pub struct App {
    pub tenants: Arc<Tenants>,
    pub cluster: Option<Arc<Cluster>>,
    /// Only a cluster reads it.
    pub table: LazyLock<Table>,
    engine: Arc<Engine>,
    port_urls: Arc<PortUrls>,
    metrics: Arc<Metrics>,
    /// Made when they are first used.
    doors: Mutex<HashMap<Door, Router>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Door {
    Keyed(Owner),
    /// Only the routes that take a token, or need nothing, answer here.
    Keyless,
    /// What E2B serves from inside a sandbox. Its paths overlap the API's.
    Envd,
    /// E2B's code interpreter, which also lives inside a sandbox.
    Interpreter,
}

impl App {
    pub fn new(
        engine: &Arc<Engine>,
        port_urls: Arc<PortUrls>,
        tenants: Arc<Tenants>,
        cluster: Option<Arc<Cluster>>,
    ) -> Self {
        vercel::add_hooks(engine, Arc::clone(&port_urls));
        let (engine, metrics) = (Arc::clone(engine), Arc::new(Metrics::new(Arc::clone(engine))));
        Self {
            tenants,
            cluster,
            table: LazyLock::new(|| api().into_table()),
            engine,
            port_urls,
            metrics,
            doors: Mutex::default(),
        }
    }

    /// Gives the request its [`Caller`], if it has one. Says whether that came from a link.
    pub fn identify(&self, peer: &Peer, request: &mut Request) -> bool {
        let Some(keys) = &peer.keys else { return false };
        let book = self.tenants.book();
        let by_link = links::redeem(request, keys, &book);
        let is_link = by_link.is_some();
        let caller = by_link.or_else(|| Caller::of(request.headers(), keys, &book));
        if let Some(caller) = caller.or_else(|| vercel::token::redeem(request, keys, &book)) {
            request.extensions_mut().insert(caller);
        }
        is_link
    }

    /// For a request that has been through [`Self::identify`].
    pub async fn serve(&self, peer: Arc<Peer>, mut request: Request) -> Response {
        let door = if let Some(address) = e2b::traffic::route(&mut request) {
            if !e2b::interpreter::takes(&self.engine, &address, &mut request).await {
                return e2b::traffic::serve(&self.engine, &peer, address, request).await;
            }
            Door::Interpreter
        } else if e2b::envd::is_meant(&request) {
            Door::Envd
        } else if let Some(address) = Address::of(&request) {
            return inbound::serve(&self.engine, &peer, address, request).await;
        } else if peer.keys.is_none() {
            let message =
                "only sandboxes' ports are served here, by the host PORT-SANDBOX.localhost";
            return Failure(Error::new(ErrorCode::NotFound, message)).into_response();
        } else {
            let caller = request.extensions().get::<Caller>();
            caller.map_or(Door::Keyless, |caller| Door::Keyed(caller.owner.clone()))
        };
        request.extensions_mut().insert(peer);
        let router =
            self.doors.lock().entry(door).or_insert_with_key(|door| self.build(door)).clone();
        TowerToHyperService::new(router)
            .call(request)
            .await
            .unwrap_or_else(|never: Infallible| match never {})
    }

    fn build(&self, door: &Door) -> Router {
        let (routes, engine) = match door {
            Door::Keyed(owner) => (api().into_router(), self.engine.of(owner.clone())),
            Door::Keyless => (api().into_router(), Arc::clone(&self.engine)),
            Door::Envd => (e2b::envd::router(), Arc::clone(&self.engine)),
            Door::Interpreter => (e2b::interpreter::router(), Arc::clone(&self.engine)),
        };
        routes
            .layer(Extension(Arc::clone(&self.port_urls)))
            .layer(Extension(Arc::clone(&self.tenants)))
            .layer(Extension(Arc::clone(&self.metrics)))
            .layer(from_fn_with_state(Arc::clone(&self.metrics), record))
            .with_state(engine)
    }
}

/// What a link leads to is saved, and never shown.
pub fn as_download(response: &mut Response) {
    response.headers_mut().insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
}

fn api() -> Routes {
    let no_route = async |uri: Uri| {
        let message = format!("there is no route {}; see /api/v1/openapi.json", uri.path());
        Failure(Error::new(ErrorCode::NotFound, message))
    };
    let wrong_method = async |method: Method| {
        let error = Error::invalid(format!("this route does not take {method}"));
        (StatusCode::METHOD_NOT_ALLOWED, Json(error))
    };
    (native::ROUTES.clone())
        .get("/metrics", Node::Any, Metrics::render)
        .fallbacks(no_route, wrong_method)
        .layer(from_fn(require_key))
        .get("/health", Node::This, async || Json(Health { version: VERSION.into() }))
        .get("/ready", Node::This, ready)
        .merge(console::router())
        .merge(e2b::control::router())
        .merge(e2b::volumes::router())
        .nest("/vercel", vercel::router())
}

/// Whether a load balancer should send requests here.
async fn ready(Extension(peer): Extension<Arc<Peer>>) -> StatusCode {
    let is_member = peer.app.cluster.as_ref().is_none_or(|cluster| cluster.is_ready());
    match is_member && peer.app.engine.can_start_sandboxes().await {
        true => StatusCode::NO_CONTENT,
        false => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn require_key(request: Request, next: Next) -> Response {
    match keys::check(&request) {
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
