//! The cgroup for a machine's next command, made ahead so that the command need not wait for it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandbank_api::{Result, random_hex};
use sandbank_guest::protocol::Placement;
use sandbank_jail::{CommandGroup, SandboxGroup};

use super::Machine;
use crate::blocking;

/// One command with all that it starts.
pub type Processes = CommandGroup;

pub struct PreparedGroup {
    /// The id that its command will have.
    pub id: String,
    pub group: Processes,
    pub placement: Placement,
    pub descriptors: Vec<OwnedFd>,
}

impl PreparedGroup {
    fn new(sandbox: &SandboxGroup) -> Result<Self> {
        let id = format!("cm{}", random_hex(8));
        let (group, placement, descriptors) = sandbox.for_command(&id)?;
        Ok(Self { id, group, placement, descriptors })
    }
}

impl Machine {
    pub async fn take_group(&self) -> Result<PreparedGroup> {
        if let Some(prepared) = self.prepared.try_lock().and_then(|mut prepared| prepared.take()) {
            return Ok(prepared);
        }
        let group = Arc::clone(&self.group);
        let made = blocking(move || PreparedGroup::new(&group)).await;
        made.map_err(
            |error| if self.ending.is_cancelled() { self.link.interruption() } else { error },
        )
    }

    /// It blocks. If it fails, the next command tries for itself.
    pub fn prepare_group(&self) {
        // Locked meanwhile, so that none is made in a cgroup that is being removed.
        let mut prepared = self.prepared.lock();
        let has_cgroup = matches!(*self.group, SandboxGroup::Cgroup(_));
        if prepared.is_none() && has_cgroup && !self.ending.is_cancelled() {
            *prepared = PreparedGroup::new(&self.group).ok();
        }
    }
}
