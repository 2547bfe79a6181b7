//! Replies: errors, files, and streams.

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use futures_util::stream::unfold;
use futures_util::{Stream, StreamExt};
use sandbank_api::{Compression, Error, FileInfo, ListLine, header};
use sandbank_engine::{FileContent, Outflow};
use serde::Serialize;

pub const BYTES: &str = "application/octet-stream";
pub const LINES: &str = "application/x-ndjson";

pub type Reply<T> = Result<Json<T>, Failure>;

pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.code.http_status());
        // The copy is for the log.
        (
            status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            Extension(self.0.clone()),
            Json(self.0),
        )
            .into_response()
    }
}

/// An error in `body` breaks the connection, so that it can never be taken for data.
pub fn streamed<T: Into<Bytes> + 'static>(
    media_type: &'static str,
    body: impl Stream<Item = Result<T, Error>> + Send + 'static,
) -> Response {
    let headers =
        [(CONTENT_TYPE, media_type), (axum::http::header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, Body::from_stream(body.map(|item| item.map(Into::into)))).into_response()
}

/// One line of JSON for each value.
pub fn json_lines<T: Serialize>(values: impl IntoIterator<Item = T>) -> Result<Vec<u8>, Error> {
    let mut lines = Vec::new();
    for value in values {
        serde_json::to_writer(&mut lines, &value).map_err(std::io::Error::from)?;
        lines.push(b'\n');
    }
    Ok(lines)
}

/// One line for each item, and a last one that says how the stream ended.
pub fn batches_as_lines<T: Send + 'static, Line: Serialize + 'static>(
    batches: Outflow<Vec<T>>,
    line: fn(T) -> Line,
    last_line: fn(Option<Error>) -> Line,
) -> Response {
    let lines = unfold(Some(batches), move |batches| async move {
        let mut batches = batches?;
        Some(match batches.next().await {
            Some(Ok(items)) => (json_lines(items.into_iter().map(line)), Some(batches)),
            ended => (json_lines([last_line(ended.and_then(Result::err))]), None),
        })
    });
    streamed(LINES, lines)
}

pub fn listing(entries: Outflow<Vec<FileInfo>>) -> Response {
    batches_as_lines(entries, ListLine::Entry, |failure| {
        failure.map_or(ListLine::End {}, ListLine::Error)
    })
}

pub fn archive(compression: Compression, bytes: Outflow<Bytes>) -> Response {
    let media_type = match compression {
        Compression::None => "application/x-tar",
        Compression::Gzip => "application/gzip",
        Compression::Zstd => "application/zstd",
    };
    streamed(media_type, bytes)
}

pub fn file(content: FileContent) -> Result<Response, Failure> {
    let version = HeaderValue::try_from(content.version)
        .map_err(|_| Error::internal("a malformed version"))?;
    let mut response = streamed(BYTES, content.bytes);
    let headers = response.headers_mut();
    headers.insert(header::FILE_VERSION, version);
    headers.insert(header::FILE_MODE, content.mode.into());
    headers.insert(header::FILE_MODIFIED, content.modified_ns.into());
    if let Some((size, length)) = content.size.zip(content.length) {
        headers.insert(header::FILE_SIZE, size.into());
        headers.insert(CONTENT_LENGTH, length.into());
    }
    Ok(response)
}
