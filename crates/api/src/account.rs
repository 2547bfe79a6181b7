//! A sandbox's users and groups.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Makes a user, with a home and a group of its own name, unless there is one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AddUser {
    /// Required.
    pub name: String,
    /// Further groups to join. Those that are missing are made.
    pub groups: Vec<String>,
}

/// Makes a group, unless there is one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AddGroup {
    /// Required.
    pub name: String,
}
