//! Renewing a sandbox's timeout, and what happens when it is up.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{OnTimeout, Result, Run, SandboxInfo, SandboxState, now_ms};

use super::Sandbox;
use crate::record::{Clock, Record};
use crate::settings::check_timeout;
use crate::state::State;
use crate::{Cancel, detached};

fn in_ms(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// A sandbox must not expire because its new deadline could not be stored.
fn save_renewal(state: &State, record: &Record) -> Result<()> {
    state.save(record).or_else(|error| {
        tracing::warn!(sandbox = record.id, %error, "cannot store a renewal yet");
        state.save_later(record)
    })
}

impl Sandbox {
    async fn renew(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        self.change_record(&*self.changing.lock().await, change, save_renewal).await?;
        // The old deadline may have passed while the new one was stored.
        self.require_undeleted()
    }

    /// Counted from now. With a timeout for each run, a sandbox at rest gets it when it resumes.
    pub async fn set_timeout(&self, seconds: Option<f64>) -> Result<SandboxInfo> {
        let length = check_timeout(seconds)?.map(in_ms);
        self.renew(|record| {
            if record.state == SandboxState::Running || !record.clock.lifetime.timeout_per_run {
                record.expires_at_ms = length.map(|length| now_ms() + length);
            } else {
                record.clock.run_ms = length;
            }
        })
        .await?;
        Ok(self.info())
    }

    /// Moves a running sandbox's deadline, in one step. One with no deadline keeps none.
    pub async fn move_deadline(&self, to: impl FnOnce(u64) -> u64) -> Result<SandboxInfo> {
        self.require_running()?;
        self.renew(|record| {
            if record.state == SandboxState::Running {
                record.expires_at_ms = record.expires_at_ms.map(to);
            }
        })
        .await?;
        Ok(self.info())
    }

    /// The timeout that the next runs start with.
    pub async fn set_run_timeout(&self, seconds: Option<f64>) -> Result<()> {
        let length = check_timeout(seconds)?.map(in_ms);
        self.renew(|record| record.clock.run_ms = length).await
    }

    pub fn run_timeout(&self) -> Option<Duration> {
        self.record.lock().clock.run_ms.map(Duration::from_millis)
    }

    /// The latest, oldest first. There is always one.
    pub fn runs(&self) -> Vec<Run> {
        self.record.lock().runs()
    }

    /// When it was made, or last resumed.
    pub fn started_at_ms(&self) -> u64 {
        let record = self.record.lock();
        record.clock.resumed_at_ms.unwrap_or(record.created_at_ms)
    }

    /// Call before a stop that only a resume may end, whatever `auto_resume` says.
    pub async fn stay_stopped(&self) -> Result<()> {
        self.update(|record| record.clock.stays_stopped |= record.state == SandboxState::Running)
            .await
    }

    /// Succeeds if the sandbox runs, or resumes by itself.
    pub async fn wake(self: &Arc<Self>) -> Result<()> {
        let Err(not_running) = self.require_running() else { return Ok(()) };
        let Clock { lifetime, stays_stopped, .. } = self.record.lock().clock;
        if !lifetime.auto_resume || stays_stopped || self.record.lock().has_filled_the_disk() {
            return Err(not_running);
        }
        // On a task of its own, so that a caller who goes away cannot leave it half done.
        let sandbox = Arc::clone(self);
        detached(async move {
            sandbox.set_state(SandboxState::Running, &sandbox.services.stopping).await.map(drop)
        })
        .await
    }

    /// Its time is up, and it is to be deleted.
    pub(crate) fn has_expired(&self) -> bool {
        self.record.lock().due() == Some(OnTimeout::Delete)
    }

    /// Pauses or stops it, unless its deadline has moved meanwhile.
    pub(crate) async fn rest_if_due(self: &Arc<Self>, cancel: &Cancel) -> Result<()> {
        self.change_state(None, cancel, |record| match record.due() {
            Some(OnTimeout::Pause) => SandboxState::Paused,
            Some(OnTimeout::Stop) => SandboxState::Stopped,
            _ => record.state,
        })
        .await
        .map(drop)
    }
}
