//! What a snapshot or an image gives a sandbox besides its files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{RawPath, Service};

/// What is absent is as the image has it. Snapshots store this, and a field that an older server
/// passed over could open what it should close, so a new field needs a new format version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TemplateSettings {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Whom calls act as unless they name another: a name, a number, or `USER:GROUP`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Where commands and relative paths start. Absolute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<RawPath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cmd: Option<Vec<String>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<String, Service>,
    /// False if no process may gain another user's rights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sudo: Option<bool>,
    /// The variables that were left out, because they look like credentials.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<String>,
}

impl TemplateSettings {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// These settings, with those of `below` wherever they say nothing.
    pub fn over(self, below: Self) -> Self {
        Self {
            env: below.env.into_iter().chain(self.env).collect(),
            user: self.user.or(below.user),
            cwd: self.cwd.or(below.cwd),
            entrypoint: self.entrypoint.or(below.entrypoint),
            cmd: self.cmd.or(below.cmd),
            services: below.services.into_iter().chain(self.services).collect(),
            sudo: self.sudo.or(below.sudo),
            withheld: self.withheld,
        }
    }
}
