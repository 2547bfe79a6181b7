//! Reads TOML as people save it: with a byte order mark, in UTF-16, with keys in any letter case.

use sandbank_api::text::{closest, decode};
use sandbank_api::{Error, Result};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

/// Errors name the line but never quote it, since it may hold a key.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = decode(bytes)?;
    let at = |offset: usize, cause: &str| {
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        Error::invalid(format!("line {line}: {cause}"))
    };
    let complaint = |error: toml::de::Error| {
        at(error.span().map_or(0, |span| span.start), &with_suggestion(error.message()))
    };
    let mut table = DeTable::parse(&text).map_err(complaint)?;
    normalize_keys(table.get_mut()).map_err(|offset| at(offset, "this key is given twice"))?;
    T::deserialize(Deserializer::from(table)).map_err(complaint)
}

/// On a clash, returns where the key stands.
fn normalize_keys(table: &mut DeTable) -> Result<(), usize> {
    for (key, mut value) in std::mem::take(table) {
        normalize_below(value.get_mut())?;
        let (span, plain) = (key.span(), key.get_ref().to_lowercase().replace('-', "_"));
        if table.insert(Spanned::new(span.clone(), plain.into()), value).is_some() {
            return Err(span.start);
        }
    }
    Ok(())
}

fn normalize_below(value: &mut DeValue) -> Result<(), usize> {
    match value {
        DeValue::Table(table) => normalize_keys(table),
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| normalize_below(item.get_mut()))
        }
        _ => Ok(()),
    }
}

/// Serde's complaint has the unknown key and then the known ones, each in backticks.
fn with_suggestion(message: &str) -> String {
    // Serde would repeat the value, which may be a password of digits.
    if message.starts_with("invalid type") && message.ends_with("expected a string") {
        return "this value must be text, in quotes".into();
    }
    let mut quoted = message.split('`').skip(1).step_by(2);
    let Some(unknown) = quoted.next().filter(|_| message.starts_with("unknown field")) else {
        return message.to_owned();
    };
    match closest(unknown, quoted) {
        Some(known) => format!("unknown key `{unknown}`; did you mean `{known}`?"),
        None => message.replace("unknown field", "unknown key"),
    }
}
