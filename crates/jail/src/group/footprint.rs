//! What processes use, by their own entries in a `/proc`.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::fs::{Mode, OFlags, openat};

/// The unit of the times in `/proc`, which is the same on every Linux that Sandbank runs on.
const TICK_MS: u64 = 10;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUse {
    pub used: u64,
    /// What the kernel can drop.
    pub cached: u64,
}

#[derive(Default)]
pub struct Footprint {
    /// With that of the children that they have waited for.
    pub processor_time: Duration,
    /// A page that several of them share counts for each.
    pub memory: MemoryUse,
}

impl Footprint {
    pub fn of(proc: BorrowedFd, ids: impl Iterator<Item = u32>) -> Self {
        let mut all = Self::default();
        for id in ids {
            let [own, of_children] = times(proc, id);
            all.processor_time += own + of_children;
            if let [_, resident, of_files, ..] = numbers(proc, id, "statm")[..] {
                let page = page_bytes();
                all.memory.used += resident.saturating_sub(of_files) * page;
                all.memory.cached += of_files * page;
            }
        }
        all
    }
}

/// A process's own processor time, and that of the children that it has waited for.
pub fn times(proc: BorrowedFd, id: u32) -> [Duration; 2] {
    match numbers(proc, id, "stat").get(11..15) {
        Some(&[user, system, children_user, children_system]) => {
            [user + system, children_user + children_system]
                .map(|ticks| Duration::from_millis(ticks * TICK_MS))
        }
        _ => Default::default(),
    }
}

/// The fields after the process's name, if the file has one. None once the process is gone.
fn numbers(proc: BorrowedFd, id: u32, file: &str) -> Vec<u64> {
    let mut line = [0; 512];
    let length =
        openat(proc, format!("{id}/{file}"), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            .and_then(|file| rustix::io::read(file, &mut line));
    let after_name = line[..length.unwrap_or(0)].rsplit(|byte| *byte == b')').next();
    let fields = String::from_utf8_lossy(after_name.unwrap_or_default());
    fields.split_whitespace().map(|field| field.parse().unwrap_or(0)).collect()
}

fn page_bytes() -> u64 {
    // SAFETY: this call takes a plain number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.unsigned_abs()
}
