//! Sending one request. A body that is stopped is left unfinished, so it can never be committed.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};

use sandbank_api::limits::MAX_JSON_BYTES;
use sandbank_api::{Error, ErrorCode, Result, header};
use serde::Serialize;

use super::connection::Connection;
use super::reply::Reply;
use crate::Client;
use crate::call::{Attempt, Call, Fault};
use crate::operation::Operation;

pub(crate) struct Request<'a> {
    pub method: &'static str,
    /// The path and the query, already escaped.
    pub target: String,
    pub payload: Payload<'a>,
    pub patience: Patience,
}

/// For how many further timeouts to await a reply while the server says that it is at work.
#[derive(Clone, Copy)]
pub(crate) struct Patience(u32);

impl Patience {
    pub const NONE: Self = Self(0);
    /// The server says the same while it waits for the end of a body that is stuck on the way.
    pub const AFTER_A_LARGE_BODY: Self = Self(10);
    pub const UNLIMITED: Self = Self(u32::MAX);
}

pub(crate) enum Payload<'a> {
    Empty,
    /// None, and the connection is to become a tunnel.
    Upgrade,
    Json(Vec<u8>),
    /// `done` and `total` place these bytes in the whole transfer, for the progress callback.
    Sized {
        span: Span<'a>,
        done: u64,
        total: Option<u64>,
    },
    /// Of unknown length, written by a function.
    Stream {
        produce: &'a mut dyn FnMut(&mut dyn Write) -> Result<()>,
        repeatable: bool,
    },
}

/// Bytes that can be sent again.
#[derive(Clone, Copy)]
pub(crate) enum Span<'a> {
    Memory(&'a [u8]),
    File { file: &'a File, offset: u64, length: u64 },
}

impl Span<'_> {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File { length, .. } => *length,
        }
    }

    /// At most `most` bytes, from `start` on.
    pub fn part(self, start: u64, most: u64) -> Self {
        let length = most.min(self.len() - start);
        match self {
            Self::Memory(bytes) => Self::Memory(&bytes[start as usize..][..length as usize]),
            Self::File { file, offset, .. } => Self::File { file, offset: offset + start, length },
        }
    }
}

/// `path`, with `fields` as its query.
pub(crate) fn query(mut path: String, fields: &impl Serialize) -> Result<String> {
    path.push('?');
    serde_html_form::push_to_string(&mut path, fields)
        .map_err(|error| Error::invalid(format!("cannot spell the request: {error}")))?;
    Ok(path)
}

/// An id, escaped so that it stays one segment of a path.
pub(crate) fn segment(id: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    if id.is_empty() { escape(b' ') } else { id.bytes().map(escape).collect() }
}

impl<'a> Request<'a> {
    pub fn new(method: &'static str, target: String) -> Self {
        Self { method, target, payload: Payload::Empty, patience: Patience::UNLIMITED }
    }

    pub fn get(target: String) -> Self {
        Self::new("GET", target)
    }

    pub fn post(target: String, body: &impl Serialize) -> Result<Self> {
        let request = Self::post_large(target, body)?;
        match &request.payload {
            Payload::Json(json) if json.len() > MAX_JSON_BYTES => {
                let message =
                    format!("the request has {} bytes; the limit is {MAX_JSON_BYTES}", json.len());
                Err(Error::new(ErrorCode::LimitExceeded, message))
            }
            _ => Ok(Self { patience: Patience::UNLIMITED, ..request }),
        }
    }

    pub fn post_large(target: String, body: &impl Serialize) -> Result<Self> {
        let json = serde_json::to_vec(body)
            .map_err(|error| Error::invalid(format!("cannot spell the request: {error}")))?;
        Ok(Self::new("POST", target).carrying(Payload::Json(json), Patience::AFTER_A_LARGE_BODY))
    }

    pub fn carrying(self, payload: Payload<'a>, patience: Patience) -> Self {
        Self { payload, patience, ..self }
    }

    pub fn is_repeatable(&self) -> bool {
        !matches!(self.payload, Payload::Stream { repeatable: false, .. })
    }

