//! OCI images, on which sandboxes can stand.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Error, Secret, TemplateSettings};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ImageInfo {
    /// The digest of its config, which is the same however it came. If it was built, its snapshot.
    pub id: String,
    pub names: Vec<String>,
    /// Such as `linux/amd64`.
    pub platform: String,
    /// Bytes, unpacked.
    pub size: u64,
    /// When it was pulled, imported or built, in milliseconds since the Unix epoch.
    pub added_at_ms: u64,
    /// Its `ENV`, `USER`, `WORKDIR`, `ENTRYPOINT` and `CMD`.
    #[serde(default)]
    pub settings: TemplateSettings,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PullImage {
    /// Such as `python:3.12-slim`, or `registry.example/team/app@sha256:…`.
    pub name: String,
    /// Used for this pull and not kept. The default is what the server's config has for the registry.
    pub username: Option<String>,
    pub password: Option<Secret>,
    /// Ask no registry if the server has an image of this name, or a snapshot. Then `done` may have no image.
    pub if_missing: bool,
}

/// One line of a pull's reply. The last is `done` or `failed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum PullEvent {
    /// Bytes of one layer, as it is compressed.
    Progress {
        layer: String,
        done: u64,
        total: u64,
    },
    Done {
        image: Option<ImageInfo>,
    },
    Failed {
        error: Error,
    },
}

/// The body is a tar, perhaps compressed, of an OCI layout or a root filesystem, or from `docker save`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ImportImage {
    /// In place of the names in the archive, which must then hold one image.
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct RemoveImage {
    /// A name or an id.
    pub name: String,
    /// Remove it although snapshots stand on it. They work again once it is back.
    pub force: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NameSnapshot {
    pub name: String,
}
