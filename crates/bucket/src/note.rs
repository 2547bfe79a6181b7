//! The note of an upload in parts, which the caller keeps on disk.

use sandbank_api::{Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    format: u32,
    pub key: String,
    pub begun_ns: i64,
    /// `None` until the store has given it.
    pub upload: Option<String>,
}

impl Note {
    pub fn new(key: &str) -> Self {
        let begun_ns = chrono::Utc::now().timestamp_nanos_opt().unwrap_or_default();
        Self { format: FORMAT, key: key.to_owned(), begun_ns, upload: None }
    }

    pub fn of_upload(&self, upload: &str) -> Self {
        Self { upload: Some(upload.to_owned()), ..self.clone() }
    }

    pub fn text(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn parse(text: &str) -> Result<Self> {
        let damaged = |_| Error::new(ErrorCode::Corrupt, "the note of an upload is damaged");
        let value: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        if let Some(format) = value["format"].as_u64().filter(|format| *format > FORMAT.into()) {
            let message =
                format!("the note of an upload has format {format}, from a newer release");
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        serde_json::from_value(value).map_err(damaged)
    }
}
