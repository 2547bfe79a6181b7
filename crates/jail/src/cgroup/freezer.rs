//! Holds all the processes of a cgroup where they are.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use sandbank_api::{Context, Error, ErrorCode, Result};

use super::layout::Controller;
use super::{SandboxCgroup, set};

/// A process that waits in the kernel, such as on a stalled filesystem, cannot be frozen.
pub const FREEZE_WAIT: Duration = Duration::from_secs(10);

pub fn would_not_hold_still() -> Error {
    Error::new(ErrorCode::Busy, "a process in the sandbox would not hold still; try again")
}

impl SandboxCgroup {
    fn freezer(&self) -> Option<&Path> {
        if self.layout.unified {
            Some(&self.layout.tracker)
        } else {
            self.layout.folder(Controller::Freezer)
        }
    }

    /// Returns once every process is frozen. After a failure, none is.
    pub fn freeze(&self) -> Result<()> {
        let Some(folder) = self.freezer() else {
            let message =
                "processes cannot be held still without the freezer cgroup; stop the sandbox first";
            return if self.has_processes() {
                Err(Error::new(ErrorCode::Unsupported, message))
            } else {
                Ok(())
            };
        };
        let ((control, order), (status, done)) = match self.layout.unified {
            true => (("cgroup.freeze", "1"), ("cgroup.events", "frozen 1")),
            false => (("freezer.state", "FROZEN"), ("freezer.state", "FROZEN")),
        };
        let (began, mut pause) = (Instant::now(), Duration::from_micros(50));
        let mut wait = || loop {
            // Asked again each time, since version 1 can miss a process that was just forking.
            set(folder, control, order).during("cannot freeze the sandbox")?;
            if fs::read_to_string(folder.join(status))?.lines().any(|line| line == done) {
                return Ok(());
            } else if began.elapsed() > FREEZE_WAIT {
                return Err(would_not_hold_still());
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
        };
        wait().inspect_err(|_| self.thaw())
    }

    pub fn thaw(&self) {
        let (control, order) =
            if self.layout.unified { ("cgroup.freeze", "0") } else { ("freezer.state", "THAWED") };
        // This fails only once the cgroup is gone.
        let _ = self.freezer().map(|folder| set(folder, control, order));
    }
}
