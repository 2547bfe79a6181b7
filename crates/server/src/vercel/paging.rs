//! Listings, a page at a time. A cursor is the last item's place in the order, so items that come
//! or go between two pages move no others.

use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sandbank_api::{Error, Result};
use sandbank_engine::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::Query;
use super::failure::Reply;

const DEFAULT_PAGE: usize = 50;
const LARGEST_PAGE: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Listing {
    #[serde(alias = "projectId")]
    pub project: Option<String>,
    pub name: Option<String>,
    pub name_prefix: Option<String>,
    /// Each is `KEY:VALUE`.
    pub tags: Vec<String>,
    sort_by: Option<String>,
    sort_order: Order,
    limit: Option<usize>,
    cursor: Option<String>,
    /// Others follow the items.
    #[serde(skip)]
    has_more: bool,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

impl Listing {
    /// Whether the filters let through what has, or belongs to a sandbox with, this name.
    pub fn admits(&self, name: &str) -> bool {
        self.name.as_ref().is_none_or(|wanted| wanted == name)
            && self.name_prefix.as_ref().is_none_or(|prefix| name.starts_with(prefix))
    }

    /// `sorts` are the fields of an item that may order them, the default first.
    pub fn page(&self, title: &str, items: Vec<Value>, sorts: &[&str]) -> Result<Json<Value>> {
        let field = self.sort_by.as_deref().unwrap_or(sorts[0]);
        if !sorts.contains(&field) {
            return Err(Error::invalid(format!("sortBy must be one of {}", sorts.join(", "))));
        }
        let limit = self.limit.unwrap_or(DEFAULT_PAGE);
        if !(1..=LARGEST_PAGE).contains(&limit) {
            return Err(Error::invalid(format!("limit must be from 1 to {LARGEST_PAGE}")));
        }
        let cursor = self.cursor.as_ref().map(|cursor| URL_SAFE_NO_PAD.decode(cursor)).transpose();
        let cursor = cursor.map_err(|_| Error::invalid("the cursor is not from this server"))?;
        let order = |one: &[u8], other: &[u8]| match self.sort_order {
            Order::Asc => one.cmp(other),
            Order::Desc => other.cmp(one),
        };
        let mut placed: Vec<_> = (items.into_iter().filter(|item| self.has_tags(item)))
            .map(|item| (place_of(&item, field), item))
            .filter(|(place, _)| cursor.as_ref().is_none_or(|last| order(place, last).is_gt()))
            .collect();
        placed.sort_by(|one, other| order(&one.0, &other.0));
        let last = placed.get(limit - 1).filter(|_| self.has_more || placed.len() > limit);
        let next = last.map(|(place, _)| URL_SAFE_NO_PAD.encode(place));
        let page: Vec<_> = placed.into_iter().take(limit).map(|(_, item)| item).collect();
        Ok(Json(json!({ "pagination": { "count": page.len(), "next": next }, title: page })))
    }

    fn has_tags(&self, item: &Value) -> bool {
        let own = || item["tags"].as_object().into_iter().flatten();
        self.tags
            .iter()
            .all(|wanted| own().any(|(key, value)| format!("{key}:{}", text_of(value)) == *wanted))
    }
}

/// Makes one page of those that several nodes gave for a request. `order` is the default one.
pub async fn one_page(
    head: &mut Parts,
    engine: &Arc<Engine>,
    (title, order): (&str, &str),
    items: Vec<Value>,
    has_more: bool,
) -> Reply {
    let listing = Listing { has_more, ..Query::from_request_parts(head, engine).await?.0 };
    Ok(listing.page(title, items, &[listing.sort_by.as_deref().unwrap_or(order)])?)
}

/// Its id, or else its name, breaks a tie.
fn place_of(item: &Value, field: &str) -> Vec<u8> {
    [field, "id", "name"].map(|field| text_of(&item[field])).join("\0").into_bytes()
}

/// Numbers are padded, so that they sort as text.
fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.as_u64().map(|number| format!("{number:020}")).unwrap_or_default(),
    }
}
