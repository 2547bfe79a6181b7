//! What a machine uses, and may use.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sandbank_api::{Error, ErrorCode, Limits, Result};
use sandbank_jail::LimitChange;

use super::Machine;
use crate::room::Tally;

/// A guest's processor time at the last look.
#[derive(Clone, Copy)]
pub struct Meter {
    pub at: Instant,
    time: Duration,
}

impl Default for Meter {
    fn default() -> Self {
        Self { at: Instant::now(), time: Duration::ZERO }
    }
}

impl Meter {
    pub fn read(machine: &Machine) -> Self {
        Self { time: machine.processor_time(), at: Instant::now() }
    }

    pub fn cpus_since(self, earlier: Self) -> f64 {
        let elapsed = self.at.duration_since(earlier.at).max(Duration::from_millis(1));
        self.time.saturating_sub(earlier.time).div_duration_f64(elapsed)
    }
}

impl Machine {
    pub fn has_processes(&self) -> bool {
        self.group.has_processes()
    }

    pub fn processor_time(&self) -> Duration {
        self.group.processor_time()
    }

    /// The bytes in use, and those of the cache.
    pub fn memory(&self) -> (u64, u64) {
        let memory = self.group.memory();
        (memory.used, memory.cached)
    }

    /// How many of its processes the kernel has killed for memory.
    pub fn memory_kills(&self) -> u64 {
        self.group.memory_kills()
    }

    /// Whether a kill for memory since the count `before` explains a command's failure. The kernel
    /// counts for the whole sandbox, so unless `was_killed`, it must be one that explains no other.
    pub fn ran_out_of_memory(&self, before: u64, was_killed: bool) -> bool {
        let now = self.memory_kills();
        now > before && (self.explained_kills.fetch_max(now, Ordering::AcqRel) < now || was_killed)
    }

    /// The guest's `/`.
    fn root(&self) -> std::io::Result<PathBuf> {
        let about = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.process.as_raw_fd()))?;
        let pid = about.lines().find_map(|line| line.strip_prefix("Pid:")).unwrap_or_default();
        Ok(format!("/proc/{}/root", pid.trim()).into())
    }

    pub fn count_unnamed_files(&self, tally: &mut Tally) -> std::io::Result<()> {
        tally.add_unnamed(File::open(self.root()?)?, &self.data_mounts)
    }

    /// Whether its memory may hold something that its ended processes left. It blocks.
    pub fn has_leftovers(&self) -> bool {
        let check = |root: PathBuf| sandbank_jail::has_leftovers(self.process.as_fd(), &root);
        self.root().map_or(true, |root| check(root).unwrap_or(true))
    }

    /// It blocks.
    pub fn set_limits(&self, limits: &Limits) -> Result<LimitChange> {
        // The kernel would else make room by killing.
        let used = self.group.memory().used;
        if let Some(memory) = limits.memory.filter(|memory| *memory < used) {
            let message = format!(
                "the sandbox uses {used} bytes of memory, which is over {memory}; \
                 end some processes, or stop it first"
            );
            return Err(Error::new(ErrorCode::Busy, message));
        }
        self.group.set_limits(limits)
    }
}
