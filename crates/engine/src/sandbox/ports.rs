//! A sandbox's network rules, and the ports that others may reach.

use std::sync::Arc;

use sandbank_api::{Error, ExposePort, NetworkInfo, NetworkRules, Result};
use sandbank_network::check_rules;
use tokio::net::TcpStream;

use super::Sandbox;
use crate::blocking;
use crate::record::Port;

impl Sandbox {
    pub fn network_info(&self) -> NetworkInfo {
        self.network.info(self.record.lock().network.rules.clone())
    }

    /// The rules hold when it returns, for connections that are open too.
    pub async fn set_network(&self, rules: NetworkRules) -> Result<NetworkInfo> {
        check_rules(&rules)?;
        let held = self.changing.lock().await;
        if let Some(machine) = self.slot.current().filter(|_| rules.enabled) {
            let network = Arc::clone(&self.network);
            blocking(move || machine.connect_to(&network.gateway)).await?;
        }
        self.store_change(&held, |record| record.network.rules = Some(rules.clone())).await?;
        self.network.gateway.set_rules(&rules)?;
        Ok(self.network_info())
    }

    pub fn port(&self, port: u16) -> Port {
        self.record.lock().port(port)
    }

    /// A secret of this sandbox's alone, which never changes. Each purpose has its own.
    pub fn token(&self, purpose: &str) -> String {
        self.record.lock().token(purpose)
    }

    pub async fn expose_port(&self, port: u16, request: ExposePort) -> Result<Port> {
        if port == 0 {
            return Err(Error::invalid("a port is from 1 to 65535"));
        }
        if let Some(public) = request.public {
            self.update(|record| record.set_public(port, public)).await?;
        }
        Ok(self.port(port))
    }

    pub async fn connect_port(self: &Arc<Self>, port: u16) -> Result<TcpStream> {
        self.wake().await?;
        let machine = self.machine().await?;
        match machine.connect_port(port).await {
            // A service may be about to listen there.
            Err(_) if !self.record().settings.services.is_empty() => {
                self.await_services_briefly().await;
                machine.connect_port(port).await
            }
            connected => connected,
        }
    }
}
