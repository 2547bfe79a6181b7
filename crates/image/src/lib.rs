//! Pulls, imports and unpacks OCI images.
//!
//! Every call blocks. A pull must be made inside a multi-threaded tokio runtime's context.

mod catalog;
mod digest;
mod documents;
mod import;
mod limits;
mod name;
mod plain;
mod pull;
mod registry;
mod stage;
mod tree;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use sandbank_api::{Error, ErrorCode, TemplateSettings};

pub use catalog::Images;
pub use documents::own_platform;
pub use registry::{Registries, Registry};

/// Says whether to give up. It is asked many times a second.
pub type Stop<'a> = &'a (dyn Fn() -> bool + Sync);

/// Who owns an image's files on disk.
#[derive(Clone, Copy, Debug)]
pub struct Owners {
    /// The host's id for a sandbox's root. The other ids follow it.
    pub first_id: u32,
    /// The server has only its own id, which then owns everything.
    pub is_single: bool,
}

/// An unpacked image. It is not deleted while anyone holds it.
#[derive(Debug)]
pub struct Image {
    /// The name of its folder, in which `fs` is the sandbox's `/`.
    pub layer: String,
    /// Its id; then, if it was pulled, a space and the name by digest that pulls it again.
    pub fingerprint: String,
    env: BTreeMap<String, String>,
    settings: OnceLock<TemplateSettings>,
    platform: String,
    size: u64,
    added_at_ms: u64,
}

impl Image {
    /// What its config says of variables, user, folder and command.
    pub fn settings(&self) -> TemplateSettings {
        TemplateSettings {
            env: self.env.clone(),
            ..self.settings.get().cloned().unwrap_or_default()
        }
    }

    /// The `HOME`, `USER` and `LOGNAME` of its config, which only a build on it has.
    pub fn account_env(&self) -> BTreeMap<String, String> {
        self.settings.get().map(|settings| settings.env.clone()).unwrap_or_default()
    }

    fn has_settings(&self) -> bool {
        self.settings.get().is_some()
    }

    /// Whether `fingerprint` is this image's, wherever each of the two came from.
    pub fn matches(&self, fingerprint: &str) -> bool {
        self.id() == split_fingerprint(fingerprint).0
    }

    fn id(&self) -> &str {
        split_fingerprint(&self.fingerprint).0
    }
}

fn split_fingerprint(fingerprint: &str) -> (&str, Option<&str>) {
    fingerprint.split_once(' ').map_or((fingerprint, None), |(id, source)| (id, Some(source)))
}

fn corrupt(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::Corrupt, message)
}

fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unsupported, message)
}

/// Text from an image or a registry, made short and safe to print.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(200).collect::<String>())
}
