//! What a gateway is to put into requests, and to take out of replies.

use sandbank_api::Secret;
use sandbank_network::{HostSecret, Injection, SetHeader};

use crate::record::StoredSecrets;
use crate::services::Vault;

/// A header with one of these in its name carries a credential. Others, like `Accept`, have values
/// that replies may well hold for reasons of their own.
const SIGNS_OF_A_CREDENTIAL: [&str; 8] =
    ["auth", "cookie", "credential", "key", "pass", "secret", "signature", "token"];
/// Anything shorter could be in a reply by chance.
const SHORTEST_CREDENTIAL: usize = 8;

pub fn of(stored: &StoredSecrets, vault: &Vault) -> Injection {
    let (mut rules, references) =
        (stored.rules_in_force().rules.clone(), &stored.rules_in_force().references);
    let mut hidden = Vec::new();
    for rule in &mut rules {
        rule.headers.retain_mut(|header| resolve(header, references, vault, &mut hidden));
    }
    hidden.sort_by(|one, other| one.value.expose().cmp(other.value.expose()));
    hidden.dedup_by(|one, other| one.value == other.value);
    Injection { secrets: stored.host_secrets().chain(hidden).collect(), rules }
}

/// Fills in the header's value, and adds what replies must not show to `hidden`. False if it refers
/// to a secret that does not exist.
fn resolve(
    header: &mut SetHeader,
    references: &[String],
    vault: &Vault,
    hidden: &mut Vec<HostSecret>,
) -> bool {
    let mut hide = |value: Secret, placeholder: String| {
        hidden.push(HostSecret { placeholder, value, hosts: Vec::new() })
    };
    let given = header.value.clone();
    let used: Vec<_> = references.iter().filter(|one| given.expose().contains(*one)).collect();
    if used.is_empty() {
        for credential in credentials_in(header) {
            hide(credential.into(), stand_in(credential));
        }
    }
    for placeholder in used {
        let found = vault.secrets.values().find(|secret| secret.placeholder == *placeholder);
        let Some(secret) = found else { return false };
        header.value = header.value.expose().replace(placeholder, secret.value.expose()).into();
        hide(secret.value.clone(), placeholder.clone());
    }
    true
}

/// Its value without a scheme such as `Bearer`, or each of its cookies.
fn credentials_in(header: &SetHeader) -> impl Iterator<Item = &str> {
    let name = header.name.to_ascii_lowercase();
    let is_credential = SIGNS_OF_A_CREDENTIAL.iter().any(|sign| name.contains(sign));
    let value = header.value.expose().trim();
    let value = match value.split_once(' ') {
        Some((_, rest)) if name.ends_with("authorization") => rest,
        _ => value,
    };
    let parts = value.split(move |letter: char| letter == ';' && name == "cookie").map(str::trim);
    parts.filter(move |part| is_credential && part.len() >= SHORTEST_CREDENTIAL)
}

fn stand_in(credential: &str) -> String {
    "*".repeat(credential.len().min(32))
}
