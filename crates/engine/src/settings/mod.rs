//! How an engine is set up, and which requests make sense.

mod buckets;
mod credentials;
mod profile;
mod template;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sandbank_api::limits::MAX_NAME_BYTES;
use sandbank_api::{Error, ErrorCode, Limits, Quota, RawPath, Result, Secret, is_sandbox_id};
use sandbank_image::Registries;
use sandbank_jail::{CgroupChoice, GrantRule, MIN_DISK_BYTES, machine_memory};
use sandbank_network::HostSettings;

pub use buckets::{BucketSettings, refresh_of};
pub use credentials::looks_like_credential;
pub use profile::Profile;
pub use template::{check_settings, settings_to_keep, settle_settings};

const MIN_MEMORY_BYTES: u64 = 8 * 1024 * 1024;
/// The kernel's smallest quota is a millisecond in each tenth of a second.
const CPUS: std::ops::RangeInclusive<f64> = 0.01..=65_536.0;
/// The kernel's `PID_MAX_LIMIT`.
const PROCESSES: std::ops::RangeInclusive<u64> = 1..=4_194_304;
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 366 * 24 * 3600);
/// The kernel's `MAX_ARG_STRLEN`, less the NUL.
pub const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Canonical, and used by no other engine.
    pub data_dir: PathBuf,
    pub default_limits: Limits,
    pub default_timeout: Option<Duration>,
    /// Whether a sandbox that does not say is tracked.
    pub default_track: bool,
    pub grant_rules: Vec<GrantRule>,
    /// A client started the server for itself.
    pub is_private: bool,
    /// How long an upload may go without a byte.
    pub upload_expiry: Duration,
    pub max_sandboxes: usize,
    /// How many are kept started, for the next creates.
    pub spare_sandboxes: usize,
    pub cgroups: CgroupChoice,
    /// Where snapshots are kept. The default is a folder in the data folder.
    pub store: Option<String>,
    pub store_options: Secrets,
    /// How many automatic snapshots are kept for each sandbox, and for how long.
    pub keep_automatic: usize,
    pub automatic_max_age: Duration,
    pub layer_cache_bytes: u64,
    /// Whether snapshots may learn what changed from the kernel, in place of a walk.
    pub journal: bool,
    pub buckets: BucketSettings,
    pub network: HostSettings,
    pub registries: Registries,
    /// For a node of a cluster.
    pub node: Option<Node>,
}

/// Settings whose values are never shown.
#[derive(Clone, Default)]
pub struct Secrets(pub BTreeMap<String, String>);

impl std::fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

impl Settings {
    pub fn new(data_dir: PathBuf) -> Self {
        Self {
            data_dir,
            default_limits: Limits::default(),
            default_timeout: None,
            default_track: false,
            grant_rules: Vec::new(),
            is_private: false,
            upload_expiry: Duration::from_secs(3600),
            max_sandboxes: 10_000,
            spare_sandboxes: 2,
            cgroups: CgroupChoice::Auto,
            store: None,
            store_options: Secrets::default(),
            keep_automatic: 1000,
            automatic_max_age: Duration::from_secs(7 * 24 * 3600),
            layer_cache_bytes: 20 << 30,
            journal: true,
            buckets: BucketSettings::default(),
            network: HostSettings::default(),
            registries: Registries::default(),
            node: None,
        }
    }
}

/// What keeps one sandbox from taking the machine down when nobody has set a limit.
pub fn safety_limits() -> Limits {
    Limits { memory: Some(machine_memory() / 2), processes: Some(4096), ..Limits::default() }
}

pub fn with_defaults(limits: Limits, defaults: Limits) -> Limits {
    Limits {
        memory: limits.memory.or(defaults.memory),
        cpus: limits.cpus.or(defaults.cpus),
        processes: limits.processes.or(defaults.processes),
        disk: limits.disk.or(defaults.disk),
    }
}

pub fn check_limits(limits: &Limits) -> Result<()> {
    let fault = if limits.memory.is_some_and(|bytes| bytes < MIN_MEMORY_BYTES) {
        format!("memory is in bytes, and must be at least {MIN_MEMORY_BYTES} (8 MiB)")
    } else if limits.disk.is_some_and(|bytes| bytes < MIN_DISK_BYTES) {
        format!("disk is in bytes, and must be at least {MIN_DISK_BYTES} (8 MiB)")
    } else if limits.cpus.is_some_and(|cpus| !CPUS.contains(&cpus)) {
        format!("cpus must be from {} to {}", CPUS.start(), CPUS.end())
    } else if limits.processes.is_some_and(|count| !PROCESSES.contains(&count)) {
        format!("processes must be from {} to {}", PROCESSES.start(), PROCESSES.end())
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

pub fn check_timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    let check = |seconds| {
        let timeout = Duration::try_from_secs_f64(seconds).ok();
        timeout.filter(|timeout| !timeout.is_zero() && *timeout <= LONGEST_TIMEOUT).ok_or_else(
            || {
                Error::invalid(format!(
                    "a timeout is in seconds, above 0 and up to ten years, not {seconds}"
                ))
            },
        )
    };
    seconds.map(check).transpose()
}

pub fn check_sandbox_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_');
    if is_plain && starts_well && name.len() <= MAX_NAME_BYTES && !is_sandbox_id(name) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a sandbox's name is 1 to {MAX_NAME_BYTES} letters, digits, dots, hyphens and underscores; \
         it cannot start with a dot or a hyphen, or look like an id"
    )))
}

/// `taken` has the paths of the sandbox's other mounts and grants.
pub fn check_no_overlap<'a>(
    path: &RawPath,
    mut taken: impl Iterator<Item = &'a RawPath>,
) -> Result<()> {
    let Some(other) = taken.find(|other| other.is_within(path) || path.is_within(other)) else {
        return Ok(());
    };
    let message = format!("{other} is a mount or a grant already, and they cannot overlap");
    Err(Error::new(ErrorCode::AlreadyExists, message))
}

/// The values stay out of the errors, since they may be secret.
pub fn check_environment(env: &BTreeMap<String, String>) -> Result<()> {
    env.iter().try_for_each(|(name, value)| {
        let fault = if name.is_empty() || name.contains(['=', '\0']) {
            "has a name that is empty, or holds = or NUL"
        } else if value.contains('\0') {
            "has a NUL in its value"
        } else if name.len() + 1 + value.len() > MAX_ARGUMENT_BYTES {
            "is longer than Linux's limit of 128 KiB"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("the environment variable {name:?} {fault}")))
    })
}

pub fn check_quota(quota: &Quota) -> Result<()> {
    check_limits(&quota.limits)
}

#[derive(Clone)]
pub struct Node {
    pub name: String,
    /// The same on every node.
    pub secret: Secret,
    pub has_lease: Arc<dyn Fn() -> bool + Send + Sync>,
    /// How often a sandbox that may have changed gets a snapshot.
    pub snapshot_interval: Duration,
}

impl std::fmt::Debug for Node {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Node").field(&self.name).finish()
    }
}
