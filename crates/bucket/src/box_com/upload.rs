//! Sending content to Box: in one request, or in the parts of a session.

use std::ops::Range;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, SecondsFormat};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use ring::digest::{Context, Digest, SHA1_FOR_LEGACY_USE_ONLY};
use sandbank_api::{ErrorCode, Result};
use serde_json::{Value, json};

use super::items::{FIELDS, Item, split_key};
use super::{BoxCom, checked, parsed, with_json};
use crate::body::{Body, split};
use crate::note::Note;
use crate::request::{Reply, Request, below, garbled, hex};
use crate::{Condition, Content, Target};

/// Box takes sessions from 20 MB, and single requests up to 50 MB.
const LARGEST_SINGLE_UPLOAD: u64 = 32 << 20;
const PARTS_AT_ONCE: usize = 4;
const COMMIT_WAIT: Duration = Duration::from_secs(300);

/// The SHA-1 by which Box checks what it has received.
pub struct Sha1(Digest);

impl Sha1 {
    async fn of(body: Body) -> Result<Self> {
        let add = |mut context: Context, chunk: bytes::Bytes| async move {
            context.update(&chunk);
            Ok(context)
        };
        Ok(Self(
            body.chunks().try_fold(Context::new(&SHA1_FOR_LEGACY_USE_ONLY), add).await?.finish(),
        ))
    }

    pub async fn whole(content: Option<&Content>) -> Result<Self> {
        Self::of(Body::whole(content).await?).await
    }

    pub fn hex(&self) -> String {
        hex(self.0)
    }

    fn header(&self) -> String {
        format!("sha={}", BASE64_STANDARD.encode(self.0))
    }
}

impl BoxCom {
    fn upload_request(&self, method: Method, path: &str) -> Request {
        Request::new(method, below(&self.upload, path))
    }

    /// As a new version of `old`, or as a new file. The last reply, whatever its status.
    pub(super) async fn upload(
        &self,
        content: Option<&Content>,
        sha1: &Sha1,
        old: Option<&Item>,
        target: &Target<'_>,
    ) -> Result<Reply> {
        let name = split_key(target.key).1;
        let parent = if old.is_none() { Some(self.parent_id(target.key).await?) } else { None };
        let path = old.map_or("files".to_owned(), Item::path);
        let mut attributes = json!({});
        if let Some(ns) = target.attributes.modified_ns {
            let time =
                DateTime::from_timestamp_nanos(ns).to_rfc3339_opts(SecondsFormat::Secs, false);
            attributes["content_modified_at"] = time.into();
        }
        let etag =
            old.and_then(|old| old.etag.as_ref()).filter(|_| target.condition != Condition::Any);
        let last = |path: &str| {
            let request = self.upload_request(Method::POST, path).query("fields", FIELDS);
            etag.into_iter().fold(request, |request, etag| request.header("if-match", etag))
        };

        let Some(content) = content.filter(|content| content.size > LARGEST_SINGLE_UPLOAD) else {
            attributes["name"] = name.into();
            if let Some(parent) = parent {
                attributes["parent"] = json!({"id": parent});
            }
            // The content cannot hold its own hash.
            let boundary = format!("sandbank{}", sha1.hex());
            let field = format!("--{boundary}\r\nContent-Disposition: form-data; name=");
            let before = format!(
                "{field}\"attributes\"\r\n\r\n{attributes}\r\n{field}\"file\"; filename=\"file\"\r\n\
                 Content-Type: application/octet-stream\r\n\r\n"
            );
            let request = last(&format!("{path}/content"))
                .header("content-type", format!("multipart/form-data; boundary={boundary}"))
                // Box reads a SHA-1 from this header.
                .header("content-md5", sha1.hex())
                .body(
                    Body::whole(content).await?.between(before, format!("\r\n--{boundary}--\r\n")),
                );
            return self.send(request).await;
        };

        let mut plan = json!({"file_size": content.size, "file_name": name});
        if let Some(parent) = parent {
            plan["folder_id"] = parent.into();
        }
        let reply = self
            .send(with_json(
                self.upload_request(Method::POST, &format!("{path}/upload_sessions")),
                plan,
            ))
            .await?;
        if !reply.is_success() {
            return Ok(reply);
        }
        let session: Value = parsed(&reply)?;
        let id = session["id"].as_str().ok_or_else(|| garbled("session"))?;
        let part_size = session["part_size"]
            .as_u64()
            .filter(|size| *size > 0)
            .ok_or_else(|| garbled("part size"))?;
        // Sessions cannot be listed, so there is nothing to note before this. An empty one expires.
        let note = Note::new(target.key).of_upload(id).text();
        target.notes.begin(&note)?;
        let path = format!("files/upload_sessions/{id}");
        let outcome = async {
            let parts: Vec<_> = stream::iter(split(0..content.size, part_size))
                .map(|range| self.upload_part(&path, content, range))
                .buffered(PARTS_AT_ONCE)
                .try_collect()
                .await?;
            let request = last(&format!("{path}/commit"))
                .header("digest", sha1.header())
                .working_on(content.size);
            self.commit(with_json(request, json!({"parts": parts, "attributes": attributes}))).await
        }
        .await;
        let is_over = match &outcome {
            Ok(reply) if matches!(reply.status, 200 | 201) => true,
            Err(error) if error.code == ErrorCode::Timeout => false,
            _ => self.abort(id).await.is_ok(),
        };
        if is_over {
            target.notes.end(&note);
        }
        outcome
    }

    /// Box answers 202 until it has worked through the parts. Giving up means sending them again.
    async fn commit(&self, request: Request) -> Result<Reply> {
        let (deadline, mut was_retried) = (Instant::now() + COMMIT_WAIT + request.patience, false);
        loop {
            let reply = self.send(request.clone()).await?;
            was_retried |= reply.was_retried;
            if reply.status != 202 || Instant::now() >= deadline {
                return Ok(Reply { was_retried, ..reply });
            }
        }
    }

    async fn upload_part(
        &self,
        session: &str,
        content: &Content,
        range: Range<u64>,
    ) -> Result<Value> {
        let body = Body::part(content, range.clone());
        let request = self
            .upload_request(Method::PUT, session)
            .header("content-type", "application/octet-stream")
            .header(
                "content-range",
                format!("bytes {}-{}/{}", range.start, range.end - 1, content.size),
            )
            .header("digest", Sha1::of(body.clone()).await?.header());
        let reply = self.send(request.body(body)).await?;
        if !(reply.was_retried && matches!(reply.status, 409 | 416)) {
            return Ok(parsed::<Value>(&self.checked_change(reply)?)?["part"].take());
        }
        // An earlier try got through, and Box takes no part twice.
        let mut seen = 0;
        loop {
            let request = self.upload_request(Method::GET, &format!("{session}/parts"));
            let request = request.query("limit", "1000").query("offset", &seen.to_string());
            let page: Value = parsed(&self.checked_change(self.send(request).await?)?)?;
            let parts =
                page["entries"].as_array().filter(|parts| !parts.is_empty() && seen < 100_000);
            let parts = parts.ok_or_else(|| garbled("part"))?;
            if let Some(part) = parts.iter().find(|part| part["offset"] == range.start) {
                return Ok(part.clone());
            }
            seen += parts.len();
        }
    }

    pub(super) async fn abort(&self, session: &str) -> Result<()> {
        let reply = self
            .send(self.upload_request(Method::DELETE, &format!("files/upload_sessions/{session}")))
            .await?;
        if matches!(reply.status, 404 | 410) { Ok(()) } else { checked(reply).map(drop) }
    }
}
