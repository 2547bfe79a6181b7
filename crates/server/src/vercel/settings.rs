//! The settings that creating, forking and updating a sandbox share.

use std::collections::{BTreeMap, BTreeSet};

use sandbank_api::{Error, Limits, Result};
use sandbank_engine::HeaderRules;
use serde::{Deserialize, Deserializer};

use super::drives::DriveMount;
use super::failure::unsupported;
use super::note::{Config, KeepLast};
use super::policy::AskedPolicy;
use super::source::Source;

pub const MEBIBYTE: u64 = 1 << 20;
const MEBIBYTES_FOR_A_CPU: u64 = 2048;
const LONGEST_MS: u64 = 10 * 366 * 24 * 3600 * 1000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    pub project_id: Option<String>,
    pub name: Option<String>,
    pub image: Option<String>,
    pub source: Option<Source>,
    pub current_snapshot_id: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    pub tags: Option<BTreeMap<String, String>>,
    pub mounts: Option<BTreeMap<String, DriveMount>>,
    pub resources: Option<Resources>,
    network_policy: Option<AskedPolicy>,
    /// Those of the policy, if one was given, once [`Self::laid_over`] has read it.
    #[serde(skip)]
    pub header_rules: Option<HeaderRules>,
    ports: Option<BTreeSet<u16>>,
    timeout: Option<u64>,
    persistent: Option<bool>,
    network_id: Option<String>,
    snapshot_expiration: Option<u64>,
    #[serde(deserialize_with = "null_too")]
    keep_last_snapshots: Option<Option<KeepLast>>,
    region: Option<String>,
    failover_regions: Option<Vec<String>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resources {
    vcpus: Option<u32>,
    /// In MiB.
    memory: Option<u64>,
}

/// Tells a null, which removes the setting, from a field that is absent.
fn null_too<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<KeepLast>>, D::Error> {
    Option::deserialize(field).map(Some)
}

pub fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1000.0
}

pub fn check_duration(field: &str, milliseconds: u64, least: u64) -> Result<u64> {
    if (least..=LONGEST_MS).contains(&milliseconds) {
        return Ok(milliseconds);
    }
    Err(Error::invalid(format!("{field} must be from {least} milliseconds to ten years")))
}

impl Settings {
    /// Of the fields that not every route takes, refuses all but `taken`.
    pub fn allow_only(&self, taken: &[&str]) -> Result<()> {
        let given = [
            ("projectId", self.project_id.is_some()),
            ("name", self.name.is_some()),
            ("image", self.image.is_some()),
            ("source", self.source.is_some()),
            ("currentSnapshotId", self.current_snapshot_id.is_some()),
        ];
        match given.iter().find(|(field, is_given)| *is_given && !taken.contains(field)) {
            Some((field, _)) => Err(Error::invalid(format!("this route does not take {field}"))),
            None => Ok(()),
        }
    }

    /// `config`, with what was given in place of its own.
    pub fn laid_over(&mut self, config: Config) -> Result<Config> {
        if self.network_id.is_some() {
            return Err(unsupported(
                "networkId is not supported; to let sandboxes reach a private network, list it in \
                 the server's network.open",
            ));
        }
        let policy;
        (policy, self.header_rules) =
            self.network_policy.take().map(AskedPolicy::check).transpose()?.unzip();
        let config = Config {
            region: self.region.take().unwrap_or(config.region),
            failover_regions: self.failover_regions.take().unwrap_or(config.failover_regions),
            ports: self.ports.take().unwrap_or(config.ports),
            persistent: self.persistent.unwrap_or(config.persistent),
            timeout_ms: check_duration("timeout", self.timeout.unwrap_or(config.timeout_ms), 1)?,
            policy: policy.or(config.policy),
            env_names: (self.env.as_ref())
                .map_or(config.env_names, |env| env.keys().cloned().collect()),
            snapshot_expiration_ms: self.snapshot_expiration.or(config.snapshot_expiration_ms),
            keep_last: self.keep_last_snapshots.unwrap_or(config.keep_last),
        };
        check_duration("snapshotExpiration", config.snapshot_expiration_ms.unwrap_or(0), 0)?;
        if let Some(KeepLast { count, expiration, .. }) = config.keep_last {
            check_duration("keepLastSnapshots.expiration", expiration.unwrap_or(0), 0)?;
            if count == 0 {
                return Err(Error::invalid("keepLastSnapshots.count must be at least 1"));
            }
        }
        if config.ports.contains(&0) {
            return Err(Error::invalid("ports are from 1 to 65535"));
        }
        Ok(config)
    }
}

impl Resources {
    pub fn laid_over(self, limits: Limits) -> Limits {
        let memory = self.memory.or(self.vcpus.map(|count| u64::from(count) * MEBIBYTES_FOR_A_CPU));
        Limits {
            cpus: self.vcpus.map(f64::from).or(limits.cpus),
            memory: memory.map(|mebibytes| mebibytes.saturating_mul(MEBIBYTE)).or(limits.memory),
            ..limits
        }
    }
}
