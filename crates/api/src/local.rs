//! What a server and the clients on its machine agree on, so that they can find each other.

use std::env;
use std::path::PathBuf;

use crate::{Error, Result};

pub const URL_VARIABLE: &str = "SANDBANK_URL";
pub const KEY_VARIABLE: &str = "SANDBANK_API_KEY";
pub const DATA_DIR_VARIABLE: &str = "SANDBANK_DATA_DIR";

/// In the data folder: the server's Unix socket.
pub const SOCKET_FILE: &str = "sandbank.sock";
/// In the data folder: the key that the running server accepts on its Unix socket.
pub const KEY_FILE: &str = "api-key";
/// In the data folder: locked by its server.
pub const LOCK_FILE: &str = "server.lock";
/// In the data folder: locked until the processes and cgroups of a server's sandboxes are gone.
pub const JAIL_LOCK_FILE: &str = "jail.lock";
/// In the data folder: the log of a server that a client started.
pub const LOG_FILE: &str = "server.log";

/// The status that `sandbank serve` exits with when another server holds the data folder.
pub const EXIT_DATA_DIR_IN_USE: i32 = 75;
/// The status that `sandbank serve` exits with in a build that is only a client.
pub const EXIT_NO_SERVER: i32 = 69;
/// What such a build says then.
pub const NO_SERVER: &str = "this build of Sandbank is only a client, so it needs a server. Install \
    the full build on a Linux machine and run `sandbank serve` there. Then set SANDBANK_URL to its \
    address, and SANDBANK_API_KEY to its key";

/// The value of an environment variable. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `SANDBANK_DATA_DIR`, else `sandbank` in the XDG data folder.
pub fn default_data_dir() -> Result<PathBuf> {
    let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    folder(DATA_DIR_VARIABLE)
        .or_else(|| Some(folder("XDG_DATA_HOME").filter(|xdg| xdg.is_absolute())?.join("sandbank")))
        .or_else(|| Some(env::home_dir()?.join(".local/share/sandbank")))
        .ok_or_else(|| Error::invalid(format!("there is no home folder; set {DATA_DIR_VARIABLE}")))
}
