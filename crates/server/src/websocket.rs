//! Carries the reply to any `GET` of the native API over a WebSocket.
//!
//! A browser opens only six connections to a server for all its tabs, and WebSockets do not count.
//! The request goes on as a plain one, so routes, keys and other nodes see no difference.

use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::extract::{FromRequestParts, Request};
use axum::http::header::{AUTHORIZATION, CONNECTION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use sandbank_api::Result;
use tokio::time::timeout;

use crate::inbound::Address;

const PROTOCOL: &str = "sandbank-reply";
/// The list of protocols is the only header that a page can set.
const KEY_PREFIX: &str = "key.";
/// A page cannot stop reading, so it acknowledges each piece, and this many may be on their way.
const WINDOW: usize = 4;
const MAX_MESSAGE_BYTES: usize = 128;
/// How long the client gets to read the last pieces and hang up.
const FAREWELL: Duration = Duration::from_secs(5);

fn protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let list = headers.get(SEC_WEBSOCKET_PROTOCOL).and_then(|list| list.to_str().ok());
    list.into_iter().flat_map(|list| list.split(',')).map(str::trim)
}

pub fn is_meant(request: &Request) -> bool {
    protocols(request.headers()).any(|name| name == PROTOCOL)
        && request.uri().path().starts_with("/api/v1/")
        && Address::of(request).is_none()
}

/// It upgrades before it asks `answer`, since a browser makes one handshake at a time.
/// `carry_on` runs what follows the upgrade.
pub async fn serve<F>(
    request: Request,
    answer: impl FnOnce(Request) -> F + Send + 'static,
    carry_on: impl FnOnce(BoxFuture<'static, ()>) + Send + 'static,
) -> Response
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    let (mut parts, body) = request.into_parts();
    let upgrade = match WebSocketUpgrade::from_request_parts(&mut parts, &()).await {
        Ok(upgrade) => upgrade.protocols([PROTOCOL]),
        Err(rejection) => return rejection.into_response(),
    };
    let key = protocols(&parts.headers).find_map(|name| name.strip_prefix(KEY_PREFIX));
    let key = key.and_then(|key| BASE64_URL_SAFE_NO_PAD.decode(key).ok());
    let bearer = key.and_then(|key| HeaderValue::from_bytes(&[b"Bearer ", &key[..]].concat()).ok());
    parts.headers.extend(bearer.map(|bearer| (AUTHORIZATION, bearer)));
    for name in [CONNECTION, UPGRADE, SEC_WEBSOCKET_PROTOCOL] {
        parts.headers.remove(name);
    }
    let reply = answer(Request::from_parts(parts, body));
    let upgrade = upgrade.max_message_size(MAX_MESSAGE_BYTES).max_frame_size(MAX_MESSAGE_BYTES);
    upgrade.on_upgrade(async move |mut socket| {
        carry_on(Box::pin(async move {
            let code =
                relay(&mut socket, reply).await.map_or(close_code::ERROR, |()| close_code::NORMAL);
            let _ = timeout(FAREWELL, async {
                let _ =
                    socket.send(Message::Close(Some(CloseFrame { code, reason: "".into() }))).await;
                while let Some(Ok(_)) = socket.recv().await {}
            })
            .await;
        }));
    })
}

/// Sends the status as text, and then the body. `None` if that did not go out whole.
async fn relay(
    socket: &mut WebSocket,
    reply: impl Future<Output = Result<Response>>,
) -> Option<()> {
    let response = tokio::select! {
        response = reply => response.ok()?,
        _ = socket.recv() => return None,
    };
    socket.send(Message::text(response.status().as_str())).await.ok()?;
    let (mut body, mut room) = (response.into_body().into_data_stream(), WINDOW);
    loop {
        tokio::select! {
            message = socket.recv() => match message?.ok()? {
                Message::Close(_) => return None,
                Message::Text(_) | Message::Binary(_) => room += 1,
                Message::Ping(_) | Message::Pong(_) => {}
            },
            piece = body.next(), if room > 0 => {
                let Some(piece) = piece else { return Some(()) };
                socket.send(Message::Binary(piece.ok()?)).await.ok()?;
                room -= 1;
            }
        }
    }
}
