//! Replies: errors, and streams that stay alive.

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use sandbank_api::Error;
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
