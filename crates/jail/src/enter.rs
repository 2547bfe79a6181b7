//! Turns a process fresh in its namespaces into a guest.
//!
//! The sandbox's own files are touched only after the host's have been left behind, so a link
//! that a command planted in an earlier run leads nowhere outside.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, openat};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, UnmountFlags,
    fsconfig_create, fsmount, fsopen, mount, mount_change, unmount,
};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sandbank_api::{Context, Error, RawPath, Result, random_hex};
use sandbank_folder::proc_path;
use sandbank_guest::protocol::MountPoint;
use sandbank_guest::{
    GUEST_ID, USER_ID, channel, confine, finish_writes, give_up_durability, make_mount_point,
};
use serde::{Deserialize, Serialize};

use crate::Privilege;
use crate::launcher::user_namespace;
use crate::mounts::{attach, clone_tree, restrict};
use crate::seccomp::Filters;
use crate::size::{PROCESSORS, Shown, mount_sys};

pub const HOSTNAME: &str = "sandbox";

const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// With `pts` and `shm`.
pub const NAMES_IN_DEV: usize = DEVICES.len() + DEVICE_LINKS.len() + 2;
/// How many user namespaces the commands of a nested sandbox can have at once.
const MAX_NESTED_NAMESPACES: u32 = 1024;

/// Comes with a detached mount for the root, and then one for each path. [`Shown`] follows it.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// Each with whether the sandbox can do without that mount.
    pub mount_paths: Vec<(RawPath, bool)>,
    pub memory: Option<u64>,
    /// Where commands run. With none, anywhere.
    pub cores: Vec<usize>,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
pub struct Kind {
    /// The folder that file calls are to take for `/`, if it is another.
    pub top: Option<RawPath>,
    pub is_nested: bool,
    pub is_durable: bool,
}

/// Comes with the sandbox's `/proc`, and the writable side of what covers its files.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub shared_memory_mount: u64,
    /// Why optional mounts are missing.
    pub skipped: Vec<Error>,
}

pub fn become_guest(socket: OwnedFd, filters: &Filters) -> ! {
    // This message also says that the launcher has written the id maps.
    let Ok(Some(message)) = channel::receive(socket.as_fd()) else { std::process::exit(1) };
    let Ok(Some(shown)) = channel::receive(socket.as_fd()) else { std::process::exit(1) };
    let setup: Setup = message.body;
    match set_up(&setup, message.descriptors, shown, filters) {
        Ok((ready, [proc, covers, command_namespace])) => {
            let handles = [proc.as_fd(), covers.as_fd()];
            let _ = channel::send(socket.as_fd(), &Ok::<_, Error>(ready), &handles);
            drop((proc, covers));
            sandbank_guest::serve(socket, command_namespace, &setup.cores, has_single_id())
        }
        Err(error) => {
            let _ = channel::send(socket.as_fd(), &Err::<Ready, _>(error), &[]);
            std::process::exit(1)
        }
    }
}

fn has_single_id() -> bool {
    Privilege::current() == Privilege::SingleId
}

/// Also gives what comes with [`Ready`], and the commands' user namespace.
fn set_up(
    setup: &Setup,
    trees: Vec<OwnedFd>,
    shown: channel::Message<Shown>,
    filters: &Filters,
) -> Result<(Ready, [OwnedFd; 3])> {
    let (root, others) = trees.split_first().ok_or_else(|| Error::internal("no root came"))?;
    if !has_single_id() {
        let (uid, gid) = (Uid::from_raw(GUEST_ID), Gid::from_raw(GUEST_ID));
        set_thread_groups(&[])
            .and_then(|()| set_thread_res_gid(gid, gid, gid))
            .and_then(|()| set_thread_res_uid(uid, uid, uid))
            .during("taking the guest's id")?;
    }
    rustix::process::umask(Mode::from_raw_mode(0o022));

    let from_host = FromHost::take().during("preparing /proc and /dev")?;
    pivot_into(root).during("entering the root filesystem")?;
    attach(from_host.proc.as_fd(), "/proc").during("mounting /proc")?;
    let command_namespace = command_namespace().during("making the commands' user namespace")?;

    // SAFETY: these calls take plain numbers. What is made from here on belongs to root inside,
    // if there is one.
    unsafe {
        libc::setfsgid(0);
        libc::setfsuid(0);
    }
    configure_kernel(setup.kind.is_nested).during("setting up the namespaces")?;
    mount_devices(&from_host.devices, setup.memory).during("mounting /dev")?;
    mount_boot_id().during("giving the sandbox a boot id")?;
    let covers =
        mount_sys(&shown.body, &shown.descriptors, from_host.processors, setup.kind.is_nested)
            .during("mounting /sys")?;
    let mut skipped = Vec::new();
    for ((path, is_optional), tree) in setup.mount_paths.iter().zip(others) {
        match mount_at(path, tree).during(format_args!("mounting {path}")) {
            Err(error) if *is_optional => skipped.push(error),
            mounted => mounted?,
        }
    }
    if !setup.kind.is_durable {
        give_up_durability(root.as_fd())?;
    }
    finish_writes(root.as_fd(), false);
    others.iter().for_each(|tree| finish_writes(tree.as_fd(), true));
    if let Some(top) = &setup.kind.top {
        confine(top.clone());
    }
    let shared_memory_mount = sandbank_folder::mount_id(File::open("/dev/shm")?.as_fd())?;
    filters.install(setup.kind.is_nested).during("installing the seccomp filter")?;
    Ok((Ready { shared_memory_mount, skipped }, [from_host.proc, covers, command_namespace]))
}