    fn transmit(
        &mut self,
        call: &Call,
        connection: &mut Connection,
        mut head: String,
    ) -> Attempt<()> {
        let _ = match &self.payload {
            Payload::Empty if self.method == "GET" => Ok(()),
            Payload::Empty => write!(head, "content-length: 0\r\n"),
            Payload::Upgrade => write!(head, "connection: upgrade\r\nupgrade: sandbank-tunnel\r\n"),
            Payload::Json(json) => {
                write!(head, "content-type: application/json\r\ncontent-length: {}\r\n", json.len())
            }
            Payload::Sized { span, .. } => write!(head, "content-length: {}\r\n", span.len()),
            Payload::Stream { .. } => write!(head, "transfer-encoding: chunked\r\n"),
        };
        head.push_str("\r\n");
        let head = head.as_bytes();
        match &mut self.payload {
            Payload::Empty | Payload::Upgrade => connection.send(call, [head]),
            Payload::Json(json) => connection.send(call, [head, json]),
            Payload::Sized { span, done, total } => {
                send_span(call, connection, head, *span, &|sent| call.report(*done + sent, *total))
            }
            Payload::Stream { produce, .. } => {
                connection.send(call, [head])?;
                let mut chunks = Chunks { call, connection, sent: 0, fault: None };
                let produced = produce(&mut chunks);
                chunks.fault.map_or(produced.map_err(Fault::Stopped), Err)?;
                call.check_now()?;
                connection.send(call, [b"0\r\n\r\n"])
            }
        }
    }
}

fn send_span(
    call: &Call,
    connection: &mut Connection,
    mut head: &[u8],
    span: Span,
    report: &dyn Fn(u64) -> Result<()>,
) -> Attempt<()> {
    let mut sent = 0;
    let mut end_reported = false;
    loop {
        let piece = span.part(sent, call.piece_bytes() as u64);
        // The last piece is reported first, while an error from the callback can still stop it.
        if !end_reported && sent + piece.len() == span.len() {
            report(span.len())?;
            end_reported = true;
        }
        call.check()?;
        sent += match piece {
            Span::Memory(bytes) => connection.send(call, [head, bytes]).map(|()| bytes.len())?,
            Span::File { file, offset, length } => {
                connection.send(call, [head])?;
                connection.send_file(call, file, offset, length as usize)?
            }
        } as u64;
        if sent == span.len() {
            return Ok(());
        }
        head = &[];
        report(sent)?;
        connection.expect_silence()?;
    }
}

/// Writes a chunked body, and keeps the fault that `io::Error` cannot carry.
struct Chunks<'a> {
    call: &'a Call<'a>,
    connection: &'a mut Connection,
    sent: u64,
    fault: Option<Fault>,
}

impl Chunks<'_> {
    fn send(&mut self, piece: &[u8]) -> Attempt<()> {
        self.call.check()?;
        self.connection.expect_silence()?;
        let size = format!("{:x}\r\n", piece.len());
        self.connection.send(self.call, [size.as_bytes(), piece, b"\r\n"])?;
        self.sent += piece.len() as u64;
        Ok(self.call.report(self.sent, None)?)
    }
}

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(self.call.piece_bytes())];
        if self.fault.is_none() && !piece.is_empty() {
            self.fault = self.send(piece).err();
        }
        self.fault.as_ref().map_or(Ok(piece.len()), |_| Err(Error::cancelled().into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Client {
    /// Sends `request` once, and reads the head of a successful reply.
    pub(crate) fn send(
        &self,
        call: &Call,
        request: &mut Request,
        mut operation: Option<&mut Operation>,
    ) -> Attempt<Reply> {
        call.check().map_err(Fault::Final)?;
        let endpoint = self.endpoint();
        let mut connection = self.pool().take().map_or_else(|| endpoint.connect(call), Ok)?;
        let Request { method, target, .. } = &request;
        let mut head =
            format!("{method} {}{target} HTTP/1.1\r\n{}", endpoint.prefix, connection.headers);
        if let Some(operation) = &mut operation {
            let _ = write!(head, "{}: {}\r\n", header::OPERATION, operation.begin_sending());
        }
        match request.transmit(call, &mut connection, head) {
            Ok(()) => {}
            Err(Fault::Broken(error)) => {
                return Err(match Reply::receive(self, call, connection, false, &mut || false) {
                    Err(refusal @ Fault::Final(_)) => refusal,
                    _ => Fault::Broken(error),
                });
            }
            Err(fault) => return Err(fault),
        }
        if let Some(operation) = &mut operation {
            operation.sent_whole = true;
        }
        let Patience(mut patience) = request.patience;
        Reply::receive(self, call, connection, true, &mut || {
            let allowed = patience > 0;
            patience = patience.saturating_sub(1);
            allowed && operation.as_ref().is_some_and(|operation| operation.is_running(call))
        })
    }
}
