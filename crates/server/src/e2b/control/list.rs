//! Listing sandboxes. Only those that this door made are shown, since scripts kill all that they find.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use sandbank_api::SandboxState;
use sandbank_engine::{Engine, Sandbox};
use serde::Deserialize;
use serde_json::Value;

use super::describe::summary;
use super::extract::Query;
use super::page::{Page, Place};
use super::reference::Reference;
use crate::e2b::failure::{Failure, Outcome};
use crate::e2b::note::Remembered;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    metadata: String,
    /// Each may hold several, with commas between.
    state: Vec<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Order,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

type Found = (Arc<Sandbox>, Remembered);

impl Filter {
    fn apply(&self, engine: &Engine) -> Outcome<Vec<(Place, Found)>> {
        let states =
            self.state.iter().flat_map(|states| states.split(',')).map(|state| match state {
                "running" | "paused" => Ok(state == "running"),
                _ => Err(Failure::invalid("validation error: a state is running or paused")),
            });
        let (states, metadata) =
            (states.collect::<Outcome<Vec<_>>>()?, parse_metadata(&self.metadata)?);
        let not_a_time =
            || Failure::invalid("validation error: startedAfter is not an RFC 3339 time");
        let earliest =
            self.started_after.as_deref().map(|time| parse_time(time).ok_or_else(not_a_time));
        let earliest = earliest.transpose()?.unwrap_or(0);
        let alias = self.template.as_deref().and_then(Reference::parse).map(|name| name.alias);
        let found = engine.sandboxes().into_iter().filter_map(|sandbox| {
            let note: Remembered = sandbox.door_note()?;
            let (info, started_at_ms) = (sandbox.info(), sandbox.started_at_ms());
            let is_wanted = (states.is_empty()
                || states.contains(&(info.state == SandboxState::Running)))
                && metadata.iter().all(|(key, value)| info.metadata.get(key) == Some(value))
                && started_at_ms >= earliest
                && (self.template.is_none()
                    || [&self.template, &alias]
                        .iter()
                        .any(|name| name.as_ref() == Some(&note.template)));
            is_wanted.then_some(((started_at_ms, info.id), (sandbox, note)))
        });
        Ok(found.collect())
    }
}

pub async fn all(
    State(engine): State<Arc<Engine>>,
    Query(filter): Query<Filter>,
) -> Outcome<Response> {
    let found = filter.apply(&engine)?;
    let is_oldest_first = filter.order == Order::Asc;
    let page = Page { limit: filter.limit, token: filter.next_token, is_oldest_first };
    page.of(found, |(sandbox, note)| summary(&engine, sandbox, note))
}

/// Makes one page of those that several nodes gave for `uri`.
pub fn one_page(uri: &Uri, items: Vec<Value>, has_more: bool) -> Outcome<Response> {
    let Filter { limit, order, .. } = crate::body::query(uri)?;
    let placed = |item: Value| {
        let place = (parse_time(item["startedAt"].as_str()?)?, item["sandboxID"].as_str()?.into());
        Some((place, item))
    };
    let page = Page { limit, token: None, is_oldest_first: order == Order::Asc };
    page.of_some(items.into_iter().filter_map(placed).collect(), has_more, Value::clone)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OldFilter {
    #[serde(default)]
    metadata: String,
}

/// The older listing, which has no pages.
pub async fn running(
    State(engine): State<Arc<Engine>>,
    Query(OldFilter { metadata }): Query<OldFilter>,
) -> Outcome<Json<Vec<Value>>> {
    let filter = Filter { metadata, state: vec!["running".into()], ..Filter::default() };
    let found = filter.apply(&engine)?.into_iter().rev();
    Ok(Json(found.map(|(_, (sandbox, note))| summary(&engine, &sandbox, &note)).collect()))
}

/// A form, whose keys and values the SDKs percent-encode once more.
fn parse_metadata(form: &str) -> Outcome<Vec<(String, String)>> {
    if form.split('&').any(|pair| !pair.is_empty() && !pair.contains('=')) {
        return Err(Failure::invalid(
            "validation error: metadata must look like KEY=VALUE&KEY=VALUE",
        ));
    }
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect())
}

/// Milliseconds since the Unix epoch. `humantime` reads no offset from UTC.
fn parse_time(text: &str) -> Option<u64> {
    let (local, offset) = text.split_at_checked(text.rfind(['Z', 'z', '+', '-'])?)?;
    let local = match local.get(..4)?.parse::<u16>().ok()? {
        ..1970 => return Some(0),
        _ => humantime::parse_rfc3339_weak(local).ok()?.duration_since(UNIX_EPOCH).ok()?,
    };
    let (sign, digits) = offset.split_at(1);
    let (hours, minutes) = if digits.is_empty() { ("0", "0") } else { digits.split_once(':')? };
    let minutes =
        u64::from(hours.parse::<u8>().ok()?) * 60 + u64::from(minutes.parse::<u8>().ok()?);
    let offset = Duration::from_secs(minutes * 60);
    let utc = if sign == "-" { local + offset } else { local.saturating_sub(offset) };
    Some(utc.as_millis() as u64)
}
