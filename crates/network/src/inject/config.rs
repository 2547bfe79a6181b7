//! A sandbox's secrets and header rules, as given and as parsed.

use std::collections::VecDeque;
use std::sync::Arc;

use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sandbank_api::{Error, Result, Secret};
use serde::{Deserialize, Serialize};

use super::matcher::{Matcher, RequestMatch};
use super::scrub::{Swap, Swaps};
use crate::limits;
use crate::policy::Entry;

/// These say where a request goes and where it ends.
const FIXED_HEADERS: [&str; 5] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade"];
const ESCAPED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Injection {
    pub secrets: Vec<HostSecret>,
    /// The values that rules send. They are taken out of replies, but never put into a request.
    pub hidden: Vec<HostSecret>,
    /// Only the first that fits a request applies.
    pub rules: Vec<HeaderRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSecret {
    pub placeholder: String,
    pub value: Secret,
    /// Names, or `*.` and a name.
    pub hosts: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderRule {
    pub host: String,
    pub matcher: RequestMatch,
    pub headers: Vec<SetHeader>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetHeader {
    pub name: String,
    pub value: Secret,
    /// Unless the request has exactly this in the header, the header is removed instead.
    pub only_if: Option<String>,
}

pub fn check_injection(injection: &Injection) -> Result<()> {
    Injector::new(injection, &Injector::default()).map(drop)
}

#[derive(Default)]
pub struct Injector {
    secrets: Vec<Arc<ParsedSecret>>,
    rules: Vec<Rule>,
    /// Changed or removed, the latest first. A site may still echo them.
    retired: Vec<Arc<ParsedSecret>>,
    /// The Basic credentials lately sent, with their hosts.
    encoded: Arc<Mutex<VecDeque<HostSwap>>>,
}

type HostSwap = (String, Arc<Swap>);

struct ParsedSecret {
    given: HostSecret,
    hosts: Vec<Entry>,
    put: Option<Arc<Swap>>,
    scrub: Vec<Arc<Swap>>,
}

struct Rule {
    host: Entry,
    matcher: Matcher,
    headers: Vec<RuleHeader>,
}

pub struct RuleHeader {
    pub name: HeaderName,
    pub value: HeaderValue,
    pub only_if: Option<String>,
}

impl Injector {
    pub fn new(injection: &Injection, before: &Self) -> Result<Self> {
        let known = before.secrets.iter().chain(&before.retired);
        let given = || injection.secrets.iter().chain(&injection.hidden);
        let retired = known.filter(|old| !given().any(|secret| *secret == old.given));
        let sent = injection.secrets.iter().map(|secret| parse_secret(secret, true));
        let hidden = injection.hidden.iter().map(|secret| parse_secret(secret, false));
        Ok(Self {
            secrets: sent.chain(hidden).collect::<Result<_>>()?,
            rules: injection.rules.iter().map(parse_rule).collect::<Result<_>>()?,
            retired: retired.take(limits::PAST_VALUES).cloned().collect(),
            encoded: Arc::clone(&before.encoded),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty() && self.rules.is_empty()
    }

    pub fn covers(&self, host: &str) -> bool {
        self.secrets.iter().any(|secret| secret.is_for(host))
            || self.rules.iter().any(|rule| rule.host.has_name(host))
    }

    /// From placeholders to values.
    pub fn request_swaps(&self, host: &str) -> Swaps {
        let own = self.secrets.iter().filter(|secret| secret.is_for(host));
        Swaps(own.filter_map(|secret| secret.put.clone()).collect())
    }

    /// From values to placeholders. Other hosts' values are left out, or this host could test
    /// guesses at them.
    pub fn reply_swaps(&self, host: &str) -> Swaps {
        let known = self.secrets.iter().chain(&self.retired);
        let own = known.filter(|secret| secret.is_for(host));
        let encoded = self.encoded.lock();
        let encoded = encoded.iter().filter(|(to, _)| to == host).map(|(_, swap)| swap);
        Swaps(own.flat_map(|secret| &secret.scrub).chain(encoded).cloned().collect())
    }

    /// Has later replies from `host` scrubbed of encoded credentials too.
    pub fn remember(&self, host: &str, swap: &Arc<Swap>) {
        let mut encoded = self.encoded.lock();
        encoded.retain(|(to, old)| to != host || old.needle() != swap.needle());
        encoded.push_front((host.to_owned(), Arc::clone(swap)));
        encoded.truncate(limits::PAST_VALUES);
    }

    pub fn headers_for(&self, host: &str, request: &Parts) -> &[RuleHeader] {
        let fits = |rule: &&Rule| rule.host.has_name(host) && rule.matcher.fits(request);
        self.rules.iter().find(fits).map_or(&[], |rule| &rule.headers)
    }
}

impl ParsedSecret {
    fn is_for(&self, host: &str) -> bool {
        self.hosts.iter().any(|entry| entry.has_name(host))
    }
}

fn parse_secret(secret: &HostSecret, is_put: bool) -> Result<Arc<ParsedSecret>> {
    let (value, placeholder) = (secret.value.expose(), secret.placeholder.as_bytes());
    header_value(value, "a secret's value")?;
    header_value(&secret.placeholder, "a secret's placeholder")?;
    Ok(Arc::new(ParsedSecret {
        given: secret.clone(),
        hosts: secret.hosts.iter().map(|host| parse_host(host)).collect::<Result<_>>()?,
        put: Swap::new(placeholder, value.as_bytes()).filter(|_| is_put),
        scrub: forms(value)
            .iter()
            .filter_map(|form| Swap::new(form.as_ref(), placeholder))
            .collect(),
    }))
}

/// As it is, and as sites write it in JSON and in URLs.
fn forms(value: &str) -> Vec<String> {
    let quoted = serde_json::Value::from(value).to_string();
    let json = &quoted[1..quoted.len() - 1];
    let url = utf8_percent_encode(value, ESCAPED_IN_URLS).to_string();
    let (json_slashes, url_slashes) = (json.replace('/', "\\/"), url.replace("%2F", "/"));
    let url_lower = escape(
        value,
        |sign| !sign.is_ascii_alphanumeric() && !"-._~".contains(sign),
        |code| format!("%{code:02x}"),
    );
    // Some writers of JSON also escape signs that matter in HTML: Go's, Gson and .NET's.
    let go = escape(json, |sign| "<>&".contains(sign), |code| format!("\\u{code:04x}"));
    let gson = escape(json, |sign| "<>&'=".contains(sign), |code| format!("\\u{code:04x}"));
    let dotnet = escape(json, |sign| "<>&'+`".contains(sign), |code| format!("\\u{code:04X}"));
    let mut forms = vec![value.to_owned(), json.to_owned(), json_slashes, go, gson, dotnet];
    forms.extend([url, url_slashes, url_lower]);
    forms.sort();
    forms.dedup();
    forms
}

fn escape(text: &str, is_escaped: fn(char) -> bool, write: fn(u32) -> String) -> String {
    text.chars().map(|it| if is_escaped(it) { write(it.into()) } else { it.into() }).collect()
}

fn parse_rule(rule: &HeaderRule) -> Result<Rule> {
    let header = |header: &SetHeader| {
        let name = HeaderName::try_from(&header.name).ok();
        let name =
            name.filter(|name| !FIXED_HEADERS.contains(&name.as_str())).ok_or_else(|| {
                Error::invalid(format!("{:?} is not a header that a rule can set", header.name))
            })?;
        let value = header_value(header.value.expose(), &format!("the value of {}", header.name))?;
        Ok(RuleHeader { name, value, only_if: header.only_if.clone() })
    };
    Ok(Rule {
        host: parse_host(&rule.host)?,
        matcher: Matcher::new(&rule.matcher)?,
        headers: rule.headers.iter().map(header).collect::<Result<_>>()?,
    })
}

fn parse_host(text: &str) -> Result<Entry> {
    Entry::parse(text).ok().filter(Entry::is_name).ok_or_else(|| {
        let shown: String = text.chars().take(300).collect();
        Error::invalid(format!(
            "the host {shown:?} is not a name, or `*.` and a name; an address will not do, so \
             leave out any scheme, port or path, and write names in ASCII (xn--)"
        ))
    })
}

fn header_value(text: &str, what: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.as_bytes()).map_err(|_| {
        Error::invalid(format!(
            "{what} has a line break or another character that no header can hold"
        ))
    })?;
    value.set_sensitive(true);
    Ok(value)
}
