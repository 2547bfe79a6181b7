//! What the guest mounts: `/sys`, with the sandbox's cgroups, and the files that cover the kernel's.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;

use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MountFlags, mount};
use serde::{Deserialize, Serialize};

use crate::mounts::{attach, clone_tree, restrict};

/// With the cgroups, the one part of `/sys` that ordinary programs read.
pub const PROCESSORS: &str = "/sys/devices/system/cpu";
const CGROUPS: &str = "/sys/fs/cgroup";

// In a tmpfs, whose folder `sys` hides all the rest by being mounted over its top.
pub const MEMINFO: &str = "meminfo";
pub const ONLINE: &str = "cpuset/cpuset.cpus";
pub const QUOTA: &str = "sys/fs/cgroup/cpu.max";
pub const PROCESSES: &str = "sys/fs/cgroup/pids.max";

/// For files of the server's that must be in no snapshot. They start empty, since only the guest can
/// make a file here.
pub const TRUST_FOLDER: &str = "/sys/sandbank";
pub const TRUST_FILES: [&str; 4] = ["ca-bundle.pem", "ca-extra.pem", "ca-bundle.jks", "wgetrc"];

/// Version 2's names for files of version 1 that read the same.
const ALIASES: [(&str, &str); 3] = [
    ("memory.max", "memory/memory.limit_in_bytes"),
    ("memory.current", "memory/memory.usage_in_bytes"),
    ("memory.peak", "memory/memory.max_usage_in_bytes"),
];

/// Comes with a read-only mount for each cgroup, and then for each file.
#[derive(Default, Serialize, Deserialize)]
pub struct Shown {
    /// Where each goes in `/sys/fs/cgroup`. Version 2's one cgroup has the empty name.
    pub cgroups: Vec<String>,
    /// If there are any, only these files of version 2's cgroup can be reached.
    pub files: Vec<String>,
    pub limits_memory: bool,
}

impl Shown {
    pub fn has(&self, cgroup: &str) -> bool {
        self.cgroups.iter().any(|name| name == cgroup)
    }
}

/// Gives the writable side of the covers.
pub fn mount_sys(
    shown: &Shown,
    trees: &[OwnedFd],
    processors: Option<OwnedFd>,
    is_nested: bool,
) -> io::Result<OwnedFd> {
    fs::create_dir_all("/sys")?;
    mount("tmpfs", "/sys", "tmpfs", MountFlags::NOSUID, c"mode=755,size=16m,nr_inodes=64")?;
    let folder = File::open("/sys")?;
    let hidden = |name: &str| format!("/sys/{name}");
    for path in ["cpuset", &PROCESSORS[1..], &CGROUPS[1..], &TRUST_FOLDER[1..]] {
        fs::create_dir_all(hidden(path))?;
    }
    File::create(hidden(MEMINFO))?;
    File::create(hidden(ONLINE))?;
    for name in TRUST_FILES {
        File::create(hidden(&format!("{TRUST_FOLDER}/{name}")[1..]))?;
    }
    if !shown.has("") {
        imitate_version_2(shown, &hidden(&CGROUPS[1..]))?;
    }
    for name in &shown.files {
        File::create(hidden(&format!("{CGROUPS}/{name}")[1..]))?;
    }
    if is_nested {
        // The kernel mounts a new `/proc` only in a namespace that has one with nothing covered.
        fs::create_dir(hidden("proc"))?;
        attach(clone_tree(CWD, "/proc")?.as_fd(), hidden("proc"))?;
    }

    let read_only = |name| {
        let tree = clone_tree(CWD, hidden(name))?;
        restrict(tree.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, None).map(|()| tree)
    };
    let mut covers = Vec::new();
    if shown.limits_memory {
        covers.push((read_only(MEMINFO)?, "/proc/meminfo".to_owned()));
    }
    if let Some(processors) = processors {
        restrict(processors.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, None)?;
        covers.push((processors, PROCESSORS.to_owned()));
        covers.push((read_only(ONLINE)?, format!("{PROCESSORS}/online")));
    }
    if shown.has("cpuset") {
        // The real one is the server's, and is there only to be found in the table of mounts.
        covers.push((read_only("cpuset")?, format!("{CGROUPS}/cpuset")));
    }
    if !shown.files.is_empty() {
        covers.push((read_only(&CGROUPS[1..])?, CGROUPS.to_owned()));
    }
    attach(read_only("sys")?.as_fd(), "/sys")?;
    let show =
        |(name, tree): (&String, &OwnedFd)| attach(tree.as_fd(), format!("{CGROUPS}/{name}"));
    shown.cgroups.iter().zip(trees).try_for_each(show)?;
    covers.iter().try_for_each(|(tree, path)| attach(tree.as_fd(), path))?;
    shown.files.iter().zip(trees.iter().skip(shown.cgroups.len())).try_for_each(show)?;
    Ok(folder.into())
}

/// Scripts read version 2's files, whatever the host has. A limit that nothing enforces is `max`.
fn imitate_version_2(shown: &Shown, top: &str) -> io::Result<()> {
    shown.cgroups.iter().try_for_each(|name| fs::create_dir(format!("{top}/{name}")))?;
    if shown.has("cpu") && !shown.has("cpuacct") {
        symlink("cpu", format!("{top}/cpuacct"))?;
    }
    if shown.has("memory") {
        ALIASES.iter().try_for_each(|(name, file)| symlink(file, format!("{top}/{name}")))?;
    } else {
        fs::write(format!("{top}/memory.max"), "max\n")?;
    }
    File::create(format!("{top}/cpu.max"))?;
    File::create(format!("{top}/pids.max")).map(drop)
}
