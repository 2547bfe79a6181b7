//! The cgroup for a sandbox's next command, made ahead so that the command need not wait for it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandbank_api::{Result, random_hex};
use sandbank_guest::protocol::Placement;
use sandbank_jail::{CommandGroup, SandboxGroup};

use crate::blocking;
use crate::live::Live;

pub struct Berth {
    /// The id that its command will have.
    pub id: String,
    pub group: CommandGroup,
    pub placement: Placement,
    pub descriptors: Vec<OwnedFd>,
}

impl Berth {
    fn new(sandbox: &SandboxGroup) -> Result<Self> {
        let id = format!("cm{}", random_hex(8));
        let (group, placement, descriptors) = sandbox.for_command(&id)?;
        Ok(Self { id, group, placement, descriptors })
    }
}

impl Live {
    pub(super) async fn take_berth(&self) -> Result<Berth> {
        if let Some(berth) = self.berth.try_lock().and_then(|mut berth| berth.take()) {
            return Ok(berth);
        }
        let group = Arc::clone(&self.group);
        let made = blocking(move || Berth::new(&group)).await;
        made.map_err(
            |error| if self.ending.is_cancelled() { self.link.interruption() } else { error },
        )
    }

    /// It blocks. If it fails, the next command tries for itself.
    pub fn prepare_berth(&self) {
        // Locked meanwhile, so that none is made in a cgroup that is being removed.
        let mut berth = self.berth.lock();
        let has_cgroup = matches!(*self.group, SandboxGroup::Cgroup(_));
        if berth.is_none() && has_cgroup && !self.ending.is_cancelled() {
            *berth = Berth::new(&self.group).ok();
        }
    }
}
