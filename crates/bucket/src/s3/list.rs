//! Listings, with attributes where the store can give them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use percent_encoding::percent_decode_str;
use reqwest::Method;
use sandbank_api::Result;
use serde::Deserialize;

use super::{Dialect, S3, checked};
use crate::request::{Request, below, garbled, unquoted};
use crate::time::parse_stored;
use crate::xml::Element;
use crate::{Object, Page, metadata};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GooglePage {
    kind: String,
    #[serde(default)]
    items: Vec<GoogleObject>,
    #[serde(default)]
    prefixes: Vec<String>,
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
struct GoogleObject {
    name: String,
    size: String,
    generation: String,
    #[serde(rename = "timeCreated")]
    created: String,
    #[serde(default)]
    metadata: BTreeMap<String, Option<String>>,
}

impl S3 {
    pub(super) async fn list_page(
        &self,
        folder: &str,
        page: Option<&str>,
        size: u32,
    ) -> Result<Page> {
        // Google's JSON API lists metadata, but does not take HMAC keys.
        if self.dialect == Dialect::Google && !self.keys.is_pair() {
            return self.list_as_json(folder, page, size).await;
        }
        let request = self
            .request(Method::GET, "")?
            .query("list-type", "2")
            .query("delimiter", "/")
            .query("encoding-type", "url")
            .query("max-keys", &size.to_string())
            .query("prefix", folder)
            .query_if("continuation-token", page);
        let learnt = &self.learnt;
        if !learnt.is_minio.load(Relaxed) || learnt.refuses_listed_metadata.load(Relaxed) {
            return self.parse_page(&checked(self.send(request).await?)?.body);
        }
        let mut reply = self.send(request.clone().query("metadata", "true")).await?;
        if matches!(reply.status, 400 | 403 | 405 | 501) {
            reply = checked(self.send(request).await?)?;
            learnt.refuses_listed_metadata.store(true, Relaxed);
        }
        self.parse_page(&checked(reply)?.body)
    }

    fn parse_page(&self, body: &[u8]) -> Result<Page> {
        let listing = Element::parse(body, "ListBucketResult")?;
        let is_encoded = listing.get("EncodingType") == Some("url");
        let key = |element: &Element, name| {
            let text: String = element.needed(name)?;
            Ok(match is_encoded {
                true => {
                    percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned()
                }
                false => text,
            })
        };
        let object = |element: &Element| {
            let key = key(element, "Key")?;
            let version = if self.dialect == Dialect::Google { "Generation" } else { "ETag" };
            let attributes = element.child("UserMetadata").map(|all| {
                let ours = all.pairs().filter_map(|(name, value)| {
                    let (prefix, name) = name.split_at_checked("x-amz-meta-".len())?;
                    prefix.eq_ignore_ascii_case("x-amz-meta-").then_some((name, value))
                });
                metadata::read(&key, ours)
            });
            Ok(Object {
                size: element.needed("Size")?,
                version: unquoted(element.get(version).unwrap_or_default()),
                stored_ns: element.get("LastModified").and_then(parse_stored).unwrap_or_default(),
                attributes,
                key,
            })
        };
        let is_truncated = listing.get("IsTruncated") == Some("true");
        Ok(Page {
            objects: listing.all("Contents").map(object).collect::<Result<_>>()?,
            folders: listing
                .all("CommonPrefixes")
                .map(|folder| key(folder, "Prefix"))
                .collect::<Result<_>>()?,
            next: is_truncated.then(|| listing.needed("NextContinuationToken")).transpose()?,
        })
    }

    async fn list_as_json(&self, folder: &str, page: Option<&str>, size: u32) -> Result<Page> {
        const FIELDS: &str =
            "kind,nextPageToken,prefixes,items(name,size,generation,timeCreated,metadata)";
        let path = format!("storage/v1/b/{}/o", self.address.bucket);
        let request = Request::new(Method::GET, below(&self.address.endpoint("")?, &path))
            .query("delimiter", "/")
            .query("fields", FIELDS)
            .query("maxResults", &size.to_string())
            .query("prefix", folder)
            .query_if("pageToken", page);
        let page = serde_json::from_slice::<GooglePage>(&checked(self.send(request).await?)?.body);
        let page = page
            .ok()
            .filter(|page| page.kind == "storage#objects")
            .ok_or_else(|| garbled("listing"))?;
        let object = |item: GoogleObject| {
            let pairs =
                item.metadata.iter().filter_map(|(name, value)| Some((&**name, value.as_deref()?)));
            Ok(Object {
                attributes: Some(metadata::read(&item.name, pairs)),
                size: item.size.parse().map_err(|_| garbled("size"))?,
                stored_ns: parse_stored(&item.created).unwrap_or_default(),
                version: item.generation,
                key: item.name,
            })
        };
        let objects = page.items.into_iter().map(object).collect::<Result<_>>()?;
        Ok(Page { objects, folders: page.prefixes, next: page.next_page_token })
    }
}
