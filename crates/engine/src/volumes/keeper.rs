//! File calls on a volume, with no sandbox.
//!
//! A volume's keeper has a machine while file calls need one. That machine's `/` is the volume.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sandbank_api::{Error, Result};

use super::missing;
use super::volume::Volume;
use crate::files::Files;
use crate::lender::{Defaults, Lender, OwnerRef};
use crate::machine::{Machine, MachineSlot};
use crate::services::Services;
use crate::{blocking, detached};

/// By the volume's id.
#[derive(Default)]
pub struct Keepers(Mutex<HashMap<String, Arc<Keeper>>>);

pub struct Keeper {
    pub files: Arc<Files>,
    volume: Arc<Volume>,
    services: Arc<Services>,
    slot: Arc<MachineSlot>,
    /// Held while its machine starts or ends.
    changing: tokio::sync::Mutex<()>,
}

impl Keepers {
    pub fn all(&self) -> Vec<Arc<Keeper>> {
        self.0.lock().values().cloned().collect()
    }

    /// `find` runs under the lock, so that a volume that is being deleted gets no new keeper.
    pub fn files(
        &self,
        services: &Arc<Services>,
        find: impl FnOnce() -> Result<Arc<Volume>>,
    ) -> Result<Arc<Files>> {
        let mut keepers = self.0.lock();
        let volume = find()?;
        let entry = keepers.entry(volume.record.id.clone());
        Ok(Arc::clone(&entry.or_insert_with(|| Keeper::new(Arc::clone(services), volume)).files))
    }

    /// For a volume that can no longer be found.
    pub async fn dismiss(&self, id: &str) {
        let Some(keeper) = self.0.lock().remove(id) else { return };
        keeper.end_machine(missing(id)).await;
    }
}

impl Keeper {
    fn new(services: Arc<Services>, volume: Arc<Volume>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let id = &volume.record.id;
            let owner = OwnerRef::<dyn Lender>::new(Weak::<Self>::clone(this), missing(id));
            let files = Files::new(id, owner, Arc::clone(&services), None);
            Self { files, volume, services, slot: Arc::default(), changing: Default::default() }
        })
    }

    async fn start(self: Arc<Self>) -> Result<Arc<Machine>> {
        let _changing = self.changing.lock().await;
        self.services.require_serving()?;
        if let Some(machine) = self.slot.current() {
            return Ok(machine);
        }
        self.files.end_machine(&self.slot, Error::cancelled()).await;
        let keeper = Arc::clone(&self);
        let machine = blocking(move || keeper.launch()).await?;
        self.files.undo_imports(&machine, false).await;
        self.slot.put(Arc::clone(&machine));
        Ok(machine)
    }

    fn launch(&self) -> Result<Arc<Machine>> {
        let Self { volume, services, slot, .. } = self;
        let (id, _pass) = (&volume.record.id, volume.pass(&services.stopping)?);
        let launched = services.jail.launch_on_volume(id, &*volume.folder(services)?)?;
        let spool = services.settings.data_dir.clone();
        let machine = Machine::new(launched, slot, spool, services.room.share(id))?;
        volume.add_writer(id, slot, &machine);
        Ok(machine)
    }

    pub async fn end_machine(&self, reason: Error) {
        let _changing = self.changing.lock().await;
        self.files.end_machine(&self.slot, reason).await;
    }

    pub async fn end_idle_machine(&self) {
        if let Ok(_changing) = self.changing.try_lock() {
            self.slot.end_if_unused().await;
        }
    }
}

impl Lender for Keeper {
    /// A volume has no workspace, so relative paths start at its top.
    fn defaults(&self) -> Defaults {
        Defaults { user: None, cwd: Some("/".into()) }
    }

    fn lend(self: Arc<Self>) -> BoxFuture<'static, Result<Arc<Machine>>> {
        Box::pin(async move {
            match self.slot.current() {
                Some(machine) => Ok(machine),
                // On a task of its own, so that a caller who goes away cannot leave it half done.
                None => detached(self.start()).await,
            }
        })
    }
}
