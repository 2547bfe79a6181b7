//! Who may call the server.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use sandbank_api::local::{KEY_FILE, KEY_VARIABLE, variable};
use sandbank_api::{Context, Error, ErrorCode, Result, random_hex};

use crate::connection::Peer;

/// Hashes of keys. Comparing two `blake3::Hash` values takes constant time, and hashing first hides
/// the keys' lengths too.
#[derive(Clone, Copy)]
pub struct Keys {
    main: blake3::Hash,
    /// The key in the data folder, with which clients on this machine use the Unix socket.
    kept: blake3::Hash,
}

impl Keys {
    /// The main key is that of the environment, or else the config's, or else the kept one.
    pub fn load(data_dir: &Path, configured: Option<&str>) -> Result<Self> {
        let kept = kept_key(&data_dir.join(KEY_FILE))?;
        let main = variable(KEY_VARIABLE).or(configured.map(|key| key.trim().to_owned()));
        if main.is_none() {
            tracing::info!(file = %data_dir.join(KEY_FILE).display(), "using the key kept in the data folder");
        }
        let main = main.unwrap_or_else(|| kept.clone());
        if main.is_empty() || !main.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid(
                "the API key must be ASCII letters, digits and punctuation, with no spaces",
            ));
        }
        Ok(Self { main: blake3::hash(main.as_bytes()), kept: blake3::hash(kept.as_bytes()) })
    }

    /// The keys that hold on the network.
    pub fn remote(self) -> Self {
        Self { kept: self.main, ..self }
    }

    pub fn accepts(&self, key: &str) -> bool {
        let given = blake3::hash(key.as_bytes());
        (given == self.main) | (given == self.kept)
    }
}

/// The credential in `Authorization: Bearer`.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
}

/// Whether `key` holds on the connection that `request` came by.
pub fn check(request: &Request, key: Option<&str>) -> Result<()> {
    let keys = request.extensions().get::<Arc<Peer>>().and_then(|peer| peer.keys);
    if key.zip(keys).is_some_and(|(key, keys)| keys.accepts(key)) {
        return Ok(());
    }
    let message = "the API key is missing or wrong; set SANDBANK_API_KEY to the server's key";
    Err(Error::new(ErrorCode::Unauthorized, message))
}

fn kept_key(path: &Path) -> Result<String> {
    let found = fs::read_to_string(path).unwrap_or_default();
    if !found.trim().is_empty() {
        return Ok(found.trim().to_owned());
    }
    // E2B's SDKs demand this form, so one key can serve every client.
    let key = format!("e2b_{}", random_hex(20));
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    let written = file.and_then(|mut file| writeln!(file, "{key}").and_then(|()| file.sync_all()));
    written.during(format_args!("cannot write {}", path.display()))?;
    Ok(key)
}
