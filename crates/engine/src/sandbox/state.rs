//! Pausing, stopping and resuming a sandbox, and the hooks that run with that.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result, SandboxInfo, SandboxState};
use tokio::sync::OwnedMutexGuard;

use super::Sandbox;
use super::phase::Phase;
use crate::record::{FILLED_THE_DISK, Notes, Record};
use crate::{Cancel, unless_cancelled};

/// What a door adds to the changes of state of its sandboxes, whoever asks for them.
pub trait Hooks: Send + Sync {
    /// Takes the place of a resume from a stop, so it must call [`Turn::enter`] itself.
    fn resume<'a>(&'a self, turn: &'a Turn, cancel: &'a Cancel) -> BoxFuture<'a, Result<()>>;

    fn after_stop<'a>(&'a self, turn: &'a Turn, cancel: &'a Cancel) -> BoxFuture<'a, ()>;
}

/// By the key of the note that a sandbox must have for them to run.
#[derive(Default)]
pub struct HookTable(Mutex<HashMap<&'static str, Arc<dyn Hooks>>>);

/// While this lives, nobody else pauses, stops or resumes the sandbox.
pub struct Turn {
    pub sandbox: Arc<Sandbox>,
    _held: OwnedMutexGuard<()>,
}

impl HookTable {
    pub fn add(&self, key: &'static str, hooks: Arc<dyn Hooks>) {
        self.0.lock().insert(key, hooks);
    }

    fn of(&self, notes: &Notes) -> Option<Arc<dyn Hooks>> {
        self.0.lock().iter().find(|(key, _)| notes.has(key)).map(|(_, hooks)| Arc::clone(hooks))
    }
}

impl Turn {
    /// As [`Sandbox::set_state`], with no hook.
    pub async fn enter(&self, wanted: SandboxState, cancel: &Cancel) -> Result<()> {
        self.sandbox.apply_state(None, cancel, |_| wanted).await?;
        self.sandbox.flush_after(wanted, cancel).await
    }
}

impl Sandbox {
    /// For a set-up that goes on after the create has returned, until `over` is cancelled.
    pub fn keep_setting_up(&self, over: Cancel) {
        self.late_set_up.get_or_init(|| over);
    }

    pub fn is_setting_up(&self) -> bool {
        self.late_set_up.get().is_some_and(|over| !over.is_cancelled())
    }

    /// For a call that is several steps. It waits for the set-up.
    pub async fn turn(self: &Arc<Self>) -> Turn {
        if let Some(over) = self.late_set_up.get() {
            over.cancelled().await;
        }
        self.next_turn().await
    }

    /// This does not wait for the set-up, which a timeout or a stop must be able to end.
    async fn next_turn(self: &Arc<Self>) -> Turn {
        Turn { _held: Arc::clone(&self.turn).lock_owned().await, sandbox: Arc::clone(self) }
    }

    pub(crate) fn require_running(&self) -> Result<()> {
        let record = self.record.lock();
        let state = match record.state {
            SandboxState::Running => return Ok(()),
            SandboxState::Paused => "paused",
            SandboxState::Stopped => "stopped",
        };
        let mut message = format!("the sandbox {} is {state}; resume it first", self.id);
        if record.has_filled_the_disk() {
            message += &format!(" ({FILLED_THE_DISK})");
        }
        Err(Error::new(ErrorCode::NotRunning, message))
    }

    /// Pauses it if it runs, with the reason in its warnings.
    pub(crate) async fn pause_for_room(self: Arc<Self>) {
        let choose = |record: &Record| match record.state {
            SandboxState::Running => SandboxState::Paused,
            resting => resting,
        };
        match self.change_state(Some(FILLED_THE_DISK), &self.services.stopping, choose).await {
            Ok(SandboxState::Running) => {
                tracing::warn!(sandbox = self.id, "paused a sandbox that is filling the disk")
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(sandbox = self.id, %error, "cannot pause a sandbox that is filling the disk")
            }
        }
    }

    /// Pauses, stops or resumes. To pause a stopped sandbox does nothing.
    pub async fn set_state(
        self: &Arc<Self>,
        wanted: SandboxState,
        cancel: &Cancel,
    ) -> Result<SandboxInfo> {
        self.swap_state(wanted, cancel).await?;
        Ok(self.info())
    }

    /// As [`Self::set_state`], but gives the state that the sandbox was in.
    pub async fn swap_state(
        self: &Arc<Self>,
        wanted: SandboxState,
        cancel: &Cancel,
    ) -> Result<SandboxState> {
        self.swap_state_if(None, wanted, cancel).await
    }

    /// As [`Self::swap_state`], but changes nothing unless the sandbox is in the state `expected`.
    pub async fn swap_state_if(
        self: &Arc<Self>,
        expected: Option<SandboxState>,
        wanted: SandboxState,
        cancel: &Cancel,
    ) -> Result<SandboxState> {
        let applies = |state| expected.is_none_or(|expected| expected == state);
        let choose = |record: &Record| if applies(record.state) { wanted } else { record.state };
        let before = self.change_state(None, cancel, choose).await?;
        if applies(before) {
            self.flush_after(wanted, cancel).await?;
        }
        if before == SandboxState::Stopped {
            cancel.run_until_cancelled(self.await_services()).await;
        } else if before == SandboxState::Paused {
            // A restore may have killed one meanwhile.
            cancel.run_until_cancelled(self.await_services_briefly()).await;
        }
        Ok(before)
    }

    async fn flush_after(&self, entered: SandboxState, cancel: &Cancel) -> Result<()> {
        if entered != SandboxState::Stopped {
            return Ok(());
        }
        let flushed = self.mounts.flush_all(false, cancel).await;
        flushed.map_err(|error| error.after_changing("the sandbox is stopped, and keeps trying"))
    }

    /// Enters the state that `choose` gives once no other change is under way, and returns the last
    /// one. A pause records `warning` with it.
    pub(super) async fn change_state(
        self: &Arc<Self>,
        warning: Option<&str>,
        cancel: &Cancel,
        choose: impl Fn(&Record) -> SandboxState,
    ) -> Result<SandboxState> {
        let turn = unless_cancelled(cancel, async { Ok(self.next_turn().await) }).await?;
        let hooks = self.hooks.of(&self.record.lock().notes);
        let Some(hooks) = hooks else { return self.apply_state(warning, cancel, choose).await };
        if self.phase() == Phase::Stopped && choose(&self.record.lock()) == SandboxState::Running {
            return hooks.resume(&turn, cancel).await.map(|()| SandboxState::Stopped);
        }
        let before = self.apply_state(warning, cancel, choose).await?;
        if before != SandboxState::Stopped && self.phase() == Phase::Stopped {
            hooks.after_stop(&turn, cancel).await;
        }
        Ok(before)
    }

    /// The caller has the turn.
    async fn apply_state(
        self: &Arc<Self>,
        warning: Option<&str>,
        cancel: &Cancel,
        choose: impl FnOnce(&Record) -> SandboxState,
    ) -> Result<SandboxState> {
        let _no_snapshot = unless_cancelled(cancel, async { Ok(self.slot.lock().await) }).await?;
        let _gate = self.slot.gate.close(cancel).await?;
        let (current, guest) = (self.record.lock().state, self.slot.current());
        let wanted = choose(&self.record.lock());
        match (current, wanted) {
            _ if current == wanted => {}
            (SandboxState::Stopped, SandboxState::Paused) => {}
            (_, SandboxState::Paused) => {
                if let Some(machine) = &guest {
                    machine.pause().await?;
                }
                let pause = |record: &mut Record| {
                    record.enter(wanted);
                    record.warnings.extend(warning.map(str::to_owned));
                };
                let recorded = self.update(pause).await;
                recorded.inspect_err(|_| guest.iter().for_each(|machine| machine.resume()))?;
            }
            (_, SandboxState::Running) => {
                if current == SandboxState::Stopped {
                    self.drop_frozen_copies().await?;
                }
                let machine = self.machine().await?;
                self.update(|record| record.enter(wanted)).await?;
                machine.resume();
            }
            (_, SandboxState::Stopped) => {
                self.update(|record| record.enter(wanted)).await?;
                let _changing = self.changing.lock().await;
                self.end_machine(Error::new(ErrorCode::NotRunning, "the sandbox was stopped"))
                    .await;
            }
        }
        Ok(current)
    }
}
