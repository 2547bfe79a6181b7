//! Commands, and their output as frames.

use axum::Json;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::stream::{iter, unfold};
use sandbank_api::frame::{self, FrameKind, MEDIA_TYPE};
use sandbank_api::limits::KEEPALIVE_INTERVAL;
use sandbank_api::{
    CommandEvent, CommandInfo, Error, OutputTail, SignalCommand, StartCommand, TerminalSize,
};
use sandbank_engine::{Output, OutputItem, OutputReader};
use serde::Deserialize;
use tokio::sync::oneshot;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::{Document, Id, InSandbox, Incoming, OnCommand, Query, Tracked};
use super::reply::{BYTES, Failure, Reply, streamed};
use crate::routes::{Node, Routes};

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::OfSandbox, routes!(start_command, list_commands))
        .routes(Node::OfSandbox, routes!(run_command))
        .routes(Node::OfSandbox, routes!(get_command))
        .routes(Node::OfSandbox, routes!(read_output))
        .routes(Node::OfSandbox, routes!(read_tail))
        .routes(Node::OfSandbox, routes!(send_stdin))
        .routes(Node::OfSandbox, routes!(signal_command))
        .routes(Node::OfSandbox, routes!(resize_terminal))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Waiting {
    /// Answer only once the command has ended.
    wait: bool,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Replay {
    /// How many bytes of both outputs, dropped ones included, to pass over.
    offset: u64,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Closing {
    /// End the input after these bytes.
    close: bool,
}

/// Starts a command in the background.
#[utoipa::path(post, path = "/commands", request_body = StartCommand, responses((status = OK, body = CommandInfo)))]
async fn start_command(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<StartCommand>,
) -> Reply<CommandInfo> {
    tracked
        .run(|cancel| async move {
            let info = sandbox.commands.start(request, &cancel).await?.0.info();
            sandbox.commands.write_down().await;
            Ok(info)
        })
        .await
}

/// Starts a command and streams all its output.
///
/// The operation ends once the command has started. Hanging up does not end the command.
#[utoipa::path(post, path = "/commands/run", request_body = StartCommand, responses((status = OK, content_type = MEDIA_TYPE)))]
async fn run_command(
    InSandbox(sandbox): InSandbox,
    tracked: Tracked,
    Document(request): Document<StartCommand>,
) -> Result<Response, Failure> {
    let (hand_over, reader) = oneshot::channel();
    let start = |cancel| async move {
        let (command, reader) = sandbox.commands.start(request, &cancel).await?;
        let _ = hand_over.send(reader);
        Ok(command.info())
    };
    let Json(info) = tracked.run(start).await?;
    Ok(frames(info, reader.await.map_err(|_| Error::internal("the command has no reader"))?))
}

/// Lists the commands that run and those that ended last, oldest first.
#[utoipa::path(get, path = "/commands", responses((status = OK, body = Vec<CommandInfo>)))]
async fn list_commands(InSandbox(sandbox): InSandbox) -> Json<Vec<CommandInfo>> {
    Json(sandbox.commands.list())
}

/// Describes a command.
#[utoipa::path(get, path = "/commands/{command}", params(Waiting), responses((status = OK, body = CommandInfo)))]
async fn get_command(
    OnCommand(command): OnCommand,
    Query(Waiting { wait }): Query<Waiting>,
) -> Json<CommandInfo> {
    Json(if wait { command.wait().await } else { command.info() })
}

/// Replays a command's output and follows it to its end.
///
/// Each frame is one byte of kind (1 standard output, 2 standard error, 3 a `CommandEvent` in
/// JSON), four bytes of big-endian length, and the payload.
#[utoipa::path(get, path = "/commands/{command}/output", params(Replay), responses((status = OK, content_type = MEDIA_TYPE)))]
async fn read_output(
    OnCommand(command): OnCommand,
    Query(Replay { offset }): Query<Replay>,
) -> Result<Response, Failure> {
    Ok(frames(command.info(), command.output(offset)?))
}

/// Gives the last 128 KiB of a command's output so far, and waits for no more.
#[utoipa::path(get, path = "/commands/{command}/tail", responses((status = OK, body = OutputTail)))]
async fn read_tail(OnCommand(command): OnCommand) -> Reply<OutputTail> {
    Ok(Json(command.tail().await?))
}

/// Sends the body to a command's standard input.
#[utoipa::path(post, path = "/commands/{command}/stdin", params(Closing), request_body(content_type = BYTES), responses((status = OK)))]
async fn send_stdin(
    OnCommand(command): OnCommand,
    Query(Closing { close }): Query<Closing>,
    tracked: Tracked,
    Incoming(body): Incoming,
) -> Reply<()> {
    tracked.run(|cancel| async move { command.send_input(body, close, &cancel).await }).await
}

/// Signals a command and all its children.
#[utoipa::path(post, path = "/commands/{command}/signal", request_body = SignalCommand, responses((status = OK, body = CommandInfo)))]
async fn signal_command(
    InSandbox(sandbox): InSandbox,
    Id(id): Id,
    tracked: Tracked,
    Document(request): Document<SignalCommand>,
) -> Reply<CommandInfo> {
    tracked.run(|_| async move { sandbox.commands.signal(&id, request.signal).await }).await
}

/// Sets the size of a command's terminal.
#[utoipa::path(post, path = "/commands/{command}/resize", request_body = TerminalSize, responses((status = OK)))]
async fn resize_terminal(
    OnCommand(command): OnCommand,
    tracked: Tracked,
    Document(size): Document<TerminalSize>,
) -> Reply<()> {
    tracked.run(|_| async move { command.resize(size) }).await
}

fn frames(info: CommandInfo, reader: OutputReader) -> Response {
    let rest = unfold(Some(reader), async |reader| {
        let mut reader = reader?;
        Some(match tokio::time::timeout(KEEPALIVE_INTERVAL, reader.next()).await {
            Ok(OutputItem::Bytes(Output::Stdout, bytes)) => {
                (framed(FrameKind::Stdout, &bytes), Some(reader))
            }
            Ok(OutputItem::Bytes(Output::Stderr, bytes)) => {
                (framed(FrameKind::Stderr, &bytes), Some(reader))
            }
            Ok(OutputItem::Dropped(bytes)) => {
                (event(&CommandEvent::Dropped { bytes }), Some(reader))
            }
            Ok(OutputItem::Ended(ended)) => {
                (event(&ended.map_or_else(CommandEvent::Error, CommandEvent::Exited)), None)
            }
            Err(_) => (event(&CommandEvent::Keepalive {}), Some(reader)),
        })
    });
    streamed(MEDIA_TYPE, iter([event(&CommandEvent::Started(info))]).chain(rest))
}

fn event(event: &CommandEvent) -> Result<Vec<u8>, Error> {
    framed(FrameKind::Event, &serde_json::to_vec(event).map_err(std::io::Error::from)?)
}

fn framed(kind: FrameKind, payload: &[u8]) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::with_capacity(frame::HEADER_BYTES + payload.len());
    frame::encode(kind, payload, &mut bytes);
    Ok(bytes)
}
