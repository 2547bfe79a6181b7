//! Typed values out of a document's tables. An error says where a value is, and never what it is.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use sandbank_api::text::{closest, decode};
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result, Secret, parse_size};

use crate::document::Node;

const MAX_FILE_BYTES: u64 = 64 << 20;

/// Reads a manifest, or a file of keys.
pub fn read_text(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(file).typed()?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).typed()?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::new(ErrorCode::LimitExceeded, "it is larger than the limit of 64 MiB"));
    }
    decode(&bytes)
}

/// A key in any letter case, with `-` or `_`.
pub fn plain_key(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

/// The name at the start of a key. A slip such as `token:abc` makes the value part of the key.
pub fn shown_key(key: &str) -> String {
    const LONGEST: usize = 32;
    let is_name = |letter: &char| letter.is_alphanumeric() || "_-".contains(*letter);
    match key.chars().take_while(is_name).take(LONGEST).collect::<String>() {
        name if name == key => name,
        name => name + "…",
    }
}

/// A value, and where it stands, like `mounts[0].region`.
pub struct Field {
    pub place: String,
    pub node: Node,
}

impl Field {
    pub fn fault(&self, cause: impl Display) -> Error {
        self.locate(Error::invalid(cause.to_string()))
    }

    pub fn locate(&self, error: Error) -> Error {
        if self.place.is_empty() { error } else { error.during(&self.place) }
    }

    fn below(&self, key: &str, node: Node) -> Self {
        let dot = if self.place.is_empty() { "" } else { "." };
        Self { place: format!("{}{dot}{}", self.place, shown_key(key)), node }
    }

    /// Text, or `{ env = "NAME" }` for the value of a variable.
    pub fn text(&self) -> Result<String> {
        match &self.node {
            Node::Text(text) => return Ok(text.clone()),
            Node::Table(entries) => {
                if let [(key, Node::Text(name))] = &entries[..]
                    && plain_key(key) == "env"
                {
                    return self.variable(name);
                }
            }
            Node::Null | Node::List(_) => {}
        }
        Err(self.fault("expected one value, or { env = \"NAME\" }"))
    }

    pub fn variable(&self, name: &str) -> Result<String> {
        env::var(name).map_err(|error| {
            let state = if error == VarError::NotPresent { "set" } else { "valid Unicode" };
            self.fault(format!("the variable {} is not {state}", shown_key(name)))
        })
    }

    pub fn parsed<T>(&self, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        parse(self.text()?.trim()).ok_or_else(|| self.fault(format!("expected {expected}")))
    }

    pub fn secret(&self) -> Result<Secret> {
        self.text().map(Secret::from)
    }

    pub fn path(&self) -> Result<RawPath> {
        let path = RawPath::from(self.text()?);
        path.check().map(|()| path).map_err(|error| self.locate(error))
    }

    pub fn flag(&self) -> Result<bool> {
        self.parsed("true or false", |text| match &*text.to_lowercase() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })
    }

    pub fn count(&self) -> Result<u64> {
        self.parsed("a whole number", |text| decimal(text).parse().ok())
    }

    pub fn number(&self) -> Result<f64> {
        self.parsed("a number, like 0.5", finite)
    }

    pub fn size(&self) -> Result<u64> {
        self.parsed("bytes, or a size like \"2 GiB\"", |text| parse_size(&decimal(text)).ok())
    }

    pub fn seconds(&self) -> Result<f64> {
        self.parsed("seconds, or a time like \"5m\"", |text| {
            // In lower case, or humantime would take "5M" for five months.
            let with_units = || humantime::parse_duration(&text.to_lowercase()).ok();
            finite(text).or_else(|| with_units().map(|time| time.as_secs_f64()))
        })
    }

    pub fn mode(&self) -> Result<u32> {
        self.parsed("octal digits, like \"755\"", |text| {
            let digits = text.strip_prefix("0o").unwrap_or(text).replace('_', "");
            u32::from_str_radix(&digits, 8).ok().filter(|mode| *mode <= 0o7777)
        })
    }

    /// A lone value counts as a list of one.
    pub fn items(&self) -> Vec<Self> {
        let item = |(index, node): (usize, &Node)| Self {
            place: format!("{}[{index}]", self.place),
            node: node.clone(),
        };
        match &self.node {
            Node::List(items) => items.iter().enumerate().map(item).collect(),
            lone => vec![item((0, lone))],
        }
    }

    /// A table's entries, by their keys as `spell` gives them.
    pub fn entries(&self, spell: fn(&str) -> String) -> Result<BTreeMap<String, Self>> {
        let Node::Table(entries) = &self.node else {
            return Err(self.fault("expected a table of keys and values"));
        };
        let mut by_key = BTreeMap::new();
        for (key, node) in entries {
            if let Some(first) = by_key.insert(spell(key), self.below(key, node.clone())) {
                return Err(first.fault("this key is given twice"));
            }
        }
        Ok(by_key)
    }

    pub fn table(&self) -> Result<Table> {
        let itself = Self { place: self.place.clone(), node: Node::Null };
        Ok(Table { itself, entries: self.entries(plain_key)? })
    }

    /// A table that has none but the `known` keys.
    pub fn table_of(&self, known: &[&str]) -> Result<Table> {
        let table = self.table()?;
        table.refuse_unknown(known).map(|()| table)
    }
}

