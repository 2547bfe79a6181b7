//! Volumes: named folders that outlive sandboxes, and that any number of them can mount.
//!
//! A volume's row is written before its files, and says that it is whole only once they are on the
//! disk. A deletion takes that back first. So a restart removes what is half made or half deleted.

mod keeper;
mod mounts;
mod volume;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use sandbank_api::limits::{MAX_NAME_BYTES, MAX_VOLUME_BYTES, MAX_VOLUMES};
use sandbank_api::{
    CreateVolume, Error, ErrorCode, Result, SandboxState, Secret, VolumeInfo, is_volume_id, now_ms,
    random_hex,
};
use sandbank_jail::MIN_DISK_BYTES;

pub use keeper::Keepers;
pub use mounts::VolumeMounts;
pub use volume::VolumeRecord;
use volume::{Phase, Volume};

use crate::engine::Shared;
use crate::tenant::{Viewer, bounded, check_count};
use crate::{Cancel, Engine, Owner, blocking};

/// By id. One that is being made holds its name, and is found by no other look-up.
#[derive(Default)]
pub struct Volumes(RwLock<HashMap<String, Arc<Volume>>>);

fn missing(id_or_name: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no volume {id_or_name:?}"))
}

impl Volumes {
    /// Takes up the volumes of an earlier server, and clears up after it. It blocks.
    pub fn load(shared: &Shared) -> Result<()> {
        for (record, is_whole) in shared.state.volumes()? {
            let volume = Arc::new(Volume::new(record, Phase::Whole));
            if is_whole {
                shared.volumes.0.write().insert(volume.record.id.clone(), volume);
            } else if let Err(error) = volume.erase(shared) {
                tracing::error!(volume = volume.record.id, %error, "cannot clear up after a volume");
            }
        }
        Ok(())
    }

    fn find(&self, viewer: &Viewer, id_or_name: &str) -> Result<Arc<Volume>> {
        let volumes = self.0.read();
        let found = match is_volume_id(id_or_name) {
            true => volumes.get(id_or_name).filter(|one| viewer.sees(&one.record.tenant)),
            false => volumes
                .values()
                .find(|one| one.record.name == id_or_name && viewer.is(&one.record.tenant)),
        };
        found.filter(|volume| volume.is_whole()).cloned().ok_or_else(|| missing(id_or_name))
    }

    /// Whether there is one with this id, or with this name among `owner`'s, even unfinished.
    pub fn has(&self, owner: &Owner, id_or_name: &str) -> bool {
        let volumes = self.0.read();
        let is_named =
            |one: &Arc<Volume>| one.record.name == id_or_name && one.record.tenant == *owner;
        volumes.contains_key(id_or_name)
            || (!is_volume_id(id_or_name) && volumes.values().any(is_named))
    }

    /// The id, the name and the owner of each.
    pub fn identities(&self) -> Vec<(String, String, Owner)> {
        let records = self.all().into_iter().map(|volume| volume.record.clone());
        records.map(|record| (record.id, record.name, record.tenant)).collect()
    }

    /// Oldest first.
    fn all(&self) -> Vec<Arc<Volume>> {
        let mut all: Vec<_> =
            self.0.read().values().filter(|one| one.is_whole()).cloned().collect();
        all.sort_by_cached_key(|volume| (volume.record.created_at_ms, volume.record.id.clone()));
        all
    }

    /// Waits for the outcome if another of the same name is being made.
    async fn admit(&self, volume: &Arc<Volume>, quota: Option<u64>, cancel: &Cancel) -> Result<()> {
        while let Some(rival) = self.admit_or_find_rival(volume, quota)? {
            drop(rival.hold(cancel).await?);
        }
        Ok(())
    }

    fn admit_or_find_rival(
        &self,
        volume: &Arc<Volume>,
        quota: Option<u64>,
    ) -> Result<Option<Arc<Volume>>> {
        let (mut volumes, name) = (self.0.write(), &volume.record.name);
        let own = || volumes.values().filter(|other| other.record.tenant == volume.record.tenant);
        match own().find(|other| other.record.name == *name) {
            Some(other) if other.is_whole() => {
                let message = format!("there is already a volume named {name:?}");
                Err(Error::new(ErrorCode::AlreadyExists, message))
            }
            Some(other) => Ok(Some(Arc::clone(other))),
            None if volumes.len() >= MAX_VOLUMES => {
                let message = format!("the server has its {MAX_VOLUMES} volumes; delete some");
                Err(Error::new(ErrorCode::LimitExceeded, message))
            }
            None => {
                check_count("volumes", own().count(), quota)?;
                volumes.insert(volume.record.id.clone(), Arc::clone(volume));
                Ok(None)
            }
        }
    }

    /// Unmounts their disks, and says whether there is any volume. It blocks.
    pub fn close(&self) -> bool {
        let all = self.all();
        all.iter().for_each(|volume| volume.close());
        !all.is_empty()
    }
}

