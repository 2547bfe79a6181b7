//! What a download's headers ask for: a coding, conditions and ranges.

use std::ops::Range;
use std::time::SystemTime;

use axum::http::header::{
    ACCEPT_ENCODING, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE,
    RANGE,
};
use axum::http::{HeaderMap, HeaderName, StatusCode};

use crate::e2b::envd::{Code, Result};

/// With more, the whole file is sent.
const MAX_RANGES: usize = 100;

#[derive(Debug, PartialEq, Eq)]
pub enum BadRange {
    Malformed,
    PastTheEnd,
}

fn value(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
}

fn date(headers: &HeaderMap, name: HeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(value(headers, name)?).ok()
}

/// Every HTTP library offers a list of codings unasked, and compressing for that would only slow
/// the transfer. So gzip is used when it is the one coding named, or when nothing else will do.
pub fn wants_gzip(headers: &HeaderMap) -> Result<bool> {
    let accepted = value(headers, ACCEPT_ENCODING).unwrap_or("identity").to_ascii_lowercase();
    let offers: Vec<_> = (accepted.split(','))
        .map(|offer| {
            let (coding, quality) = offer.split_once(';').unwrap_or((offer, ""));
            let quality = quality.trim().strip_prefix("q=").and_then(|it| it.parse::<f32>().ok());
            (coding.trim(), quality.unwrap_or(1.0))
        })
        .collect();
    let quality = |name| {
        let of = |name| offers.iter().find(|(coding, _)| *coding == name).map(|offer| offer.1);
        of(name).or_else(|| of("*"))
    };
    let (gzip, identity) = (quality("gzip").unwrap_or(0.0), quality("identity"));
    let is_plain_refused = identity == Some(0.0);
    let needs_plain =
        [RANGE, IF_RANGE, IF_MATCH, IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_UNMODIFIED_SINCE]
            .iter()
            .any(|name| headers.contains_key(name));
    if is_plain_refused && gzip <= 0.0 {
        let message =
            "error parsing Accept-Encoding: no acceptable encoding found, supported: [gzip]";
        return Err(Code::NotAcceptable.with(message));
    } else if is_plain_refused && needs_plain {
        let message = "identity encoding not acceptable for Range or conditional request";
        return Err(Code::NotAcceptable.with(message));
    }
    let is_alone = offers.iter().all(|(coding, _)| ["gzip", "identity"].contains(coding));
    let is_preferred = gzip > 0.0 && is_alone && identity.is_none_or(|identity| gzip >= identity);
    Ok(!needs_plain && (is_plain_refused || is_preferred))
}

/// The status that takes the file's place, if a condition fails. A file has no entity tag.
pub fn failed_condition(headers: &HeaderMap, modified: SystemTime) -> Option<StatusCode> {
    let is_changed = match value(headers, IF_MATCH) {
        Some(tags) => tags != "*",
        None => date(headers, IF_UNMODIFIED_SINCE).is_some_and(|since| modified > since),
    };
    let is_known = match value(headers, IF_NONE_MATCH) {
        Some(tags) => tags == "*",
        None => date(headers, IF_MODIFIED_SINCE).is_some_and(|since| modified <= since),
    };
    let changed = is_changed.then_some(StatusCode::PRECONDITION_FAILED);
    changed.or(is_known.then_some(StatusCode::NOT_MODIFIED))
}

/// The ranges to send of a file with `size` bytes. None means all of it.
pub fn ranges(
    headers: &HeaderMap,
    size: u64,
    modified: SystemTime,
) -> Result<Vec<Range<u64>>, BadRange> {
    let is_current = !headers.contains_key(IF_RANGE) || date(headers, IF_RANGE) == Some(modified);
    value(headers, RANGE).filter(|_| is_current).map_or(Ok(Vec::new()), |text| parse(text, size))
}

fn parse(text: &str, size: u64) -> Result<Vec<Range<u64>>, BadRange> {
    let number = |text: &str| text.trim().parse::<u64>().map_err(|_| BadRange::Malformed);
    let listed = text.strip_prefix("bytes=").ok_or(BadRange::Malformed)?.split(',').map(str::trim);
    let (mut ranges, mut has_missed) = (Vec::new(), false);
    for one in listed.filter(|one| !one.is_empty()) {
        let range = match one.split_once('-').ok_or(BadRange::Malformed)? {
            ("", length) => size.saturating_sub(number(length)?)..size,
            (first, "") => number(first)?..size,
            (first, last) if number(first)? > number(last)? => return Err(BadRange::Malformed),
            (first, last) => number(first)?..size.min(number(last)?.saturating_add(1)),
        };
        has_missed |= range.is_empty();
        ranges.extend(Some(range).filter(|range| !range.is_empty()));
    }
    if ranges.is_empty() && has_missed && size > 0 {
        return Err(BadRange::PastTheEnd);
    }
    let total =
        ranges.iter().fold(0, |sum: u64, range| sum.saturating_add(range.end - range.start));
    Ok(if total > size || ranges.len() > MAX_RANGES { Vec::new() } else { ranges })
}
