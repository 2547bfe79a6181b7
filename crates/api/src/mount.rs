//! Buckets, shown as folders inside a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{RawPath, Secret};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// Where it shows. Missing folders are made.
    pub path: RawPath,
    pub source: MountSource,
    /// A profile in the server's config, which gives the keys and the endpoint.
    #[serde(default)]
    pub profile: Option<String>,
    #[serde(default = "crate::yes")]
    pub read_only: bool,
    /// Seconds within which others' changes to the bucket show.
    #[serde(default)]
    pub refresh: Option<f64>,
    /// Bytes of the server's disk for what was read and what is still to be uploaded.
    #[serde(default)]
    pub cache_size: Option<u64>,
}

impl Mount {
    /// Read-only, with the server's defaults.
    pub fn new(path: impl Into<RawPath>, source: MountSource) -> Self {
        let path = path.into();
        Self { path, source, profile: None, read_only: true, refresh: None, cache_size: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum MountSource {
    S3(S3Source),
    R2(R2Source),
    Gcs(GcsSource),
    AzureBlob(AzureBlobSource),
    Box(BoxSource),
}

/// Amazon S3, or any store with its API. With no keys, requests are anonymous.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct S3Source {
    pub bucket: String,
    pub prefix: Option<String>,
    pub endpoint_url: Option<String>,
    pub region: Option<String>,
    /// Put the bucket's name in the path and not the host. The default with an `endpoint_url`.
    pub force_path_style: Option<bool>,
    pub requester_pays: bool,
    pub access_key_id: Option<Secret>,
    pub secret_access_key: Option<Secret>,
    pub session_token: Option<Secret>,
}

/// Cloudflare R2.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct R2Source {
    pub bucket: String,
    pub prefix: Option<String>,
    pub account_id: Option<String>,
    /// The URL of the S3 API, in place of the account's own.
    pub custom_domain: Option<String>,
    pub access_key_id: Option<Secret>,
    pub secret_access_key: Option<Secret>,
}

/// Google Cloud Storage, with HMAC keys, a service account or a token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GcsSource {
    pub bucket: String,
    pub prefix: Option<String>,
    pub endpoint_url: Option<String>,
    pub region: Option<String>,
    pub access_id: Option<Secret>,
    pub secret_access_key: Option<Secret>,
    /// The JSON of a service account's key.
    pub service_account_credentials: Option<Secret>,
    pub access_token: Option<Secret>,
}

/// Azure Blob Storage, with the account's key or a shared access signature.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AzureBlobSource {
    pub account: Option<String>,
    pub container: String,
    pub prefix: Option<String>,
    /// The URL of the account's blob service.
    pub endpoint: Option<String>,
    pub account_key: Option<Secret>,
    pub sas_token: Option<Secret>,
    /// A managed identity of the server's machine. Only a profile with `ambient` may use one.
    pub identity_client_id: Option<String>,
}

/// A folder in Box.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BoxSource {
    /// Below the root folder.
    pub path: Option<String>,
    pub root_folder_id: Option<String>,
    /// In place of Box's own hosts, for the API, uploads and tokens alike.
    pub endpoint_url: Option<String>,
    /// Whom an app signs in as: `user` or `enterprise`.
    pub box_sub_type: Option<String>,
    /// The id of a user to act as.
    pub impersonate: Option<String>,
    /// Show only what the user with this login owns.
    pub owned_by: Option<String>,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub access_token: Option<Secret>,
    /// The JSON of an OAuth token, with its refresh token.
    pub token: Option<Secret>,
    /// The JSON of an app's settings, with its private key.
    pub config_credentials: Option<Secret>,
}

impl MountSource {
    /// What is mounted, as a URL that holds no key.
    pub fn url(&self) -> String {
        let (scheme, top, below) = match self {
            Self::S3(source) => ("s3", &*source.bucket, &source.prefix),
            Self::R2(source) => ("r2", &*source.bucket, &source.prefix),
            Self::Gcs(source) => ("gs", &*source.bucket, &source.prefix),
            Self::AzureBlob(source) => ("az", &*source.container, &source.prefix),
            Self::Box(source) => {
                ("box", source.root_folder_id.as_deref().unwrap_or("0"), &source.path)
            }
        };
        match below.as_deref().map(|below| below.trim_matches('/')) {
            None | Some("") => format!("{scheme}://{top}"),
            Some(below) => format!("{scheme}://{top}/{below}"),
        }
    }
}

/// A mount as replies show it. It holds no key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MountInfo {
    pub path: RawPath,
    pub url: String,
    pub profile: Option<String>,
    pub read_only: bool,
    pub refresh: f64,
    pub cache_size: u64,
    #[serde(flatten)]
    pub backlog: Backlog,
}

/// What a mount has not yet put in its bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Backlog {
    pub pending_count: u64,
    pub pending_bytes: u64,
    /// The first [`crate::limits::MAX_PENDING_LISTED`] of them, those with an error first.
    pub pending: Vec<PendingChange>,
    /// Those that no flush has reported yet.
    pub conflicts: Vec<Conflict>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PendingChange {
    pub path: RawPath,
    /// Why the last try failed.
    pub error: Option<String>,
}

/// Another writer changed the object at `path` first. It keeps that writer's content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Conflict {
    pub path: RawPath,
    /// Where the sandbox's content is. Absent if the sandbox had removed or moved the file.
    pub kept_as: Option<RawPath>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FlushMounts {
    /// The default is every mount.
    pub path: Option<RawPath>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Unmount {
    pub path: RawPath,
    /// Give up the changes that are not in the bucket yet.
    #[serde(default)]
    pub discard: bool,
}

impl Unmount {
    pub fn new(path: impl Into<RawPath>) -> Self {
        Self { path: path.into(), discard: false }
    }
}
