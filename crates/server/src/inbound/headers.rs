//! What a proxy changes in the heads that it passes on.

use axum::extract::Request;
use axum::http::header::{
    CONNECTION, CONTENT_LENGTH, EXPECT, FORWARDED, HOST, LOCATION, ORIGIN, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use axum::http::{HeaderMap, HeaderName, HeaderValue};

use super::Manner;
use crate::connection::Peer;

const FORWARDED_FOR: &str = "x-forwarded-for";
const FORWARDED_HOST: &str = "x-forwarded-host";
const FORWARDED_PROTO: &str = "x-forwarded-proto";

/// A port's origin as its client knows it, and as the sandbox is told it.
pub struct Origins {
    outer: String,
    inner: String,
}

pub fn host_of(request: &Request) -> Option<&str> {
    let in_header = || request.headers().get(HOST)?.to_str().ok();
    request.uri().authority().map(|authority| authority.as_str()).or_else(in_header)
}

/// The protocol that a request asks to change to, or that a reply changes to.
pub fn upgrade_of(headers: &HeaderMap) -> Option<HeaderValue> {
    headers.get(UPGRADE).filter(|_| connection_options(headers).contains(&UPGRADE)).cloned()
}

/// Dev servers refuse hosts that they do not know, against DNS rebinding, but know all under
/// `localhost`. Any other is therefore shown to them as `localhost:PORT`.
pub fn rewrite_request(request: &mut Request, peer: &Peer, port: u16) -> Option<Origins> {
    let host = host_of(request).unwrap_or_default().to_ascii_lowercase();
    let mask = request.extensions().get().and_then(|manner: &Manner| manner.host.clone());
    let headers = request.headers_mut();
    drop_hop_by_hop(headers);
    // The server has answered this itself.
    headers.remove(EXPECT);
    headers.remove(FORWARDED);

    // A proxy in front of the server may have ended TLS.
    let is_secure = peer.is_secure || headers.get(FORWARDED_PROTO).is_some_and(|is| is == "https");
    let scheme = if is_secure { "https" } else { "http" };
    set(headers, FORWARDED_PROTO, scheme);
    set(headers, FORWARDED_HOST, &host);
    let earlier = headers.get_all(FORWARDED_FOR).iter().filter_map(|value| value.to_str().ok());
    let client = peer.address.to_string();
    let clients = earlier.chain([&*client]).collect::<Vec<_>>().join(", ");
    set(headers, FORWARDED_FOR, &clients);

    if mask.is_some() || host.split(':').next().is_some_and(|name| name.ends_with(".localhost")) {
        set(headers, "host", &mask.unwrap_or(host));
        return None;
    }
    let local = format!("localhost:{port}");
    let origins = Origins { outer: format!("{scheme}://{host}"), inner: format!("http://{local}") };
    set(headers, "host", &local);
    if headers.get(ORIGIN).is_some_and(|origin| *origin == origins.outer) {
        set(headers, "origin", &origins.inner);
    }
    Some(origins)
}

pub fn rewrite_response(headers: &mut HeaderMap, origins: Option<Origins>) {
    drop_hop_by_hop(headers);
    if let Some(Origins { outer, inner }) = origins
        && let Some(location) = headers.get(LOCATION).and_then(|value| value.to_str().ok())
        && let Some(rest) = location.strip_prefix(&inner)
        && (rest.is_empty() || rest.starts_with(['/', '?', '#']))
    {
        let location = format!("{outer}{rest}");
        set(headers, "location", &location);
    }
}

/// Keeps an upgrade. `Transfer-Encoding` stays too: hyper frames the body again by it.
fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let upgrade = upgrade_of(headers);
    let fixed = [CONNECTION, UPGRADE, TE, PROXY_AUTHORIZATION];
    let old = ["keep-alive", "proxy-connection"].map(HeaderName::from_static);
    for name in connection_options(headers).into_iter().chain(fixed).chain(old) {
        headers.remove(name);
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

fn connection_options(headers: &HeaderMap) -> Vec<HeaderName> {
    let lines = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    lines.flat_map(|line| line.split(',')).filter_map(|name| name.trim().parse().ok()).collect()
}

fn set(headers: &mut HeaderMap, name: &'static str, value: &str) {
    match HeaderValue::from_str(value) {
        Ok(value) => headers.insert(name, value),
        Err(_) => headers.remove(name),
    };
}
