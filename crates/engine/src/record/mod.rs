//! Sandboxes and volumes as they are stored. Nothing here does any work.

mod clock;
pub mod lineage;
mod links;
mod network;
mod notes;
mod secrets;
mod steps;
mod volumes;

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandbank_api::{Grant, Limits, Mount, RawPath, RestoreSnapshot, SandboxState, SnapshotInfo};
use sandbank_store::{Id, Meta, Root, Snapshot};
use serde::{Deserialize, Serialize};

use crate::tenant::Owner;
pub use clock::{Clock, check_lifetime};
pub use links::{Applied, Link};
pub use network::{Port, StoredNetwork};
pub use notes::{Note, Notes, Presets};
pub use secrets::{HeaderRules, StoredSecrets, clean_secret};
pub use steps::{Position, Span, Step};
pub use volumes::{StoredVolume, VolumeMounts, VolumeRecord};

/// A field added later needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    #[serde(default)]
    pub name: Option<String>,
    #[serde(default)]
    pub tenant: Owner,
    pub state: SandboxState,
    /// Its create has set-up left to do, or it is a build's. Whoever finds the record without that
    /// create or build deletes it.
    #[serde(default)]
    pub is_half_made: bool,
    pub image: String,
    /// The image's folder, on which the sandbox's overlay stands.
    pub image_layer: String,
    /// The snapshot that it started from.
    pub base: Option<Base>,
    /// The snapshot at which its upper folder became a layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<Base>,
    /// Those that show [`Self::lower`], top first.
    pub layers: Vec<String>,
    #[serde(default)]
    pub forked_from: Option<String>,
    /// The first sandbox in its chain of forks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<String>,
    /// The parent of its next snapshot.
    pub head: Option<String>,
    /// Once a merge or a restore has changed it. Until then it follows from `base`.
    #[serde(default)]
    pub lineage: Option<sandbank_api::Lineage>,
    #[serde(default)]
    pub links: Vec<Link>,
    /// A restore that has begun to change its files and not yet finished.
    pub restoring: Option<RestoreSnapshot>,
    pub warnings: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The image's `PATH`. It is kept out of `env`, where a `PATH` is taken as it stands.
    #[serde(default)]
    pub image_path: Option<String>,
    /// Its user, folder and services. The variables here are only those that it inherited.
    #[serde(default, skip_serializing_if = "sandbank_api::TemplateSettings::is_empty")]
    pub settings: sandbank_api::TemplateSettings,
    pub metadata: BTreeMap<String, String>,
    pub grants: Vec<Grant>,
    #[serde(default)]
    pub tools: Vec<sandbank_api::Tool>,
    pub mounts: Vec<StoredMount>,
    #[serde(default)]
    pub volumes: VolumeMounts,
    pub network: StoredNetwork,
    #[serde(default, skip_serializing_if = "StoredSecrets::is_empty")]
    pub secrets: StoredSecrets,
    /// Takes the place of `secrets` in the database.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_secrets: Option<String>,
    pub limits: Limits,
    #[serde(default)]
    pub nested: bool,
    #[serde(default = "yes")]
    pub durable: bool,
    #[serde(default)]
    pub track: bool,
    pub created_at_ms: u64,
    pub expires_at_ms: Option<u64>,
    #[serde(default)]
    pub clock: Clock,
    #[serde(default)]
    pub notes: Notes,
    /// In a cluster: how often it had changed nodes when this one got it.
    #[serde(default)]
    pub moves: Option<u64>,
    /// A loss of files that no caller has heard of yet.
    #[serde(default, rename = "untold")]
    pub unreported_loss: Option<String>,
}

fn yes() -> bool {
    true
}

impl Record {
    /// The name under which it holds its base. Each node has its own, so none can end another's.
    pub fn holder(&self) -> String {
        match self.moves {
            None => self.id.clone(),
            Some(moves) => format!("{}.{moves}", self.id),
        }
    }

    /// The snapshot below its own files.
    pub fn lower(&self) -> Option<&Base> {
        self.sealed.as_ref().or(self.base.as_ref())
    }

    /// The name under which it holds `sealed`. With a dot, a cluster would take it for its own.
    pub fn seal_holder(&self) -> String {
        format!("{}-sealed", self.id)
    }

    /// Below the data folder.
    pub fn folder(&self) -> PathBuf {
        ["sandboxes", &self.id].iter().collect()
    }

    /// What every command is given.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let plain = self.notes.presets().env.into_iter().chain(self.env.clone());
        plain.chain(self.secrets.placeholders()).collect()
    }

    /// A variable that becomes a secret may have held the value, so it goes.
    pub fn set_secrets(&mut self, secrets: StoredSecrets) {
        self.env.retain(|name, _| !secrets.variables.contains_key(name));
        self.warnings.retain(|warning| warning != LOST_SECRETS || secrets.is_empty());
        self.secrets = secrets;
    }

    /// Where its grants, buckets and volumes are, which no snapshot covers.
    pub fn mounted_paths(&self) -> Vec<RawPath> {
        let buckets = self.mounts.iter().map(|stored| stored.mount.path.clone());
        let grants = self.grants.iter().map(|grant| grant.path.absolute());
        grants.chain(buckets).chain(self.volumes.paths()).collect()
    }

    /// Has the relative ones start at its folder.
    pub fn anchor<'a>(&self, paths: impl IntoIterator<Item = &'a mut RawPath>) {
        for path in paths {
            *path = std::mem::take(path).starting_at(self.settings.cwd.as_ref());
        }
    }

    pub fn has_sudo(&self) -> bool {
        self.settings.sudo != Some(false)
    }

    pub fn has_filled_the_disk(&self) -> bool {
        self.warnings.iter().any(|warning| warning == FILLED_THE_DISK)
    }

    pub fn is_pinned(&self) -> bool {
        self.volumes.claimed_paths().next().is_some()
    }
}

/// A snapshot in full, since its own record may be deleted while the sandbox lives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base {
    pub info: SnapshotInfo,
    tree: [u8; 32],
    links: [u8; 32],
    mode: u32,
    uid: u32,
    gid: u32,
    modified_ns: i64,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl From<Snapshot> for Base {
    fn from(Snapshot { info, root: Root { meta, tree, links } }: Snapshot) -> Self {
        let Meta { mode, uid, gid, modified_ns, xattrs } = meta;
        Self { info, tree: tree.0, links: links.0, mode, uid, gid, modified_ns, xattrs }
    }
}

impl From<&Base> for Snapshot {
    fn from(base: &Base) -> Self {
        let Base { info, tree, links, mode, uid, gid, modified_ns, xattrs } = base.clone();
        let meta = Meta { mode, uid, gid, modified_ns, xattrs };
        Self { info, root: Root { meta, tree: Id(tree), links: Id(links) } }
    }
}

/// A warning, until the sandbox has secrets again.
pub const LOST_SECRETS: &str =
    "its secrets were sealed with another secrets.key than the server has; set them again";

/// A warning, until the sandbox is resumed.
pub const FILLED_THE_DISK: &str = "it was paused because it was filling the server's disk; \
    stop it to end its processes, and remove files or restore a snapshot";

/// A mount as the sandbox's record keeps it, with the keys that came with the request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredMount {
    pub id: String,
    pub mount: Mount,
}
