//! What E2B's daemon serves in each sandbox: files and processes.

mod access;
mod caller;
mod connect;
mod cors;
mod failure;
mod files;
mod filesystem;
mod frames;
mod furnish;
mod process;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::from_fn;
use axum::routing::get;
use axum::{Json, Router};
use sandbank_engine::{Cancel, Engine};
use serde_json::{Value, json};

pub use access::{has_access_token, is_meant, signer};
pub use cors::allow_any_origin;
use failure::{Code, Failure, Result};
pub use furnish::{STARTUP_FILES, furnish};

type Routes = Router<Arc<Engine>>;

pub fn router() -> Routes {
    Router::new()
        .route("/health", get(health))
        .route("/envs", get(environment))
        .route("/metrics", get(metrics))
        .merge(files::routes())
        .merge(filesystem::routes())
        .merge(process::routes())
        .fallback(unknown_route)
        .layer(from_fn(allow_any_origin))
}

/// It resumes nothing: the SDKs ask as soon as a pause has dropped their streams.
async fn health(State(engine): State<Arc<Engine>>, request: Request) -> Result<StatusCode> {
    match access::is_running(&*access::addressed(&engine, &request)?) {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Failure::gone()),
    }
}

async fn environment(
    State(engine): State<Arc<Engine>>,
    request: Request,
) -> Result<Json<BTreeMap<String, String>>> {
    let sandbox = access::by_token(&engine, &request)?;
    sandbox.wake().await?;
    Ok(Json(sandbox.environment()))
}

async fn metrics(State(engine): State<Arc<Engine>>, request: Request) -> Result<Json<Value>> {
    let sandbox = access::by_token(&engine, &request)?;
    sandbox.wake().await?;
    let now = super::control::metric(sandbox.metrics().await?.pop().ok_or_else(Failure::gone)?);
    Ok(Json(json!({
        "ts": now["timestampUnix"],
        "cpu_count": now["cpuCount"],
        "cpu_used_pct": now["cpuUsedPct"],
        "mem_total": now["memTotal"],
        "mem_used": now["memUsed"],
        "mem_cache": now["memCache"],
        "disk_total": now["diskTotal"],
        "disk_used": now["diskUsed"],
    })))
}

async fn unknown_route(State(engine): State<Arc<Engine>>, request: Request) -> Failure {
    let message = format!("Sandbank's envd has no route {}", request.uri().path());
    access::by_token(&engine, &request).err().unwrap_or(Code::NotFound.with(message))
}

/// Runs `work` to its end on a task of its own, and cancels it if the caller goes away.
async fn to_its_end<T, F>(engine: &Engine, work: impl FnOnce(Cancel) -> F) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let operation = engine.operations.begin(None)?;
    let _on_hang_up = operation.cancel.clone().drop_guard();
    let work = work(operation.cancel.clone());
    sandbank_engine::detached(async move {
        let _under_way = operation;
        work.await
    })
    .await
}
