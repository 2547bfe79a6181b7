//! Which requests a header rule is for.

use std::borrow::Cow;

use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use regex::{Regex, RegexBuilder};
use sandbank_api::{Error, Result};
use serde::{Deserialize, Serialize};

const REGEX_BYTES: usize = 1 << 20;

/// Every part that is given must fit. The default fits every request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestMatch {
    pub path: Option<TextMatch>,
    /// Any of these, or any method if there are none.
    pub methods: Vec<String>,
    pub query: Vec<PairMatch>,
    pub headers: Vec<PairMatch>,
}

/// Fits if some pair of the request does. Headers' names are compared in any case.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PairMatch {
    pub key: Option<TextMatch>,
    pub value: Option<TextMatch>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextMatch {
    Exact(String),
    StartsWith(String),
    Regex(String),
}

pub struct Matcher {
    path: Option<Regex>,
    methods: Vec<String>,
    query: Vec<Pair>,
    headers: Vec<Pair>,
}

struct Pair {
    key: Option<Regex>,
    value: Option<Regex>,
}

impl Matcher {
    pub fn new(wanted: &RequestMatch) -> Result<Self> {
        let pairs = |pairs: &[PairMatch], any_case| -> Result<Vec<Pair>> {
            let pair = |pair: &PairMatch| {
                Ok(Pair { key: compile(&pair.key, any_case)?, value: compile(&pair.value, false)? })
            };
            pairs.iter().map(pair).collect()
        };
        Ok(Self {
            path: compile(&wanted.path, false)?,
            methods: wanted.methods.clone(),
            query: pairs(&wanted.query, false)?,
            headers: pairs(&wanted.headers, true)?,
        })
    }

    pub fn fits(&self, request: &Parts) -> bool {
        let (path, method) = (request.uri.path(), request.method.as_str());
        let query = form_urlencoded::parse(request.uri.query().unwrap_or("").as_bytes());
        let headers = || {
            let pairs = request.headers.iter();
            pairs.map(|(key, value)| (key.as_str().into(), String::from_utf8_lossy(value.as_ref())))
        };
        self.path.as_ref().is_none_or(|wanted| wanted.is_match(path) && !climbs(path))
            && (self.methods.is_empty()
                || self.methods.iter().any(|wanted| wanted.eq_ignore_ascii_case(method)))
            && self.query.iter().all(|pair| pair.is_among(query))
            && self.headers.iter().all(|pair| pair.is_among(headers()))
    }
}

impl Pair {
    fn is_among<'a>(&self, mut pairs: impl Iterator<Item = (Cow<'a, str>, Cow<'a, str>)>) -> bool {
        let fits =
            |wanted: &Option<Regex>, text: &str| wanted.as_ref().is_none_or(|it| it.is_match(text));
        pairs.any(|(key, value)| fits(&self.key, &key) && fits(&self.value, &value))
    }
}

/// A site reads `/public/../admin` as `/admin`.
fn climbs(path: &str) -> bool {
    percent_decode_str(path).decode_utf8_lossy().split(['/', '\\', ';']).any(|part| part == "..")
}

fn compile(wanted: &Option<TextMatch>, any_case: bool) -> Result<Option<Regex>> {
    let pattern = match wanted {
        None => return Ok(None),
        Some(TextMatch::Exact(text)) => format!("^{}$", regex::escape(text)),
        Some(TextMatch::StartsWith(text)) => format!("^{}", regex::escape(text)),
        Some(TextMatch::Regex(pattern)) => pattern.clone(),
    };
    let regex =
        RegexBuilder::new(&pattern).case_insensitive(any_case).size_limit(REGEX_BYTES).build();
    regex.map(Some).map_err(|error| Error::invalid(format!("a rule's matcher is wrong: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_must_fit() {
        let exact = |text: &str| Some(TextMatch::Exact(text.into()));
        let matcher = Matcher::new(&RequestMatch {
            path: Some(TextMatch::StartsWith("/v1.0/".into())),
            methods: vec!["get".into(), "PUT".into()],
            query: vec![PairMatch { key: exact("q"), value: exact("a b") }],
            headers: vec![PairMatch {
                key: exact("X-Team"),
                value: Some(TextMatch::Regex("^r.d".into())),
            }],
        })
        .unwrap();
        for (method, uri, team, fits) in [
            ("GET", "/v1.0/x?z&q=a+b", "red", true),
            ("POST", "/v1.0/x?q=a+b", "red", false),
            ("GET", "/v1x0/x?q=a+b", "red", false),
            ("GET", "/v1.0/%2e%2e/x?q=a+b", "red", false),
            ("GET", "/v1.0/x?q=a+bc", "red", false),
            ("GET", "/v1.0/x?q=a+b", "Red", false),
        ] {
            let request = hyper::Request::builder().method(method).uri(uri).header("x-team", team);
            let request = request.body(()).unwrap().into_parts().0;
            assert_eq!(matcher.fits(&request), fits, "{method} {uri} {team}");
        }
    }
}
