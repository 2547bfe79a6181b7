//! Which requests are envd's, which sandbox each is for, and whether it may reach it.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::ACCESS_CONTROL_REQUEST_HEADERS;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use sandbank_api::{SandboxState, now_ms};
use sandbank_engine::{Engine, Sandbox};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{Code, Failure, Result};
use crate::e2b::ACCESS_TOKEN;
use crate::e2b::traffic::{ENVD_PORT, ID_HEADER};
use crate::inbound::Address;
use crate::keys::is_same_secret;

const TOKEN_HEADER: &str = "x-access-token";

/// The query of `/files`.
#[derive(Deserialize)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

pub fn header(request: &Request, name: impl AsRef<str>) -> Option<&str> {
    request.headers().get(name.as_ref())?.to_str().ok().filter(|value| !value.is_empty())
}

/// A request that names an E2B sandbox's envd by `Host` has been given the header already. In any
/// other sandbox, that port may be a program's.
pub fn is_meant(request: &Request) -> bool {
    let names_an_id = request.headers().contains_key(ID_HEADER);
    if let Some(address) = Address::of(request) {
        return names_an_id && address.port == Some(ENVD_PORT);
    }
    // A browser's preflight only lists the headers that are to come, and a signed URL has none.
    let asks_to_name_one = header(request, ACCESS_CONTROL_REQUEST_HEADERS)
        .is_some_and(|names| names.to_ascii_lowercase().contains(ID_HEADER));
    names_an_id || asks_to_name_one || request.uri().path() == "/files"
}

pub fn is_running(sandbox: &Sandbox) -> bool {
    sandbox.info().state == SandboxState::Running
}

/// The sandbox that the request names, if it runs or would resume by itself.
pub fn addressed(engine: &Engine, request: &Request) -> Result<Arc<Sandbox>> {
    let missing = || Code::InvalidArgument.with("missing header E2b-Sandbox-Id");
    let sandbox = engine.sandbox(header(request, ID_HEADER).ok_or_else(missing)?)?;
    let info = sandbox.info();
    let is_within_reach = info.state == SandboxState::Running || info.lifetime.auto_resume;
    if is_within_reach { Ok(sandbox) } else { Err(Failure::gone()) }
}

pub fn by_token(engine: &Engine, request: &Request) -> Result<Arc<Sandbox>> {
    let sandbox = addressed(engine, request)?;
    if has_access_token(&sandbox, request) {
        return Ok(sandbox);
    }
    Err(Code::Unauthenticated.with(
        "unauthorized access, please provide a valid access token or method signing if supported",
    ))
}

/// A token, if there is one, decides alone.
pub fn by_token_or_signature(
    engine: &Engine,
    request: &Request,
    query: &FileQuery,
) -> Result<Arc<Sandbox>> {
    let refusal = |message| Code::Unauthenticated.with(message);
    if let Some(token) = header(request, TOKEN_HEADER) {
        let sandbox = Some(addressed(engine, request)?).filter(|one| holds_token(one, Some(token)));
        return sandbox.ok_or_else(|| refusal("access token present in header but does not match"));
    }
    let named = header(request, ID_HEADER).map(|_| addressed(engine, request)).transpose()?;
    if query.signature.is_none() {
        return Err(refusal("missing signature query parameter"));
    }
    let has_signed = |sandbox: &Arc<Sandbox>| query.is_signed(sandbox, request);
    let signer = match named {
        Some(sandbox) => Some(sandbox).filter(has_signed),
        // On a shared host, only the signature tells which sandbox a URL is for.
        None => query.signer(engine, request),
    };
    let sandbox = signer.ok_or_else(|| refusal("invalid signature"))?;
    match query.signature_expiration {
        Some(end) if end < (now_ms() / 1000) as i64 => Err(refusal("signature is already expired")),
        _ => Ok(sandbox),
    }
}

/// The id of the sandbox here that signed the request's URL.
pub fn signer(engine: &Engine, request: &Request) -> Option<String> {
    FileQuery::of(request).ok()?.signer(engine, request).map(|sandbox| sandbox.id.clone())
}

pub fn has_access_token(sandbox: &Sandbox, request: &Request) -> bool {
    holds_token(sandbox, header(request, TOKEN_HEADER))
}

fn holds_token(sandbox: &Sandbox, given: Option<&str>) -> bool {
    given.is_some_and(|given| is_same_secret(given, sandbox.token(ACCESS_TOKEN)))
}

impl FileQuery {
    pub fn of(request: &Request) -> Result<Self> {
        serde_html_form::from_str(request.uri().query().unwrap_or_default())
            .map_err(|error| Code::InvalidArgument.with(format!("invalid query: {error}")))
    }

    fn signer(&self, engine: &Engine, request: &Request) -> Option<Arc<Sandbox>> {
        let has_signed = |sandbox: &Arc<Sandbox>| self.is_signed(sandbox, request);
        tokio::task::block_in_place(|| engine.sandboxes().into_iter().rfind(has_signed))
    }

    fn is_signed(&self, sandbox: &Sandbox, request: &Request) -> bool {
        let Some(given) = &self.signature else { return false };
        let operation = if request.method().is_safe() { "read" } else { "write" };
        let [path, user] = [&self.path, &self.username].map(|one| one.as_deref().unwrap_or(""));
        let end = self.signature_expiration.map(|end| format!(":{end}")).unwrap_or_default();
        let token = sandbox.token(ACCESS_TOKEN);
        let digest = Sha256::digest(format!("{path}:{operation}:{user}:{token}{end}"));
        is_same_secret(given, format!("v1_{}", STANDARD_NO_PAD.encode(digest)))
    }
}
