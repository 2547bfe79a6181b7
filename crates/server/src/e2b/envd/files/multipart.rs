//! Reads a form part by part, in bounded memory.
//!
//! `multer` takes in all that its source has ready, and would hold a whole batch of small files. So
//! it is given a chunk only when it can get no further without one.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use axum::http::header::CONTENT_DISPOSITION;
use bytes::Bytes;
use futures_util::stream::{poll_fn, try_unfold};
use futures_util::{StreamExt, TryStreamExt};
use multer::{Field, Multipart};
use parking_lot::Mutex;
use percent_encoding::percent_decode;
use sandbank_api::{Error, Result};
use sandbank_engine::{Outflow, Source};

use crate::e2b::envd::caller::text;

/// The most that may come before a part's content.
const MAX_HEAD_BYTES: usize = 1024 * 1024;

pub struct Form {
    parser: Multipart<'static>,
    feeder: Feeder,
}

pub struct Part<'a> {
    field: Field<'static>,
    feeder: &'a mut Feeder,
}

struct Feeder {
    chunks: Outflow<Bytes>,
    /// What the parser's source gives next.
    next: Arc<Mutex<Poll<Option<Bytes>>>>,
    has_ended: bool,
}

impl Form {
    pub fn new(content_type: &str, chunks: Outflow<Bytes>) -> Result<Self> {
        let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
        let next = Arc::new(Mutex::new(Poll::Pending));
        let feeder = Feeder { chunks, next: Arc::clone(&next), has_ended: false };
        let source = poll_fn(move |_| std::mem::replace(&mut *next.lock(), Poll::Pending));
        Ok(Self { parser: Multipart::new(source.map(Ok::<_, Error>), boundary), feeder })
    }

    /// The part before must have been read to its end.
    pub async fn next_part(&mut self) -> Result<Option<Part<'_>>> {
        let field = self.feeder.feed(|context| self.parser.poll_next_field(context)).await?;
        Ok(field.map(|field| Part { field, feeder: &mut self.feeder }))
    }
}

impl<'a> Part<'a> {
    pub fn name(&self) -> Option<&str> {
        self.field.name()
    }

    /// With its folders. `multer`'s own leaves the escape of a backslash in.
    pub fn file_name(&self) -> Option<String> {
        let disposition = self.field.headers().get(CONTENT_DISPOSITION)?.as_bytes();
        let extended = parameter(disposition, "filename*").and_then(|value| {
            Some(percent_decode(value.splitn(3, |byte| *byte == b'\'').nth(2)?).collect())
        });
        extended.or_else(|| parameter(disposition, "filename")).map(text)
    }

    pub fn content(self) -> impl Source + 'a {
        let chunks = try_unfold(self, |mut part| async move {
            let field = &mut part.field;
            let chunk =
                part.feeder.feed(|context| field.poll_next_unpin(context).map(Option::transpose));
            Ok(chunk.await?.map(|chunk| (chunk, part)))
        });
        chunks.boxed()
    }
}

impl Feeder {
    async fn feed<T>(
        &mut self,
        mut poll: impl FnMut(&mut Context) -> Poll<multer::Result<T>>,
    ) -> Result<T> {
        let mut fed = 0;
        loop {
            if let Poll::Ready(outcome) = poll(&mut Context::from_waker(Waker::noop())) {
                return outcome.map_err(malformed);
            } else if self.has_ended {
                return Err(malformed(multer::Error::IncompleteStream));
            } else if fed > MAX_HEAD_BYTES {
                return Err(malformed(format_args!("{fed} bytes came with no part's content")));
            }
            let chunk = self.chunks.try_next().await?;
            (fed, self.has_ended) = (fed + chunk.as_ref().map_or(0, Bytes::len), chunk.is_none());
            *self.next.lock() = Poll::Ready(chunk);
        }
    }
}

fn malformed(fault: impl std::fmt::Display) -> Error {
    Error::invalid(format!("error reading form: {fault}"))
}

/// A header's parameter. Browsers do not escape backslashes, so one before a plain character stays.
fn parameter(header: &[u8], wanted: &str) -> Option<Vec<u8>> {
    let (mut pairs, mut is_quoted) = (vec![Vec::new()], false);
    let mut bytes = header.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b';' if !is_quoted => pairs.push(Vec::new()),
            b' ' | b'\t' if !is_quoted => {}
            b'\\' if is_quoted => {
                pairs
                    .last_mut()?
                    .push(bytes.next_if(|next| br#"\""#.contains(next)).unwrap_or(byte));
            }
            byte => pairs.last_mut()?.push(byte),
        }
    }
    pairs.into_iter().find_map(|pair| {
        let (name, rest) = pair.split_at_checked(wanted.len())?;
        let value =
            rest.strip_prefix(b"=").filter(|_| name.eq_ignore_ascii_case(wanted.as_bytes()));
        value.map(<[u8]>::to_vec)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::stream::{iter, repeat};

    use super::*;

    const TYPE: &str = "multipart/form-data; boundary=B";
    const PART: &str = "--B\r\nContent-Disposition: form-data; name=file; filename=\"d/a;\\\\b\\c\"\r\n\r\none\r\n-\r\n";

    async fn content(part: Part<'_>) -> Result<Vec<u8>> {
        part.content().map_ok(Vec::from).try_concat().await
    }

    #[tokio::test]
    async fn parts_come_out_whole_however_the_body_is_cut() {
        let body = Bytes::from(format!("{PART}{PART}--B--\r\n"));
        for size in 1..body.len() {
            let chunks: Vec<_> = body.chunks(size).map(|chunk| Ok(body.slice_ref(chunk))).collect();
            let mut form = Form::new(TYPE, iter(chunks).boxed()).unwrap();
            for _ in 0..2 {
                let part = form.next_part().await.unwrap().unwrap();
                assert_eq!(part.file_name().unwrap(), r"d/a;\b\c");
                assert_eq!(content(part).await.unwrap(), b"one\r\n-", "in pieces of {size}");
            }
            assert!(form.next_part().await.unwrap().is_none());
        }
    }

    #[tokio::test]
    async fn the_body_is_read_no_further_than_is_needed() {
        static TAKEN: AtomicUsize = AtomicUsize::new(0);
        let counted = |_: &_| _ = TAKEN.fetch_add(1, Ordering::Relaxed);
        let mut form = Form::new(TYPE, repeat(Ok(PART.into())).inspect(counted).boxed()).unwrap();
        content(form.next_part().await.unwrap().unwrap()).await.unwrap();
        assert_eq!(TAKEN.load(Ordering::Relaxed), 2);
        let mut endless = Form::new(TYPE, repeat(Ok(vec![b'x'; 1 << 18].into())).boxed()).unwrap();
        assert!(endless.next_part().await.is_err());
    }
}
