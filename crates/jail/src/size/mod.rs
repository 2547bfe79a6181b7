//! What programs are told of the machine: the sandbox's cores and memory, not the host's.
//!
//! The guest covers the kernel's files with plain ones, read-only, and the server keeps those true.

mod cores;
mod covers;
mod meminfo;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, openat};
use sandbank_api::Limits;

use crate::MemoryUse;
use crate::cgroup::quota_text;
pub(crate) use cores::Seat;
pub(crate) use covers::{PROCESSORS, Shown, mount_sys};
pub use covers::{TRUST_FILES, TRUST_FOLDER};

pub struct Size {
    /// The writable side of the covers, which no command can reach.
    folder: OwnedFd,
    shown: Shown,
    /// Held while a file is written.
    state: Mutex<(Limits, Seat)>,
}

impl Size {
    pub(crate) fn new(
        folder: OwnedFd,
        shown: Shown,
        limits: Limits,
        seat: Seat,
    ) -> io::Result<Self> {
        let size = Self { folder, shown, state: Mutex::new((limits, seat)) };
        size.resize(limits, MemoryUse::default())?;
        Ok(size)
    }

    /// The cores that commands are to run on. Empty if the sandbox has no limit on them.
    pub fn cores(&self) -> Vec<usize> {
        self.state.lock().1.cores().to_vec()
    }

    /// Whether its figures change with what the sandbox does.
    pub fn follows_use(&self) -> bool {
        self.shown.limits_memory || !self.state.lock().1.cores().is_empty()
    }

    /// This can change [`Self::cores`].
    pub fn resize(&self, limits: Limits, memory: MemoryUse) -> io::Result<()> {
        let mut state = self.state.lock();
        state.0 = limits;
        state.1.resize(limits.cpus);
        self.write(covers::ONLINE, &state.1.listing())?;
        if !self.shown.has("") {
            let processes = limits.processes.map_or("max".into(), |count| count.to_string());
            self.write(covers::PROCESSES, &format!("{processes}\n"))?;
            self.write(covers::QUOTA, &format!("{}\n", quota_text(limits.cpus)))?;
        }
        drop(state);
        self.show_memory(|| memory)
    }

    pub fn show_memory(&self, measure: impl FnOnce() -> MemoryUse) -> io::Result<()> {
        if !self.shown.limits_memory {
            return Ok(());
        }
        let state = self.state.lock();
        self.write(covers::MEMINFO, &meminfo::text(state.0.memory, measure()))
    }

    /// Notes how busy the sandbox is, and gives it other cores if those are clearly less busy.
    pub fn rebalance(&self, cpus_used: f64) -> io::Result<()> {
        let mut state = self.state.lock();
        match state.1.rebalance(cpus_used) {
            true => self.write(covers::ONLINE, &state.1.listing()),
            false => Ok(()),
        }
    }

    /// Fills each of [`TRUST_FILES`].
    pub fn show_trust(&self, contents: [Vec<u8>; 4]) -> io::Result<()> {
        let write = |(name, content)| self.write(&format!("{TRUST_FOLDER}/{name}")[1..], content);
        TRUST_FILES.into_iter().zip(&contents).try_for_each(write)
    }

    /// In place, since the file is mounted, and so that no reader finds it empty.
    fn write(&self, name: &str, text: &impl AsRef<[u8]>) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(openat(&self.folder, name, flags, Mode::empty())?);
        file.write_all_at(text.as_ref(), 0)?;
        file.set_len(text.as_ref().len() as u64)
    }
}
