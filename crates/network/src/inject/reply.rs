//! What changes in a reply on its way to the sandbox.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use super::scrub::{Scrubber, Swaps};

const DECODED_PIECE: usize = 64 << 10;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, Failure>;

/// The server's own answer to a request.
pub fn refusal(status: StatusCode, reason: &str) -> Response<Body> {
    let mut reply = Response::new(boxed(Full::from(format!("sandbank: {reason}\n"))));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

/// Fails, with the reason, for a reply that cannot be searched.
pub fn scrub(reply: Response<Incoming>, swaps: Swaps) -> Result<Response<Body>, &'static str> {
    if swaps.0.is_empty() {
        return Ok(reply.map(boxed));
    }
    let (mut head, body) = reply.into_parts();
    let body = if body.is_end_stream() {
        boxed(body)
    } else {
        // A placeholder is not as long as its value, and the length is sent before either is seen.
        head.headers.remove(header::CONTENT_LENGTH);
        let body = decode(body, &mut head.headers)?;
        boxed(Scrubbed { body: Some(body), scrubber: Scrubber::new(swaps.clone()), trailers: None })
    };
    scrub_headers(&mut head.headers, &swaps);
    let reason = head.extensions.get::<ReasonPhrase>();
    if let Some(reason) = reason.and_then(|reason| swaps.apply(reason.as_bytes())) {
        head.extensions.remove::<ReasonPhrase>();
        ReasonPhrase::try_from(reason).map(|reason| head.extensions.insert(reason)).ok();
    }
    Ok(Response::from_parts(head, body))
}

fn boxed(
    body: impl hyper::body::Body<Data = Bytes, Error: Into<Failure>> + Send + 'static,
) -> Body {
    body.map_err(Into::into).boxed_unsync()
}

fn scrub_headers(headers: &mut HeaderMap, swaps: &Swaps) {
    let holds_value = |name: &&HeaderName| {
        swaps.0.iter().map(|swap| swap.needle()).any(|value| {
            name.as_str().as_bytes().windows(value.len()).any(|it| it.eq_ignore_ascii_case(value))
        })
    };
    for name in headers.keys().filter(holds_value).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        if let Some(scrubbed) = swaps.apply(value.as_bytes()) {
            *value = scrubbed.try_into().unwrap_or(HeaderValue::from_static(""));
        }
    }
}

/// The request asked for no compression, but some sites compress all the same.
fn decode(body: Incoming, headers: &mut HeaderMap) -> Result<Body, &'static str> {
    const UNKNOWN: &str = "the reply has an encoding that cannot be searched for secrets";
    let listed = |name| -> Vec<String> {
        let lists = headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        let list = lists.collect::<Vec<_>>().join(",").to_ascii_lowercase();
        let codings = list.split(',').map(str::trim);
        // Sites put a character set here by mistake, and clients ignore it.
        let is_plain = |it: &&str| matches!(*it, "" | "identity" | "none" | "utf-8" | "chunked");
        codings.filter(|it| !is_plain(it)).map(str::to_owned).collect()
    };
    let codings = listed(header::CONTENT_ENCODING);
    if codings.len() > 1 || !listed(header::TRANSFER_ENCODING).is_empty() {
        return Err(UNKNOWN);
    }
    let Some(coding) = codings.first() else { return Ok(boxed(body)) };
    headers.remove(header::CONTENT_ENCODING);
    let packed = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let plain: Pin<Box<dyn AsyncRead + Send>> = match coding.as_str() {
        "gzip" | "x-gzip" => {
            let mut decoder = GzipDecoder::new(packed);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        "zstd" => {
            let mut decoder = ZstdDecoder::new_for_http(packed);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        "deflate" => Box::pin(ZlibDecoder::new(packed)),
        "br" => Box::pin(BrotliDecoder::new(packed)),
        _ => return Err(UNKNOWN),
    };
    let pieces = ReaderStream::with_capacity(plain, DECODED_PIECE);
    Ok(boxed(StreamBody::new(pieces.map_ok(Frame::data))))
}

struct Scrubbed {
    /// None once it has ended.
    body: Option<Body>,
    scrubber: Scrubber,
    trailers: Option<HeaderMap>,
}

impl hyper::body::Body for Scrubbed {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let this = self.get_mut();
        while let Some(body) = &mut this.body {
            let frame = ready!(Pin::new(body).poll_frame(context)).transpose()?;
            let piece = match frame.map(Frame::into_data) {
                Some(Ok(piece)) => this.scrubber.push(piece),
                last => {
                    this.trailers = last.and_then(|last| last.err()?.into_trailers().ok());
                    this.body = None;
                    this.scrubber.finish()
                }
            };
            if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
        Poll::Ready(this.trailers.take().map(|mut trailers| {
            scrub_headers(&mut trailers, &this.scrubber.swaps);
            Ok(Frame::trailers(trailers))
        }))
    }
}
