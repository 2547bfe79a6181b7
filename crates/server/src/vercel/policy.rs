//! Vercel's network policies, as the engine's rules.

use std::collections::BTreeMap;
use std::net::IpAddr;

use sandbank_api::{Error, NetworkInfo, NetworkRules, Result};
use sandbank_engine::HeaderRules;
use serde::{Deserialize, Serialize};

use super::transforms::{self, Rule, Summary};

/// As the SDK sends it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AskedPolicy {
    mode: Option<String>,
    /// Each domain with the rules for its requests.
    allow: Option<BTreeMap<String, Vec<Rule>>>,
    subnets: Option<Subnets>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Subnets {
    allow: Option<Vec<String>>,
    deny: Option<Vec<String>>,
}

/// As the SDK reads it back, and as it is stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "mode", rename_all = "kebab-case")]
pub enum Policy {
    AllowAll,
    DenyAll,
    Custom {
        #[serde(rename = "allowedDomains")]
        domains: Vec<String>,
        #[serde(rename = "allowedCIDRs")]
        allowed: Option<Vec<String>>,
        #[serde(rename = "deniedCIDRs")]
        denied: Option<Vec<String>>,
        #[serde(rename = "injectionRules", default)]
        transforms: Vec<Summary>,
    },
}

impl AskedPolicy {
    /// Only the engine keeps the header rules, since their values are secret.
    pub fn check(self) -> Result<(Policy, HeaderRules)> {
        let has_lists = self.allow.is_some() || self.subnets.is_some();
        match (self.mode.as_deref(), has_lists) {
            (Some("allow-all"), false) => return Ok((Policy::AllowAll, HeaderRules::default())),
            (Some("deny-all"), false) => return Ok((Policy::DenyAll, HeaderRules::default())),
            (None | Some("custom"), true) => {}
            _ => {
                let message = "networkPolicy takes the mode allow-all or deny-all, or else lists";
                return Err(Error::invalid(message));
            }
        }
        let allow = self.allow.unwrap_or_default();
        let domains = allow.keys().cloned().collect();
        let (header_rules, transforms) = transforms::translate(allow)?;
        let Subnets { allow: allowed, deny: denied } = self.subnets.unwrap_or_default();
        Ok((Policy::Custom { domains, allowed, denied, transforms }, header_rules))
    }
}

impl Policy {
    /// `None` if the rules close nothing.
    pub fn of(NetworkInfo { enabled, allow, deny, .. }: NetworkInfo) -> Option<Self> {
        if !enabled || (allow.is_none() && deny.is_empty()) {
            return (!enabled).then_some(Self::DenyAll);
        }
        let is_subnet = |entry: &String| entry.contains('/') || entry.parse::<IpAddr>().is_ok();
        let (allowed, domains) = allow.unwrap_or(vec!["*".into()]).into_iter().partition(is_subnet);
        let some = |list: Vec<String>| Some(list).filter(|list| !list.is_empty());
        Some(Self::Custom {
            domains,
            allowed: some(allowed),
            denied: some(deny),
            transforms: Vec::new(),
        })
    }

    pub fn rules(&self) -> NetworkRules {
        let mut rules = NetworkRules::default();
        match self {
            Self::AllowAll => {}
            Self::DenyAll => rules.enabled = false,
            Self::Custom { domains, allowed, denied, .. } => {
                let entries = domains.iter().chain(allowed.iter().flatten()).cloned();
                rules.allow = domains.iter().all(|domain| domain != "*").then(|| entries.collect());
                rules.deny = denied.clone().unwrap_or_default();
            }
        }
        rules
    }
}
