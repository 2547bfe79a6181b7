//! What this door keeps with a sandbox. It is a stored format.

use std::collections::{BTreeMap, BTreeSet};

use sandbank_api::{Lifetime, OnTimeout, Result, now_ms};
use sandbank_engine::{Note, Sandbox};
use serde::{Deserialize, Serialize};

use super::drives::DriveMount;
use super::policy::Policy;

pub const DEFAULT_REGION: &str = "iad1";
const DEFAULT_TIMEOUT_MS: u64 = 5 * 60 * 1000;
/// How long a sandbox that is not persistent outlasts its session.
const SECONDS_KEPT: f64 = 24.0 * 3600.0;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Vercel {
    pub project: String,
    /// What a fork inherits, and each session starts with.
    pub config: Config,
    pub mounts: BTreeMap<String, DriveMount>,
    /// What the latest session has, which can be changed apart from the config.
    pub session_timeout_ms: u64,
    pub session_policy: Option<Policy>,
    pub setup: Setup,
    pub latest_snapshot: Option<String>,
    /// The run at whose end `latest_snapshot` was taken.
    pub saved_run: Option<u64>,
    /// The snapshot that the caller has chosen for the next resume.
    pub chosen_snapshot: Option<String>,
    pub updated_at_ms: u64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub region: String,
    pub failover_regions: Vec<String>,
    pub ports: BTreeSet<u16>,
    pub persistent: bool,
    pub timeout_ms: u64,
    pub policy: Option<Policy>,
    /// The variables that came from the caller, and not from the image.
    pub env_names: Vec<String>,
    pub snapshot_expiration_ms: Option<u64>,
    pub keep_last: Option<KeepLast>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct KeepLast {
    pub count: usize,
    pub expiration: Option<u64>,
    pub delete_evicted: Option<bool>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setup {
    #[default]
    UnderWay,
    Done,
    Failed(String),
}

impl Note for Vercel {
    const KEY: &'static str = "vercel";
}

impl Default for Config {
    fn default() -> Self {
        Self {
            region: DEFAULT_REGION.into(),
            failover_regions: Vec::new(),
            ports: BTreeSet::new(),
            persistent: true,
            timeout_ms: DEFAULT_TIMEOUT_MS,
            policy: None,
            env_names: Vec::new(),
            snapshot_expiration_ms: None,
            keep_last: None,
        }
    }
}

impl Config {
    pub fn lifetime(&self) -> Lifetime {
        let mut lifetime = Lifetime::default();
        lifetime.on_timeout = OnTimeout::Stop;
        lifetime.retention = (!self.persistent).then_some(SECONDS_KEPT);
        lifetime
    }
}

impl Vercel {
    pub fn of(sandbox: &Sandbox) -> Self {
        sandbox.door_note().unwrap_or_default()
    }

    pub async fn change(sandbox: &Sandbox, change: impl FnOnce(&mut Self)) -> Result<()> {
        let stamped = |note: &mut Self| {
            change(note);
            note.updated_at_ms = now_ms();
        };
        sandbox.change_door_note(stamped).await
    }

    pub fn begin_session(&mut self) {
        self.session_timeout_ms = self.config.timeout_ms;
        self.session_policy.clone_from(&self.config.policy);
    }

    pub fn current_snapshot(&self) -> Option<&String> {
        self.chosen_snapshot.as_ref().or(self.latest_snapshot.as_ref())
    }
}
