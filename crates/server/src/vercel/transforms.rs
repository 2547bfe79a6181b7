//! The rules of a network policy that set headers, as the engine's.

use std::collections::BTreeMap;

use sandbank_api::{Context, Result, Secret};
use sandbank_engine::{HeaderRule, HeaderRules, PairMatch, RequestMatch, SetHeader, TextMatch};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::failure::unsupported;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(rename = "match", default)]
    matcher: Matcher,
    #[serde(default)]
    transform: Vec<Transform>,
    #[serde(rename = "forwardURL")]
    forward_url: Option<IgnoredAny>,
    response: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, Secret>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Matcher {
    path: Option<Text>,
    method: Vec<String>,
    query_string: Vec<Pair>,
    headers: Vec<Pair>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pair {
    key: Option<Text>,
    value: Option<Text>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Text {
    Exact(String),
    StartsWith(String),
    Regex(String),
}

/// A rule as the SDK reads it back, with no value.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    domain: String,
    header_names: Vec<String>,
    match_dimensions: Vec<String>,
}

impl From<Text> for TextMatch {
    fn from(text: Text) -> Self {
        match text {
            Text::Exact(text) => Self::Exact(text),
            Text::StartsWith(text) => Self::StartsWith(text),
            Text::Regex(text) => Self::Regex(text),
        }
    }
}

impl From<Matcher> for RequestMatch {
    fn from(Matcher { path, method, query_string, headers }: Matcher) -> Self {
        let pair = |Pair { key, value }| PairMatch {
            key: key.map(Into::into),
            value: value.map(Into::into),
        };
        let [query, headers] =
            [query_string, headers].map(|list| list.into_iter().map(pair).collect());
        Self { path: path.map(Into::into), methods: method, query, headers }
    }
}

impl Rule {
    fn translate(self, domain: &str) -> Result<HeaderRule> {
        if self.forward_url.is_some() || self.response.is_some() {
            let action = if self.response.is_some() { "response" } else { "forwardURL" };
            return Err(unsupported(format!(
                "networkPolicy: the {action:?} rule for {domain:?} is not supported; only \
                 \"transform\" rules are"
            )));
        }
        let mut headers = BTreeMap::new();
        for (name, value) in self.transform.into_iter().flat_map(|transform| transform.headers) {
            let value = value.expose().trim().into();
            headers.insert(name.to_lowercase(), SetHeader { name, value, only_if: None });
        }
        let headers = headers.into_values().collect();
        Ok(HeaderRule { host: domain.to_owned(), matcher: self.matcher.into(), headers })
    }
}

fn summary(HeaderRule { host, matcher, headers }: &HeaderRule) -> Summary {
    let dimensions = [
        matcher.path.as_ref().map(|_| "path"),
        matcher.methods.first().map(|_| "method"),
        matcher.query.first().map(|_| "queryString"),
        matcher.headers.first().map(|_| "headers"),
    ];
    Summary {
        domain: host.clone(),
        header_names: headers.iter().map(|header| header.name.clone()).collect(),
        match_dimensions: dimensions.into_iter().flatten().map(Into::into).collect(),
    }
}

pub fn translate(domains: BTreeMap<String, Vec<Rule>>) -> Result<(HeaderRules, Vec<Summary>)> {
    let mut rules = Vec::new();
    for (domain, list) in domains {
        for rule in list {
            rules.push(rule.translate(&domain)?);
        }
    }
    let summaries = rules.iter().map(summary).collect();
    Ok((HeaderRules::new(rules, Vec::new()).during("networkPolicy")?, summaries))
}
