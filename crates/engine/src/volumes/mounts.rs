//! The volumes in a sandbox.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use sandbank_api::limits::MAX_VOLUME_MOUNTS;
use sandbank_api::{Error, ErrorCode, RawPath, Result, SandboxInfo, SandboxState, VolumeMount};
use sandbank_jail::{OpenGrant, mountable_path, remove_path};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedRwLockReadGuard;

use super::{Volume, Volumes};
use crate::live::Live;
use crate::settings::check_no_overlap;
use crate::tenant::Viewer;
use crate::{Cancel, Sandbox, blocking};

/// As a sandbox's record keeps them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VolumeMounts {
    current: Vec<Stored>,
    /// What takes their place when the sandbox stops.
    next: Option<Vec<Stored>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Stored {
    /// The volume's. A later one with the same name is another.
    id: String,
    mount: VolumeMount,
}

impl VolumeMounts {
    /// `taken` has the paths of the sandbox's grants and buckets.
    pub fn settle(
        volumes: &Volumes,
        viewer: &Viewer,
        mounts: Vec<VolumeMount>,
        mut taken: Vec<RawPath>,
    ) -> Result<Self> {
        if mounts.len() > MAX_VOLUME_MOUNTS {
            let message = format!("a sandbox can mount {MAX_VOLUME_MOUNTS} volumes");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let mut settle = |mount: &VolumeMount| {
            let (volume, path) =
                (volumes.find(viewer, &mount.volume)?, mountable_path(&mount.path)?);
            check_no_overlap(&path, taken.iter())?;
            taken.push(path.clone());
            let (name, frozen) = (volume.record.name.clone(), mount.frozen);
            let read_only = mount.read_only || frozen;
            let mount = VolumeMount { volume: name, path, read_only, frozen };
            Ok(Stored { id: volume.record.id.clone(), mount })
        };
        let current = mounts.iter().map(|mount| settle(mount).map_err(cannot_mount(mount)));
        Ok(Self { current: current.collect::<Result<_>>()?, next: None })
    }

    fn latest(&self) -> impl Iterator<Item = &Stored> {
        self.next.as_ref().unwrap_or(&self.current).iter()
    }

    /// As they were last set, by name.
    pub fn shown(&self) -> Vec<VolumeMount> {
        self.latest().map(|stored| stored.mount.clone()).collect()
    }

    /// As they were last set, by id.
    pub fn inherited(&self) -> Vec<VolumeMount> {
        let by_id =
            |Stored { id, mount }: &Stored| VolumeMount { volume: id.clone(), ..mount.clone() };
        self.latest().map(by_id).collect()
    }

    /// Of the volumes that are mounted now.
    pub fn ids(&self) -> BTreeSet<&str> {
        self.current.iter().map(|stored| &*stored.id).collect()
    }

    /// Where volumes are mounted now.
    pub fn paths(&self) -> impl Iterator<Item = RawPath> {
        self.current.iter().map(|stored| stored.mount.path.clone())
    }

    /// Where volumes are mounted now, or will be.
    pub fn claimed_paths(&self) -> impl Iterator<Item = RawPath> {
        self.paths().chain(self.next.iter().flatten().map(|stored| stored.mount.path.clone()))
    }

    /// For when the sandbox stops.
    pub fn advance(&mut self) {
        if let Some(next) = self.next.take() {
            self.current = next;
        }
    }
}

fn cannot_mount(mount: &VolumeMount) -> impl Fn(Error) -> Error {
    let VolumeMount { volume, path, .. } = mount;
    move |error| error.during(format_args!("cannot mount the volume {volume:?} at {path}"))
}

/// Keeps volumes from being copied or deleted while a guest starts with them.
#[derive(Default)]
pub struct Arrival {
    passes: Vec<(Arc<Volume>, OwnedRwLockReadGuard<()>)>,
    writable: BTreeSet<String>,
}

impl Arrival {
    pub fn complete(self, sandbox: &Arc<Sandbox>, live: &Arc<Live>) {
        for (volume, _) in &self.passes {
            if self.writable.contains(&volume.record.id) {
                volume.add_writer(sandbox, live);
            }
        }
    }
}

impl Sandbox {
    /// Replaces its volumes: at once if it is stopped, and otherwise when it next stops.
    pub async fn set_volumes(&self, mounts: Vec<VolumeMount>) -> Result<SandboxInfo> {
        let _no_snapshot = self.memory.lock().await;
        let lifecycle = self.lifecycle.lock().await;
        let record = self.record.lock().clone();
        let buckets = record.mounts.iter().map(|stored| stored.mount.path.clone());
        let taken = record.grants.iter().map(|grant| grant.path.absolute()).chain(buckets);
        let settled = VolumeMounts::settle(
            &self.shared.volumes,
            &Viewer::Of(record.tenant.clone()),
            mounts,
            taken.collect(),
        )?;
        let is_stopped = record.state == SandboxState::Stopped;
        let change = self.store_change(&lifecycle, |record| match is_stopped {
            true => record.volumes = settled,
            false => record.volumes.next = Some(settled.current),
        });
        change.await?;
        if is_stopped {
            self.end_guest(Error::new(ErrorCode::Busy, "the sandbox's volumes were changed")).await;
        }
        Ok(self.info())
    }

