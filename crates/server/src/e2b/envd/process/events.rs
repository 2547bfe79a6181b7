//! A command's output and its end, as the messages of a stream.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::StreamExt;
use futures_util::stream::{iter, try_unfold};
use sandbank_api::Exit;
use sandbank_engine::{Output, OutputItem, OutputReader};
use serde_json::json;

use super::table::Listed;
use crate::e2b::envd::Failure;
use crate::e2b::envd::connect::Events;

pub const KEEPALIVE: &str = r#"{"event":{"keepalive":{}}}"#;

const PIPE_CHUNK_BYTES: usize = 32 * 1024;
const TERMINAL_CHUNK_BYTES: usize = 16 * 1024;

/// Go's words for the signals that can end a process.
const SIGNALS: [(i32, &str); 23] = [
    (1, "hangup"),
    (2, "interrupt"),
    (3, "quit"),
    (4, "illegal instruction"),
    (5, "trace/breakpoint trap"),
    (6, "aborted"),
    (7, "bus error"),
    (8, "floating point exception"),
    (9, "killed"),
    (10, "user defined signal 1"),
    (11, "segmentation fault"),
    (12, "user defined signal 2"),
    (13, "broken pipe"),
    (14, "alarm clock"),
    (15, "terminated"),
    (16, "stack fault"),
    (24, "CPU time limit exceeded"),
    (25, "file size limit exceeded"),
    (26, "virtual timer expired"),
    (27, "profiling timer expired"),
    (29, "I/O possible"),
    (30, "power failure"),
    (31, "bad system call"),
];

/// For the call that started the process, its timeout is that call's own deadline.
pub fn of(process: &Listed, reader: OutputReader, is_starter: bool) -> Events {
    let start = json!({"event": {"start": {"pid": process.pid}}}).to_string();
    let has_terminal = process.has_terminal;
    let rest = try_unfold(Some(reader), move |reader| async move {
        let Some(mut reader) = reader else { return Ok(None) };
        let messages = match reader.next().await {
            OutputItem::Bytes(_, bytes) if has_terminal => {
                data("pty", &bytes, TERMINAL_CHUNK_BYTES)
            }
            OutputItem::Bytes(Output::Stdout, bytes) => data("stdout", &bytes, PIPE_CHUNK_BYTES),
            OutputItem::Bytes(Output::Stderr, bytes) => data("stderr", &bytes, PIPE_CHUNK_BYTES),
            // Only from before the reader was attached.
            OutputItem::Dropped(_) => Vec::new(),
            OutputItem::Ended(Ok(exit)) if exit.timed_out && is_starter => {
                return Err(Failure::deadline_exceeded());
            }
            OutputItem::Ended(Ok(exit)) => return Ok(Some((vec![end(exit)], None))),
            OutputItem::Ended(Err(_)) => return Err(Failure::gone()),
        };
        Ok(Some((messages, Some(reader))))
    });
    iter([Ok(vec![start])]).chain(rest).boxed()
}

/// Base64 needs no escapes, so the bulk of a stream passes no JSON writer.
fn data(output: &str, bytes: &[u8], chunk_bytes: usize) -> Vec<String> {
    let message =
        |chunk| format!(r#"{{"event":{{"data":{{"{output}":"{}"}}}}}}"#, STANDARD.encode(chunk));
    bytes.chunks(chunk_bytes).map(message).collect()
}

fn end(exit: Exit) -> String {
    let (code, status) = match exit.signal {
        None => (exit.code, format!("exit status {}", exit.code)),
        Some(signal) => match SIGNALS.iter().find(|(number, _)| *number == signal) {
            Some((_, name)) => (-1, format!("signal: {name}")),
            None => (-1, format!("signal: signal {signal}")),
        },
    };
    let mut end = json!({"exitCode": code, "exited": exit.signal.is_none(), "status": status});
    if code != 0 {
        end["error"] = status.into();
    }
    json!({"event": {"end": end}}).to_string()
}
