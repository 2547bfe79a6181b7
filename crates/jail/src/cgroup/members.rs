//! Finds, signals and ends the processes in a cgroup.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use sandbank_api::{Error, ErrorCode, Result};

use super::set;

/// A process that outlasts this is stuck in the kernel.
pub const KILL_WAIT: Duration = Duration::from_secs(30);
/// Version 1 has no way to wait for a cgroup to empty.
const RECHECK: Duration = Duration::from_millis(1);
/// Bounds the descriptors held while signalling.
const BATCH: usize = 512;

fn members(folder: &Path) -> HashSet<Pid> {
    let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
}

/// `folder` and the cgroups below it, each after the one above it.
fn tree(folder: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(folder).into_iter().flatten().flatten();
    let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    [folder.to_owned()].into_iter().chain(children.flat_map(|entry| tree(&entry.path()))).collect()
}

pub fn below(folder: &Path) -> HashSet<Pid> {
    tree(folder).iter().flat_map(|folder| members(folder)).collect()
}

/// Says whether there was any process to signal.
pub fn signal(folder: &Path, signal: Signal) -> bool {
    let listed: Vec<_> = members(folder).into_iter().collect();
    for batch in listed.chunks(BATCH) {
        let open = |pid: &Pid| Some((*pid, pidfd_open(*pid, PidfdFlags::empty()).ok()?));
        let handles: Vec<_> = batch.iter().filter_map(open).collect();
        // A number that is still listed cannot have gone to some other process of the host.
        let still_listed = members(folder);
        for (_, handle) in handles.iter().filter(|(pid, _)| still_listed.contains(pid)) {
            let _ = pidfd_send_signal(handle, signal);
        }
    }
    !listed.is_empty()
}

pub fn stuck_in_the_kernel() -> Error {
    let message = "the processes were sent SIGKILL, but some are stuck in the kernel";
    Error::new(ErrorCode::Timeout, message)
}

pub fn kill(folder: &Path) -> Result<()> {
    // Either one keeps a fork bomb from outrunning the loop. Each exists in only one version.
    let _ = set(folder, "cgroup.kill", "1").or_else(|_| set(folder, "pids.max", "0"));
    let deadline = Instant::now() + KILL_WAIT;
    while signal(folder, Signal::KILL) {
        if Instant::now() > deadline {
            return Err(stuck_in_the_kernel());
        }
        thread::sleep(RECHECK);
    }
    Ok(())
}

pub fn remove_if_empty(folder: &Path) -> bool {
    fs::remove_dir(folder).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
}

/// In version 1, a frozen process does not die until it is thawed.
pub fn thaw_all(folders: &[PathBuf]) {
    for folder in folders.iter().flat_map(|folder| tree(folder)) {
        let _ = set(&folder, "freezer.state", "THAWED");
    }
}

/// Removes these cgroups, with those below them and the processes in them.
pub fn sweep(folders: &[PathBuf]) {
    let left: Vec<_> = folders.iter().filter(|folder| !remove_if_empty(folder)).cloned().collect();
    thaw_all(&left);
    let deadline = Instant::now() + KILL_WAIT;
    for folder in left.iter().flat_map(|folder| tree(folder).into_iter().rev()) {
        while !remove_if_empty(&folder) {
            if Instant::now() > deadline || kill(&folder).is_err() {
                tracing::warn!(cgroup = %folder.display(), "cannot remove a cgroup");
                break;
            }
            thread::sleep(RECHECK);
        }
    }
}