    /// Below the data folder.
    fn frozen_copies(&self) -> PathBuf {
        self.folder().join("volumes")
    }

    /// For a stopped sandbox that is about to run, and so to get new ones.
    pub(crate) async fn drop_frozen_copies(&self) -> Result<()> {
        let _lifecycle = self.lifecycle.lock().await;
        let copies = self.shared.settings.data_dir.join(self.frozen_copies());
        if !copies.exists() {
            return Ok(());
        }
        self.end_guest(Error::new(ErrorCode::Busy, "the sandbox was resumed")).await;
        blocking(move || remove_path(&copies)).await
    }

    /// Gives each mount to `add`, with its path, for a guest that is to start. It blocks.
    pub(crate) fn open_volumes(
        &self,
        cancel: &Cancel,
        mut add: impl FnMut(&RawPath, Result<OpenGrant>) -> Result<()>,
    ) -> Result<Arrival> {
        let mut mounts = self.record.lock().volumes.current.clone();
        // Copies come before any pass is held, and passes are taken in one order.
        mounts.sort_by_cached_key(|stored| (!stored.mount.frozen, stored.id.clone()));
        let mut arrival = Arrival::default();
        for stored in &mounts {
            let opened = match stored.mount.frozen {
                true => self.open_frozen(stored, cancel),
                false => self.open_shared(stored, &mut arrival, cancel),
            };
            if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            add(&stored.mount.path, opened.map_err(cannot_mount(&stored.mount)))?;
        }
        Ok(arrival)
    }

    fn open_frozen(&self, Stored { id, mount }: &Stored, cancel: &Cancel) -> Result<OpenGrant> {
        let (shared, path) = (&self.shared, self.frozen_copies().join(id));
        let copy = shared.jail.open_volume(&path, None)?;
        if !copy.is_filled()? {
            let copied = shared
                .volumes
                .find(&Viewer::Anyone, id)
                .and_then(|one| one.copy_into(shared, &copy, cancel));
            copied.inspect_err(|_| drop(remove_path(&shared.settings.data_dir.join(path))))?;
        }
        copy.mount_at(mount.path.clone(), true)
    }

    fn open_shared(
        &self,
        Stored { id, mount }: &Stored,
        arrival: &mut Arrival,
        cancel: &Cancel,
    ) -> Result<OpenGrant> {
        let volume = self.shared.volumes.find(&Viewer::Anyone, id)?;
        // A second pass would wait behind a copy that waits for the first.
        if arrival.passes.last().is_none_or(|(last, _)| last.record.id != *id) {
            arrival.passes.push((Arc::clone(&volume), volume.pass(cancel)?));
        }
        arrival.writable.extend((!mount.read_only).then(|| id.clone()));
        volume.folder(&self.shared)?.mount_at(mount.path.clone(), mount.read_only)
    }
}
