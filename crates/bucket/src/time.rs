//! Times as stores write them.

use chrono::{DateTime, Utc};

pub const SECOND_NS: i64 = 1_000_000_000;

pub fn now_ns() -> i64 {
    Utc::now().timestamp().saturating_mul(SECOND_NS)
}

/// In whole seconds, so that a listing and a header agree.
pub fn parse_stored(text: &str) -> Option<i64> {
    let time = DateTime::parse_from_rfc3339(text).or_else(|_| DateTime::parse_from_rfc2822(text));
    time.ok()?.timestamp().checked_mul(SECOND_NS)
}
