//! E2B's network settings as our rules. There an allowed entry wins over a denied one, and here it
//! is the other way round, so what is allowed is cut out of what is denied.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::uri::Authority;
use ipnet::IpNet;
use sandbank_api::NetworkRules;
use sandbank_engine::{Engine, HeaderRules};
use serde::Deserialize;
use serde_json::Value;

use super::extract::{Body, Named};
use super::rules::Rules;
use super::to_the_end;
use crate::e2b::failure::{Failure, Outcome};
use crate::e2b::note::Remembered;
use crate::e2b::traffic::ENVD_PORT;

/// As for the engine's lists. It is checked first, since cutting compares each with each.
const MAX_ENTRIES: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<Rules>,
    egress_proxy: Option<Value>,
    dns_servers: Option<Vec<String>>,
    /// Only in an update. A new sandbox has it beside its `network`.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// These four only for a new sandbox.
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    https_ports: Option<Vec<u16>>,
}

impl Network {
    /// For a new sandbox.
    pub fn translate(
        mut self,
        allow_internet_access: Option<bool>,
        note: &mut Remembered,
    ) -> Outcome<Option<NetworkRules>> {
        if self.expose_localhost_ports == Some(false) {
            return Err(Failure::unsupported(
                "exposeLocalhostPorts=false",
                "set allowPublicTraffic=false",
            ));
        }
        note.https_ports = self.https_ports.take().unwrap_or_default();
        if let Some(port) = note.https_ports.iter().find(|port| [0, ENVD_PORT].contains(port)) {
            return Err(Failure::invalid(format!("httpsPorts cannot hold {port}")));
        }
        note.mask_request_host = self.mask_request_host.take().filter(|mask| !mask.is_empty());
        if let Some(mask) = note.mask_request_host.as_ref().filter(|mask| !is_host_mask(mask)) {
            return Err(Failure::invalid(format!("mask request host is not valid: {mask}")));
        }
        note.allow_public_traffic = self.allow_public_traffic;
        self.allow_internet_access = allow_internet_access.or(self.allow_internet_access);
        let rules = self.rules_out()?;
        // Rules that were not given leave those of a snapshot in force.
        let is_given =
            rules.closes_anything() || self.allow_out.is_some() || self.deny_out.is_some();
        self.remember_out(note);
        Ok(is_given.then_some(rules))
    }

    pub fn header_rules(&self) -> Outcome<HeaderRules> {
        self.rules.as_ref().map_or(Ok(HeaderRules::default()), Rules::translate)
    }

    fn remember_out(self, note: &mut Remembered) {
        note.rules = self.rules.and_then(|rules| rules.shown());
        (note.allow_out, note.deny_out) = (self.allow_out, self.deny_out);
        note.allow_internet_access = self.allow_internet_access;
    }

    fn rules_out(&self) -> Outcome<NetworkRules> {
        if self.egress_proxy.is_some() {
            return Err(Failure::unsupported(
                "egressProxy",
                "set network.proxy in the server's config",
            ));
        } else if self.dns_servers.as_ref().is_some_and(|servers| !servers.is_empty()) {
            return Err(Failure::unsupported(
                "dnsServers",
                "set network.resolvers in the server's config",
            ));
        }
        let [allow, deny] =
            [&self.allow_out, &self.deny_out].map(|list| list.as_deref().unwrap_or_default());
        if allow.len().max(deny.len()) > MAX_ENTRIES {
            return Err(Failure::invalid(format!(
                "allowOut and denyOut can each have {MAX_ENTRIES} entries"
            )));
        }
        let denied = deny.iter().map(|entry| {
            range(entry).ok_or_else(|| Failure::invalid(format!("invalid denied CIDR {entry}")))
        });
        let denied = denied.collect::<Outcome<Vec<_>>>()?;
        let is_everywhere = |range: &IpNet| range.prefix_len() == 0 && range.addr().is_ipv4();
        let mut rules = NetworkRules::default();
        if self.allow_internet_access == Some(false) || denied.iter().any(is_everywhere) {
            rules.enabled = !allow.is_empty();
            rules.allow = rules.enabled.then(|| allow.to_vec());
            return Ok(rules);
        }
        let allowed: Vec<_> = allow.iter().map(|entry| range(entry)).collect::<Option<_>>().ok_or_else(|| {
            Failure::invalid(
                "When specifying allowed domains in allow out, you must include 'ALL_TRAFFIC' in \
                 deny out to block all other traffic.",
            )
        })?;
        let mut left = Vec::new();
        IpNet::aggregate(&denied).into_iter().for_each(|range| cut(range, &allowed, &mut left));
        if left.len() > MAX_ENTRIES {
            let instead = "deny ALL_TRAFFIC, and list all that is allowed";
            return Err(Failure::unsupported(
                "this many allowed addresses inside denied ranges",
                instead,
            ));
        }
        rules.deny = left.iter().map(IpNet::to_string).collect();
        Ok(rules)
    }
}

