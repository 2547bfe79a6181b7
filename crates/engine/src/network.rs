//! The way out of one sandbox, which outlasts its machines.

use std::sync::Arc;

use sandbank_api::{ErrorCode, NetworkInfo, NetworkRules, Result};
use sandbank_network::{Gateway, Mark};

use crate::machine::Machine;
use crate::record::Record;
use crate::services::Services;

pub struct Network {
    pub gateway: Gateway,
}

impl Network {
    pub fn new(services: &Services, record: &Record) -> Result<Arc<Self>> {
        let rules = record.network.rules.clone().unwrap_or_default();
        let gateway = Gateway::new(Arc::clone(&services.network), &record.id, &rules)?;
        Ok(Arc::new(Self { gateway }))
    }

    /// Gives a new machine its way out, unless the network is off. It blocks. Where the kernel cannot
    /// do it, that is a warning, unless a new sandbox asked for a network.
    pub fn attach(
        &self,
        machine: &Machine,
        rules: Option<NetworkRules>,
        is_new: bool,
    ) -> Result<Option<String>> {
        if rules.as_ref().is_some_and(|rules| !rules.enabled) {
            return Ok(None);
        }
        match machine.connect_to(&self.gateway) {
            Err(error) if error.code == ErrorCode::Unsupported && !(is_new && rules.is_some()) => {
                Ok(Some(format!("the sandbox has no network: {error}")))
            }
            opened => opened.map(|()| None),
        }
    }

    pub fn info(&self, rules: Option<NetworkRules>) -> NetworkInfo {
        let NetworkRules { enabled, allow, deny, .. } = rules.unwrap_or_default();
        let (contacted, _) = self.gateway.hosts_since(Mark::default());
        NetworkInfo { enabled, allow, deny, refusals: self.gateway.refusals(), contacted }
    }
}
