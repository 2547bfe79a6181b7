//! A sandbox's secrets and header rules. They are sealed wherever they are stored.

use std::collections::BTreeMap;

use sandbank_api::limits::{MAX_SECRET_BYTES, MAX_SECRET_HOSTS, MAX_SECRETS};
use sandbank_api::{Context, Error, Result, SandboxSecret, Secret, SecretInfo, is_variable_name};
use sandbank_network::{HeaderRule, HostSecret, Injection, check_injection};
use serde::{Deserialize, Serialize};

const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredSecrets {
    /// By the name of the variable that holds each one's placeholder.
    pub variables: BTreeMap<String, SandboxSecret>,
    pub header_rules: HeaderRules,
    /// In force in place of `header_rules`, until a door ends them. A fork does not inherit them.
    pub session_rules: Option<HeaderRules>,
}

/// Headers that the server sets in a sandbox's HTTPS requests, whatever the sandbox sends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HeaderRules {
    /// The first that fits a request applies.
    pub rules: Vec<HeaderRule>,
    /// The placeholders in their values, each of which stands for a secret in the tenant's vault.
    pub references: Vec<String>,
}

impl HeaderRules {
    /// Puts exact names first, and then the longest wildcards. Rules for one host keep their order.
    pub fn new(mut rules: Vec<HeaderRule>, references: Vec<String>) -> Result<Self> {
        rules.sort_by_key(|rule| (rule.host.starts_with('*'), usize::MAX - rule.host.len()));
        let injection = Injection { rules, ..Default::default() };
        check_injection(&injection).map(|()| Self { rules: injection.rules, references })
    }
}

/// It depends on the name alone, so a file that holds it works wherever a secret has that name.
pub fn placeholder(name: &str) -> String {
    format!("sandbank-secret-{}", &blake3::hash(name.as_bytes()).to_hex()[..32])
}

/// Without the white space and the byte order mark that a file leaves around it.
pub fn clean_secret(value: &Secret) -> Result<Secret> {
    let text = value.expose().trim_start_matches('\u{feff}').trim();
    let fault = if text.is_empty() {
        "is empty".into()
    } else if text.contains(char::is_control) {
        "has a line break or another control character, which no HTTP header can carry".into()
    } else if text.len() > MAX_SECRET_BYTES {
        format!("is longer than the limit of {MAX_SECRET_BYTES} bytes")
    } else {
        return Ok(text.into());
    };
    Err(Error::invalid(format!("the value {fault}")))
}

fn for_the_gateway(name: &str, SandboxSecret { value, hosts }: &SandboxSecret) -> HostSecret {
    HostSecret { placeholder: placeholder(name), value: value.clone(), hosts: hosts.clone() }
}

fn clean(name: &str, SandboxSecret { value, hosts }: &SandboxSecret) -> Result<SandboxSecret> {
    if !is_variable_name(name) || name.len() > MAX_NAME_BYTES {
        return Err(Error::invalid(format!(
            "its name must be up to {MAX_NAME_BYTES} letters, digits and underscores, with no digit first"
        )));
    } else if !(1..=MAX_SECRET_HOSTS).contains(&hosts.len()) {
        return Err(Error::invalid(format!("it needs from 1 to {MAX_SECRET_HOSTS} hosts")));
    }
    let hosts = hosts.iter().map(|host| host.trim().to_ascii_lowercase()).collect();
    let secret = SandboxSecret { value: clean_secret(value)?, hosts };
    let alone = Injection { secrets: vec![for_the_gateway(name, &secret)], ..Default::default() };
    check_injection(&alone).map(|()| secret)
}

impl StoredSecrets {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// With these set, or for `None` removed. `env` has the variables that the same request sets.
    pub fn changed<'a>(
        mut self,
        changes: impl IntoIterator<Item = (&'a String, Option<&'a SandboxSecret>)>,
        env: &BTreeMap<String, String>,
    ) -> Result<Self> {
        for (name, secret) in changes {
            // A slip such as `NAME=value` puts the value in the name.
            let shown = name.split_inclusive('=').next().unwrap_or_default();
            let secret = secret.map(|secret| clean(name, secret)).transpose();
            match secret.during(format_args!("the secret {shown:.64}"))? {
                Some(secret) => self.variables.insert(name.clone(), secret),
                None => self.variables.remove(name),
            };
        }
        if let Some(name) = env.keys().find(|name| self.variables.contains_key(*name)) {
            return Err(Error::invalid(format!("{name} is a secret, so it cannot be in env too")));
        } else if self.variables.len() > MAX_SECRETS {
            return Err(Error::invalid(format!("a sandbox can have {MAX_SECRETS} secrets")));
        }
        Ok(self)
    }

    pub fn rules_in_force(&self) -> &HeaderRules {
        self.session_rules.as_ref().unwrap_or(&self.header_rules)
    }

    pub fn needs_vault(&self) -> bool {
        !self.rules_in_force().references.is_empty()
    }

    /// Whether the server ends TLS for any host.
    pub fn needs_trust(&self) -> bool {
        !(self.variables.is_empty() && self.rules_in_force().rules.is_empty())
    }

    pub fn host_secrets(&self) -> impl Iterator<Item = HostSecret> {
        self.variables.iter().map(|(name, secret)| for_the_gateway(name, secret))
    }

    pub fn placeholders(&self) -> impl Iterator<Item = (String, String)> {
        self.variables.keys().map(|name| (name.clone(), placeholder(name)))
    }

    pub fn shown(&self) -> BTreeMap<String, SecretInfo> {
        let describe = |(name, secret): (&String, &SandboxSecret)| {
            (
                name.clone(),
                SecretInfo { hosts: secret.hosts.clone(), placeholder: placeholder(name) },
            )
        };
        self.variables.iter().map(describe).collect()
    }
}
