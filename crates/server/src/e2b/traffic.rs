//! Requests for the ports of E2B's sandboxes, answered as E2B's proxy would.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, USER_AGENT};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use sandbank_api::{Error, ErrorCode};
use sandbank_engine::{Engine, Sandbox};
use serde_json::json;

use super::note::Remembered;
use crate::connection::Peer;
use crate::inbound::{self, Address, Manner, host_of};
use crate::keys::is_same_secret;

pub const ENVD_PORT: u16 = 49983;
pub const ID_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";
const TOKEN_HEADER: &str = "e2b-traffic-access-token";

/// The port that the request is for, unless that is envd's or another door answers for it.
/// A request that names envd by `Host` is given the header that would have named it.
pub fn route(request: &mut Request) -> Option<Address> {
    let header = |name| request.headers().get(name)?.to_str().ok();
    let by_headers = || {
        let port = header(PORT_HEADER)?.parse().ok().filter(|port| *port != 0);
        Some(Address { port, sandbox: header(ID_HEADER)?.to_owned() })
    };
    let address = match Address::of(request) {
        Some(address) if address.sandbox.starts_with(crate::e2b::ID_PREFIX) => address,
        Some(address) if header(TOKEN_HEADER).is_some() => address,
        Some(_) => return None,
        None => by_headers()?,
    };
    if address.port != Some(ENVD_PORT) {
        return Some(address);
    }
    request.headers_mut().insert(ID_HEADER, HeaderValue::try_from(address.sandbox).ok()?);
    None
}

/// Whether the port is public, or the request has the token that opens all of them.
pub fn may_reach(sandbox: &Sandbox, port: u16, request: &Request) -> bool {
    sandbox.port(port).public || has_traffic_token(sandbox, request)
}

pub fn has_traffic_token(sandbox: &Sandbox, request: &Request) -> bool {
    let token = Remembered::of(sandbox).traffic_token(sandbox);
    let tokens = token.zip(request.headers().get(TOKEN_HEADER));
    tokens.is_some_and(|(token, given)| is_same_secret(token, given))
}

pub async fn serve(
    engine: &Engine,
    peer: &Arc<Peer>,
    address: Address,
    mut request: Request,
) -> Response {
    let agent = request.headers().get(USER_AGENT);
    let is_browser = agent.is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"));
    let given = request.headers_mut().remove(TOKEN_HEADER);
    if let (Ok(sandbox), Some(port)) = (engine.sandbox(&address.sandbox), address.port) {
        let note = Remembered::of(&sandbox);
        let tokens = note.traffic_token(&sandbox).zip(given.as_ref());
        let is_vouched_for = tokens.is_some_and(|(token, given)| is_same_secret(token, given));
        let mask = note.mask_request_host.map(|mask| mask.replace("${PORT}", &port.to_string()));
        let host = mask.or_else(|| host_of(&request).map(str::to_owned));
        let is_secure = note.https_ports.contains(&port);
        request.extensions_mut().insert(Manner { is_vouched_for, host, is_secure });
    }
    let failure = |error| refusal(&error, &address, given.is_some(), is_browser);
    let is_on_own_host = Address::of(&request).is_some();
    let mut response = inbound::serve_or(engine, peer, &address, request, failure).await;
    if !is_on_own_host {
        // A browser must never take it for what the console has at the same URL.
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    }
    response
}

fn refusal(error: &Error, address: &Address, had_token: bool, is_browser: bool) -> Response {
    let secured = "Sandbox is secured with traffic access token.";
    let (status, title, message) = match error.code {
        ErrorCode::InvalidArgument => (StatusCode::BAD_REQUEST, "Bad Request", error.to_string()),
        ErrorCode::Unauthorized if had_token => (
            StatusCode::FORBIDDEN,
            "Invalid Traffic Access Token",
            format!("{secured} Provided token in header '{TOKEN_HEADER}' is invalid"),
        ),
        ErrorCode::Unauthorized => (
            StatusCode::FORBIDDEN,
            "Missing Traffic Access Token",
            format!("{secured} Token header '{TOKEN_HEADER}' is missing"),
        ),
        ErrorCode::SandboxGone | ErrorCode::NotRunning => {
            (StatusCode::BAD_GATEWAY, "Sandbox Not Found", "The sandbox was not found".into())
        }
        ErrorCode::NotFound => (
            StatusCode::BAD_GATEWAY,
            "Closed Port Error",
            "The sandbox is running but port is not open".into(),
        ),
        _ => (StatusCode::BAD_GATEWAY, "Bad Gateway", error.to_string()),
    };
    let Address { sandbox, port } = address;
    let (media_type, body) = if is_browser {
        let text = format!("{message}: {sandbox}, port {}", port.unwrap_or(0));
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        let page = format!("<html><title>{title}</title><h1>{title}</h1><p>{text}</p></html>");
        ("text/html; charset=utf-8", page)
    } else {
        let code = status.as_u16();
        let body = json!({ "code": code, "message": message, "sandboxId": sandbox, "port": port });
        ("application/json; charset=utf-8", body.to_string())
    };
    (status, [(CONTENT_TYPE, media_type), (CACHE_CONTROL, "no-store")], body).into_response()
}
