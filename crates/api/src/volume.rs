//! Volumes: named folders that outlive sandboxes, and that any number of them can mount.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::RawPath;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateVolume {
    /// Required. No two volumes have the same one, and it serves wherever the id does.
    pub name: String,
    /// The caller's own notes, shown in listings.
    pub metadata: BTreeMap<String, String>,
    /// The most bytes of disk that it takes. The default is that of `copy_of`, or else no limit.
    pub size_limit: Option<u64>,
    /// Start with the files of the volume with this id or name.
    pub copy_of: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct VolumeInfo {
    pub id: String,
    pub name: String,
    pub metadata: BTreeMap<String, String>,
    pub size_limit: Option<u64>,
    /// The id of the volume that it was copied from.
    pub copy_of: Option<String>,
    /// Milliseconds since the Unix epoch.
    pub created_at_ms: u64,
    /// The ids of the sandboxes that mount it, stopped ones too, oldest first.
    pub sandboxes: Vec<String>,
}

/// A volume, shown as a folder of a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    /// Its id or its name. A reply has the name.
    pub volume: String,
    pub path: RawPath,
    #[serde(default)]
    pub read_only: bool,
    /// Show a read-only copy, made when the sandbox starts or resumes after a stop.
    #[serde(default)]
    pub frozen: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetVolumes {
    /// Replaces all of the sandbox's, once it has stopped.
    pub volumes: Vec<VolumeMount>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct DeleteVolume {
    /// Delete it although a running or paused sandbox mounts it.
    pub force: bool,
}

/// Whether `text` has the form of a volume's id.
pub fn is_volume_id(text: &str) -> bool {
    crate::is_id("vo", text)
}
