//! Uploads and copies in parts, none of which is left behind.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};
use quick_xml::escape::escape;
use reqwest::Method;
use sandbank_api::{Error, ErrorCode, Result};

use super::write::Change;
use super::{Dialect, S3, checked, is_missing};
use crate::body::{Body, split};
use crate::note::Note;
use crate::request::{byte_range, unquoted};
use crate::store::Store;
use crate::time::{SECOND_NS, parse_stored};
use crate::xml::Element;
use crate::{Condition, Content, Object, Target};

const SENT_PART: u64 = 16 << 20;
const COPIED_PART: u64 = 128 << 20;
const LARGEST_PART: u64 = 5 << 30;
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 8;
/// The store refuses signatures from a clock that is further off.
const CLOCK_SKEW_NS: u64 = 15 * 60 * SECOND_NS as u64;

#[derive(Clone, Copy)]
pub enum Parts<'a> {
    Sent(&'a Content),
    Copied(&'a Object),
}

impl Parts<'_> {
    fn size(self) -> u64 {
        match self {
            Self::Sent(content) => content.size,
            Self::Copied(source) => source.size,
        }
    }
}

fn part_size(size: u64, usual: u64) -> Result<u64> {
    let part = size.div_ceil(MAX_PARTS).next_multiple_of(1 << 20).max(usual);
    let message = "an object can have at most 10,000 parts of 5 GiB";
    (part <= LARGEST_PART)
        .then_some(part)
        .ok_or_else(|| Error::new(ErrorCode::LimitExceeded, message))
}

fn is_out_of_reach(error: &Error) -> bool {
    matches!(error.code, ErrorCode::Unavailable | ErrorCode::Timeout)
}

impl S3 {
    pub(super) async fn write_in_parts(
        &self,
        parts: Parts<'_>,
        headers: &[(String, String)],
        target: &Target<'_>,
    ) -> Result<Object> {
        let usual = if matches!(parts, Parts::Sent(_)) { SENT_PART } else { COPIED_PART };
        let part_size = part_size(parts.size(), usual)?;
        let (upload, note) = self.begin(headers, target).await?;
        let outcome = async {
            // Parts under way are waited for: one that the store takes after the abort would stay.
            let has_failed = AtomicBool::new(false);
            let ranges = split(0..parts.size(), part_size).zip(1..);
            let etags: Vec<_> = stream::iter(ranges.take_while(|_| !has_failed.load(Relaxed)))
                .map(|(range, number)| self.write_part(parts, target.key, &upload, number, range))
                .buffer_unordered(PARTS_AT_ONCE)
                .inspect_err(|_| has_failed.store(true, Relaxed))
                .collect()
                .await;
            let etags = etags.into_iter().collect::<Result<_>>()?;
            if let Parts::Copied(source) = parts
                && self.dialect != Dialect::Amazon
            {
                // If the store has not checked, the parts could be of two versions.
                let found = self.head(&source.key).await?;
                Condition::Version(source.version.clone()).check(found.as_ref())?;
            }
            self.complete(&upload, etags, parts.size(), target).await
        }
        .await;
        let is_over = match &outcome {
            Ok(_) => true,
            Err(error) => {
                error.code != ErrorCode::Timeout && self.abort(target.key, &upload).await.is_ok()
            }
        };
        if is_over {
            target.notes.end(&note);
        }
        outcome
    }

    /// The upload's id, and the note of it.
    async fn begin(
        &self,
        headers: &[(String, String)],
        target: &Target<'_>,
    ) -> Result<(String, String)> {
        let request = self.request(Method::POST, target.key)?.query("uploads", "");
        let intent = Note::new(target.key);
        target.notes.begin(&intent.text())?;
        let reply = self.send(request.headers(headers).body(Body::default())).await?;
        let was_retried = reply.was_retried;
        let reply = checked(reply).inspect_err(|error| {
            if !was_retried && !is_out_of_reach(error) {
                target.notes.end(&intent.text());
            }
        })?;
        let upload: String =
            Element::parse(&reply.body, "InitiateMultipartUploadResult")?.needed("UploadId")?;
        let note = intent.of_upload(&upload).text();
        target.notes.begin(&note)?;
        // A try whose reply was lost has begun an upload too.
        if !was_retried || self.clear_away(&intent, Some(&upload)).await.is_ok() {
            target.notes.end(&intent.text());
        }
        Ok((upload, note))
    }

