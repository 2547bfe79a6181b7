//! Builds, which make a template from a Dockerfile.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Error, ImageInfo, Limits, NetworkRules, Secret};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildImage {
    /// Required. It then serves wherever an image's name does.
    pub name: String,
    /// Required. The text itself.
    pub dockerfile: String,
    /// The sent folder that `COPY` and `ADD` read. The default is an empty one.
    pub context: Option<String>,
    /// The text to obey in place of the context's `.dockerignore`.
    pub ignore: Option<String>,
    /// Values for `ARG`.
    pub args: BTreeMap<String, String>,
    /// The stage to build. The default is the last.
    pub target: Option<String>,
    /// For `RUN --mount=type=secret`, by id. No snapshot holds them.
    pub secrets: BTreeMap<String, Secret>,
    /// Run every step again.
    pub no_cache: bool,
    /// Where `RUN` and `ADD` may connect. The result does not keep these rules.
    pub network: Option<NetworkRules>,
    /// Those of the sandboxes in which `RUN` runs.
    pub limits: Limits,
}

/// One line of a build's reply. The last is `done` or `failed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum BuildEvent {
    /// An instruction begins. It is the `number`th of `steps`, counted from 1.
    Step {
        number: usize,
        steps: usize,
        line: usize,
        text: String,
    },
    /// Its files came from the cache.
    Cached,
    /// What its command printed, on either output, or a remark of the builder's.
    Output {
        text: String,
    },
    Done {
        image: ImageInfo,
    },
    Failed {
        error: Error,
    },
    /// Also stands for the kinds of a newer release.
    #[serde(other)]
    Keepalive,
}

impl BuildEvent {
    /// What a build's log shows for it.
    pub fn log_text(&self) -> Option<String> {
        match self {
            Self::Step { number, steps, text, .. } => Some(format!("[{number}/{steps}] {text}\n")),
            Self::Cached => Some("cached\n".into()),
            Self::Output { text } => Some(text.clone()),
            _ => None,
        }
    }
}
