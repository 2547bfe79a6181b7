//! The sandboxes, snapshots, volumes and images of one data folder.

mod apply;
mod cluster;
mod copies;
mod create;
mod disk_usage;
mod disk_watcher;
mod images;
mod moves;
mod prune;
mod readiness;
mod retention;
mod snapshots;
mod tenants;
mod upkeep;
mod vaults;
mod volumes;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use sandbank_api::{Context, Limits, Result, SandboxInfo, SandboxState, is_sandbox_id};
use tokio::sync::Semaphore;

use crate::metrics::Capacity;
use crate::operations::Operations;
use crate::record::{Note, Record};
use crate::registry::SandboxRegistry;
use crate::sandbox::{HookTable, Hooks, Parts, Phase, RootState, Sandbox, gone};
use crate::services::{Services, stopping};
use crate::settings::{Settings, check_limits};
use crate::spares::{Pool, remove_old_spares};
use crate::state::seal_note;
use crate::tenant::Viewer;
use crate::volumes::{Keepers, Volumes};
use crate::{Cancel, blocking, unless_cancelled};
pub(crate) use copies::find_sent;
pub use create::{DoorOptions, SetUp};
pub(crate) use images::built_image;
use readiness::Readiness;

/// A handle on the engine. [`Engine::of`] gives one for a single tenant.
#[derive(Clone)]
pub struct Engine {
    pub operations: Operations,
    viewer: Viewer,
    /// Each takes a thread while it streams, and one tenant must not take them all.
    snapshot_calls: Arc<Semaphore>,
    services: Arc<Services>,
    registry: Arc<SandboxRegistry>,
    volumes: Arc<Volumes>,
    keepers: Arc<Keepers>,
    pool: Arc<Pool>,
    hooks: Arc<HookTable>,
    readiness: Arc<Readiness>,
}

/// What the engine is doing now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub sandboxes: usize,
    pub spares: usize,
    /// Since the start.
    pub spares_used: usize,
    pub commands: usize,
    pub uploads: usize,
    pub operations: usize,
}

impl Engine {
    /// Comes before [`Self::open`], while the process has one thread: an ordinary user's process
    /// moves into a user namespace. A data folder whose files have other owners is refused.
    pub fn prepare(data_dir: &Path) -> Result<()> {
        sandbank_jail::claim_data_folder(data_dir)
    }

