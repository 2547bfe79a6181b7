//! Machines started ahead, so that a plain create need not wait for namespaces and mounts.
//!
//! A spare has never run a command or a file call, and is handed out once. It has no row in the
//! database, and its folder, beside the sandboxes', is renamed when one of them takes it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use sandbank_api::{Context, Error, Result};
use sandbank_jail::{RootFs, remove_path};
use tokio::sync::Notify;

use crate::machine::{Machine, MachineSlot};
use crate::network::Network;
use crate::record::Record;
use crate::services::{HOST_IMAGE, Services, mount_root};
use crate::{Cancel, blocking};

const FOLDER_PREFIX: &str = "spare-";

pub struct Spare {
    /// Its cgroup has this name, so the sandbox takes it unless it must have another.
    pub id: String,
    pub slot: Arc<MachineSlot>,
    pub network: Arc<Network>,
    pub machine: Arc<Machine>,
    pub root: RootFs,
    pub warning: Option<String>,
    image_layer: String,
    durable: bool,
}

#[derive(Default)]
pub struct Pool {
    pub wanted: Notify,
    spares: Mutex<Vec<Spare>>,
    /// Whether spares are wanted that are not durable, and that are.
    kinds: Mutex<[bool; 2]>,
    handed_out: AtomicUsize,
}

fn folder_of(id: &str) -> PathBuf {
    format!("sandboxes/{FOLDER_PREFIX}{id}").into()
}

/// Removes the folders of the last server's spares. It blocks.
pub fn remove_old_spares(data_dir: &Path) -> Result<()> {
    for entry in std::fs::read_dir(data_dir.join("sandboxes"))? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(FOLDER_PREFIX) {
            remove_path(&entry.path())?;
        }
    }
    Ok(())
}

impl Spare {
    /// `record` is that of a plain create.
    pub async fn start(services: &Arc<Services>, record: Record, cancel: &Cancel) -> Result<Self> {
        let (id, own, cancel) = (record.id.clone(), Arc::clone(services), cancel.clone());
        let launched = blocking(move || {
            let launched = Self::launch(&own, record, &cancel);
            launched.inspect_err(|_| drop(remove_path(&own.settings.data_dir.join(folder_of(&id)))))
        });
        let mut spare = launched.await?;
        let (network, machine) = (Arc::clone(&spare.network), Arc::clone(&spare.machine));
        let connected = blocking(move || {
            machine.prepare_group();
            network.attach(&machine, None, true)
        });
        match connected.await {
            Ok(warning) => spare.warning = warning,
            Err(error) => {
                spare.discard(services).await;
                return Err(error);
            }
        }
        Ok(spare)
    }

    fn launch(services: &Services, mut record: Record, cancel: &Cancel) -> Result<Self> {
        let (slot, network) = (Arc::<MachineSlot>::default(), Network::new(services, &record)?);
        let folder = folder_of(&record.id);
        let root = mount_root(services, &folder, (&mut record, &mut None), None, cancel)?;
        let machine = services.launch(&record, &root, Vec::new(), &slot)?;
        let Record { id, image_layer, durable, .. } = record;
        Ok(Self { id, slot, network, machine, root, warning: None, image_layer, durable })
    }

    /// Makes its files those of the sandbox in `folder`. After a failure, it is discarded.
    pub async fn move_to(mut self, services: &Services, folder: PathBuf) -> Result<Self> {
        let data_dir = &services.settings.data_dir;
        let (from, to) = (data_dir.join(folder_of(&self.id)), data_dir.join(&folder));
        if let Err(error) =
            blocking(move || std::fs::rename(from, to).during("cannot use a spare")).await
        {
            self.discard(services).await;
            return Err(error);
        }
        self.root.moved_to(&folder);
        if self.durable {
            // Like the sandbox's row, the new name reaches the disk moments later.
            let parent = data_dir.join("sandboxes");
            tokio::task::spawn_blocking(move || std::fs::File::open(parent)?.sync_all());
        }
        Ok(self)
    }

    pub async fn discard(self, services: &Services) {
        self.machine.end(Error::cancelled()).await;
        let folder = services.settings.data_dir.join(folder_of(&self.id));
        let removed = blocking(move || {
            drop(self);
            remove_path(&folder)
        });
        if let Err(error) = removed.await {
            tracing::error!(%error, "cannot remove a spare sandbox");
        }
    }
}

impl Pool {
    pub fn count(&self) -> usize {
        self.spares.lock().len()
    }

    pub fn handed_out(&self) -> usize {
        self.handed_out.load(Ordering::Relaxed)
    }

    /// One that can serve as the machine of `wanted`.
    pub fn take(&self, services: &Services, wanted: &Record) -> Option<Spare> {
        let is_plain = wanted.image == HOST_IMAGE
            && wanted.base.is_none()
            && !wanted.nested
            && wanted.limits == services.default_limits()
            && (wanted.grants.is_empty() && wanted.mounts.is_empty())
            && wanted.tools.is_empty()
            && wanted.volumes.ids().is_empty()
            && wanted.network.rules.is_none();
        if !is_plain {
            return None;
        }
        self.kinds.lock()[usize::from(wanted.durable)] = true;
        self.wanted.notify_one();
        let mut spares = self.spares.lock();
        let fits = |spare: &Spare| {
            spare.image_layer == wanted.image_layer && spare.durable == wanted.durable
        };
        let index = spares.iter().position(fits)?;
        self.handed_out.fetch_add(1, Ordering::Relaxed);
        Some(spares.remove(index))
    }

    /// `start` starts one that is durable, or not.
    pub async fn fill<F: Future<Output = Result<Spare>>>(
        &self,
        services: &Services,
        start: impl Fn(bool) -> F,
    ) -> Result<()> {
        let layer = services.jail.host_layer_name();
        self.discard(services, |spare| spare.image_layer != layer).await;
        let kinds = *self.kinds.lock();
        for durable in [false, true].into_iter().filter(|durable| kinds[usize::from(*durable)]) {
            let count =
                || self.spares.lock().iter().filter(|spare| spare.durable == durable).count();
            while count() < services.settings.spare_sandboxes {
                let spare = start(durable).await?;
                self.spares.lock().push(spare);
            }
        }
        Ok(())
    }

    pub async fn empty(&self, services: &Services) {
        *self.kinds.lock() = [false; 2];
        self.discard(services, |_| true).await;
    }

    async fn discard(&self, services: &Services, is_unwanted: impl Fn(&Spare) -> bool) {
        let unwanted: Vec<_> =
            self.spares.lock().extract_if(.., |spare| is_unwanted(spare)).collect();
        for spare in unwanted {
            spare.discard(services).await;
        }
    }
}