fn range(entry: &str) -> Option<IpNet> {
    let parsed = entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from));
    parsed.ok().map(|range| range.trunc())
}

/// Adds to `left` the parts of `range` that are in none of the `holes`.
fn cut(range: IpNet, holes: &[IpNet], left: &mut Vec<IpNet>) {
    if holes.iter().any(|hole| hole.contains(&range)) {
        return;
    }
    let inside: Vec<_> = holes.iter().copied().filter(|hole| range.contains(hole)).collect();
    match range.subnets(range.prefix_len() + 1) {
        Ok(halves) if !inside.is_empty() => halves.for_each(|half| cut(half, &inside, left)),
        _ => left.push(range),
    }
}

fn is_host_mask(mask: &str) -> bool {
    let host = mask.replace("${PORT}", "1");
    host.parse::<Authority>().is_ok_and(|parsed| {
        let port = parsed.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
        !host.starts_with(['-', ':']) && host == format!("{}{port}", parsed.host())
    })
}

/// Replaces all of the rules for connections going out.
pub async fn update(
    State(engine): State<Arc<Engine>>,
    named: Named,
    Body(network): Body<Network>,
) -> Outcome<StatusCode> {
    let fixed = [
        ("allowPublicTraffic", network.allow_public_traffic.is_some()),
        ("exposeLocalhostPorts", network.expose_localhost_ports.is_some()),
        ("maskRequestHost", network.mask_request_host.is_some()),
        ("httpsPorts", network.https_ports.is_some()),
    ];
    if let Some((name, _)) = fixed.iter().find(|(_, is_given)| *is_given) {
        return Err(Failure::invalid(format!("{name} is set when a sandbox is made")));
    }
    let (rules, header_rules) = (network.rules_out()?, network.header_rules()?);
    let sandbox = named.running("given new rules", Failure::conflict)?;
    to_the_end(&engine, |_| async move {
        sandbox.set_network(rules).await?;
        sandbox.set_header_rules(header_rules).await?;
        if sandbox.door_note::<Remembered>().is_some() {
            sandbox.change_door_note(|note| network.remember_out(note)).await?;
        }
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn an_address_stays_denied_exactly_if_it_is_not_allowed() {
        let mut random = blake3::Hasher::new().update(b"seed").finalize_xof();
        let address = |last: u8| IpAddr::from(Ipv4Addr::new(11, 0, 0, last));
        let mut entries = || {
            let mut bytes = [0; 8];
            random.fill(&mut bytes);
            let entry = |pair: &[u8]| format!("{}/{}", address(pair[0]), 24 + pair[1] % 9);
            bytes.chunks(2).map(entry).collect::<Vec<_>>()
        };
        for _ in 0..100 {
            let (allow, deny) = (entries(), entries());
            let network = Network {
                allow_out: Some(allow.clone()),
                deny_out: Some(deny.clone()),
                ..Network::default()
            };
            let rules = network.rules_out().ok().unwrap();
            assert!(rules.enabled && rules.allow.is_none());
            let [allow, deny, left] = [allow, deny, rules.deny]
                .map(|list| list.iter().map(|entry| range(entry).unwrap()).collect::<Vec<_>>());
            for address in (0..=255).map(address) {
                let has = |list: &[IpNet]| list.iter().any(|range| range.contains(&address));
                assert_eq!(has(&left), has(&deny) && !has(&allow), "{address} {allow:?} {deny:?}");
            }
        }
    }
}
