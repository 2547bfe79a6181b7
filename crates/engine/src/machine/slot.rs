//! The place of a machine, which outlasts each one that runs there, and the locks around its files.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result};
use tokio::runtime::Handle;
use tokio::sync::{OwnedMutexGuard, OwnedRwLockWriteGuard, RwLock, RwLockReadGuard};

use super::Machine;
use super::stream::MAX_STREAMS;
use crate::{Cancel, unless_cancelled};

/// How long commits that are under way may keep a snapshot, a pause or a stop waiting.
const GATE_WAIT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct MachineSlot {
    pub gate: Arc<Gate>,
    /// Cancelled once its files are being removed.
    pub closing: Cancel,
    machine: Mutex<Option<Arc<Machine>>>,
    lock: Arc<tokio::sync::Mutex<()>>,
}

/// Passed by commits and starting commands, and closed by what needs the files to be still.
#[derive(Default)]
pub struct Gate {
    /// The files may have changed since this was last cleared.
    pub is_touched: AtomicBool,
    changes: AtomicU64,
    lock: Arc<RwLock<()>>,
}

/// While this lives, neither a process nor an API call changes the files.
pub struct Stillness {
    to_thaw: Option<Arc<Machine>>,
    _gate: OwnedRwLockWriteGuard<()>,
}

impl Drop for Stillness {
    fn drop(&mut self) {
        if let Some(machine) = &self.to_thaw {
            machine.thaw();
            machine.holders.await_killed();
        }
    }
}

impl Gate {
    pub async fn pass(&self) -> RwLockReadGuard<'_, ()> {
        self.lock.read().await
    }

    /// Waits for the commits that are under way, and keeps new ones and new commands waiting.
    pub async fn close(&self, cancel: &Cancel) -> Result<OwnedRwLockWriteGuard<()>> {
        let closed = tokio::time::timeout(GATE_WAIT, Arc::clone(&self.lock).write_owned());
        let busy =
            |_| Error::new(ErrorCode::Busy, "a write to the sandbox is taking too long; try again");
        unless_cancelled(cancel, async { closed.await.map_err(busy) }).await
    }

    pub fn is_unused(&self) -> bool {
        self.lock.try_write().is_ok()
    }

    /// For a change that no process makes. Call it while passing or closing the gate.
    pub fn note_change(&self) {
        self.is_touched.store(true, Ordering::Release);
        self.changes.fetch_add(1, Ordering::AcqRel);
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Acquire)
    }
}

impl MachineSlot {
    pub fn current(&self) -> Option<Arc<Machine>> {
        self.machine.lock().clone().filter(|machine| !machine.ending.is_cancelled())
    }

    pub fn has_processes(&self) -> bool {
        self.current().is_some_and(|machine| machine.has_processes())
    }

    /// For the slot's owner alone, as are the next two.
    pub fn put(&self, machine: Arc<Machine>) {
        *self.machine.lock() = Some(machine);
    }

    pub fn take(&self) -> Option<Arc<Machine>> {
        self.machine.lock().take()
    }

    /// Ends the machine if nothing has borrowed it, and says whether it did.
    pub async fn end_if_unused(&self) -> bool {
        let unused = self.machine.lock().take_if(|machine| {
            Arc::strong_count(machine) == 1 + usize::from(machine.shown.is_followed())
                && machine.streams.available_permits() == MAX_STREAMS
        });
        let Some(machine) = unused else { return false };
        machine.end(Error::cancelled()).await;
        true
    }

    /// Held by whoever may freeze or thaw the machine: a snapshot, a restore or a change of state.
    pub async fn lock(&self) -> OwnedMutexGuard<()> {
        Arc::clone(&self.lock).lock_owned().await
    }

    /// The caller holds [`Self::lock`]. It blocks.
    pub fn hold_still(&self, cancel: &Cancel) -> Result<Stillness> {
        let gate = Handle::current().block_on(self.gate.close(cancel))?;
        let to_thaw = self.current().filter(|machine| !machine.is_paused());
        let still = Stillness { to_thaw, _gate: gate };
        still.to_thaw.iter().try_for_each(|machine| machine.freeze())?;
        Ok(still)
    }
}