/// A number such as `1_000`, `1e3` or `0x10`, in plain digits. Other text stays as it is.
fn decimal(text: &str) -> String {
    let bare = text.replace('_', "");
    let whole = [("0x", 16), ("0o", 8), ("0b", 2), ("", 10)]
        .into_iter()
        .find_map(|(prefix, radix)| u64::from_str_radix(bare.strip_prefix(prefix)?, radix).ok());
    let fraction = || bare.parse().ok().map(|number: f64| number.to_string());
    whole.map(|number| number.to_string()).or_else(fraction).unwrap_or_else(|| text.into())
}

fn finite(text: &str) -> Option<f64> {
    decimal(text).parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// A key whose value is null counts as absent.
pub struct Table {
    itself: Field,
    entries: BTreeMap<String, Field>,
}

impl Table {
    pub fn fault(&self, cause: impl Display) -> Error {
        self.itself.fault(cause)
    }

    pub fn refuse_unknown(&self, known: &[&str]) -> Result<()> {
        let Some(unknown) = self.entries.keys().find(|key| !known.contains(&key.as_str())) else {
            return Ok(());
        };
        let unknown = shown_key(unknown);
        Err(self.fault(match closest(&unknown, known.iter().copied()) {
            Some(meant) => format!("unknown key `{unknown}`; did you mean `{meant}`?"),
            None => format!("unknown key `{unknown}`; the keys are {}", known.join(", ")),
        }))
    }

    pub fn get(&self, key: &str) -> Option<&Field> {
        self.entries.get(key).filter(|field| field.node != Node::Null)
    }

    pub fn add(&mut self, key: &str, text: &str) -> Result<()> {
        let field = self.itself.below(key, Node::Text(text.into()));
        if self.get(key).is_some() {
            return Err(field.fault("this key is given twice"));
        }
        self.entries.insert(key.into(), field);
        Ok(())
    }

    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Field) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    pub fn required<T>(&self, key: &str, read: impl FnOnce(&Field) -> Result<T>) -> Result<T> {
        self.optional(key, read)?.ok_or_else(|| self.fault(format!("`{key}` is missing")))
    }

    pub fn each<T>(&self, key: &str, read: impl Fn(&Field) -> Result<T>) -> Result<Vec<T>> {
        self.get(key).map_or_else(Vec::new, Field::items).iter().map(read).collect()
    }

    pub fn refuse_both(&self, one: &str, other: &str) -> Result<()> {
        match self.get(one).and(self.get(other)) {
            Some(_) => Err(self.fault(format!("give `{one}` or `{other}`, not both"))),
            None => Ok(()),
        }
    }
}
