//! Which sandbox and port a request is for, and whether it may reach them.

use axum::extract::Request;
use axum::http::header::{COOKIE, ORIGIN, REFERER};
use axum::http::{HeaderMap, HeaderValue, Uri};
use sandbank_api::{Error, ErrorCode, PORT_TOKEN, Result};
use sandbank_engine::Engine;

use super::headers::host_of;
use super::{Manner, Target};
use crate::keys::is_same_secret;

/// The first label of a port's host name: `PORT-SANDBOX`.
pub struct Address {
    /// None if the digits are no port.
    pub port: Option<u16>,
    pub sandbox: String,
}

pub struct Admitted {
    pub target: Target,
    /// To set, so that a browser's later requests need no token in their URLs.
    pub cookie: Option<HeaderValue>,
}

impl Address {
    pub fn of(request: &Request) -> Option<Self> {
        Self::parse(host_of(request)?)
    }

    /// The id must have the form of one, since the server's own name may be `10-0-0-1.example`.
    fn parse(host: &str) -> Option<Self> {
        let (port, sandbox) = host.split(['.', ':']).next()?.split_once('-')?;
        let sandbox = sandbox.to_ascii_lowercase();
        let digits = sandbox.strip_prefix("sb")?;
        let is_ours = port.bytes().all(|byte| byte.is_ascii_digit())
            && digits.len() == 16
            && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_ours.then(|| Self { port: port.parse().ok().filter(|port| *port != 0), sandbox })
    }
}

/// Takes every token out of the request, whether or not the port needs one.
pub fn admit(
    engine: &Engine,
    address: &Address,
    request: &mut Request,
    is_secure: bool,
) -> Result<Admitted> {
    let port = address.port.ok_or_else(|| Error::invalid("a port is from 1 to 65535"))?;
    let sandbox = engine.sandbox(&address.sandbox)?;
    let access = sandbox.port(port);
    let has_token =
        |given: Vec<Vec<u8>>| given.iter().any(|one| is_same_secret(one, &access.token));

    let in_query = has_token(take_from_uri(request.uri_mut())?);
    let in_headers = has_token(take_from_headers(request.headers_mut()));
    let in_cookies = has_token(take_from_cookies(request.headers_mut()))
        && !is_from_other_sandbox(request.headers(), address);
    let is_vouched_for = request.extensions().get().is_some_and(|it: &Manner| it.is_vouched_for);
    if !(access.public || is_vouched_for || in_query || in_headers || in_cookies) {
        let message = format!(
            "port {port} is private; give its token in the query parameter or header {PORT_TOKEN}"
        );
        return Err(Error::new(ErrorCode::Unauthorized, message));
    }
    let cookie = in_query.then(|| {
        let secure = if is_secure { "; Secure" } else { "" };
        format!("{PORT_TOKEN}={}; Path=/; HttpOnly; SameSite=Lax{secure}", access.token)
    });
    let cookie = cookie.and_then(|cookie| cookie.try_into().ok());
    Ok(Admitted { target: Target { sandbox, port }, cookie })
}

/// To a browser, all hosts under one domain are one site. So it sends a port's cookie with the
/// WebSockets, forms and fetches of another sandbox's page too.
fn is_from_other_sandbox(headers: &HeaderMap, address: &Address) -> bool {
    let Some(origin) = headers.get(ORIGIN) else { return false };
    match origin.to_str().ok().and_then(|origin| origin.split_once("://")) {
        Some((_, host)) => Address::parse(host).is_some_and(|from| from.sandbox != address.sandbox),
        // Any page can have its origin sent as `null`.
        None => headers.get("sec-fetch-site").is_none_or(|site| site != "same-origin"),
    }
}

/// Leaves the path and the rest of the query, byte for byte.
fn take_from_uri(uri: &mut Uri) -> Result<Vec<Vec<u8>>> {
    let Some((rest, tokens)) = split_url(uri.to_string().as_bytes()) else { return Ok(Vec::new()) };
    *uri = Uri::try_from(rest).map_err(|_| Error::invalid("the request's URL is malformed"))?;
    Ok(tokens)
}

fn take_from_headers(headers: &mut HeaderMap) -> Vec<Vec<u8>> {
    let tokens =
        headers.get_all(PORT_TOKEN).iter().map(|value| value.as_bytes().to_vec()).collect();
    headers.remove(PORT_TOKEN);

    // A page that was opened with the token names it as the referrer of all that it loads.
    if let Some((rest, _)) = headers.get(REFERER).and_then(|url| split_url(url.as_bytes()))
        && let Ok(rest) = HeaderValue::from_bytes(&rest)
    {
        headers.insert(REFERER, rest);
    }
    tokens
}

fn take_from_cookies(headers: &mut HeaderMap) -> Vec<Vec<u8>> {
    let mut tokens = Vec::new();
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().cloned().collect();
    headers.remove(COOKIE);
    for line in cookies {
        let (rest, found) = split_pairs(line.as_bytes(), b';');
        tokens.extend(found);
        if let Ok(rest) = HeaderValue::from_bytes(rest.trim_ascii())
            && !rest.is_empty()
        {
            headers.append(COOKIE, rest);
        }
    }
    tokens
}

/// The URL without its tokens, and those. None if it has none.
fn split_url(url: &[u8]) -> Option<(Vec<u8>, Vec<Vec<u8>>)> {
    let mark = url.iter().position(|byte| *byte == b'?')?;
    let (query, tokens) = split_pairs(&url[mark + 1..], b'&');
    let start = &url[..mark + usize::from(!query.is_empty())];
    (!tokens.is_empty()).then(|| ([start, &query].concat(), tokens))
}

/// The other `name=value` pairs, and the tokens.
fn split_pairs(pairs: &[u8], separator: u8) -> (Vec<u8>, Vec<Vec<u8>>) {
    let (mut rest, mut tokens) = (Vec::new(), Vec::new());
    for pair in pairs.split(|byte| *byte == separator) {
        match pair.trim_ascii().strip_prefix(PORT_TOKEN.as_bytes()) {
            Some([b'=', token @ ..]) => tokens.push(token.to_vec()),
            _ => rest.push(pair),
        }
    }
    (rest.join(&separator), tokens)
}
