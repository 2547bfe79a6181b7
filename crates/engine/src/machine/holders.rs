//! Which files a machine's processes depend on. Ask while it is frozen. These calls block.

use std::collections::HashSet;

use sandbank_api::{Context, ProcessInfo, Result};
pub use sandbank_jail::{Hold, Use};

use super::Machine;

impl Machine {
    pub fn holds(&self) -> Result<HashSet<Hold>> {
        self.holders.holds().during("cannot tell which files are in use")
    }

    /// The numbers of those that are mapped shared and writable.
    pub fn mapped_inodes(&self) -> Result<HashSet<u64>> {
        let mapped = self.holds()?.into_iter().filter(|hold| hold.purpose == Use::Mapped);
        Ok(mapped.map(|hold| hold.file.inode).collect())
    }

    /// True if that cannot be told.
    pub fn has_direct_writers(&self) -> bool {
        self.holders.has_direct_writers().unwrap_or(true)
    }

    pub fn describe_process(&self, pid: u32) -> ProcessInfo {
        self.holders.describe(pid)
    }

    /// It runs no more, and is gone by the end of the [`super::Stillness`] or the pause.
    pub fn kill_process(&self, pid: u32) -> Result<()> {
        self.holders.kill(pid).during(format_args!("cannot end process {pid}"))
    }
}
