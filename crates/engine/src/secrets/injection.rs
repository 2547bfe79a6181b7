//! What a gateway is to put into requests, and to take out of replies.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use sandbank_network::{HostSecret, Injection, SetHeader};

use crate::record::StoredSecrets;
use crate::services::Vault;

/// These carry no credential, and replies may well hold their values for reasons of their own. So
/// may an API's version, as in `anthropic-version`.
const HARMLESS_HEADERS: [&str; 10] = [
    "accept",
    "accept-charset",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "content-type",
    "origin",
    "pragma",
    "referer",
    "user-agent",
];
const SCHEMES: [&str; 3] = ["basic", "bearer", "token"];
/// Anything shorter could be in a reply by chance.
const SHORTEST_CREDENTIAL: usize = 8;

pub fn of(stored: &StoredSecrets, vault: &Vault) -> Injection {
    let (mut rules, references) =
        (stored.rules_in_force().rules.clone(), &stored.rules_in_force().references);
    let mut hosts_of = BTreeMap::<_, Vec<String>>::new();
    for rule in &mut rules {
        rule.headers.retain_mut(|header| {
            let Some(hidden) = resolve(header, references, vault) else { return false };
            for pair in hidden {
                hosts_of.entry(pair).or_default().push(rule.host.clone());
            }
            true
        });
    }
    let hidden = hosts_of.into_iter().map(|((value, placeholder), hosts)| HostSecret {
        placeholder,
        value: value.into(),
        hosts,
    });
    Injection { secrets: stored.host_secrets().collect(), hidden: hidden.collect(), rules }
}

/// Fills in the header's value, and gives each text that replies must not show, with its stand-in.
/// None if it refers to a secret that does not exist.
fn resolve(
    header: &mut SetHeader,
    references: &[String],
    vault: &Vault,
) -> Option<Vec<(String, String)>> {
    let given = header.value.clone();
    let mut hidden = Vec::new();
    for credential in credentials_in(&header.name.to_ascii_lowercase(), given.expose()) {
        if credential.len() >= SHORTEST_CREDENTIAL
            && !references.iter().any(|one| credential.contains(one))
        {
            let stand_in = "*".repeat(credential.len().min(32));
            hidden.push((credential, stand_in));
        }
    }
    for placeholder in references.iter().filter(|one| given.expose().contains(*one)) {
        let secret = vault.secrets.values().find(|secret| secret.placeholder == *placeholder)?;
        header.value = header.value.expose().replace(placeholder, secret.value.expose()).into();
        hidden.push((secret.value.expose().to_owned(), placeholder.clone()));
    }
    Some(hidden)
}

/// The parts of a header's value that a site may show on their own.
fn credentials_in(name: &str, value: &str) -> Vec<String> {
    if HARMLESS_HEADERS.contains(&name) || name.ends_with("-version") {
        return Vec::new();
    } else if name == "cookie" {
        let values = value.split(';').map(|one| one.split_once('=').map_or(one, |pair| pair.1));
        return values.map(|one| one.trim().to_owned()).collect();
    }
    let has_scheme = |(first, _): &(&str, &str)| {
        name.ends_with("authorization") || SCHEMES.iter().any(|it| it.eq_ignore_ascii_case(first))
    };
    let (scheme, token) = value.split_once(' ').filter(has_scheme).unwrap_or(("", value));
    let mut found = vec![token.trim().to_owned()];
    if scheme.eq_ignore_ascii_case("basic")
        && let Ok(Ok(login)) = STANDARD_PAD_INDIFFERENT.decode(token.trim()).map(String::from_utf8)
        && !login.contains(char::is_control)
        && let Some((user, password)) = login.split_once(':')
    {
        // Some APIs take the key as the user, with no password or a dummy.
        found.push(if password.len() < SHORTEST_CREDENTIAL { user } else { password }.to_owned());
    }
    found
}