    /// Sandboxes from an earlier run come back without processes. Those with services start at
    /// once, and the others when first used.
    pub async fn open(settings: Settings) -> Result<Arc<Self>> {
        check_limits(&settings.default_limits).during("the config's defaults")?;
        settings.buckets.check().during("the config's buckets")?;
        let (engine, found) = blocking(move || {
            let (services, records) = Services::open(settings)?;
            if let Err(error) = remove_old_spares(&services.settings.data_dir) {
                tracing::error!(%error, "cannot remove the last server's spare sandboxes");
            }
            let engine = Arc::new(Self {
                operations: Operations::new(),
                viewer: Viewer::Anyone,
                snapshot_calls: Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)),
                volumes: Arc::new(Volumes::load(&services)?),
                services: Arc::clone(&services),
                registry: Arc::default(),
                keepers: Arc::default(),
                pool: Arc::default(),
                hooks: Arc::default(),
                readiness: Arc::default(),
            });
            let revive = |(record, deleted): (Record, bool)| {
                let deleted = deleted || record.is_half_made;
                Ok((engine.revive(record, deleted)?, deleted))
            };
            let found = records.into_iter().map(revive).collect::<Result<Vec<_>>>()?;
            let host_layer = services.jail.host_layer_name();
            let is_current =
                |layer: &str| layer == host_layer || services.images.find(layer).is_some();
            services.history.layers.clear_up(is_current)?;
            services.room.fill_reserve();
            Ok((engine, found))
        })
        .await?;
        for (sandbox, deleted) in found {
            if deleted {
                engine.discard(sandbox);
            } else {
                sandbox.finish_interrupted_restore().await;
                engine.registry.insert(sandbox);
            }
        }
        engine.start_upkeep();
        Ok(engine)
    }

    /// It blocks.
    fn revive(&self, mut record: Record, is_deleted: bool) -> Result<Arc<Sandbox>> {
        // Its frozen processes ended with the last server.
        if record.state == SandboxState::Paused {
            record.enter(SandboxState::Stopped);
        }
        if record.sealed.is_none()
            && let Some(sealed) = seal_note::read(&self.settings().data_dir.join(record.folder()))?
        {
            (record.sealed, record.layers) = (Some(sealed), Vec::new());
        }
        let layers = &self.services.history.layers;
        if !layers.has_all(&record.layers) {
            tracing::warn!(sandbox = record.id, "its layers are in doubt, and will be rebuilt");
            record.layers.clear();
        }
        let root = RootState {
            stack: Some(layers.pin(record.layers.clone())),
            base_image: self.services.image_of(&record).ok(),
            ..RootState::default()
        };
        let sandbox =
            self.new_sandbox(Parts { phase: record.state.into(), record, root, spare: None })?;
        sandbox.slot.gate.is_touched.store(sandbox.has_files(), Ordering::Release);
        if !is_deleted {
            sandbox.open_mounts();
            sandbox.recall_commands();
        }
        Ok(sandbox)
    }

    fn new_sandbox(&self, parts: Parts) -> Result<Arc<Sandbox>> {
        Sandbox::new(&self.services, &self.volumes, &self.hooks, parts)
    }

    pub fn settings(&self) -> &Settings {
        &self.services.settings
    }

    async fn with_services<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Services) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let services = Arc::clone(&self.services);
        blocking(move || work(&services)).await
    }

    pub fn capacity(&self, limits: Limits) -> Capacity {
        Capacity::of(limits, &self.settings().data_dir)
    }

    /// They run for each sandbox that has a note of the type `N`.
    pub fn add_hooks<N: Note>(&self, hooks: Arc<dyn Hooks>) {
        self.hooks.add(N::KEY, hooks);
    }

    /// The sandbox with this id or name, if it is whole.
    pub fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        let found = self.registry.get(&self.viewer, id);
        found.filter(|one| one.phase().is_settled() && !one.has_expired()).ok_or_else(|| gone(id))
    }

    /// As [`Self::sandbox`], but it waits for one that is being created.
    pub async fn find(&self, id: &str) -> Result<Arc<Sandbox>> {
        loop {
            match self.registry.get(&self.viewer, id) {
                Some(new) if new.phase() == Phase::Creating => {
                    new.until_phase(|phase| phase != Phase::Creating).await;
                }
                Some(found) if found.phase().is_settled() && !found.has_expired() => {
                    return Ok(found);
                }
                _ => return Err(gone(id)),
            }
        }
    }

    /// Oldest first.
    pub fn sandboxes(&self) -> Vec<Arc<Sandbox>> {
        let mut current = self.registry.current(&self.viewer);
        current.retain(|sandbox| sandbox.phase().is_settled());
        current
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<SandboxInfo> {
        self.sandboxes().iter().map(|sandbox| sandbox.info()).collect()
    }

    /// Returns once the sandbox's changes are in its buckets, and its processes and files are gone.
    pub async fn delete(&self, id: &str, cancel: &Cancel) -> Result<()> {
        let found = unless_cancelled(cancel, async { Ok(self.find(id).await.ok()) }).await?;
        // By its id, one that has just expired can still be deleted.
        let expired = || self.registry.get(&self.viewer, id).filter(|_| is_sandbox_id(id));
        let sandbox = found.or_else(expired).filter(|sandbox| sandbox.begin_delete());
        self.finish_delete(&sandbox.ok_or_else(|| gone(id))?, cancel).await
    }

    async fn finish_delete(&self, sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<()> {
        let deleted = sandbox.delete(cancel).await;
        if sandbox.phase() == Phase::Gone {
            self.registry.remove(sandbox);
        }
        deleted
    }

    pub fn usage(&self) -> Usage {
        let all = self.registry.settled();
        let keepers = self.keepers.all();
        let files = all.iter().map(|one| &one.files).chain(keepers.iter().map(|one| &one.files));
        Usage {
            sandboxes: all.len(),
            spares: self.pool.count(),
            spares_used: self.pool.handed_out(),
            commands: all.iter().map(|sandbox| sandbox.commands.running()).sum(),
            uploads: files.map(|files| files.uploads.count()).sum(),
            operations: self.operations.count(),
        }
    }

    /// Whether stopping now would end no process and lose no work.
    pub async fn is_idle(&self) -> bool {
        let (usage, all) = (self.usage(), self.registry.all());
        let is_quiet = move || {
            Ok(!all.iter().any(|one| {
                one.slot.has_processes() || one.daemons.is_restarting() || one.mounts.is_uploading()
            }))
        };
        usage.commands + usage.uploads + usage.operations == 0
            && blocking(is_quiet).await == Ok(true)
    }

    /// Ends every process and leaves the files, flushed to disk.
    pub async fn stop(&self) {
        self.services.stopping.cancel();
        self.operations.stop().await;
        self.pool.empty(&self.services).await;
        let (all, keepers) = (self.registry.all(), self.keepers.all());
        join_all(keepers.iter().map(|keeper| keeper.end_machine(stopping()))).await;
        join_all(all.iter().map(|sandbox| sandbox.shut_down())).await;
        let (services, volumes) = (Arc::clone(&self.services), Arc::clone(&self.volumes));
        let closed = blocking(move || {
            services.room.close();
            services.state.catch_up();
            services.jail.close();
            let has_volumes = volumes.close();
            services.history.layers.flush()?;
            services.volatile.flush()?;
            if all.is_empty() && !has_volumes {
                return Ok(());
            }
            rustix::fs::syncfs(File::open(&services.settings.data_dir)?).typed()
        });
        if let Err(error) = closed.await {
            tracing::error!(%error, "cannot flush the data folder");
        }
    }
}
