//! E2B's network rules, which set headers, as the engine's.

use std::collections::BTreeMap;

use sandbank_api::{Context, Secret};
use sandbank_engine::{HeaderRule, HeaderRules, SetHeader};
use serde::Deserialize;
use serde_json::{Value, json};

use super::secrets::{PLACEHOLDER, RANDOMIZED};
use crate::e2b::failure::{Failure, Outcome};

/// By host.
#[derive(Default, Deserialize)]
pub struct Rules(BTreeMap<String, Vec<Rule>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, Secret>,
}

fn is_randomized(value: &str) -> bool {
    value.contains(&format!("{PLACEHOLDER}{RANDOMIZED}"))
}

/// `value` with each placeholder's name in lower case, as names are stored. They go in `references`.
fn canonical(value: &str, references: &mut Vec<String>) -> Outcome<String> {
    if value.contains("${e2b.identity.") {
        return Err(Failure::unsupported("iam tokens", "make a Secret, and refer to that"));
    }
    let mut parts = value.split(PLACEHOLDER);
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let unclosed = || Failure::invalid("network.rules: a secret's placeholder lacks its }");
        let (name, rest) = part.split_once('}').ok_or_else(unclosed)?;
        let placeholder = format!("{PLACEHOLDER}{}}}", name.to_lowercase());
        text.extend([placeholder.as_str(), rest]);
        if !references.contains(&placeholder) {
            references.push(placeholder);
        }
    }
    Ok(text)
}

impl Rules {
    /// All of a host's rules apply, and a later header replaces an earlier one.
    pub fn translate(&self) -> Outcome<HeaderRules> {
        let (mut rules, mut references) = (Vec::new(), Vec::new());
        for (host, list) in &self.0 {
            let mut headers = BTreeMap::new();
            for (name, value) in
                list.iter().flat_map(|rule| &rule.transform).flat_map(|it| &it.headers)
            {
                let given = value.expose().trim();
                let only_if = is_randomized(given).then(|| given.to_owned());
                let value = canonical(given, &mut references)?.into();
                headers
                    .insert(name.to_lowercase(), SetHeader { name: name.clone(), value, only_if });
            }
            let (host, headers) = (host.to_lowercase(), headers.into_values().collect());
            rules.push(HeaderRule { host, matcher: Default::default(), headers });
        }
        // A rule that sets nothing only keeps a wildcard from its host.
        if !rules.iter().any(|rule| rule.host.starts_with('*')) {
            rules.retain(|rule| !rule.headers.is_empty());
        }
        Ok(HeaderRules::new(rules, references).during("network.rules")?)
    }

    /// As a sandbox's details show them. A value that refers to no secret may be one itself.
    pub fn shown(&self) -> Option<Value> {
        let describe = |rule: &Rule| {
            let Some(Transform { headers }) = &rule.transform else { return json!({}) };
            let values = headers.iter().map(|(name, value)| (name, value.expose()));
            let headers: BTreeMap<_, _> = (values.filter(|(_, value)| !is_randomized(value)))
                .map(|(name, value)| {
                    (name, if value.contains(PLACEHOLDER) { value } else { "***" })
                })
                .collect();
            json!({ "transform": { "headers": headers } })
        };
        let hosts = (self.0.iter()).map(|(host, list)| {
            (host.to_lowercase(), list.iter().map(describe).collect::<Value>())
        });
        (!self.0.is_empty()).then(|| Value::Object(hosts.collect()))
    }
}
