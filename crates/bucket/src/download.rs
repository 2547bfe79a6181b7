//! A range of one version, checked and taken up again where it broke.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use reqwest::Response;
use sandbank_api::{Context, ErrorCode, Result};

use crate::body::split;
use crate::http::{TRIES, backoff, next_chunk};
use crate::request::{Reply, SILENCE, garbled};
use crate::store::Store;
use crate::{Content, Object};

const FETCHED_AT_ONCE: u64 = 16 << 20;

struct Download {
    key: String,
    version: String,
    left: Range<u64>,
    response: Option<Response>,
    /// Since the last byte.
    failures: u32,
}

pub async fn start(
    store: Arc<dyn Store>,
    key: String,
    version: String,
    range: Range<u64>,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let mut download = Download { key, version, left: range, response: None, failures: 0 };
    let first = download.next(&*store).await?;
    let rest = stream::try_unfold((download, store), |(mut download, store)| async {
        Ok(download.next(&*store).await?.map(|chunk| (chunk, (download, store))))
    });
    Ok(stream::iter(first.map(Ok)).chain(rest).boxed())
}

/// The content, in a temporary file with no name, for a copy that the store cannot make.
pub async fn to_file(store: &dyn Store, source: &Object) -> Result<Content> {
    const STEP: &str = "keeping a copy of a file from the store";
    let file = Arc::new(tempfile::tempfile().during(STEP)?);
    for range in split(0..source.size, FETCHED_AT_ONCE) {
        let (bytes, file) = (whole(store, source, range).await?, file.clone());
        tokio::task::spawn_blocking(move || (&*file).write_all(&bytes))
            .await
            .typed()?
            .during(STEP)?;
    }
    Ok(Content { file, size: source.size })
}

/// A range that is small enough to hold.
async fn whole(store: &dyn Store, object: &Object, range: Range<u64>) -> Result<Vec<u8>> {
    let (key, version) = (object.key.clone(), object.version.clone());
    let mut download = Download { key, version, left: range, response: None, failures: 0 };
    let mut bytes = Vec::new();
    while let Some(chunk) = download.next(store).await? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

impl Download {
    async fn next(&mut self, store: &dyn Store) -> Result<Option<Bytes>> {
        while !self.left.is_empty() {
            if self.response.is_none() {
                let reply = store.open(&self.key, &self.version, &self.left).await?;
                self.response = body_of(reply, &self.left);
            }
            let left = self.left.end - self.left.start;
            let chunk = match &mut self.response {
                Some(response) => next_chunk(response, SILENCE).await,
                None => Err(garbled("range")),
            };
            let error = match chunk {
                Ok(Some(chunk)) if chunk.len() as u64 <= left => {
                    self.left.start += chunk.len() as u64;
                    self.failures = 0;
                    return Ok(Some(chunk));
                }
                Ok(_) => garbled("length"),
                Err(error) => error,
            };
            self.response = None;
            // Silence has used up much of the caller's patience already.
            self.failures += if error.code == ErrorCode::Timeout { TRIES - 1 } else { 1 };
            if self.failures >= TRIES {
                return Err(error);
            }
            tokio::time::sleep(backoff(self.failures)).await;
        }
        Ok(None)
    }
}

/// `None` unless the reply says that it holds just `range`.
fn body_of(reply: Reply, range: &Range<u64>) -> Option<Response> {
    let (length, expected) = (reply.needed::<u64>("content-length").ok(), range.end - range.start);
    let is_right = match reply.header("content-range") {
        Some(given) => {
            given.starts_with(&format!("bytes {}-{}/", range.start, range.end - 1))
                && length.is_none_or(|length| length == expected)
        }
        // The whole object.
        None => reply.status == 200 && range.start == 0 && length == Some(expected),
    };
    reply.unread.filter(|_| is_right)
}
