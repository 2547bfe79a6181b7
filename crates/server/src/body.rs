//! Requests' bodies, as every front door reads them.

use std::io::Write;

use axum::extract::Request;
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures_util::StreamExt;
use futures_util::stream::try_unfold;
use sandbank_api::{Error, ErrorCode, Result};
use sandbank_engine::{Engine, Outflow};
use serde::de::DeserializeOwned;

/// JSON larger than this is parsed off the runtime.
const SMALL_JSON_BYTES: usize = 64 * 1024;
/// How much is inflated before other tasks get a turn.
const INFLATED_BYTES: usize = 256 * 1024;

/// The body as it arrives. It fails if it breaks off, or stays silent for too long.
pub fn chunks(request: Request, engine: &Engine) -> Outflow<Bytes> {
    let limit = engine.settings().upload_expiry;
    let chunks = try_unfold(request.into_body().into_data_stream(), move |mut body| async move {
        let broken =
            |cause| Error::new(ErrorCode::Unavailable, format!("the request's body {cause}"));
        match tokio::time::timeout(limit, body.next()).await {
            Ok(Some(Ok(chunk))) => Ok(Some((chunk, body))),
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) => Err(broken("broke off")),
            Err(_) => Err(broken("was silent for longer than the server's upload_expiry")),
        }
    });
    chunks.boxed()
}

/// The bytes of a JSON body, up to `limit`.
pub async fn whole(mut chunks: Outflow<Bytes>, limit: usize) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    while let Some(chunk) = chunks.next().await.transpose()? {
        if json.len() + chunk.len() > limit {
            let message = format!("the request's JSON is larger than the limit of {limit} bytes");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        json.extend_from_slice(&chunk);
    }
    Ok(json)
}

/// A JSON body of up to `limit` bytes. An empty one counts as `{}`.
pub async fn json<T: DeserializeOwned>(chunks: Outflow<Bytes>, limit: usize) -> Result<T> {
    let json = whole(chunks, limit).await?;
    match json.len() {
        0 => parse(b"{}"),
        1..=SMALL_JSON_BYTES => parse(&json),
        _ => tokio::task::block_in_place(|| parse(&json)),
    }
}

/// Its error names the field at fault.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let wrong = |error: &dyn std::fmt::Display| {
        Error::invalid(format!("the request's JSON is wrong: {error}"))
    };
    let mut reader = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| wrong(&error))?;
    reader.end().map_err(|error| wrong(&error))?;
    Ok(value)
}

/// The fields of a request's query. Its error names the one at fault.
pub fn query<T: DeserializeOwned>(uri: &axum::http::Uri) -> Result<T> {
    let fields = serde_html_form::Deserializer::from_bytes(uri.query().unwrap_or("").as_bytes());
    let parsed = serde_path_to_error::deserialize(fields);
    parsed.map_err(|error| Error::invalid(format!("the query is wrong: {error}")))
}

/// Undoes gzip in bounded pieces. A stream that is cut short or damaged ends in an error.
pub fn gunzip(chunks: Outflow<Bytes>) -> Outflow<Bytes> {
    let damaged = |error| Error::invalid(format!("the request's body is not whole gzip: {error}"));
    let start = Some((chunks, Bytes::new(), MultiGzDecoder::new(Vec::new())));
    let pieces = try_unfold(start, move |state| async move {
        let Some((mut chunks, mut rest, mut decoder)) = state else { return Ok(None) };
        while decoder.get_ref().len() < INFLATED_BYTES {
            if !rest.is_empty() {
                match decoder.write(&rest).map_err(damaged)? {
                    0 => return Err(damaged(std::io::ErrorKind::InvalidData.into())),
                    taken => rest = rest.slice(taken..),
                }
            } else if !decoder.get_ref().is_empty() {
                break;
            } else if let Some(chunk) = chunks.next().await.transpose()? {
                rest = chunk;
            } else {
                return Ok(Some((decoder.finish().map_err(damaged)?.into(), None)));
            }
        }
        tokio::task::yield_now().await;
        let piece = std::mem::take(decoder.get_mut());
        Ok(Some((piece.into(), Some((chunks, rest, decoder)))))
    });
    pieces.boxed()
}
