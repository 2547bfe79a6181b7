//! Values that the config spells for people.

use std::time::Duration;

use sandbank_api::parse_size;
use sandbank_engine::CgroupChoice;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number, or text with a unit")]
enum Quantity {
    Number(u64),
    Text(String),
}

/// Bytes, or text such as `2 GiB`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Quantity")]
pub struct Size(pub u64);

/// Seconds, or text such as `90s` or `1h 30m`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Quantity")]
pub struct Span(pub Duration);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Cgroups(pub CgroupChoice);

impl TryFrom<Quantity> for Size {
    type Error = sandbank_api::Error;

    fn try_from(quantity: Quantity) -> Result<Self, Self::Error> {
        match quantity {
            Quantity::Number(bytes) => Ok(Self(bytes)),
            Quantity::Text(text) => parse_size(&text).map(Self),
        }
    }
}

impl TryFrom<Quantity> for Span {
    type Error = String;

    fn try_from(quantity: Quantity) -> Result<Self, String> {
        const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);
        let span = match quantity {
            Quantity::Number(seconds) => Duration::from_secs(seconds),
            // In lower case, or humantime would take "5M" for five months.
            Quantity::Text(text) => (text.trim().parse().map(Duration::from_secs))
                .or_else(|_| humantime::parse_duration(&text.trim().to_lowercase()))
                .map_err(|_| {
                    format!("{text:?} is not a duration; write it like \"90s\" or \"2h\"")
                })?,
        };
        if span.is_zero() || span > LONGEST {
            return Err("a duration must be above zero, and at most ten years".into());
        }
        Ok(Self(span))
    }
}

impl TryFrom<String> for Cgroups {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text.trim().to_lowercase() {
            "auto" => Ok(Self(CgroupChoice::Auto)),
            "v1" => Ok(Self(CgroupChoice::V1)),
            "v2" => Ok(Self(CgroupChoice::V2)),
            _ => Err(format!("cgroups must be \"auto\", \"v1\" or \"v2\", not {text:?}")),
        }
    }
}

/// A value that is handed on as text, however it was written.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, a whole number, true or false")]
pub enum Scalar {
    Text(String),
    Number(i64),
    Switch(bool),
}

impl Scalar {
    pub fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Number(number) => number.to_string(),
            Self::Switch(switch) => switch.to_string(),
        }
    }
}
