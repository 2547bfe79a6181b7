//! The server's config file.

mod buckets;
mod cluster;
mod reader;
mod values;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandbank_api::local::default_data_dir;
use sandbank_api::{Context, Limits, Result, Secret};
use sandbank_engine::{
    CgroupChoice, GrantRule, HostSettings, Registries, Registry, Secrets, Settings,
};
use serde::Deserialize;

use crate::ServeOptions;
use buckets::Buckets;
pub use cluster::Cluster;
use values::{Cgroups, Scalar, Size, Span};

/// In the data folder; read when no other file is named.
const DEFAULT_FILE: &str = "config.toml";
const DEFAULT_LISTEN: &str = "127.0.0.1:7263";
const DEFAULT_MAX_CONNECTIONS: usize = 10_000;
const DEFAULT_IDLE_EXIT: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    listen: Option<String>,
    data_dir: Option<PathBuf>,
    pub api_key: Option<String>,
    pub tls: Option<Tls>,
    pub cluster: Option<Cluster>,
    defaults: Defaults,
    grants: Vec<Grant>,
    upload_expiry: Option<Span>,
    idle_exit: Option<Span>,
    max_sandboxes: Option<usize>,
    max_connections: Option<NonZeroUsize>,
    spare_sandboxes: Option<u8>,
    cgroups: Option<Cgroups>,
    store: Option<String>,
    store_options: BTreeMap<String, Scalar>,
    history: History,
    buckets: Buckets,
    network: Network,
    registries: Vec<Registry>,
    docker_config: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Network {
    open: Vec<String>,
    resolvers: Option<Vec<String>>,
    ca_file: Option<PathBuf>,
    proxy: Option<Secret>,
    no_proxy: Option<Vec<String>>,
    domain: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct History {
    keep_automatic: Option<usize>,
    automatic_max_age: Option<Span>,
    layer_cache: Option<Size>,
    journal: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Defaults {
    memory: Option<Size>,
    cpus: Option<f64>,
    processes: Option<u64>,
    disk: Option<Size>,
    timeout: Option<Span>,
    track: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    path: PathBuf,
    #[serde(default)]
    writable: bool,
}

impl Config {
    pub fn load(options: &ServeOptions) -> Result<Self> {
        let mut config = match &options.config {
            Some(file) => Self::read(file)?,
            None => {
                let folder = options.data_dir.clone().map_or_else(default_data_dir, Ok)?;
                let file = folder.join(DEFAULT_FILE);
                if file.exists() { Self::read(&file)? } else { Self::default() }
            }
        };
        config.listen = options.listen.clone().or(config.listen);
        config.store = options.store.clone().or(config.store);
        config.data_dir = options.data_dir.clone().or(config.data_dir);
        Ok(config)
    }

    /// Relative paths in the file start at its folder.
    fn read(file: &Path) -> Result<Self> {
        let read = || reader::parse::<Self>(&std::fs::read(file)?);
        let mut config = read().during(format_args!("the config file {}", file.display()))?;
        let folder = std::path::absolute(file)?.with_file_name("");
        let tls = config.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        let grants = config.grants.iter_mut().map(|grant| &mut grant.path);
        let authorities = config.registries.iter_mut().flat_map(|registry| &mut registry.ca_file);
        let authorities = authorities.chain(&mut config.network.ca_file);
        let locate = |path: &Path| match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => folder.join(path),
        };
        let others = config.data_dir.iter_mut().chain(&mut config.docker_config);
        for path in tls.chain(grants).chain(authorities).chain(others) {
            *path = locate(path);
        }
        let keys = config.buckets.read_key_files(locate);
        keys.during(format_args!("the config file {}", file.display()))?;
        if let Some(path) = config.store.as_mut().filter(|store| !store.contains("://")) {
            *path = locate(Path::new(path)).display().to_string();
        }
        Ok(config)
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        self.data_dir.clone().map_or_else(default_data_dir, Ok)
    }

    pub fn listen(&self) -> &str {
        self.listen.as_deref().map_or(DEFAULT_LISTEN, str::trim)
    }

    /// Sandboxes' ports are reached by names below it.
    pub fn port_domain(&self) -> Option<&str> {
        self.network.domain.as_deref().map(str::trim)
    }

    pub fn max_connections(&self) -> usize {
        self.max_connections.map_or(DEFAULT_MAX_CONNECTIONS, usize::from)
    }

    pub fn idle_exit(&self) -> Duration {
        self.idle_exit.map_or(DEFAULT_IDLE_EXIT, |span| span.0)
    }

    pub fn settings(&self, data_dir: &Path) -> Settings {
        let standard = Settings::new(data_dir.to_owned());
        let Defaults { memory, cpus, processes, disk, timeout, track } = self.defaults;
        let rule = |grant: &Grant| GrantRule { path: grant.path.clone(), writable: grant.writable };
        Settings {
            default_limits: Limits {
                memory: memory.map(|size| size.0),
                cpus,
                processes,
                disk: disk.map(|size| size.0),
            },
            default_timeout: timeout.map(|span| span.0),
            default_track: track.unwrap_or(standard.default_track),
            grant_rules: self.grants.iter().map(rule).collect(),
            upload_expiry: self.upload_expiry.map_or(standard.upload_expiry, |span| span.0),
            max_sandboxes: self.max_sandboxes.unwrap_or(standard.max_sandboxes),
            spare_sandboxes: self.spare_sandboxes.map_or(standard.spare_sandboxes, usize::from),
            cgroups: self.cgroups.map_or(CgroupChoice::Auto, |choice| choice.0),
            store: self.store.clone(),
            store_options: Secrets(
                self.store_options
                    .iter()
                    .map(|(name, value)| (name.clone(), value.text()))
                    .collect(),
            ),
            keep_automatic: self.history.keep_automatic.unwrap_or(standard.keep_automatic),
            automatic_max_age: self
                .history
                .automatic_max_age
                .map_or(standard.automatic_max_age, |span| span.0),
            layer_cache_bytes: self
                .history
                .layer_cache
                .map_or(standard.layer_cache_bytes, |size| size.0),
            journal: self.history.journal.unwrap_or(standard.journal),
            buckets: self.buckets.settings(),
            network: HostSettings {
                open: self.network.open.clone(),
                resolvers: self.network.resolvers.clone(),
                ca_file: self.network.ca_file.clone(),
                proxy: self.network.proxy.clone(),
                no_proxy: self.network.no_proxy.clone(),
            },
            registries: Registries {
                listed: self.registries.clone(),
                docker_config: self.docker_config.clone(),
            },
            ..standard
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "upload_expiry = \"90s\"\n[defaults]\nmemory = \"2 GiB\"\ncpus = 2\n";

    fn settings_of(text: &[u8]) -> String {
        format!("{:?}", reader::parse::<Config>(text).unwrap().settings(Path::new("/data")))
    }

    fn complaint(text: &str) -> String {
        reader::parse::<Config>(text.as_bytes()).err().unwrap().message
    }

    #[test]
    fn files_as_people_save_them_read_like_a_clean_one() {
        let expected = settings_of(CLEAN.as_bytes());
        assert!(expected.contains("memory: Some(2147483648), cpus: Some(2.0)"), "{expected}");
        let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for variant in [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into_bytes(),
            b"Upload-Expiry = 90\n[Defaults]\nMEMORY = \"2gib\"\ncpus = 2.0".to_vec(),
            utf16,
        ] {
            assert_eq!(settings_of(&variant), expected);
        }
    }

    #[test]
    fn a_misspelt_key_is_named_with_its_line_and_the_right_one() {
        let complaint = complaint("[defaults]\nmemroy = 1");
        assert!(
            complaint.starts_with("line 2: ") && complaint.ends_with("did you mean `memory`?"),
            "{complaint}"
        );
    }

    #[test]
    fn a_key_given_twice_in_different_case_is_refused() {
        assert!(complaint("listen = \"a:1\"\nLISTEN = \"b:2\"").contains("twice"));
    }

    #[test]
    fn a_complaint_does_not_quote_the_line() {
        assert!(!complaint("api_key = \"hunter2").contains("hunter2"));
        let unquoted = complaint("[[registries]]\nhost = \"localhost\"\npassword = 123456");
        assert_eq!(unquoted, "line 3: this value must be text, in quotes");
    }
}
