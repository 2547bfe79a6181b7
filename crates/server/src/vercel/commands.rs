//! Commands, their input and their signals.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::StreamExt;
use futures_util::stream::{iter, once};
use rustix::process::Signal;
use sandbank_api::{CommandInfo, Error, ErrorCode, RawPath, Result, StartCommand};
use sandbank_engine::{Command, OutputReader};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::door::Door;
use super::extract::{Document, Last, Query, Running};
use super::failure::{Failure, Outcome, Reply};
use super::files::{ROOT, resolve};
use super::logs;
use super::sessions::Session;
use super::settings::seconds;
use crate::native::{LINES, json_lines, streamed};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Asked {
    command: String,
    args: Option<Vec<String>>,
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    sudo: Option<bool>,
    timeout: Option<u64>,
    attach_stdin: Option<bool>,
    wait: Option<bool>,
    logs: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Waiting {
    wait: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    signal: i32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Input {
    /// In base64.
    data: String,
    offset: Option<u64>,
    close: bool,
}

fn shape(session: &Session, info: &CommandInfo) -> Value {
    let text = |path: &RawPath| String::from_utf8_lossy(path.as_bytes()).into_owned();
    json!({
        "id": info.id,
        "name": info.argv.first().map(text).unwrap_or_default(),
        "args": info.argv.iter().skip(1).map(text).collect::<Vec<_>>(),
        "cwd": text(&info.cwd),
        "sessionId": session.id,
        "startedAt": info.started_at_ms,
        "exitCode": info.exit.map(|exit| exit.code),
    })
}

fn record(session: &Session, info: &CommandInfo) -> Value {
    json!({ "command": shape(session, info) })
}

/// Leaves out terminals, and the scripts that set a sandbox up.
fn is_in(session: &Session) -> impl Fn(&CommandInfo) -> bool {
    let run = session.run();
    let next = session.sandbox.runs().into_iter().find(|later| later.number > run.number);
    let span = run.started_at_ms..next.map_or(u64::MAX, |next| next.started_at_ms);
    move |info| span.contains(&info.started_at_ms) && info.script.is_none() && !info.pty
}

fn find(session: &Session, id: &str) -> Result<Arc<Command>> {
    let command = session.sandbox.commands.get(id)?;
    if is_in(session)(&command.info()) {
        return Ok(command);
    }
    Err(Error::new(ErrorCode::NotFound, format!("the command {id} is not of this session")))
}

pub async fn launch(
    door: &Door,
    session: &Session,
    request: StartCommand,
) -> Outcome<(Arc<Command>, OutputReader)> {
    let ((hand_over, started), sandbox) = (oneshot::channel(), Arc::clone(&session.sandbox));
    door.change(|_, cancel| async move {
        let started = sandbox.commands.start(request, &cancel).await.map_err(|error| {
            let is_program = error.message.starts_with("cannot run ");
            let code = if is_program { "executable_not_found" } else { "bad_request" };
            Failure::recoded(ErrorCode::NotFound, 400, code)(error)
        });
        let _ = hand_over.send(started?);
        Ok(())
    })
    .await?;
    Ok(started.await.map_err(|_| Error::cancelled())?)
}

pub async fn start(
    door: Door,
    Running(session): Running,
    Document(asked): Document<Asked>,
) -> Outcome<Response> {
    let (waits, has_logs) = (asked.wait == Some(true), asked.logs == Some(true));
    if has_logs && !waits {
        return Err(Error::invalid("logs needs wait").into());
    }
    let mut request = StartCommand::default();
    let argv = [asked.command].into_iter().chain(asked.args.into_iter().flatten());
    request.argv = argv.map(Into::into).collect();
    request.cwd = Some(resolve(&session.sandbox, asked.cwd.as_deref(), ""));
    request.env = asked.env.unwrap_or_default();
    request.user = (asked.sudo == Some(true)).then(|| ROOT.into());
    request.timeout = asked.timeout.map(seconds);
    (request.stdin, request.keep_output) = (asked.attach_stdin == Some(true), true);
    let (command, reader) = launch(&door, &session, request).await?;
    let first = record(&session, &CommandInfo { exit: None, ..command.info() });
    if !waits {
        return Ok(Json(first).into_response());
    }
    let last = async move { json_lines([record(&session, &command.wait().await)]) };
    let lines =
        iter([json_lines([first])]).chain(iter(has_logs.then_some(reader)).flat_map(logs::lines));
    Ok(streamed(LINES, lines.chain(once(last))))
}

pub async fn list(Running(session): Running) -> Reply {
    let own = session.sandbox.commands.list().into_iter().filter(is_in(&session));
    Ok(Json(json!({ "commands": own.map(|info| shape(&session, &info)).collect::<Vec<_>>() })))
}

pub async fn get(
    session: Session,
    Last(id): Last,
    Query(Waiting { wait }): Query<Waiting>,
) -> Reply {
    let command = find(&session, &id)?;
    let info = if wait { command.wait().await } else { command.info() };
    Ok(Json(record(&session, &info)))
}

pub async fn logs(session: Session, Last(id): Last) -> Outcome<Response> {
    Ok(streamed(LINES, logs::lines(find(&session, &id)?.output(0)?)))
}

pub async fn kill(
    door: Door,
    Running(session): Running,
    Last(id): Last,
    Document(Kill { signal }): Document<Kill>,
) -> Reply {
    find(&session, &id)?;
    door.change(|_, _| async move {
        // The launcher of `as_user` passes signals on, and its command must not get them twice.
        let info = match signal == Signal::KILL.as_raw() {
            true => session.sandbox.commands.signal(&id, None).await?,
            false => session.sandbox.commands.signal_first_process(&id, signal).await?,
        };
        Ok(record(&session, &info))
    })
    .await
    .map(Json)
}

/// With no data, it only asks how much has gone in.
pub async fn send_input(
    door: Door,
    Running(session): Running,
    Last(id): Last,
    Document(Input { data, offset, close }): Document<Input>,
) -> Reply {
    let command = find(&session, &id)?;
    let data = STANDARD.decode(data).map_err(|_| Error::invalid("data is not base64"))?;
    door.change(|_, cancel| async move {
        let sent = if !command.takes_input() {
            Err(Error::invalid("the command's standard input is not open"))
        } else if data.is_empty() && !close {
            Ok(())
        } else {
            command.send_input_at(offset, iter([Ok(data.into())]), close, &cancel).await
        };
        sent.map_err(|error| match command.takes_input() {
            true => error.into(),
            false => Failure::new(400, "command_stdin_unavailable", error),
        })?;
        Ok(json!({ "bytesWritten": command.input_bytes() }))
    })
    .await
    .map(Json)
}
