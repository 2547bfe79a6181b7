//! Makes a sandbox's programs trust the server's authority, besides all that they trusted before.
//!
//! The lists are files outside the root filesystem, and variables name them. So no snapshot has
//! them, and the image's own list can still be updated.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use sandbank_api::{Context, FileKind, ReadFile, Result, StatFile};
use sandbank_jail::{TRUST_FILES, TRUST_FOLDER};

use super::bundle::{Certificate, OF_THE_HOST, from_pem, to_jks, to_pem};
use crate::blocking;
use crate::files::Files;
use crate::machine::Machine;

/// Debian's and Alpine's, Red Hat's, and SUSE's.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
/// Each names a list that takes the place of a program's own.
const BUNDLE_VARIABLES: [&str; 12] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NPM_CONFIG_CAFILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "npm_config_cafile",
];
/// Each names a list that adds to a program's own.
const EXTRA_VARIABLES: [&str; 2] = ["DENO_CERT", "NODE_EXTRA_CA_CERTS"];
const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";
/// Built with GnuTLS, as on Debian, wget takes a list only from its settings.
const WGET_SETTINGS: &str = "SYSTEM_WGETRC";
/// The most that is read of one list.
const MAX_BUNDLE_BYTES: u64 = 1 << 20;

/// What the lists were last made from.
#[derive(Default)]
pub struct Trust {
    machine: Weak<Machine>,
    /// Paths, with their versions.
    sources: Vec<(String, String)>,
}

impl Trust {
    pub fn is_for(&self, machine: &Arc<Machine>) -> bool {
        self.machine.ptr_eq(&Arc::downgrade(machine))
    }

    /// Writes the lists, unless they are up to date. `env` is the sandbox's own, and may name more.
    pub async fn refresh(
        &mut self,
        (machine, files): (&Arc<Machine>, &Files),
        authority: Certificate,
        env: &BTreeMap<String, String>,
    ) -> Result<()> {
        let named =
            BUNDLE_VARIABLES.iter().chain(&EXTRA_VARIABLES).filter_map(|name| env.get(*name));
        let wgetrc = env.get(WGET_SETTINGS).map_or("/etc/wgetrc", String::as_str);
        let paths = named.map(String::as_str).chain(SYSTEM_BUNDLES).chain([wgetrc]);
        let found =
            paths.filter(|path| !path.starts_with(TRUST_FOLDER)).map(|path| find(files, path));
        let sources: Vec<_> = join_all(found).await.into_iter().flatten().collect();
        if self.is_for(machine) && self.sources == sources {
            return Ok(());
        }
        let (mut texts, mut own_wgetrc) = (Vec::new(), Vec::new());
        for (path, _) in &sources {
            // The sandbox's programs cannot read it either.
            let text = read(files, path).await.unwrap_or_default();
            if path == wgetrc {
                own_wgetrc = text;
            } else {
                texts.push((EXTRA_VARIABLES.iter().any(|name| env.get(*name) == Some(path)), text));
            }
        }
        let shown = Arc::clone(machine);
        let written = blocking(move || shown.show_trust(lists(&authority, &texts, &own_wgetrc)));
        written.await.during("cannot write the sandbox's certificates")?;
        *self = Self { machine: Arc::downgrade(machine), sources };
        Ok(())
    }
}

async fn find(files: &Files, path: &str) -> Option<(String, String)> {
    let mut request = StatFile::new(path);
    request.follow_symlinks = true;
    let found = files.stat(request).await.ok().filter(|found| found.kind == FileKind::File)?;
    Some((path.to_owned(), found.version))
}

async fn read(files: &Files, path: &str) -> Result<Vec<u8>> {
    let mut request = ReadFile::new(path);
    request.length = Some(MAX_BUNDLE_BYTES);
    Ok(files.read(request).await?.bytes.try_collect::<Vec<_>>().await?.concat())
}

/// The content of [`TRUST_FILES`]. Each text comes with whether it belongs in the extra list too.
fn lists(authority: &Certificate, texts: &[(bool, Vec<u8>)], own_wgetrc: &[u8]) -> [Vec<u8>; 4] {
    let found: Vec<_> = texts.iter().map(|(is_extra, text)| (*is_extra, from_pem(text))).collect();
    let (mut all, mut extra) = (vec![authority], vec![authority]);
    // What never changes comes first, for a program that reads a list while it is rewritten.
    all.extend(OF_THE_HOST.iter().chain(found.iter().flat_map(|(_, list)| list)));
    extra.extend(found.iter().filter(|(is_extra, _)| *is_extra).flat_map(|(_, list)| list));
    let mut seen = HashSet::new();
    all.retain(|one| seen.insert(one.to_vec()));
    let for_wget = format!("\nca_certificate = {TRUST_FOLDER}/{}\n", TRUST_FILES[0]);
    [to_pem(&all), to_pem(&extra), to_jks(&all), [own_wgetrc, for_wget.as_bytes()].concat()]
}

/// Points a command's programs at the lists. A list that the command itself names stands.
pub fn name_lists(env: &mut BTreeMap<String, String>, own: &BTreeMap<String, String>) {
    let [bundle, extra, java, wgetrc] = TRUST_FILES.map(|name| format!("{TRUST_FOLDER}/{name}"));
    let bundles = BUNDLE_VARIABLES.iter().map(|name| (*name, &bundle));
    let all = bundles.chain(EXTRA_VARIABLES.iter().map(|name| (*name, &extra)));
    let all = all.chain([(WGET_SETTINGS, &wgetrc)]);
    for (name, path) in all.filter(|(name, _)| !own.contains_key(*name)) {
        env.insert(name.into(), path.clone());
    }
    let options = env.entry(JAVA_OPTIONS.into()).or_default();
    *options = format!("-Djavax.net.ssl.trustStore={java} {options}").trim_end().into();
}
