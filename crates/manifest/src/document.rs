//! TOML, YAML and JSON as one kind of tree.
//!
//! A scalar stays text until a field says what it is. So the branch `1.10` and the mode `644` mean
//! what they look like, and no library's complaint about a type can quote a key.

use std::fmt::{self, Display};

use sandbank_api::{Error, Result};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use toml::de::{DeTable, DeValue};

#[derive(Clone, PartialEq)]
pub enum Node {
    Null,
    Text(String),
    List(Vec<Node>),
    /// A key that was given twice is here twice.
    Table(Vec<(String, Node)>),
}

pub fn at_line(line: usize, cause: impl Display) -> Error {
    Error::invalid(format!("line {line}: {cause}"))
}

pub fn from_toml(text: &str) -> Result<Node> {
    let table = DeTable::parse(text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        at_line(before.filter(|byte| *byte == b'\n').count() + 1, error.message())
    })?;
    Ok(convert(&DeValue::Table(table.into_inner())))
}

fn convert(value: &DeValue) -> Node {
    match value {
        DeValue::String(text) => Node::Text(text.to_string()),
        DeValue::Integer(number) => Node::Text(number.to_string()),
        DeValue::Float(number) => Node::Text(number.to_string()),
        DeValue::Boolean(flag) => Node::Text(flag.to_string()),
        DeValue::Datetime(time) => Node::Text(time.to_string()),
        DeValue::Array(items) => {
            Node::List(items.iter().map(|item| convert(item.get_ref())).collect())
        }
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, value)| (key.get_ref(), value.get_ref()));
            Node::Table(entries.map(|(key, value)| (key.to_string(), convert(value))).collect())
        }
    }
}

pub fn from_json(text: &str) -> Result<Node> {
    serde_json::from_str(text).map_err(|error| Error::invalid(error.to_string()))
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Node, E> {
        Ok(Node::Text(flag.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Node, E> {
        Ok(Node::Text(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node, E> {
        Ok(Node::Text(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Node, E> {
        Ok(Node::Text(format!("{number:?}")))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Node::Table)
    }
}
