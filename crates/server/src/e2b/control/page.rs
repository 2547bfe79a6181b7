//! Listings, a page at a time. A token holds the place of its page's last entry, so entries that come
//! and go meanwhile move no other.

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use crate::e2b::failure::{Failure, Outcome};

const MAX_ENTRIES: usize = 100;

/// A time in milliseconds, and an id.
pub type Place = (u64, String);

pub struct Page {
    pub limit: Option<usize>,
    pub token: Option<String>,
    pub is_oldest_first: bool,
}

impl Page {
    pub fn of<T>(
        self,
        entries: Vec<(Place, T)>,
        describe: impl Fn(&T) -> Value,
    ) -> Outcome<Response> {
        self.of_some(entries, false, describe)
    }

    /// With `has_more`, others follow the entries.
    pub fn of_some<T>(
        self,
        mut entries: Vec<(Place, T)>,
        has_more: bool,
        describe: impl Fn(&T) -> Value,
    ) -> Outcome<Response> {
        let limit = self.limit.unwrap_or(MAX_ENTRIES);
        if !(1..=MAX_ENTRIES).contains(&limit) {
            return Err(Failure::invalid(format!(
                "validation error: limit must be from 1 to {MAX_ENTRIES}"
            )));
        }
        let order = |one: &Place, other: &Place| match self.is_oldest_first {
            true => one.cmp(other),
            false => other.cmp(one),
        };
        if let Some(token) = self.token.filter(|token| !token.is_empty()) {
            let last = read_token(&token).ok_or_else(|| Failure::invalid("Invalid next token"))?;
            entries.retain(|(place, _)| order(place, &last).is_gt());
        }
        entries.sort_by(|(one, _), (other, _)| order(one, other));
        let next = entries.get(limit - 1).filter(|_| has_more || entries.len() > limit);
        let next = next
            .map(|((at, id), _)| [("x-next-token", URL_SAFE_NO_PAD.encode(format!("{at} {id}")))]);
        let page: Vec<_> = entries.iter().take(limit).map(|(_, entry)| describe(entry)).collect();
        Ok((next, Json(page)).into_response())
    }
}

fn read_token(token: &str) -> Option<Place> {
    let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (at, id) = text.split_once(' ')?;
    Some((at.parse().ok()?, id.to_owned()))
}
