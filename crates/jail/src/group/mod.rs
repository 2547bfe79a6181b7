//! A sandbox's processes, and each command's: in cgroups where the server can make them, and
//! otherwise found through the sandbox's `/proc`.

mod census;
mod footprint;
mod holds;
mod roll;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use sandbank_api::{Limits, Result};
use sandbank_guest::protocol::Placement;

use crate::cgroup::{CommandCgroup, LimitChange, SandboxCgroup};
pub(crate) use footprint::Footprint;
pub use footprint::MemoryUse;
pub use holds::{Hold, Holders, Use};
use roll::CommandRoll;
pub(crate) use roll::Roll;

pub enum SandboxGroup {
    Cgroup(SandboxCgroup),
    Roll(Arc<Roll>),
}

pub enum CommandGroup {
    Cgroup(CommandCgroup),
    Roll(CommandRoll),
}

impl SandboxGroup {
    /// A new command's group, and what the guest needs to put the command in it.
    pub fn for_command(&self, name: &str) -> Result<(CommandGroup, Placement, Vec<OwnedFd>)> {
        match self {
            Self::Cgroup(cgroup) => {
                let (cgroup, placement, descriptors) = cgroup.for_command(name)?;
                Ok((CommandGroup::Cgroup(cgroup), placement, descriptors))
            }
            Self::Roll(roll) => {
                let (command, placement, socket) = roll.for_command()?;
                Ok((CommandGroup::Roll(command), placement, vec![socket]))
            }
        }
    }

    /// Returns once every process is held still. After a failure, none is.
    pub fn freeze(&self) -> Result<()> {
        match self {
            Self::Cgroup(cgroup) => cgroup.freeze(),
            Self::Roll(roll) => roll.freeze(),
        }
    }

    pub fn thaw(&self) {
        match self {
            Self::Cgroup(cgroup) => cgroup.thaw(),
            Self::Roll(roll) => roll.thaw(),
        }
    }

    pub fn has_processes(&self) -> bool {
        match self {
            Self::Cgroup(cgroup) => cgroup.has_processes(),
            Self::Roll(roll) => roll.has_processes(),
        }
    }

    /// For limits that have passed [`crate::Cgroups::require_enforceable`].
    pub fn set_limits(&self, limits: &Limits) -> Result<LimitChange> {
        match self {
            Self::Cgroup(cgroup) => cgroup.set_limits(limits),
            Self::Roll(_) => Ok(LimitChange::default()),
        }
    }

    /// Of all its commands so far.
    pub fn processor_time(&self) -> Duration {
        match self {
            Self::Cgroup(cgroup) => cgroup.processor_time(),
            Self::Roll(roll) => roll.footprint().processor_time,
        }
    }

    pub fn memory(&self) -> MemoryUse {
        match self {
            Self::Cgroup(cgroup) => cgroup.memory(),
            Self::Roll(roll) => roll.footprint().memory,
        }
    }

    /// How many processes the kernel has killed for the memory limit.
    pub fn memory_kills(&self) -> u64 {
        if let Self::Cgroup(cgroup) = self { cgroup.memory_kills() } else { 0 }
    }

    /// Clears up once the guest has ended.
    pub fn remove(&self) {
        if let Self::Cgroup(cgroup) = self {
            cgroup.remove();
        }
    }
}

impl CommandGroup {
    /// Sends `signal` to each of the command's processes.
    pub fn signal(&self, signal: Signal) {
        match self {
            Self::Cgroup(cgroup) => cgroup.signal(signal),
            Self::Roll(roll) => roll.signal(signal),
        }
    }

    /// Returns once none of the command's processes is left.
    pub fn kill(&self) -> Result<()> {
        match self {
            Self::Cgroup(cgroup) => cgroup.kill(),
            Self::Roll(roll) => roll.kill(),
        }
    }

    pub fn has_processes(&self) -> bool {
        match self {
            Self::Cgroup(cgroup) => cgroup.has_processes(),
            Self::Roll(roll) => roll.has_processes(),
        }
    }

    /// Frees what it holds, if no process is left in it.
    pub fn release(&self) {
        match self {
            Self::Cgroup(cgroup) => cgroup.release(),
            Self::Roll(roll) => roll.release(),
        }
    }
}
