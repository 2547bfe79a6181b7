//! Connections out of a sandbox and into it.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Where programs in a sandbox find its name server.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);

/// The name of the header, query parameter and cookie that carry a private port's token.
pub const PORT_TOKEN: &str = "sandbank-token";

/// Where a sandbox may connect. An entry is an address, a CIDR, a name, or `*.` and a name.
/// No entry opens what the server keeps closed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NetworkRules {
    pub enabled: bool,
    /// If given, nothing else is allowed.
    pub allow: Option<Vec<String>>,
    /// This wins over `allow`.
    pub deny: Vec<String>,
}

impl NetworkRules {
    pub fn closes_anything(&self) -> bool {
        *self != Self::default()
    }

    /// Rules that only deny add to `earlier`, since they ask for nothing more. Others replace it.
    pub fn over(self, mut earlier: Self) -> Self {
        if !self.enabled || self.allow.is_some() || self.deny.is_empty() {
            return self;
        }
        earlier.deny.retain(|entry| !self.deny.contains(entry));
        earlier.deny.extend(self.deny);
        earlier
    }
}

impl From<NetworkInfo> for NetworkRules {
    fn from(NetworkInfo { enabled, allow, deny, .. }: NetworkInfo) -> Self {
        Self { enabled, allow, deny }
    }
}

impl Default for NetworkRules {
    fn default() -> Self {
        Self { enabled: true, allow: None, deny: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NetworkInfo {
    pub enabled: bool,
    pub allow: Option<Vec<String>>,
    pub deny: Vec<String>,
    /// The latest, oldest first, since the server started.
    pub refusals: Vec<Refusal>,
    /// The latest hosts that it has contacted since the server started, sorted.
    #[serde(default)]
    pub contacted: Vec<String>,
}

/// A connection or a look-up that was not let out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Refusal {
    /// When it last happened, in milliseconds since the Unix epoch.
    pub at_ms: u64,
    /// An address and port, or a name.
    pub target: String,
    pub reason: String,
    pub count: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExposePort {
    /// Whether it needs no token. Null leaves that as it is; a port starts private.
    pub public: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PortInfo {
    pub port: u16,
    pub public: bool,
    /// Scheme and host, with no token and no final slash.
    pub url: String,
    /// Good for this port of this sandbox alone.
    pub token: String,
}
