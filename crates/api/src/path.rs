//! File names as Linux has them: any bytes but NUL.

use std::fmt::{self, Debug, Display, Write};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::limits::{MAX_NAME_BYTES, MAX_PATH_BYTES};
use crate::{Error, ErrorCode, Result};

/// A path, or one name in it.
///
/// In JSON and in queries it is a string. A byte that is not part of valid UTF-8 is spelt as
/// U+0000 followed by its two hex digits, which no real name can hold.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct RawPath(Vec<u8>);

impl RawPath {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_absolute(&self) -> bool {
        self.0.starts_with(b"/")
    }

    /// The names between the slashes, less `.`.
    pub fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|byte| *byte == b'/').filter(|name| !name.is_empty() && *name != b".")
    }

    /// This path with `name` added. An empty path gains no slash.
    pub fn join(&self, name: impl AsRef<[u8]>) -> Self {
        let slash: &[u8] = if self.0.is_empty() || self.0.ends_with(b"/") { b"" } else { b"/" };
        Self([&self.0, slash, name.as_ref()].concat())
    }

    /// If it is relative, and there is a `folder`, it starts there. Its spelling stays otherwise.
    pub fn starting_at(self, folder: Option<&Self>) -> Self {
        match folder {
            Some(folder) if !self.is_empty() && !self.is_absolute() => folder.join(&self),
            _ => self,
        }
    }

    /// The absolute spelling of a path in a sandbox. `..` stays: only the kernel can resolve it.
    pub fn absolute(&self) -> Self {
        let start = Self::from(if self.is_absolute() { "/" } else { crate::WORKSPACE });
        self.names().fold(start, |path, name| path.join(name))
    }

    /// Whether this path is `folder` or below it. Both must already be free of links and `..`.
    pub fn is_within(&self, folder: &Self) -> bool {
        let mut names = self.names();
        folder.names().all(|name| names.next() == Some(name))
    }

    /// Refuses what no file can be called.
    pub fn check(&self) -> Result<()> {
        let fault = if self.0.is_empty() {
            "the path is empty".to_owned()
        } else if self.0.len() > MAX_PATH_BYTES {
            format!("the path has {} bytes; the limit is {MAX_PATH_BYTES}", self.0.len())
        } else if self.0.contains(&0) {
            format!("the path {self} holds a NUL byte")
        } else if self.names().any(|name| name.len() > MAX_NAME_BYTES) {
            format!("a name in {self} is longer than {MAX_NAME_BYTES} bytes")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorCode::InvalidPath, fault))
    }

    /// The string that stands for this path in JSON and in queries.
    pub fn to_wire(&self) -> String {
        let mut text = String::with_capacity(self.0.len());
        for chunk in self.0.utf8_chunks() {
            text.push_str(&chunk.valid().replace('\0', "\u{0}00"));
            for byte in chunk.invalid() {
                text.push('\0');
                text.push_str(&crate::hex(&[*byte]));
            }
        }
        text
    }

    /// Undoes [`Self::to_wire`]. A NUL that starts no escape stays, for [`Self::check`] to refuse.
    pub fn from_wire(text: &str) -> Self {
        let mut pieces = text.split('\0');
        let mut bytes = Vec::from(pieces.next().unwrap_or_default());
        for piece in pieces {
            let escaped = piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
            let (byte, rest) = match escaped {
                Some(byte) if byte >= 0x80 || piece.starts_with("00") => (byte, &piece[2..]),
                _ => (0, piece),
            };
            bytes.push(byte);
            bytes.extend_from_slice(rest.as_bytes());
        }
        Self(bytes)
    }
}

/// Safe for a terminal or a log: control characters and stray bytes are shown as escapes.
impl Display for RawPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                if character.is_control() {
                    write!(formatter, "{}", character.escape_default())?;
                } else {
                    formatter.write_char(character)?;
                }
            }
            write!(formatter, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl Debug for RawPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{self}\"")
    }
}

impl Serialize for RawPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_wire())
    }
}

impl<'de> Deserialize<'de> for RawPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self::from_wire(&text))
    }
}

impl AsRef<[u8]> for RawPath {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for RawPath {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl From<&[u8]> for RawPath {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl From<&str> for RawPath {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<String> for RawPath {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<&std::path::Path> for RawPath {
    fn from(path: &std::path::Path) -> Self {
        Self(path.as_os_str().as_encoded_bytes().to_vec())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_survive_the_wire(bytes: Vec<u8>) {
            let path = RawPath::from(bytes);
            prop_assert_eq!(RawPath::from_wire(&path.to_wire()), path);
        }

        #[test]
        fn display_holds_no_control_character(bytes: Vec<u8>) {
            prop_assert!(!RawPath::from(bytes).to_string().contains(char::is_control));
        }
    }

    #[test]
    fn a_nul_cannot_spell_a_slash() {
        assert_eq!(
            RawPath::from_wire("a\u{0}2f").check().unwrap_err().code,
            ErrorCode::InvalidPath
        );
    }

    #[test]
    fn within_compares_whole_names() {
        assert!(RawPath::from("/a/b").is_within(&"/a".into()));
        assert!(!RawPath::from("/ab").is_within(&"/a".into()));
    }
}
