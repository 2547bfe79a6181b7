//! Making, finding and deleting volumes.

use std::collections::HashMap;
use std::sync::Arc;

use sandbank_api::limits::{MAX_NAME_BYTES, MAX_VOLUME_BYTES};
use sandbank_api::{
    CreateVolume, Error, ErrorCode, Result, SandboxState, Secret, VolumeInfo, is_volume_id, now_ms,
    random_hex,
};
use sandbank_jail::MIN_DISK_BYTES;
use tokio::sync::OwnedMutexGuard;

use super::Engine;
use crate::files::Files;
use crate::record::VolumeRecord;
use crate::tenant::bounded;
use crate::volumes::{Volume, VolumePhase};
use crate::{Cancel, blocking};

impl Engine {
    /// Durable when it returns. For a copy, what writes to the original is held still meanwhile.
    pub async fn create_volume(
        &self,
        request: CreateVolume,
        cancel: &Cancel,
    ) -> Result<VolumeInfo> {
        check_request(&request)?;
        let volumes = &self.volumes;
        let source =
            request.copy_of.map(|source| volumes.find(&self.viewer, &source)).transpose()?;
        let quota = self.services.quota(&self.viewer.owner());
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
        let volume = Arc::new(Volume::new(record, VolumePhase::Unfinished));
        let _rivals_wait = volume.hold(cancel).await?;
        volumes.admit(&volume, quota.volumes, cancel).await?;
        let (services, new, cancel) =
            (Arc::clone(&self.services), Arc::clone(&volume), cancel.clone());
        if let Err(error) = blocking(move || new.make(&services, source.as_deref(), &cancel)).await
        {
            volumes.forget(&volume.record.id);
            return Err(error.during(format_args!("cannot make the volume {}", volume.record.name)));
        }
        tracing::info!(volume = volume.record.id, "created a volume");
        Ok(volume.record.info(Vec::new()))
    }

    pub fn volume(&self, id_or_name: &str) -> Result<VolumeInfo> {
        let record = &self.volumes.find(&self.viewer, id_or_name)?.record;
        Ok(record.info(self.mounters().remove(&record.id).unwrap_or_default()))
    }

    /// For a caller that would be a volume's only writer: one at a time looks, and then mounts it.
    pub async fn reserve_volume(&self, id_or_name: &str) -> Result<OwnedMutexGuard<()>> {
        let volume = self.volumes.find(&self.viewer, id_or_name)?;
        Ok(Arc::clone(&volume.reservation).lock_owned().await)
    }

    /// Oldest first.
    pub fn list_volumes(&self) -> Vec<VolumeInfo> {
        let mut mounters = self.mounters();
        let describe = |Volume { record, .. }: &Volume| {
            record.info(mounters.remove(&record.id).unwrap_or_default())
        };
        let all = self.volumes.all();
        let own = all.iter().filter(|volume| self.viewer.sees(&volume.record.tenant));
        own.map(Arc::as_ref).map(describe).collect()
    }

    pub fn volume_files(&self, id_or_name: &str) -> Result<Arc<Files>> {
        self.keepers.files(&self.services, || self.volumes.find(&self.viewer, id_or_name))
    }

    /// A secret of this volume's alone, which never changes.
    pub fn volume_token(&self, id_or_name: &str) -> Result<Secret> {
        Ok(self.volumes.find(&self.viewer, id_or_name)?.record.token.clone())
    }

    /// The ids of the sandboxes that mount each volume.
    fn mounters(&self) -> HashMap<String, Vec<String>> {
        let mut mounters = HashMap::<_, Vec<_>>::new();
        for sandbox in self.registry.current(&self.viewer) {
            for volume in sandbox.record().volumes.ids() {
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
        let volume = self.volumes.find(&self.viewer, id_or_name)?;
        let VolumeRecord { id, name, .. } = &volume.record;
        let held = volume.hold(cancel).await?;
        volume.require_whole()?;
        let in_use = self.registry.current(&self.viewer).into_iter().find(|sandbox| {
            let record = sandbox.record();
            record.state != SandboxState::Stopped && record.volumes.ids().contains(&**id)
        });
        if let Some(sandbox) = in_use.filter(|_| !force) {
            let message = format!(
                "the volume {name} is mounted in {}; stop or delete that sandbox first",
                sandbox.id
            );
            return Err(Error::new(ErrorCode::Busy, message));
        }
        self.volumes.forget(id);
        volume.enter(VolumePhase::Deleted);
        drop(held);
        self.keepers.dismiss(id).await;
        let (services, deleted) = (Arc::clone(&self.services), Arc::clone(&volume));
        blocking(move || deleted.erase(&services)).await.map_err(|error| {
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
