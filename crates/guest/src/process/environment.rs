//! The variables that a command starts with.

use std::collections::BTreeMap;

use crate::accounts::Account;
use crate::protocol::Spawn;

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn of<'a>(request: &'a Spawn, account: &Account) -> BTreeMap<&'a str, String> {
    let name = account.name.split(':').next().unwrap_or_default();
    let mut env = BTreeMap::from([
        ("PATH", default_path(request, account)),
        ("HOME", account.home.clone()),
        ("USER", name.into()),
        ("LOGNAME", name.into()),
        ("SHELL", account.shell.clone()),
        ("LANG", "C.UTF-8".into()),
    ]);
    env.extend(request.pty.map(|_| ("TERM", "xterm-256color".into())));
    env.extend(request.env.iter().map(|(name, value)| (&**name, value.clone())));
    env
}

/// Ends where `pip install` and its like put programs for a user who is not root.
fn default_path(request: &Spawn, account: &Account) -> String {
    let system = request.image_path.as_deref().unwrap_or(SEARCH_PATH);
    let home = request.env.get("HOME").unwrap_or(&account.home);
    // Any other home would put a relative folder in the list.
    match home.starts_with('/') && !home.contains(':') {
        true => format!("{system}:{}/.local/bin", home.trim_end_matches('/')),
        false => system.into(),
    }
}
