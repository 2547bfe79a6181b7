//! What is sent to a process: its standard input, or keys for its terminal.

use axum::Json;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use futures_util::StreamExt;
use futures_util::stream::{empty, iter};
use sandbank_api::{Error, ErrorCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Chosen;
use super::table::{Process, Selector};
use crate::e2b::envd::connect::{Call, Events, Messages};
use crate::e2b::envd::{Code, Failure, Result};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Sent {
    process: Selector,
    input: Input,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

#[derive(Deserialize)]
struct Streamed {
    start: Option<Chosen>,
    data: Option<Sent>,
    keepalive: Option<IgnoredAny>,
}

pub async fn send(call: Call, sent: Sent) -> Result<Json<Value>> {
    write(&call, &sent.process.running(&call)?, sent.input).await?;
    Ok(Json(json!({})))
}

pub async fn stream(call: Call, mut messages: Messages) -> Result<Events> {
    let mut process = None;
    loop {
        let message = tokio::select! {
            message = messages.next::<Streamed>() => message?,
            () = call.cancel.cancelled() => return Err(Error::cancelled().into()),
            () = call.sandbox.until_not_running() => return Err(Failure::gone()),
        };
        match (message, &process) {
            (None, _) => return Ok(iter([Ok(vec!["{}".to_owned()])]).boxed()),
            (Some(Streamed { start: Some(start), .. }), _) => {
                process = Some(start.process.running(&call)?);
            }
            (Some(Streamed { data: Some(data), .. }), Some(process)) => {
                write(&call, process, data.input).await?;
            }
            (Some(Streamed { data: Some(_), .. }), None) => {
                return Err(Code::InvalidArgument.with("input came before the start event"));
            }
            (Some(Streamed { keepalive: Some(_), .. }), _) => {}
            _ => return Err(Code::Unimplemented.with("invalid event type")),
        }
    }
}

async fn write(call: &Call, process: &Process, input: Input) -> Result<()> {
    let refusal = |message| Err(Code::Internal.with(message));
    let encoded = match (input.stdin, input.pty, process.listed.has_terminal) {
        (Some(encoded), None, false) | (None, Some(encoded), true) => encoded,
        (Some(_), None, true) => {
            return refusal(
                "error writing to stdin: tty assigned to process — input should be written to the \
                 pty, not the stdin",
            );
        }
        (None, Some(_), false) => {
            return refusal(
                "error writing to tty: tty not assigned to process — input should be written to \
                 the stdin, not the tty",
            );
        }
        _ => return Err(Code::Unimplemented.with("invalid input type: give either stdin or pty")),
    };
    // Protobuf's JSON allows both alphabets, with or without padding.
    let encoded = encoded.trim_end_matches('=');
    let bytes = STANDARD_NO_PAD.decode(encoded).or_else(|_| URL_SAFE_NO_PAD.decode(encoded));
    let bytes = bytes.map_err(|_| Code::InvalidArgument.with("the input is not base64"))?;
    let closed = "error writing to stdin: stdin not enabled or closed";
    if !process.command.takes_input() {
        return refusal(closed);
    }
    match process.command.send_input(iter([Ok(bytes.into())]), false, &call.cancel).await {
        Err(error) if error.code == ErrorCode::InvalidArgument => refusal(closed),
        sent => Ok(sent?),
    }
}

pub async fn close(call: Call, Chosen { process }: Chosen) -> Result<Json<Value>> {
    let process = process.running(&call)?;
    if process.listed.has_terminal {
        return Err(Code::Unknown.with(
            "error closing stdin: cannot close stdin for PTY process — send Ctrl+D (0x04) instead",
        ));
    }
    process.command.send_input(empty(), true, &call.cancel).await?;
    Ok(Json(json!({})))
}
