//! Reading one reply. A body that ends before its framing does is a fault, never a short success.
//!
//! A read that is stopped consumes nothing, so the same reply can be read on afterwards.

use httparse::Status;
use sandbank_api::local::KEY_VARIABLE;
use sandbank_api::{Error, ErrorCode, frame};
use serde::de::DeserializeOwned;

use super::Tunnel;
use super::connection::Connection;
use crate::Client;
use crate::call::{Attempt, Call, Fault};

/// The longest line or frame, and the longest error. Far above any that a server sends.
const MAX_RECORD_BYTES: usize = 64 * 1024 * 1024;
const READ_BYTES: usize = 16 * 1024;

pub(crate) struct Reply {
    client: Client,
    /// Goes back to the pool at the end of the body; is closed if the reply is dropped sooner.
    connection: Option<Connection>,
    reusable: bool,
    headers: Vec<(String, String)>,
    framing: Framing,
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Length(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

fn not_understood(what: impl std::fmt::Display) -> Fault {
    let message = format!("the reply is not Sandbank's ({what}); check the server's URL");
    Fault::Broken(Error::new(ErrorCode::Unavailable, message))
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Attempt<T> {
    serde_json::from_slice(json).map_err(not_understood)
}

impl Reply {
    /// Reads the head; a status of failure becomes its error. `keep_waiting` is asked at a timeout.
    pub(super) fn receive(
        client: &Client,
        call: &Call,
        mut connection: Connection,
        sent_whole: bool,
        keep_waiting: &mut dyn FnMut() -> bool,
    ) -> Attempt<Self> {
        let (status, headers) = loop {
            match take_head(&mut connection)? {
                Some((100 | 102..200, _)) => {}
                Some(head) => break head,
                None => match connection.fill(call) {
                    Err(Fault::Idle(_)) if keep_waiting() => {}
                    result => result?,
                },
            }
        };
        let (client, connection) = (client.clone(), Some(connection));
        let mut reply =
            Self { client, connection, reusable: false, headers, framing: Framing::Length(0) };
        if status == 101 {
            return Ok(reply);
        }
        let has = |name, token: &str| {
            reply.header(name).is_some_and(|value| value.eq_ignore_ascii_case(token))
        };
        let (closing, chunked) = (has("connection", "close"), has("transfer-encoding", "chunked"));
        reply.reusable = sent_whole && !closing;
        reply.framing = match reply.number("content-length") {
            _ if chunked => Framing::ChunkSize,
            Some(length) => Framing::Length(length),
            None => return Err(foreign_status(status)),
        };
        if status == 200 {
            reply.release_if_done();
            return Ok(reply);
        }
        let body = reply.read_all(call, MAX_RECORD_BYTES)?;
        let mut error: Error = parse(&body).map_err(|_| foreign_status(status))?;
        if error.code == ErrorCode::Unauthorized && !error.message.contains(KEY_VARIABLE) {
            error.message += &format!("; set {KEY_VARIABLE} to the server's key");
        }
        Err(Fault::Final(error))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.header(name)?.parse().ok()
    }

    fn release_if_done(&mut self) {
        if self.framing == Framing::Length(0)
            && let Some(connection) = self.connection.take().filter(|_| self.reusable)
        {
            self.client.pool().put(connection);
        }
    }

    /// Reads some of the body. Gives 0 only at its proper end, or if `into` is empty.
    pub fn read(&mut self, call: &Call, into: &mut [u8]) -> Attempt<usize> {
        let mut count = 0;
        while count == 0 && !into.is_empty() {
            let Some(connection) = &mut self.connection else { break };
            self.framing = match self.framing {
                Framing::Length(left) | Framing::Chunk(left) => {
                    let most = left.min(into.len() as u64) as usize;
                    count = connection.read(call, &mut into[..most])?;
                    match (self.framing, left - count as u64) {
                        (Framing::Length(_), left) => Framing::Length(left),
                        (_, 0) => Framing::ChunkEnd,
                        (_, left) => Framing::Chunk(left),
                    }
                }
                between => match take_framing_line(connection, between)? {
                    Some(next) => next,
                    None => connection.fill(call).map(|()| between)?,
                },
            };
            self.release_if_done();
        }
        Ok(count)
    }

    /// Adds some of the body to `bytes`, and says how much.
    fn read_more(&mut self, call: &Call, bytes: &mut Vec<u8>, wanted: usize) -> Attempt<usize> {
        let length = bytes.len();
        let left = if let Framing::Length(left) = self.framing { left } else { u64::MAX };
        bytes.resize(length + left.min(wanted as u64) as usize, 0);
        let result = self.read(call, &mut bytes[length..]);
        bytes.truncate(length + result.as_ref().map_or(0, |count| *count));
        result
    }

    fn read_all(&mut self, call: &Call, limit: usize) -> Attempt<Vec<u8>> {
        let mut body = Vec::new();
        while self.read_more(call, &mut body, READ_BYTES)? > 0 {
            if body.len() > limit {
                return Err(not_understood("it is too long"));
            }
        }
        Ok(body)
    }

    pub fn json<T: DeserializeOwned>(mut self, call: &Call) -> Attempt<T> {
        parse(&self.read_all(call, usize::MAX)?)
    }

    pub fn tunnel(self) -> Attempt<Tunnel> {
        let upgraded = self.header("upgrade").is_some();
        let connection = self.connection.filter(|_| upgraded);
        connection.map(Tunnel).ok_or_else(|| not_understood("the connection was not upgraded"))
    }

    pub fn records(self) -> Records {
        Records { reply: self, bytes: Vec::new(), taken: 0 }
    }
}

/// A failure that did not come from Sandbank's own code, but from a proxy or the HTTP layer.
fn foreign_status(status: u16) -> Fault {
    let refusal = |code, what| Fault::Final(Error::new(code, format!("{what} (HTTP {status})")));
    match status {
        401 | 403 | 407 => {
            refusal(ErrorCode::Unauthorized, "the server, or a proxy, denied access")
        }
        413 | 414 | 431 => refusal(ErrorCode::LimitExceeded, "the request is too large"),
        300..500 => Fault::Final(not_understood(format_args!("HTTP {status}")).into_error()),
        _ => not_understood(format_args!("HTTP {status}")),
    }
}

type Head = (u16, Vec<(String, String)>);

fn take_head(connection: &mut Connection) -> Attempt<Option<Head>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Response::new(&mut headers);
    let Status::Complete(length) = head.parse(connection.unread()).map_err(not_understood)? else {
        return Ok(None);
    };
    let owned = |header: &httparse::Header| {
        (header.name.to_owned(), String::from_utf8_lossy(header.value).into_owned())
    };
    let head = (head.code.unwrap_or_default(), head.headers.iter().map(owned).collect());
    connection.consume(length);
    Ok(Some(head))
}

/// Takes one of the lines between the chunks, if it is all there, and says what follows it.
fn take_framing_line(connection: &mut Connection, at: Framing) -> Attempt<Option<Framing>> {
    let unread = connection.unread();
    let Some(end) = unread.iter().position(|byte| *byte == b'\n') else { return Ok(None) };
    let line = &unread[..=end];
    let next = match (at, httparse::parse_chunk_size(line)) {
        (Framing::ChunkEnd, _) if line == b"\r\n" => Framing::ChunkSize,
        (Framing::Trailers, _) if line == b"\r\n" => Framing::Length(0),
        (Framing::Trailers, _) => Framing::Trailers,
        (Framing::ChunkSize, Ok(Status::Complete((_, 0)))) => Framing::Trailers,
        (Framing::ChunkSize, Ok(Status::Complete((_, size)))) => Framing::Chunk(size),
        _ => return Err(not_understood("a chunk is malformed")),
    };
    connection.consume(end + 1);
    Ok(Some(next))
}

/// A body of lines or frames. Each such stream has a last record, so its bare end is a fault.
pub(crate) struct Records {
    reply: Reply,
    bytes: Vec<u8>,
    taken: usize,
}

impl Records {
    /// Reads until `length_of` can tell how long the next record is, and all of it is there.
    fn take(&mut self, call: &Call, length_of: impl Fn(&[u8]) -> Option<usize>) -> Attempt<&[u8]> {
        call.check()?;
        loop {
            let waiting = &self.bytes[self.taken..];
            let length = length_of(waiting);
            if let Some(length) = length.filter(|length| *length <= waiting.len()) {
                self.taken += length;
                return Ok(&self.bytes[self.taken - length..self.taken]);
            }
            if length.unwrap_or(waiting.len()) > MAX_RECORD_BYTES {
                return Err(not_understood("a record is too long"));
            }
            let wanted = length.map_or(0, |length| length - waiting.len()).max(READ_BYTES);
            self.bytes.drain(..std::mem::take(&mut self.taken));
            if self.reply.read_more(call, &mut self.bytes, wanted)? == 0 {
                return Err(Fault::broken("the stream ended early"));
            }
        }
    }

    pub fn line<T: DeserializeOwned>(&mut self, call: &Call) -> Attempt<T> {
        loop {
            // A long line arrives in many pieces, and each is searched once.
            let searched = std::cell::Cell::new(0);
            let end = |bytes: &[u8]| {
                let start = searched.replace(bytes.len());
                Some(start + bytes[start..].iter().position(|byte| *byte == b'\n')? + 1)
            };
            match self.take(call, end)? {
                // A keep-alive.
                b"\n" => {}
                line => return parse(line),
            }
        }
    }

    pub fn frame(&mut self, call: &Call) -> Attempt<(Option<frame::FrameKind>, &[u8])> {
        let header = |bytes: &[u8]| bytes.first_chunk().copied().map(frame::decode_header);
        let bytes = self.take(call, |bytes| Some(frame::HEADER_BYTES + header(bytes)?.1))?;
        Ok((header(bytes).and_then(|(kind, _)| kind), &bytes[frame::HEADER_BYTES..]))
    }

    /// After the last record: reads the end of the body, so that the connection can be used again.
    pub fn finish(mut self) {
        let control = crate::Control::default();
        let call = Call::new(&control).with_limit(Some(std::time::Duration::from_millis(5)));
        let _ = self.reply.read(&call, &mut [0]);
    }
}
