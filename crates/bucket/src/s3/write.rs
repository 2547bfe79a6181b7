//! Changes, and the conditions on them.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::try_join;
use reqwest::Method;
use sandbank_api::Result;

use super::multipart::Parts;
use super::{Dialect, S3, checked, is_missing};
use crate::body::Body;
use crate::metadata::{self, TimeForm};
use crate::request::{Reply, Request, conflict, encode_path, quoted, unquoted};
use crate::store::Store;
use crate::xml::Element;
use crate::{Condition, Content, Object, Target};

const LARGEST_SINGLE_PUT: u64 = 32 << 20;
/// The store's limit is 5 GiB, but parts are copied side by side.
const LARGEST_SINGLE_COPY: u64 = 256 << 20;

/// What a copy with new metadata would otherwise lose.
const CARRIED: [&str; 11] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
    "x-amz-server-side-encryption",
    "x-amz-server-side-encryption-aws-kms-key-id",
    "x-amz-storage-class",
    "x-amz-website-redirect-location",
    "x-goog-storage-class",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Put,
    Completion,
    Copy,
    Delete,
}

impl S3 {
    /// Whether the store is known to keep `condition` itself.
    fn keeps(&self, change: Change, condition: &Condition) -> bool {
        if self.learnt.is_minio.load(Relaxed) {
            // It lets If-Match pass on a missing key, and ignores both in copies and deletes.
            return change == Change::Put && *condition == Condition::Absent;
        }
        match self.dialect {
            Dialect::Amazon | Dialect::Google => true,
            Dialect::Cloudflare => change == Change::Put,
            Dialect::Other => false,
        }
    }

    /// Looks first where the store might not. That leaves a window of one request.
    pub(super) async fn look_before(
        &self,
        change: Change,
        key: &str,
        condition: &Condition,
    ) -> Result<()> {
        let is_kept =
            self.keeps(change, condition) && !self.learnt.refuses_conditions.load(Relaxed);
        if *condition == Condition::Any || is_kept {
            return Ok(());
        }
        condition.check(self.head(key).await?.as_ref())
    }

    pub(super) async fn send_if(
        &self,
        change: Change,
        request: Request,
        key: &str,
        condition: &Condition,
    ) -> Result<Reply> {
        if *condition == Condition::Any || self.learnt.refuses_conditions.load(Relaxed) {
            return self.send(request).await;
        }
        let conditional = match (change, self.dialect, condition) {
            (Change::Copy, Dialect::Cloudflare, Condition::Version(version)) => {
                request.clone().header("cf-copy-destination-if-match", quoted(version))
            }
            (Change::Copy, Dialect::Cloudflare, _) => {
                request.clone().header("cf-copy-destination-if-none-match", "*")
            }
            // They may take the header as one about the source, or refuse it.
            (Change::Copy | Change::Delete, Dialect::Cloudflare | Dialect::Other, _) => {
                request.clone()
            }
            _ => self.only_if(request.clone(), condition),
        };
        let reply = self.send(conditional).await?;
        if let (
            412,
            Dialect::Other,
            Change::Put | Change::Completion,
            Condition::Version(version),
        ) = (reply.status, self.dialect, change, condition)
        {
            // Some releases of Ceph match an ETag only without its quotes.
            condition.check(self.head(key).await?.as_ref())?;
            return self.send(request.header("if-match", version)).await;
        }
        if reply.status != 501 {
            return Ok(reply);
        }
        condition.check(self.head(key).await?.as_ref())?;
        let reply = self.send(request).await?;
        if reply.is_success() && change == Change::Put {
            self.learnt.refuses_conditions.store(true, Relaxed);
        }
        Ok(reply)
    }

    fn metadata(&self, target: &Target<'_>) -> Vec<(String, String)> {
        let form = if self.dialect == Dialect::Google { TimeForm::Date } else { TimeForm::Seconds };
        metadata::write(target.attributes, &self.dialect.header("meta-"), form)
    }

    /// Google's uploads in parts take no conditions, but its single requests take any size.
    fn is_in_parts(&self, size: u64, largest_single: u64) -> bool {
        size > largest_single && self.dialect != Dialect::Google
    }

    pub(super) async fn put_object(
        &self,
        content: Option<&Content>,
        target: &Target<'_>,
    ) -> Result<Object> {
        let mut headers = self.metadata(target);
        headers.push(("content-type".into(), metadata::content_type(target.key).into()));
        if let Some(content) =
            content.filter(|content| self.is_in_parts(content.size, LARGEST_SINGLE_PUT))
        {
            return self.write_in_parts(Parts::Sent(content), &headers, target).await;
        }
        let body = Body::whole(content).await?;
        let size = body.size();
        let request = self.request(Method::PUT, target.key)?.headers(&headers).body(body);
        self.look_before(Change::Put, target.key, &target.condition).await?;
        let reply =
            checked(self.send_if(Change::Put, request, target.key, &target.condition).await?)?;
        Ok(target.written(size, self.version(&reply)?, reply.stored_ns()))
    }

    pub(super) fn copying(&self, request: Request, source: &Object) -> Request {
        let path = encode_path(&format!("/{}/{}", self.address.bucket, source.key));
        request.header(&self.dialect.header("copy-source"), path).body(Body::default())
    }

    pub(super) fn copying_version(&self, request: Request, source: &Object) -> Request {
        let request = self.copying(request, source);
        match self.dialect {
            Dialect::Google => {
                request.header("x-goog-copy-source-if-generation-match", &source.version)
            }
            _ => request.header("x-amz-copy-source-if-match", quoted(&source.version)),
        }
    }

    pub(super) async fn copy_object(&self, source: &Object, target: &Target<'_>) -> Result<Object> {
        let is_in_place = source.key == target.key;
        let elsewhere = if is_in_place { &Condition::Any } else { &target.condition };
        let look = self.look_before(Change::Copy, target.key, elsewhere);
        let (found, ()) = try_join(self.describe(&source.key), look).await?;
        let (source, described) =
            found.filter(|(found, _)| found.version == source.version).ok_or_else(conflict)?;
        if is_in_place {
            target.condition.check(Some(&source))?;
        }

        let mut headers = metadata::foreign(&described, &self.dialect.header("meta-"));
        let carried = |name: &str| Some((name.to_owned(), described.header(name)?.to_owned()));
        headers.extend(CARRIED.into_iter().filter_map(carried).chain(self.metadata(target)));
        if self.is_in_parts(source.size, LARGEST_SINGLE_COPY) {
            return self.write_in_parts(Parts::Copied(&source), &headers, target).await;
        }
        let request = self
            .copying_version(self.request(Method::PUT, target.key)?, &source)
            .header(&self.dialect.header("metadata-directive"), "REPLACE")
            .headers(&headers)
            .working_on(source.size);
        let reply =
            checked(self.send_if(Change::Copy, request, target.key, &target.condition).await?)?;
        let version = match self.dialect {
            Dialect::Google => self.version(&reply)?,
            _ => unquoted(
                &Element::parse(&reply.body, "CopyObjectResult")?.needed::<String>("ETag")?,
            ),
        };
        Ok(target.written(source.size, version, reply.stored_ns()))
    }

    pub(super) async fn delete_object(&self, key: &str, version: Option<&str>) -> Result<()> {
        let condition =
            version.map_or(Condition::Any, |version| Condition::Version(version.to_owned()));
        self.look_before(Change::Delete, key, &condition).await?;
        let reply = self
            .send_if(Change::Delete, self.request(Method::DELETE, key)?, key, &condition)
            .await?;
        if is_missing(&reply) { Ok(()) } else { checked(reply).map(drop) }
    }
}
