//! What E2B's code interpreter serves on port 49999 of a sandbox.

mod lines;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use futures_util::StreamExt;
use sandbank_api::limits::MAX_JSON_BYTES;
use sandbank_api::{
    CodeContext, CreateContext, DEFAULT_USER, Error, ErrorCode, MakeFolder, RunCode,
};
use sandbank_engine::{ContextStyle, Engine, Sandbox};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::envd::{allow_any_origin, has_access_token};
use super::traffic::{has_traffic_token, may_reach};
use crate::body;
use crate::inbound::Address;
use crate::native::{LINES, streamed};

const PORT: u16 = 49999;
/// E2B starts a context for each of these with the sandbox. Here they start at their first run.
const STOCK_LANGUAGES: [&str; 2] = ["python", "javascript"];

type InSandbox = Extension<Arc<Sandbox>>;
type WithEngine = State<Arc<Engine>>;
type Outcome<T> = Result<T, Failure>;

/// The SDKs show the body as it is, so it is plain text.
struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            ErrorCode::SandboxGone | ErrorCode::NotRunning => StatusCode::BAD_GATEWAY,
            code => StatusCode::from_u16(code.http_status()).unwrap_or(StatusCode::BAD_GATEWAY),
        };
        (status, self.0.message).into_response()
    }
}

/// Whether this door answers the request, which is then given its sandbox. Any other is passed to
/// the port, which also words the refusals. So is every request, if a program listens there.
pub async fn takes(engine: &Engine, address: &Address, request: &mut Request) -> bool {
    let first = request.uri().path().split('/').nth(1).unwrap_or_default();
    if address.port != Some(PORT) || !["execute", "contexts", "health"].contains(&first) {
        return false;
    }
    let Ok(sandbox) = engine.sandbox(&address.sandbox) else { return false };
    let is_taken = may_reach(&sandbox, PORT, request)
        && sandbox.connect_port(PORT).await.is_err_and(|error| error.code == ErrorCode::NotFound);
    if is_taken {
        request.extensions_mut().insert(sandbox);
    }
    is_taken
}

pub fn router() -> Router<Arc<Engine>> {
    Router::new()
        .route("/contexts", get(list).post(create))
        .route("/contexts/{context}", delete(remove))
        .route("/contexts/{context}/restart", post(restart))
        .route_layer(from_fn(guard_contexts))
        .route("/health", get(async || Json("OK")))
        .route("/execute", post(execute))
        .layer(from_fn(allow_any_origin))
}

/// The SDKs send the access token only with `/execute`, and a traffic token if they were given one.
async fn guard_contexts(Extension(sandbox): InSandbox, request: Request, next: Next) -> Response {
    if !has_traffic_token(&sandbox, &request) && !has_access_token(&sandbox, &request) {
        let message = "E2B-Traffic-Access-Token or X-Access-Token is missing or wrong; \
            a sandbox of the template base has the first only if allow_public_traffic is false";
        return Failure(Error::new(ErrorCode::Unauthorized, message)).into_response();
    }
    next.run(request).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

async fn document<T: DeserializeOwned>(engine: &Engine, request: Request) -> Outcome<T> {
    Ok(body::json(body::chunks(request, engine), MAX_JSON_BYTES).await?)
}

/// Like E2B's commands, code starts in the template's folder, or else in the user's home.
async fn style(sandbox: &Sandbox) -> Outcome<ContextStyle> {
    let defaults = sandbox.defaults();
    let user = defaults.user.as_deref().unwrap_or(DEFAULT_USER);
    let cwd = match defaults.cwd {
        Some(cwd) => cwd,
        None => sandbox.files.account(user).await?.home.into(),
    };
    Ok(ContextStyle { cwd: Some(cwd), shows_saved_images: true })
}

fn stock_language(id: &str) -> Option<&'static str> {
    let id = if id == "default" { "python" } else { id };
    STOCK_LANGUAGES.into_iter().find(|language| *language == id)
}