/// `tree` is a folder, or a single file.
fn mount_at(path: &RawPath, tree: &OwnedFd) -> Result<()> {
    let make_folder = |path| make_mount_point(&MountPoint { path, is_new: false });
    let point = if FileType::from_raw_mode(fstat(tree).typed()?.st_mode).is_dir() {
        make_folder(path.clone())?
    } else {
        let mut names = path.names();
        let name = names.next_back().unwrap_or_default();
        let folder = make_folder(names.fold(RawPath::from("/"), |path, name| path.join(name)))?;
        let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        openat(folder, name, flags, Mode::from_raw_mode(0o644)).typed()?
    };
    Ok(attach(tree.as_fd(), proc_path(point.as_fd()))?)
}

/// Detached mounts that can only be made while the host's are in sight.
struct FromHost {
    proc: OwnedFd,
    devices: Vec<OwnedFd>,
    processors: Option<OwnedFd>,
}

impl FromHost {
    fn take() -> io::Result<Self> {
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let flags = MountAttrFlags::MOUNT_ATTR_NOSUID
            | MountAttrFlags::MOUNT_ATTR_NODEV
            | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        Ok(Self {
            proc: fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?,
            devices: DEVICES.iter().map(|path| clone_tree(CWD, path)).collect::<Result<_, _>>()?,
            processors: clone_tree(CWD, PROCESSORS).ok(),
        })
    }
}

fn pivot_into(root: &OwnedFd) -> io::Result<()> {
    attach(root.as_fd(), "/")?;
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

/// The first id that a command can have, and how many there are.
fn command_ids() -> (u32, u32) {
    if has_single_id() { (USER_ID, 1) } else { (0, GUEST_ID) }
}

/// Commands run one user namespace further down than the one that owns the mounts, so that root
/// inside cannot undo them.
fn command_namespace() -> io::Result<OwnedFd> {
    // Otherwise the new process's id maps would belong to the host's root.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    let (first, count) = command_ids();
    let map = format!("{first} {first} {count}\n");
    let namespace = user_namespace(&map, &map);
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    namespace
}

fn configure_kernel(is_nested: bool) -> io::Result<()> {
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    raise_loopback()?;
    // Commands have no privilege over the network namespace.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // The one that commands run in counts too.
    let namespaces = 1 + if is_nested { MAX_NESTED_NAMESPACES } else { 0 };
    fs::write("/proc/sys/user/max_user_namespaces", namespaces.to_string())?;
    // Lets `ping` work with no raw socket. A sandbox is of use without it.
    let (first, count) = command_ids();
    let _ =
        fs::write("/proc/sys/net/ipv4/ping_group_range", format!("{first} {}", first + count - 1));
    let settings = clone_tree(CWD, "/proc/sys")?;
    restrict(settings.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, None)?;
    attach(settings.as_fd(), "/proc/sys")
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: the structure is plain data, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: this request reads one `ifreq`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn mount_new(filesystem: &str, at: &str, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(at)?;
    Ok(mount(filesystem, at, filesystem, MountFlags::NOSUID, options)?)
}

fn mount_devices(devices: &[OwnedFd], memory: Option<u64>) -> io::Result<()> {
    mount_new("tmpfs", "/dev", c"mode=755,size=64k,nr_inodes=256")?;
    for (path, device) in DEVICES.iter().zip(devices) {
        File::create(path)?;
        attach(device.as_fd(), path)?;
    }
    DEVICE_LINKS.iter().try_for_each(|(link, target)| symlink(target, link))?;
    let terminals = match has_single_id() {
        true => c"ptmxmode=666,mode=600,max=256",
        false => c"ptmxmode=666,mode=620,gid=5,max=256",
    };
    mount_new("devpts", "/dev/pts", terminals)?;
    // Half, so that a full /dev/shm leaves the memory to run the command that empties it.
    let size = memory.map_or("50%".into(), |bytes| (bytes / 2).to_string());
    mount_new("tmpfs", "/dev/shm", &std::ffi::CString::new(format!("mode=1777,size={size}"))?)
}

/// The kernel has one for the whole machine, but programs take a change in it for a restart.
fn mount_boot_id() -> io::Result<()> {
    const SOURCE: &str = "/dev/boot_id";
    let digits = random_hex(16);
    let [a, b, c, d, e] = [0..8, 8..12, 13..16, 17..20, 20..32].map(|range| &digits[range]);
    fs::write(SOURCE, format!("{a}-{b}-4{c}-8{d}-{e}\n"))?;
    rustix::fs::chmod(SOURCE, Mode::from_raw_mode(0o444))?;
    let file = clone_tree(CWD, SOURCE)?;
    restrict(file.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, None)?;
    attach(file.as_fd(), "/proc/sys/kernel/random/boot_id")?;
    fs::remove_file(SOURCE)
}