    async fn write_part(
        &self,
        parts: Parts<'_>,
        key: &str,
        upload: &str,
        number: u32,
        range: Range<u64>,
    ) -> Result<(u32, String)> {
        let request = self
            .request(Method::PUT, key)?
            .query("partNumber", &number.to_string())
            .query("uploadId", upload);
        let etag = match parts {
            Parts::Sent(content) => {
                checked(self.send(request.body(Body::part(content, range))).await?)?
                    .needed("etag")?
            }
            Parts::Copied(source) => {
                let request = match self.dialect {
                    // R2 has no conditions on the source of a part.
                    Dialect::Cloudflare => self.copying(request, source),
                    _ => self.copying_version(request, source),
                };
                let request = request
                    .header("x-amz-copy-source-range", byte_range(&range))
                    .working_on((range.end - range.start) * PARTS_AT_ONCE as u64);
                Element::parse(&checked(self.send(request).await?)?.body, "CopyPartResult")?
                    .needed("ETag")?
            }
        };
        Ok((number, etag))
    }

    async fn complete(
        &self,
        upload: &str,
        mut etags: Vec<(u32, String)>,
        size: u64,
        target: &Target<'_>,
    ) -> Result<Object> {
        etags.sort_unstable();
        let part = |(number, etag): &(u32, String)| {
            format!("<Part><PartNumber>{number}</PartNumber><ETag>{}</ETag></Part>", escape(etag))
        };
        let parts: String = etags.iter().map(part).collect();
        let request = self
            .request(Method::POST, target.key)?
            .query("uploadId", upload)
            .header("content-type", "application/xml")
            .body(format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"))
            .working_on(size);
        self.look_before(Change::Completion, target.key, &target.condition).await?;
        let reply = checked(
            self.send_if(Change::Completion, request, target.key, &target.condition).await?,
        )?;
        let etag: String =
            Element::parse(&reply.body, "CompleteMultipartUploadResult")?.needed("ETag")?;
        Ok(target.written(size, unquoted(&etag), reply.stored_ns()))
    }

    async fn abort(&self, key: &str, upload: &str) -> Result<()> {
        let reply = self.send(self.request(Method::DELETE, key)?.query("uploadId", upload)).await?;
        if reply.status == 404 { Ok(()) } else { checked(reply).map(drop) }
    }

    /// Without an id, ours is told from others' uploads of the key by its time and its lack of parts.
    pub(super) async fn clear_away(&self, note: &Note, except: Option<&str>) -> Result<()> {
        if let Some(upload) = &note.upload {
            return self.abort(&note.key, upload).await;
        }
        // The key sorts before all others with this prefix, so the first page has its uploads.
        let request =
            self.request(Method::GET, "")?.query("uploads", "").query("prefix", &note.key);
        let reply = checked(self.send(request.query("encoding-type", "url")).await?)?;
        let noted = note.begun_ns.saturating_add(self.http.skew_s() * SECOND_NS);
        for upload in Element::parse(&reply.body, "ListMultipartUploadsResult")?.all("Upload") {
            let id: String = upload.needed("UploadId")?;
            let begun = upload.get("Initiated").and_then(parse_stored);
            let is_near = begun.is_none_or(|begun| begun.abs_diff(noted) <= CLOCK_SKEW_NS);
            if is_near && except != Some(&id) && self.has_no_parts(&note.key, &id).await? {
                self.abort(&note.key, &id).await?;
            }
        }
        Ok(())
    }

    /// False too for an upload of another key.
    async fn has_no_parts(&self, key: &str, upload: &str) -> Result<bool> {
        let request =
            self.request(Method::GET, key)?.query("uploadId", upload).query("max-parts", "1");
        let reply = self.send(request).await?;
        Ok(!is_missing(&reply)
            && Element::parse(&checked(reply)?.body, "ListPartsResult")?.child("Part").is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_grow_with_the_object() {
        for size in [33 << 20, 160 << 30, (5 << 40) + 1, MAX_PARTS * LARGEST_PART] {
            assert!(size.div_ceil(part_size(size, SENT_PART).unwrap()) <= MAX_PARTS);
        }
        assert!(part_size(MAX_PARTS * LARGEST_PART + 1, SENT_PART).is_err());
    }
}
