//! Tenants: holders of API keys who see only their own sandboxes, snapshots and volumes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Limits, Secret};

/// What a tenant may have. What is absent has no bound but the server's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Quota {
    pub sandboxes: Option<u64>,
    pub volumes: Option<u64>,
    /// Automatic ones are not counted.
    pub snapshots: Option<u64>,
    /// The sum of its snapshots' `stored_bytes`, from which on it can take no more.
    pub snapshot_bytes: Option<u64>,
    /// The most for each sandbox. `disk` bounds each volume too.
    pub limits: Limits,
    /// It may use the grants and the bucket profiles in the server's config.
    pub host_access: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TenantInfo {
    pub name: String,
    pub quota: Quota,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateKey {
    /// Required. The tenant is made if there is none of this name.
    pub tenant: String,
    /// What the key is for, shown in listings.
    pub note: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct KeyInfo {
    pub id: String,
    pub tenant: String,
    pub note: String,
    /// Milliseconds since the Unix epoch.
    pub created_at_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NewKey {
    /// It is shown only here: the server keeps a hash.
    pub key: Secret,
    #[serde(flatten)]
    pub info: KeyInfo,
}

/// Asks for a URL that needs no key, such as a browser needs for a download.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateLink {
    /// Required: a route that reads a file or a tar, from `/api/v1/` on, with its query.
    pub route: String,
    /// For a tar: the id under which `/operations` is to tell how the download went. The link can
    /// then be fetched only once.
    pub operation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Link {
    /// The route, signed. It can be fetched for a minute.
    pub route: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateVercelToken {
    /// In seconds, up to 366 days. The default is a day.
    pub valid_for: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct VercelToken {
    pub token: Secret,
    /// Milliseconds since the Unix epoch.
    pub expires_at_ms: u64,
}
