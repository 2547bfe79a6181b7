//! Changes to the buckets and the volumes that a sandbox mounts.

use std::sync::Arc;

use sandbank_api::{
    Error, ErrorCode, FlushMounts, Mount, MountInfo, Result, SandboxInfo, SandboxState, Unmount,
    VolumeMount,
};
use sandbank_jail::remove_path;

use super::Sandbox;
use crate::mounts::{Mounted, cannot_mount};
use crate::record::StoredMount;
use crate::tenant::Viewer;
use crate::volumes::frozen_copies;
use crate::{Cancel, blocking, unless_cancelled};

impl Sandbox {
    fn settle(&self, mut mount: Mount) -> Result<Mount> {
        let record = self.record.lock();
        record.anchor([&mut mount.path]);
        let failure = cannot_mount(&mount);
        let others = record.mounts.iter().map(|stored| &stored.mount);
        self.services.settle_mount(mount, &record, others).map_err(failure)
    }

    pub async fn mount_bucket(
        self: &Arc<Self>,
        mount: Mount,
        cancel: &Cancel,
    ) -> Result<MountInfo> {
        let stored =
            StoredMount::checked(&self.services, &self.tenant, self.settle(mount)?, cancel).await?;
        let _no_snapshot = unless_cancelled(cancel, async { Ok(self.slot.lock().await) }).await?;
        // Another call may have taken the path while the bucket was checked.
        let failure = cannot_mount(&self.settle(stored.mount.clone())?);
        self.tell_of_rollback().await?;
        let machine = self.machine().await?;
        let held = self.changing.lock().await;
        let sandbox = Arc::clone(self);
        let mounted = blocking(move || {
            Ok(Mounted::open(&sandbox.services, &sandbox.id, &sandbox.tenant, stored))
        })
        .await?;
        let added = async {
            mounted.attach(&machine, true).await?;
            self.store_change(&held, |record| record.mounts.push(mounted.stored.clone())).await
        };
        if let Err(error) = added.await {
            let _ = (mounted.detach(machine).await, mounted.remove().await);
            return Err(failure(error));
        }
        self.mounts.add(Arc::clone(&mounted));
        Ok(mounted.info())
    }

    pub async fn flush_buckets(&self, mut request: FlushMounts, cancel: &Cancel) -> Result<()> {
        self.record.lock().anchor(&mut request.path);
        self.mounts.flush(request, cancel).await
    }

    pub async fn unmount_bucket(&self, mut request: Unmount, cancel: &Cancel) -> Result<()> {
        self.record.lock().anchor([&mut request.path]);
        let unmount = async {
            let mounted = self.mounts.mounted_at(&request.path)?;
            let mut _seal = None;
            if !request.discard {
                _seal = mounted.seal().await?;
                unless_cancelled(cancel, mounted.flush(None, true)).await?;
            }
            let _no_snapshot =
                unless_cancelled(cancel, async { Ok(self.slot.lock().await) }).await?;
            let (held, id) = (self.changing.lock().await, &mounted.stored.id);
            self.store_change(&held, |record| record.mounts.retain(|one| one.id != *id)).await?;
            self.mounts.forget(id);
            let detached = match self.slot.current() {
                Some(machine) => mounted.detach(machine).await,
                None => Ok(()),
            };
            (mounted.remove().await.and(detached))
                .map_err(|error| error.after_changing("it will not be mounted again"))
        };
        let step = format!("cannot unmount {}", request.path.absolute());
        unmount.await.map_err(|error: Error| error.during(step))
    }

    /// Replaces its volumes: at once if it is stopped, and otherwise when it next stops.
    pub async fn set_volumes(&self, mut mounts: Vec<VolumeMount>) -> Result<SandboxInfo> {
        let _no_snapshot = self.slot.lock().await;
        let held = self.changing.lock().await;
        let record = self.record.lock().clone();
        record.anchor(mounts.iter_mut().map(|it| &mut it.path));
        let buckets = record.mounts.iter().map(|stored| stored.mount.path.clone());
        let taken = record.grants.iter().map(|grant| grant.path.absolute()).chain(buckets);
        let settled =
            self.volumes.settle(&Viewer::Of(record.tenant.clone()), mounts, taken.collect())?;
        let is_stopped = record.state == SandboxState::Stopped;
        let change = self.store_change(&held, |record| match is_stopped {
            true => record.volumes = settled,
            false => record.volumes.next = Some(settled.current),
        });
        change.await?;
        if is_stopped {
            self.end_machine(Error::new(ErrorCode::Busy, "the sandbox's volumes were changed"))
                .await;
        }
        Ok(self.info())
    }

    /// For a stopped sandbox that is about to run, and so to get new ones.
    pub(super) async fn drop_frozen_copies(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        let copies = self.services.settings.data_dir.join(frozen_copies(&self.record.lock()));
        if !copies.exists() {
            return Ok(());
        }
        self.end_machine(Error::new(ErrorCode::Busy, "the sandbox was resumed")).await;
        blocking(move || remove_path(&copies)).await
    }
}
