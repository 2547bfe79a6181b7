//! The user's settings for cargo, without which it would neither find its cache nor reuse a build.

use std::fs;
use std::path::Path;

use toml::{Table, Value};

/// Others, such as `env`, `http` and `registry`, may hold tokens.
const TABLES: [&str; 8] =
    ["alias", "build", "net", "profile", "registries", "resolver", "source", "target"];
const SECRET_KEYS: [&str; 3] = ["token", "secret-key", "credential-provider"];

/// `None` if it cannot be read.
pub fn without_credentials(file: &Path) -> Option<String> {
    let mut settings: Table = toml::from_str(&fs::read_to_string(file).ok()?).ok()?;
    settings.retain(|name, _| TABLES.contains(&name));
    scrub(&mut settings);
    toml::to_string(&settings).ok()
}

fn scrub(table: &mut Table) {
    table.retain(|key, value| {
        if let Value::Table(inner) = value {
            scrub(inner);
        }
        !SECRET_KEYS.contains(&key) && (value.is_table() || !has_password(value))
    });
}

/// In a URL's user, or in its query.
fn has_password(value: &Value) -> bool {
    let in_url = |text: &str| {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let user = rest.split('/').next().and_then(|it| it.rsplit_once('@')).map(|it| it.0);
        rest.contains('?') || user.is_some_and(|it| it.contains(':') || !scheme.ends_with("ssh"))
    };
    value.as_str().is_some_and(in_url)
        || value.as_array().is_some_and(|items| items.iter().any(has_password))
}
