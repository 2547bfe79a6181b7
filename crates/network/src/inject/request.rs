//! What changes in a request on its way to the site.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;

use super::config::Injector;
use super::scrub::{Swap, Swaps};
use crate::policy::name_in;

/// Whether the request is for `host` and no other, wherever a site might look for that.
pub fn is_for(request: &Parts, host: &str) -> bool {
    let in_uri = request.uri.authority().map(|authority| authority.as_str().as_bytes());
    let in_headers = request.headers.get_all(header::HOST).iter().map(HeaderValue::as_bytes);
    let mut named = in_uri.into_iter().chain(in_headers).peekable();
    named.peek().is_some() && named.all(|text| name_in(text).as_deref() == Some(host))
}

/// Puts in the secrets and the rules' headers. Returns what to scrub from the reply.
pub fn inject(injector: &Injector, host: &str, request: &mut Parts) -> Swaps {
    let (put, mut scrub) = (injector.request_swaps(host), injector.reply_swaps(host));
    let changes: Vec<_> = (injector.headers_for(host, request).iter())
        .map(|header| {
            let sent = || request.headers.get_all(&header.name).iter();
            let applies = header.only_if.as_ref().is_none_or(|wanted| sent().eq([wanted]));
            (&header.name, applies.then_some(&header.value))
        })
        .collect();

    for (name, value) in request.headers.iter_mut().filter(|(name, _)| *name != header::HOST) {
        let mut changed = put.apply(value.as_bytes());
        if name == header::AUTHORIZATION
            && let Some((sent, real)) = basic_credentials(value, &put)
        {
            // Without its padding, which a site may drop or escape.
            let bare = |token: &str| token.trim_end_matches('=').to_owned();
            for (real, sent) in [(real.clone(), sent.to_owned()), (bare(&real), bare(sent))] {
                let swap = Swap::new(real.as_bytes(), sent.as_bytes());
                scrub.0.extend(swap.inspect(|swap| injector.remember(host, swap)));
            }
            changed = Some(format!("Basic {real}").into());
        }
        if let Some(Ok(changed)) = changed.map(HeaderValue::try_from) {
            *value = changed;
            value.set_sensitive(true);
        }
    }
    for (name, value) in changes {
        match value {
            Some(value) => request.headers.insert(name, value.clone()),
            None => request.headers.remove(name),
        };
    }
    if !scrub.0.is_empty() {
        // Compression would hide an echo.
        request.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        request.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        request.headers.remove("grpc-accept-encoding");
    }
    scrub
}

/// The base64 that was sent and the base64 to send, if the first holds a placeholder.
fn basic_credentials<'a>(value: &'a HeaderValue, put: &Swaps) -> Option<(&'a str, String)> {
    let (scheme, sent) = value.to_str().ok()?.split_once(' ')?;
    let sent = scheme.eq_ignore_ascii_case("basic").then_some(sent.trim())?;
    let real = put.apply(&STANDARD_PAD_INDIFFERENT.decode(sent).ok()?)?;
    Some((sent, STANDARD.encode(real)))
}
