//! A sandbox's connections: the rules for those going out, and the ports that others may reach.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandbank_api::{
    Error, ErrorCode, ExposePort, NetworkInfo, NetworkRules, Result, Secret, random_hex,
};
use sandbank_network::check_rules;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::live::Live;
use crate::{Sandbox, blocking};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredNetwork {
    /// `None` is the default, which nobody asked for and which may therefore be missing.
    pub rules: Option<NetworkRules>,
    port_secret: Secret,
    /// Those that are not as every port starts: the public ones, unless the badge says otherwise.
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
}

impl Sandbox {
    /// Gives a new guest its way out, unless the network is off. It blocks. Where the kernel cannot
    /// do it, that is a warning, unless a new sandbox asked for a network.
    pub(crate) fn attach_network(&self, live: &Live, is_new: bool) -> Result<Option<String>> {
        let rules = self.record.lock().network.rules.clone();
        if rules.as_ref().is_some_and(|rules| !rules.enabled) {
            return Ok(None);
        }
        match self.open_way_out(live) {
            Err(error) if error.code == ErrorCode::Unsupported && !(is_new && rules.is_some()) => {
                Ok(Some(format!("the sandbox has no network: {error}")))
            }
            opened => opened.map(|()| None),
        }
    }

    fn open_way_out(&self, live: &Live) -> Result<()> {
        let mut way_out = live.way_out.lock();
        if way_out.is_none() && !live.ending.is_cancelled() {
            *way_out = Some(self.gateway.attach(live.process())?);
        }
        Ok(())
    }

    pub fn network_info(&self) -> NetworkInfo {
        let rules = self.record.lock().network.rules.clone().unwrap_or_default();
        let NetworkRules { enabled, allow, deny, .. } = rules;
        NetworkInfo { enabled, allow, deny, refusals: self.gateway.refusals() }
    }

    /// The rules hold when it returns, for connections that are open too.
    pub async fn set_network(self: &Arc<Self>, rules: NetworkRules) -> Result<NetworkInfo> {
        check_rules(&rules)?;
        let lifecycle = self.lifecycle.lock().await;
        if let Some(live) = self.current_guest().filter(|_| rules.enabled) {
            let sandbox = Arc::clone(self);
            blocking(move || sandbox.open_way_out(&live)).await?;
        }
        self.store_change(&lifecycle, |record| record.network.rules = Some(rules.clone())).await?;
        self.gateway.set_rules(&rules)?;
        Ok(self.network_info())
    }

    pub fn port(&self, port: u16) -> Port {
        let record = self.record.lock();
        let (network, starts_public) = (&record.network, record.notes.badge().has_public_ports);
        let key =
            blake3::derive_key("sandbank port token", network.port_secret.expose().as_bytes());
        let token = blake3::keyed_hash(&key, &port.to_be_bytes()).to_hex()[..32].to_owned();
        Port { public: network.switched_ports.contains(&port) != starts_public, token }
    }

    /// A secret of this sandbox's alone, which never changes. Each purpose has its own.
    pub fn token(&self, purpose: &str) -> String {
        let secret = self.record.lock().network.port_secret.clone();
        let key = blake3::derive_key("sandbank door token", secret.expose().as_bytes());
        blake3::keyed_hash(&key, purpose.as_bytes()).to_hex().to_string()
    }

    pub async fn expose_port(&self, port: u16, request: ExposePort) -> Result<Port> {
        if port == 0 {
            return Err(Error::invalid("a port is from 1 to 65535"));
        }
        if let Some(public) = request.public {
            let change = self.update(|record| {
                let is_switched = public != record.notes.badge().has_public_ports;
                let ports = &mut record.network.switched_ports;
                let _ = if is_switched { ports.insert(port) } else { ports.remove(&port) };
            });
            change.await?;
        }
        Ok(self.port(port))
    }

    pub async fn connect_port(self: &Arc<Self>, port: u16) -> Result<TcpStream> {
        self.wake().await?;
        sandbank_network::connect(self.live_for_a_visitor().await?.process(), port).await
    }
}
