//! The config's `[cluster]`.

use std::time::Duration;

use sandbank_api::local::variable;
use sandbank_api::{Error, Result};
use sandbank_cluster::Settings;
use serde::Deserialize;

use super::values::Span;

const DEFAULT_LISTEN: &str = "0.0.0.0:7264";
const DEFAULT_LEASE: Duration = Duration::from_secs(15);
const SHORTEST_LEASE: Duration = Duration::from_secs(3);
const DEFAULT_SNAPSHOT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    name: String,
    node: Option<String>,
    namespace: Option<String>,
    listen: Option<String>,
    host: Option<String>,
    lease: Option<Span>,
    snapshot_interval: Option<Span>,
}

impl Cluster {
    pub fn settings(&self, folder_id: String) -> Result<Settings> {
        let own_name = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        let (name, node) = (self.name.clone(), self.node.clone().unwrap_or_else(own_name));
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(is_plain);
        let lease = self.lease.map_or(DEFAULT_LEASE, |span| span.0);
        if !is_label(&name) || !node.split('.').all(is_label) {
            let rule = "are up to 63 lowercase letters, digits and hyphens";
            return Err(Error::invalid(format!("`cluster.name` and `cluster.node` {rule}")));
        } else if lease < SHORTEST_LEASE {
            return Err(Error::invalid("`cluster.lease` must be at least 3 seconds"));
        }
        Ok(Settings { name, node, folder_id, namespace: self.namespace.clone(), lease })
    }

    pub fn listen(&self) -> &str {
        self.listen.as_deref().map_or(DEFAULT_LISTEN, str::trim)
    }

    /// By which other nodes reach this one. A pod learns it only when it starts.
    pub fn host(&self) -> Option<String> {
        self.host.clone().or_else(|| variable("SANDBANK_NODE_HOST"))
    }

    pub fn snapshot_interval(&self) -> Duration {
        self.snapshot_interval.map_or(DEFAULT_SNAPSHOT_INTERVAL, |span| span.0)
    }
}
