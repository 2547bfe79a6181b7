//! What the whole server has one of. None of it knows of any running sandbox.

mod builds;
mod claims;
mod cluster;
mod history;
mod images;
mod quotas;
mod root;
mod scans;
mod tombstones;
mod vaults;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use sandbank_api::{Context, Error, ErrorCode, Quota, Result};
use sandbank_history::Unflushed;
use sandbank_image::{Images, Owners};
use sandbank_jail::{FIRST_HOST_ID, IMAGES, Jail, OpenGrant, RootFs, make_private_folder};
use sandbank_network::Host;

use crate::Cancel;
use crate::machine::{Machine, MachineSlot, has_single_id};
use crate::record::Record;
use crate::room::{Room, Share};
use crate::settings::Settings;
use crate::state::State;
pub use builds::{
    BUILD_STEP, BUILT_SHARE, BUILT_SIZE, built_name, counted_bytes, is_build_cache, share_for,
    without_latest,
};
pub use claims::{Claim, hold_of, name_key};
use cluster::Cluster;
pub use cluster::{Claimed, Presence, moved};
use history::HistoryStore;
pub use history::{OpenImage, check_name, files_of, has_unfinished_writes};
pub use images::{BaseImage, HOST_IMAGE};
pub use root::{mount_root, settle_links};
pub use scans::{Scans, try_journal};
pub use tombstones::Tombstones;
use vaults::Vaults;
pub use vaults::{Vault, VaultSecret, VaultSecrets};

pub struct Services {
    pub settings: Settings,
    pub room: Arc<Room>,
    pub state: State,
    pub jail: Jail,
    pub images: Images,
    pub history: HistoryStore,
    pub cluster: Option<Cluster>,
    pub quotas: RwLock<HashMap<String, Quota>>,
    pub network: Arc<Host>,
    pub vaults: Vaults,
    /// Marked while a sandbox that is not durable may have files that are not on the disk.
    pub volatile: Unflushed,
    pub stopping: Cancel,
}

/// Each with whether its deletion was begun.
type StoredSandboxes = Vec<(Record, bool)>;

impl Services {
    /// It blocks.
    pub fn open(settings: Settings) -> Result<(Arc<Self>, StoredSandboxes)> {
        let network = Host::new(&settings.network).during("the config's network")?;
        let room = Room::open(&settings.data_dir)?;
        let state = State::open(&settings.data_dir, Arc::clone(&room))?;
        let jail = Jail::open(&settings.data_dir, settings.cgroups)?;
        let owners = Owners { first_id: FIRST_HOST_ID, is_single: has_single_id() };
        let images =
            Images::open(&settings.data_dir.join(IMAGES), settings.registries.clone(), owners)?;
        let history = HistoryStore::open(&settings)?;
        let mut records = state.sandboxes()?;
        let volatile = warn_of_crash(&settings.data_dir, &state, &mut records)?;
        jail.prune_host_layers(
            &records.iter().map(|(record, _)| &*record.image_layer).collect::<Vec<_>>(),
        )?;
        if settings.node.is_none()
            && records.iter().any(|(one, deleted)| one.moves.is_some() && !deleted)
        {
            return Err(Error::invalid(
                "the data folder has sandboxes of a cluster; start the server with its [cluster]",
            ));
        }
        let ids = records.iter().map(|(record, _)| record.id.clone());
        let cluster = settings.node.clone().map(|node| Cluster::open(node, &history.store, ids));
        let (cluster, quotas, stopping) = (cluster.transpose()?, RwLock::default(), Cancel::new());
        let services = Self {
            settings,
            room,
            state,
            jail,
            images,
            history,
            cluster,
            quotas,
            network,
            vaults: Vaults::default(),
            volatile,
            stopping,
        };
        Ok((Arc::new(services), records))
    }

    /// Starts the machine of a sandbox, with `folders` mounted in it. It blocks.
    pub fn launch(
        &self,
        record: &Record,
        root: &RootFs,
        folders: Vec<OpenGrant>,
        slot: &MachineSlot,
    ) -> Result<Arc<Machine>> {
        let launched =
            self.jail.launch(&record.id, root, folders, &record.limits, record.nested)?;
        let has_own_disk = record.limits.disk.is_some() && record.volumes.ids().is_empty();
        let share = if has_own_disk { Share::default() } else { self.room.share(&record.id) };
        Machine::new(launched, slot, self.settings.data_dir.clone(), share)
    }

    pub fn require_serving(&self) -> Result<()> {
        if self.stopping.is_cancelled() { Err(stopping()) } else { Ok(()) }
    }
}

pub fn stopping() -> Error {
    Error::new(ErrorCode::Unavailable, "the server is stopping")
}

/// Tells the sandboxes that are not durable if the machine went down while the last server had them.
fn warn_of_crash(data_dir: &Path, state: &State, all: &mut [(Record, bool)]) -> Result<Unflushed> {
    const WARNING: &str = "the machine went down before this sandbox's files were flushed, and it \
        is not durable: files may be missing or damaged, even those that were synced";
    let folder = data_dir.join("sandboxes");
    make_private_folder(&folder)?;
    let volatile = Unflushed::beside(&folder)?;
    if volatile.lost_cache()?.is_some() {
        for (record, _) in all.iter_mut().filter(|(record, deleted)| !record.durable && !deleted) {
            if !record.warnings.iter().any(|warning| warning == WARNING) {
                record.warnings.push(WARNING.into());
                state.save(record)?;
            }
        }
        volatile.flush()?;
    }
    Ok(volatile)
}
