//! What a snapshot has that a tar has no field for. `docs/reference/snapshot-tar.md` specifies it.
//!
//! A note is the pax `comment` of a folder's member. So it takes no name that a user's file could
//! have, and other tars pass over it without a word.

use sandbank_api::{Error, ErrorCode, NetworkRules, RawPath, Result, TemplateSettings};
use sandbank_archive::stream::corrupt;
use sandbank_store::Under;
use serde::{Deserialize, Serialize};

const MARK: &str = "sandbank-snapshot ";
const VERSION: u64 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// On the first member, and only there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Description>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub under: Option<Backdrop>,
    /// Names in this folder that were removed from the image.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub removed: Vec<RawPath>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub name: Option<String>,
    pub image: String,
    pub image_fingerprint: String,
    pub exclude: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkRules>,
    #[serde(default, skip_serializing_if = "TemplateSettings::is_empty")]
    pub settings: TemplateSettings,
}

/// The folder of the image that shows through a folder.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backdrop {
    Same,
    At(RawPath),
}

impl Backdrop {
    pub fn of(under: &Under) -> Option<Self> {
        match under {
            Under::Nothing => None,
            Under::Same => Some(Self::Same),
            Under::At(path) => Some(Self::At(path.clone())),
        }
    }
}

impl Note {
    /// Empty if the note says nothing.
    pub fn to_comment(&self) -> Result<Vec<u8>> {
        if *self == Self::default() {
            return Ok(Vec::new());
        }
        let json =
            serde_json::to_string(self).map_err(|error| Error::internal(error.to_string()))?;
        Ok(format!("{MARK}{VERSION} {json}").into_bytes())
    }

    /// Any other comment is a note that says nothing.
    pub fn from_comment(comment: &[u8]) -> Result<Self> {
        let Some(text) = comment.strip_prefix(MARK.as_bytes()) else { return Ok(Self::default()) };
        let mut parts = text.splitn(2, |byte| *byte == b' ');
        match parts.next().and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()) {
            Some(VERSION) => serde_json::from_slice(parts.next().unwrap_or_default())
                .map_err(|error| corrupt(format_args!("a snapshot's note is malformed: {error}"))),
            Some(newer) if newer > VERSION => {
                let message = format!(
                    "the snapshot was exported in format version {newer}, and this release reads \
                     only version {VERSION}; upgrade Sandbank"
                );
                Err(Error::new(ErrorCode::Unsupported, message))
            }
            _ => Err(corrupt("a snapshot's note has no valid version")),
        }
    }
}
