//! A sandbox's network rules, and who may reach its ports.

use std::collections::BTreeSet;

use sandbank_api::{NetworkRules, Result, Secret, random_hex};
use sandbank_network::check_rules;
use serde::{Deserialize, Serialize};

use super::Record;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredNetwork {
    /// `None` is the default, which nobody asked for and which may therefore be missing.
    pub rules: Option<NetworkRules>,
    port_secret: Secret,
    /// Those that are not as every port starts: the public ones, unless its presets say otherwise.
    #[serde(rename = "public_ports")]
    switched_ports: BTreeSet<u16>,
}

/// Who may reach a port.
#[derive(Clone)]
pub struct Port {
    pub public: bool,
    pub token: String,
}

impl StoredNetwork {
    pub fn new(rules: Option<NetworkRules>) -> Result<Self> {
        rules.iter().try_for_each(check_rules)?;
        Ok(Self { rules, port_secret: random_hex(32).into(), switched_ports: BTreeSet::new() })
    }

    /// Puts its own rules over a snapshot's.
    pub fn inherit(&mut self, inherited: Option<NetworkRules>) -> Result<()> {
        let Some(inherited) = inherited else { return Ok(()) };
        let rules = match self.rules.take() {
            Some(own) => own.over(inherited),
            None => inherited,
        };
        check_rules(&rules)?;
        self.rules = Some(rules);
        Ok(())
    }
}

impl Record {
    pub fn port(&self, port: u16) -> Port {
        let (network, starts_public) = (&self.network, self.notes.presets().has_public_ports);
        let key =
            blake3::derive_key("sandbank port token", network.port_secret.expose().as_bytes());
        let token = blake3::keyed_hash(&key, &port.to_be_bytes()).to_hex()[..32].to_owned();
        Port { public: network.switched_ports.contains(&port) != starts_public, token }
    }

    pub fn set_public(&mut self, port: u16, public: bool) {
        let is_switched = public != self.notes.presets().has_public_ports;
        let ports = &mut self.network.switched_ports;
        let _ = if is_switched { ports.insert(port) } else { ports.remove(&port) };
    }

    pub fn token(&self, purpose: &str) -> String {
        let secret = self.network.port_secret.expose();
        let key = blake3::derive_key("sandbank door token", secret.as_bytes());
        blake3::keyed_hash(&key, purpose.as_bytes()).to_hex().to_string()
    }
}