impl Engine {
    /// Durable when it returns. For a copy, what writes to the original is held still meanwhile.
    pub async fn create_volume(
        &self,
        request: CreateVolume,
        cancel: &Cancel,
    ) -> Result<VolumeInfo> {
        check_request(&request)?;
        let volumes = &self.shared.volumes;
        let source =
            request.copy_of.map(|source| volumes.find(&self.viewer, &source)).transpose()?;
        let quota = self.shared.quota(&self.viewer.owner());
        let size_limit =
            request.size_limit.or(source.as_ref().and_then(|one| one.record.size_limit));
        let record = VolumeRecord {
            id: format!("vo{}", random_hex(8)),
            name: request.name,
            metadata: request.metadata,
            size_limit: bounded("a volume's size", (size_limit, None), quota.limits.disk)?,
            tenant: self.viewer.owner(),
            copy_of: source.as_ref().map(|source| source.record.id.clone()),
            created_at_ms: now_ms(),
            token: random_hex(32).into(),
        };
        let volume = Arc::new(Volume::new(record, Phase::Unfinished));
        let _rivals_wait = volume.hold(cancel).await?;
        volumes.admit(&volume, quota.volumes, cancel).await?;
        let (shared, new, cancel) = (Arc::clone(&self.shared), Arc::clone(&volume), cancel.clone());
        if let Err(error) = blocking(move || new.make(&shared, source.as_deref(), &cancel)).await {
            volumes.0.write().remove(&volume.record.id);
            return Err(error.during(format_args!("cannot make the volume {}", volume.record.name)));
        }
        tracing::info!(volume = volume.record.id, "created a volume");
        Ok(volume.record.info(Vec::new()))
    }

    pub fn volume(&self, id_or_name: &str) -> Result<VolumeInfo> {
        let record = &self.shared.volumes.find(&self.viewer, id_or_name)?.record;
        Ok(record.info(self.mounters().remove(&record.id).unwrap_or_default()))
    }

    /// Oldest first.
    pub fn list_volumes(&self) -> Vec<VolumeInfo> {
        let mut mounters = self.mounters();
        let describe = |Volume { record, .. }: &Volume| {
            record.info(mounters.remove(&record.id).unwrap_or_default())
        };
        let all = self.shared.volumes.all();
        let own = all.iter().filter(|volume| self.viewer.sees(&volume.record.tenant));
        own.map(Arc::as_ref).map(describe).collect()
    }

    /// A secret of this volume's alone, which never changes.
    pub fn volume_token(&self, id_or_name: &str) -> Result<Secret> {
        Ok(self.shared.volumes.find(&self.viewer, id_or_name)?.record.token.clone())
    }

    /// The ids of the sandboxes that mount each volume.
    fn mounters(&self) -> HashMap<String, Vec<String>> {
        let mut mounters = HashMap::<_, Vec<_>>::new();
        for sandbox in self.sandboxes() {
            for volume in sandbox.record.lock().volumes.ids() {
                mounters.entry(volume.to_owned()).or_default().push(sandbox.id.clone());
            }
        }
        mounters
    }

    /// Fails with `Busy` while a running or paused sandbox mounts it.
    pub async fn delete_volume(&self, id_or_name: &str, cancel: &Cancel) -> Result<()> {
        self.remove_volume(id_or_name, false, cancel).await
    }

    /// Sandboxes that mount it are left with an empty folder, in which nothing can be made.
    pub async fn force_delete_volume(&self, id_or_name: &str, cancel: &Cancel) -> Result<()> {
        self.remove_volume(id_or_name, true, cancel).await
    }

    async fn remove_volume(&self, id_or_name: &str, force: bool, cancel: &Cancel) -> Result<()> {
        let volume = self.shared.volumes.find(&self.viewer, id_or_name)?;
        let VolumeRecord { id, name, .. } = &volume.record;
        let held = volume.hold(cancel).await?;
        volume.require_whole()?;
        let in_use = self.sandboxes().into_iter().find(|sandbox| {
            let record = sandbox.record.lock();
            record.state != SandboxState::Stopped && record.volumes.ids().contains(&**id)
        });
        if let Some(sandbox) = in_use.filter(|_| !force) {
            let message = format!(
                "the volume {name} is mounted in {}; stop or delete that sandbox first",
                sandbox.id
            );
            return Err(Error::new(ErrorCode::Busy, message));
        }
        self.shared.volumes.0.write().remove(id);
        volume.enter(Phase::Deleted);
        drop(held);
        self.keepers.dismiss(id).await;
        let (shared, deleted) = (Arc::clone(&self.shared), Arc::clone(&volume));
        blocking(move || deleted.erase(&shared)).await.map_err(|error| {
            error.after_changing("the volume is gone, and a restart of the server removes the rest")
        })?;
        tracing::info!(volume = id, "deleted a volume");
        Ok(())
    }
}

fn check_request(CreateVolume { name, size_limit, .. }: &CreateVolume) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let fits = (1..=MAX_NAME_BYTES).contains(&name.len());
    if !is_plain || !fits || name.starts_with('.') || is_volume_id(name) {
        return Err(Error::invalid(format!(
            "a volume's name is 1 to {MAX_NAME_BYTES} letters, digits, dots, hyphens and \
             underscores; it cannot start with a dot, or look like an id"
        )));
    }
    if size_limit.is_some_and(|bytes| !(MIN_DISK_BYTES..=MAX_VOLUME_BYTES).contains(&bytes)) {
        return Err(Error::invalid(format!(
            "size_limit is in bytes, from {MIN_DISK_BYTES} (8 MiB) to {MAX_VOLUME_BYTES} (4 TiB)"
        )));
    }
    Ok(())
}
