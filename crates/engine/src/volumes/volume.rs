//! One volume: its files, and the guests that can change them.
//!
//! A copy takes the volume's turn, and then the locks of each sandbox that writes to it, in the
//! order of their ids. A sandbox waits for a turn, with its own locks held, only while it has no
//! guest. So a copy never waits for a sandbox whose guest has ended.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandbank_api::{Error, Result};
use sandbank_jail::{VolumeFolder, remove_path};
use tokio::runtime::Handle;
use tokio::sync::{OwnedMutexGuard, OwnedRwLockReadGuard, RwLock, RwLockWriteGuard};

use super::missing;
use crate::machine::{Machine, MachineSlot, Stillness};
use crate::record::VolumeRecord;
use crate::services::Services;
use crate::{Cancel, unless_cancelled};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VolumePhase {
    Unfinished,
    Whole,
    Deleted,
}

pub struct Volume {
    pub record: VolumeRecord,
    pub reservation: Arc<tokio::sync::Mutex<()>>,
    phase: Mutex<VolumePhase>,
    /// Shared by the guests that are starting with it; held alone to make, copy or delete it.
    turn: Arc<RwLock<()>>,
    /// Opened when it is first used.
    folder: Mutex<Option<Arc<VolumeFolder>>>,
    writers: Mutex<Vec<Writer>>,
}

/// A machine that can change the volume, with the id of its sandbox or of the volume.
#[derive(Clone)]
struct Writer {
    id: String,
    slot: Arc<MachineSlot>,
    machine: Weak<Machine>,
}

impl Volume {
    pub fn new(record: VolumeRecord, phase: VolumePhase) -> Self {
        let (reservation, turn, folder, writers) = Default::default();
        Self { record, reservation, phase: Mutex::new(phase), turn, folder, writers }
    }

    pub fn enter(&self, phase: VolumePhase) {
        *self.phase.lock() = phase;
    }

    pub fn is_whole(&self) -> bool {
        *self.phase.lock() == VolumePhase::Whole
    }

    pub fn require_whole(&self) -> Result<()> {
        if self.is_whole() { Ok(()) } else { Err(missing(&self.record.name)) }
    }

    /// Keeps guests from starting with it.
    pub async fn hold(&self, cancel: &Cancel) -> Result<RwLockWriteGuard<'_, ()>> {
        unless_cancelled(cancel, async { Ok(self.turn.write().await) }).await
    }

    /// Keep the pass until the new guest is known to [`Self::add_writer`]. It blocks.
    pub fn pass(&self, cancel: &Cancel) -> Result<OwnedRwLockReadGuard<()>> {
        let pass = async { Ok(Arc::clone(&self.turn).read_owned().await) };
        let pass = Handle::current().block_on(unless_cancelled(cancel, pass))?;
        self.require_whole().map(|()| pass)
    }

    pub fn add_writer(&self, id: &str, slot: &Arc<MachineSlot>, machine: &Arc<Machine>) {
        let mut writers = self.writers.lock();
        writers.retain(|writer| writer.machine.strong_count() > 0);
        writers.push(Writer {
            id: id.to_owned(),
            slot: Arc::clone(slot),
            machine: Arc::downgrade(machine),
        });
    }

    /// Below the data folder.
    fn path(&self) -> PathBuf {
        ["volumes", &self.record.id].iter().collect()
    }

    /// It blocks, as do all that follow.
    pub fn folder(&self, services: &Services) -> Result<Arc<VolumeFolder>> {
        let mut folder = self.folder.lock();
        if let Some(open) = &*folder {
            return Ok(Arc::clone(open));
        }
        let opened = services.jail.open_volume(&self.path(), self.record.size_limit)?;
        Ok(Arc::clone(folder.insert(Arc::new(opened))))
    }

    pub fn close(&self) {
        *self.folder.lock() = None;
    }

    /// After a failure, nothing of it is left.
    pub fn make(&self, services: &Services, source: Option<&Self>, cancel: &Cancel) -> Result<()> {
        services.state.add_volume(&self.record)?;
        let fill = || {
            services.claim_volume(&self.record.id, &self.record.name, &self.record.tenant)?;
            let folder = self.folder(services)?;
            match source {
                Some(source) => source.copy_into(services, &folder, cancel)?,
                None => folder.fill(None, &|| false)?,
            }
            folder.sync(source.is_some())?;
            if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            services.state.mark_volume(&self.record, true)
        };
        fill().map(|()| self.enter(VolumePhase::Whole)).inspect_err(|_| {
            if let Err(error) = self.erase(services) {
                tracing::error!(volume = self.record.id, %error, "cannot clear up after a volume");
            }
        })
    }

    /// The copy has the files as they were at one moment.
    pub fn copy_into(
        &self,
        services: &Services,
        copy: &VolumeFolder,
        cancel: &Cancel,
    ) -> Result<()> {
        let _turn = Handle::current().block_on(self.hold(cancel))?;
        self.require_whole()?;
        let folder = self.folder(services)?;
        let _still = self.hold_writers_still(cancel)?;
        services.room.bounded(&|| cancel.is_cancelled(), |stop| copy.fill(Some(&folder), stop))
    }

    fn hold_writers_still(&self, cancel: &Cancel) -> Result<Vec<(Stillness, OwnedMutexGuard<()>)>> {
        let mut writers = self.writers.lock().clone();
        writers.sort_by(|one, other| one.id.cmp(&other.id));
        let mut held = Vec::new();
        for Writer { id, slot, machine } in writers {
            let Some(machine) = machine.upgrade() else { continue };
            let lock = async {
                tokio::select! {
                    biased;
                    () = machine.link.closed.cancelled() => Ok(None),
                    lock = slot.lock() => Ok(Some(lock)),
                }
            };
            if let Some(lock) = Handle::current().block_on(unless_cancelled(cancel, lock))? {
                let still = slot.hold_still(cancel).map_err(|error| error.during(&id));
                held.push((still?, lock));
            }
        }
        Ok(held)
    }

    /// Removes its files, and then its row.
    pub fn erase(&self, services: &Services) -> Result<()> {
        // On a full disk the mark may fail, and deleting is then how the user makes room.
        let _ = services.state.mark_volume(&self.record, false);
        let folder = self.folder.lock().take();
        if let Some(folder) = folder {
            // If they will not hold still, the removal races with them.
            let _still = self.hold_writers_still(&services.stopping);
            folder.remove_files()?;
        }
        remove_path(&services.settings.data_dir.join(self.path()))?;
        services.abandon_volume(&self.record.id)?;
        services.state.forget_volume(&self.record.id)
    }
}
