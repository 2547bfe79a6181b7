//! Text that must never be shown, and the secrets that a sandbox can use but not read.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A key or a token. `Debug` hides it, so that it cannot slip into a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
#[schema(value_type = String, format = Password)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("***")
    }
}

/// A value that the server puts in place of its placeholder, in the headers of HTTPS requests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxSecret {
    /// White space at its ends is dropped.
    pub value: Secret,
    /// Where it may go. Each is a name, or `*.` and a name.
    pub hosts: Vec<String>,
}

/// By hand, since the derived errors would quote a value that is in the wrong place.
impl<'de> Deserialize<'de> for SandboxSecret {
    fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, deny_unknown_fields)]
        #[serde(expecting = "a secret has the text `value`, the list `hosts`, and nothing else")]
        enum Fields {
            Whole { value: Secret, hosts: Vec<String> },
        }
        Fields::deserialize(source).map(|Fields::Whole { value, hosts }| Self { value, hosts })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SecretInfo {
    pub hosts: Vec<String>,
    /// What its variable holds inside the sandbox.
    pub placeholder: String,
}

/// Whether a shell takes `name` for the name of a variable.
pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