async fn execute(
    State(engine): WithEngine,
    Extension(sandbox): InSandbox,
    request: Request,
) -> Outcome<Response> {
    if !has_access_token(&sandbox, &request) {
        return Err(
            Error::new(ErrorCode::Unauthorized, "X-Access-Token is missing or wrong").into()
        );
    }
    let Execute { code, context_id, language, env_vars } = document(&engine, request).await?;
    let mut run = RunCode::default();
    (run.code, run.env) = (code, env_vars.unwrap_or_default());
    (run.context, run.language) = match context_id.as_deref().and_then(stock_language) {
        Some(stock) if language.is_none() => (None, Some(stock.into())),
        _ => (context_id, language),
    };
    let (style, operation) = (style(&sandbox).await?, engine.operations.begin(None)?);
    let events = crate::code::events(sandbox, run, style, operation).await?;
    Ok(streamed(LINES, events.map(lines::of)))
}

fn describe(context: &CodeContext) -> Value {
    let cwd = String::from_utf8_lossy(context.cwd.as_bytes());
    json!({ "id": context.id, "language": context.language, "cwd": cwd })
}

async fn list(Extension(sandbox): InSandbox) -> Outcome<Json<Vec<Value>>> {
    let (contexts, cwd) = (sandbox.code.list(), style(&sandbox).await?.cwd);
    let unstarted = STOCK_LANGUAGES.into_iter().filter(|id| contexts.iter().all(|it| it.id != *id));
    let unstarted = unstarted.map(|id| json!({ "id": id, "language": id, "cwd": cwd }));
    Ok(Json(unstarted.chain(contexts.iter().map(describe)).collect()))
}

async fn create(
    State(engine): WithEngine,
    Extension(sandbox): InSandbox,
    request: Request,
) -> Outcome<Json<Value>> {
    let NewContext { language, cwd } = document(&engine, request).await?;
    let (mut request, style) = (CreateContext::default(), style(&sandbox).await?);
    (request.language, request.cwd) = (language, cwd.map(Into::into));
    // At E2B a missing folder is no fault.
    let folder = request.cwd.clone().map(|cwd| cwd.starting_at(style.cwd.as_ref()));
    let made = engine.operations.run(None, |cancel| async move {
        match sandbox.code.create(request.clone(), &style, &cancel).await {
            // E2B's kernels are root's, so its programs count on starting them in any folder.
            Err(error) if error.code == ErrorCode::PermissionDenied && sandbox.info().sudo => {
                request.user = Some("root".into());
                sandbox.code.create(request, &style, &cancel).await
            }
            Err(error) if error.code == ErrorCode::NotFound => {
                sandbox.files.make_folder(MakeFolder::new(folder.ok_or(error)?), &cancel).await?;
                sandbox.code.create(request, &style, &cancel).await
            }
            made => made,
        }
    });
    Ok(Json(describe(&made.await?)))
}

async fn restart(
    State(engine): WithEngine,
    Extension(sandbox): InSandbox,
    Path(id): Path<String>,
) -> Outcome<Json<()>> {
    let stock = stock_language(&id);
    let work = |_| async move { sandbox.code.restart(stock.unwrap_or(&id)).await.map(drop) };
    answer(engine.operations.run(None, work).await, stock.is_some())
}

async fn remove(
    State(engine): WithEngine,
    Extension(sandbox): InSandbox,
    Path(id): Path<String>,
) -> Outcome<Json<()>> {
    let stock = stock_language(&id);
    let work = |_| async move { sandbox.code.remove(stock.unwrap_or(&id)).await };
    answer(engine.operations.run(None, work).await, stock.is_some())
}

/// A stock context that has not started has nothing to end.
fn answer(outcome: Result<(), Error>, is_stock: bool) -> Outcome<Json<()>> {
    match outcome {
        Err(error) if !(is_stock && error.code == ErrorCode::NotFound) => Err(error.into()),
        _ => Ok(Json(())),
    }
}
