//! A command on a terminal, over a WebSocket.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::HeaderMap;
use axum::http::header::HOST;
use axum::response::Response;
use axum::{Extension, Json};
use futures_util::stream::iter;
use futures_util::{SinkExt, Stream, StreamExt};
use rustix::process::Signal;
use sandbank_api::limits::{IDLE_CONNECTION, MAX_JSON_BYTES};
use sandbank_api::{Error, ErrorCode, Result, StartCommand, TerminalSize, now_ms};
use sandbank_engine::{Cancel, Command, OutputItem};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::commands::launch;
use super::door::Door;
use super::extract::{Last, Query, Running};
use super::failure::{Outcome, Reply};
use super::files::resolve;
use super::sessions::Session;
use crate::body;
use crate::connection::Peer;
use crate::keys::is_same_secret;

const TICKET_MS: u64 = 60_000;
/// A shell's status for a command that cannot be started.
const NOT_STARTED: i32 = 127;
/// How long the client gets to read the last frames and hang up.
const FAREWELL: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ticket {
    token: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", deny_unknown_fields, rename_all = "lowercase")]
enum Control {
    Start {
        command: String,
        args: Vec<String>,
        /// Each is `NAME=VALUE`.
        env: Vec<String>,
        cwd: Option<String>,
        cols: u16,
        rows: u16,
    },
    Resize {
        cols: u16,
        rows: u16,
    },
}

fn ticket(session: &Session, expires_at_ms: u64) -> String {
    let purpose = format!("vercel terminal {} {expires_at_ms}", session.id);
    format!("{expires_at_ms}.{}", session.sandbox.token(&purpose))
}

pub async fn invite(
    Running(session): Running,
    Extension(peer): Extension<Arc<Peer>>,
    headers: HeaderMap,
) -> Reply {
    let host = headers.get(HOST).and_then(|host| host.to_str().ok());
    let host = host.ok_or_else(|| Error::invalid("the request has no Host"))?;
    let is_proxied_tls = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let scheme = if peer.is_secure || is_proxied_tls { "wss" } else { "ws" };
    let url = format!("{scheme}://{host}/vercel/terminals/{}", session.id);
    Ok(Json(json!({ "url": url, "token": ticket(&session, now_ms() + TICKET_MS) })))
}

pub async fn connect(
    door: Door,
    Last(id): Last,
    Query(Ticket { token }): Query<Ticket>,
    Extension(peer): Extension<Arc<Peer>>,
    upgrade: WebSocketUpgrade,
) -> Outcome<Response> {
    let expiry = token.split('.').next().and_then(|digits| digits.parse().ok()).unwrap_or(0);
    let admits = |session: &Session| is_same_secret(ticket(session, expiry), &token);
    let session = Session::find(&door, &id).ok().filter(|one| expiry > now_ms() && admits(one));
    let refusal = || Error::new(ErrorCode::Unauthorized, "the token is wrong or has expired");
    let session = session.ok_or_else(refusal)?;
    let upgrade = upgrade.max_message_size(MAX_JSON_BYTES);
    Ok(upgrade.on_upgrade(async move |socket| peer.carry_on(converse(door, session, socket))))
}

async fn converse(door: Door, session: Session, socket: WebSocket) {
    let (mut outgoing, mut incoming) = socket.split();
    let Ok(Some(Ok(first))) = timeout(IDLE_CONNECTION, incoming.next()).await else { return };
    let started = match start_request(&session, first) {
        Ok(request) => launch(&door, &session, request).await.map_err(|failure| *failure.error),
        Err(error) => Err(error),
    };
    let code = match started {
        Ok((command, mut reader)) => {
            let show = async {
                loop {
                    match reader.next().await {
                        OutputItem::Bytes(_, bytes) => {
                            outgoing.send(Message::binary(bytes)).await.ok()?
                        }
                        OutputItem::Dropped(_) => {}
                        OutputItem::Ended(ended) => return Some(ended.ok()?.code),
                    }
                }
            };
            let code = tokio::select! {
                code = show => code,
                () = take_input(&command, &mut incoming) => None,
            };
            if code.is_none() {
                // As when a terminal's window is closed. It fails if the session has ended too.
                let _ =
                    session.sandbox.commands.signal(&command.id, Some(Signal::HUP.as_raw())).await;
            }
            code
        }
        Err(error) => {
            let shown = outgoing.send(Message::binary(format!("{error}\r\n"))).await;
            shown.ok().map(|()| NOT_STARTED)
        }
    };
    let _ = timeout(FAREWELL, async {
        if let Some(code) = code {
            let exit = json!({ "type": "exit", "code": code });
            let _ = outgoing.send(Message::text(exit.to_string())).await;
        }
        let _ = outgoing.close().await;
        while let Some(Ok(_)) = incoming.next().await {}
    })
    .await;
}

fn start_request(session: &Session, first: Message) -> Result<StartCommand> {
    session.require_running()?;
    let Control::Start { command, args, env, cwd, cols, rows } = body::parse(&first.into_data())?
    else {
        return Err(Error::invalid("the first message must be of the type start"));
    };
    let mut request = StartCommand::default();
    request.argv = [command].into_iter().chain(args).map(Into::into).collect();
    for variable in &env {
        let (name, value) = variable.split_once('=').unwrap_or((variable, ""));
        request.env.insert(name.into(), value.into());
    }
    request.cwd = Some(resolve(&session.sandbox, cwd.as_deref(), ""));
    request.pty = Some(TerminalSize { columns: cols, rows });
    Ok(request)
}

/// Ends when the client goes away. What comes after the command's end has nowhere to go.
async fn take_input(
    command: &Command,
    incoming: &mut (impl Stream<Item = Result<Message, axum::Error>> + Unpin),
) {
    let never = Cancel::new();
    while let Some(Ok(message)) = incoming.next().await {
        match message {
            Message::Binary(bytes) => {
                drop(command.send_input(iter([Ok(bytes)]), false, &never).await)
            }
            Message::Text(text) => match body::parse(text.as_bytes()) {
                Ok(Control::Resize { cols, rows }) => {
                    drop(command.resize(TerminalSize { columns: cols, rows }));
                }
                _ => return,
            },
            Message::Close(_) => return,
            Message::Ping(_) | Message::Pong(_) => {}
        }
    }
}
