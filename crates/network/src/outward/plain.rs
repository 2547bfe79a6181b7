//! Passes on plain HTTP/1 requests, judging each by its `Host`. Bodies are spliced, not read.

use std::io;

use httparse::Status;

use super::link::Link;
use super::route::{Claim, Hop};
use crate::greeting::is_token;
use crate::head::{Framing, Head, MALFORMED, write_fields};
use crate::limits;
use crate::relay::Flow;

/// Returns when the rest, if any, is to be relayed unread.
pub async fn send_requests(link: &Link, flow: &mut Flow<'_>) -> io::Result<()> {
    let hop = link.route().ok_or(io::ErrorKind::NotConnected)?.hop;
    // What is not read there would be a request to the proxy itself, for any address at all.
    let is_forwarded = matches!(hop, Hop::Forward(..));
    match send_each(link, &hop, flow).await {
        Ok(()) | Err(Stop::Ended) => Ok(()),
        Err(Stop::Broken(error)) => Err(error),
        Err(Stop::Malformed(reason)) if is_forwarded || link.state.rules.borrow().has_names() => {
            Err(link.refuse(&Claim::Nameless, reason))
        }
        Err(Stop::Malformed(_)) => link.change_claim(&Claim::Nameless).await,
    }
}

enum Stop {
    Ended,
    Broken(io::Error),
    Malformed(&'static str),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

async fn send_each(link: &Link, hop: &Hop, flow: &mut Flow<'_>) -> Result<(), Stop> {
    let mut may_have_upgraded = false;
    while let Some(first) = flow.peek().await? {
        // If the site did not agree, it takes this for a bad request and hangs up.
        if may_have_upgraded && !is_token(&first) && !first.is_ascii_whitespace() {
            return Ok(());
        }
        let head = next(flow, Head::parse).await?;
        link.change_claim(&head.host.clone().map_or(Claim::Nameless, Claim::Name)).await?;
        let written = match hop {
            Hop::Forward(..) if !head.is_forwardable() => {
                return Err(Stop::Malformed("this request needs a connection of its own"));
            }
            Hop::Forward(proxy, host, port) => {
                let port = if *port == 80 { String::new() } else { format!(":{port}") };
                let credentials = proxy.credentials.as_ref().map(|value| value.as_bytes());
                head.for_proxy(&format!("http://{host}{port}"), credentials)
            }
            _ => head.for_site(),
        };
        match head.body {
            Framing::Length(length) => flow.send(head.length, &written, length).await?,
            Framing::Chunked => {
                flow.send(head.length, &written, 0).await?;
                send_chunks(flow).await?;
            }
        }
        may_have_upgraded = head.upgrades;
    }
    Ok(())
}

async fn send_chunks(flow: &mut Flow<'_>) -> Result<(), Stop> {
    loop {
        let (length, size) = next(flow, chunk_size).await?;
        flow.send(length, format!("{size:x}\r\n").as_bytes(), size).await?;
        // After a chunk comes an empty line, and after the last one the trailers first.
        let (length, fields) = next(flow, fields).await?;
        if size > 0 && fields != b"\r\n" {
            return Err(Stop::Malformed(MALFORMED));
        }
        flow.send(length, &fields, 0).await?;
        if size == 0 {
            return Ok(());
        }
    }
}

type Parsed<T> = Result<Option<T>, &'static str>;

/// Reads until `parse` has enough.
async fn next<T>(flow: &mut Flow<'_>, parse: fn(&[u8]) -> Parsed<T>) -> Result<T, Stop> {
    loop {
        if let Some(parsed) = parse(flow.unsent()).map_err(Stop::Malformed)? {
            return Ok(parsed);
        }
        if flow.unsent().len() >= limits::GREETING_BYTES {
            return Err(Stop::Malformed("its HTTP request's head is too long"));
        }
        if flow.read().await? == 0 {
            // Some clients send a spare line end after a body.
            if flow.unsent().trim_ascii().is_empty() {
                return Err(Stop::Ended);
            }
            return Err(Stop::Malformed(MALFORMED));
        }
    }
}

fn chunk_size(bytes: &[u8]) -> Parsed<(usize, u64)> {
    match httparse::parse_chunk_size(bytes).map_err(|_| MALFORMED)? {
        Status::Complete(parsed) => Ok(Some(parsed)),
        Status::Partial => Ok(None),
    }
}

/// The length that they took up, and how they are to be written.
fn fields(bytes: &[u8]) -> Parsed<(usize, Vec<u8>)> {
    let mut fields = [httparse::EMPTY_HEADER; limits::HEADERS];
    match httparse::parse_headers(bytes, &mut fields).map_err(|_| MALFORMED)? {
        Status::Complete((length, fields)) => {
            Ok(Some((length, write_fields(fields.iter().map(|it| (it.name, it.value))))))
        }
        Status::Partial => Ok(None),
    }
}
