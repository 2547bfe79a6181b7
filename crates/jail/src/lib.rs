//! Namespaces, cgroups and the root filesystem of a sandbox.
//!
//! Nothing is ever mounted in the host's mount namespace, and the launcher outlives the server to
//! remove its cgroups. So however the server ends, it leaves only files behind.

mod cgroup;
mod disk;
mod doctor;
mod enter;
mod fuse;
mod grant;
mod group;
mod ids;
mod image;
mod launcher;
mod leftovers;
mod mounts;
mod privilege;
mod root;
mod seccomp;
mod size;
mod tool;
mod volume;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use sandbank_api::{Context, Error, ErrorCode, Limits, Result};
use sandbank_folder::mount_id;
use sandbank_guest::channel;

pub use cgroup::{
    CgroupChoice, Cgroups, LimitChange, available_memory, machine_memory, obtain_cgroup,
};
pub use disk::MIN_DISK_BYTES;
pub use doctor::examine;
use enter::{Kind, Ready, Setup};
pub use fuse::LateMount;
use grant::Role;
pub use grant::{GrantRule, MAX_GRANTS, OpenGrant, mountable_path};
use group::Roll;
pub use group::{CommandGroup, Hold, Holders, MemoryUse, SandboxGroup, Use};
pub use ids::FIRST_HOST_ID;
use image::HostImage;
pub use image::IMAGES;
use launcher::Launcher;
pub use leftovers::has_leftovers;
use mounts::MountNamespace;
pub use privilege::{Privilege, claim_data_folder};
use root::Unmounts;
pub use root::{LAYERS, RootFolders, RootFs, Storage};
use size::Seat;
pub use size::{Size, TRUST_FILES, TRUST_FOLDER};
pub use tool::ToolOverlays;
pub use volume::VolumeFolder;

/// The program re-runs itself as the launcher. Call this first in `main`; if it returns a code,
/// the process was the launcher and should exit with it.
pub fn run_as_helper() -> Option<ExitCode> {
    launcher::is_invoked().then(launcher::main)
}

/// What all the sandboxes of one data folder share.
pub struct Jail {
    data_dir: PathBuf,
    cgroups: Cgroups,
    mounts: Arc<MountNamespace>,
    unmounts: Arc<Unmounts>,
    host_image: HostImage,
    launcher: Launcher,
}

/// A running guest.
pub struct Guest {
    pub socket: OwnedFd,
    /// A pidfd, which becomes readable when the guest and all the sandbox's processes are gone.
    pub process: OwnedFd,
    /// The mounts whose files the server may read and write through descriptors.
    pub data_mounts: Vec<u64>,
    pub size: Size,
    pub tools: ToolOverlays,
    pub holders: Holders,
}

impl Jail {
    /// Waits for the sandboxes of an earlier server to end, and clears up after it. `data_dir`
    /// must be canonical, and the caller its only server, having called [`claim_data_folder`].
    pub fn open(data_dir: &Path, cgroups: CgroupChoice) -> Result<Self> {
        let lock = File::create(data_dir.join(sandbank_api::local::JAIL_LOCK_FILE))
            .during("cannot make jail.lock")?;
        lock.lock().during("cannot lock jail.lock")?;
        let cgroups = Cgroups::open(data_dir, cgroups)?;
        let launcher = Launcher::start(lock, cgroups.folders()).inspect_err(|_| cgroups.sweep())?;
        let mounts = Arc::new(MountNamespace::new(data_dir)?);
        let host_image = HostImage::open(data_dir, &mounts, &launcher)?;
        Ok(Self {
            data_dir: data_dir.to_owned(),
            cgroups,
            mounts,
            unmounts: Arc::default(),
            host_image,
            launcher,
        })
    }

    pub fn cgroups(&self) -> &Cgroups {
        &self.cgroups
    }

    /// The name of the generated layer that shows the host as it is now.
    pub fn current_host_layer(&self) -> Result<String> {
        self.host_image.current_layer()
    }

    /// What [`Self::current_host_layer`] would be called, without making it.
    pub fn host_layer_name(&self) -> String {
        image::current_name()
    }

    /// What tells a generated layer from that of another host.
    pub fn host_fingerprint(&self, layer: &str) -> Result<String> {
        self.host_image.fingerprint(layer)
    }

    /// Removes the generated layers that neither a sandbox nor the next one needs.
    pub fn prune_host_layers(&self, in_use: &[&str]) -> Result<()> {
        self.host_image.prune(in_use)
    }

    /// Starts a guest in new namespaces, with `root` as its root filesystem. With `is_nested`, its
    /// commands may make namespaces and mounts of their own.
    pub fn launch(
        &self,
        name: &str,
        root: &RootFs,
        grants: Vec<OpenGrant>,
        limits: &Limits,
        is_nested: bool,
    ) -> Result<(Guest, SandboxGroup)> {
        let kind = Kind { top: None, is_nested, is_durable: root.is_durable() };
        let (root, mut others) = root.clone_mounts().during("cannot start the sandbox")?;
        others.extend(grants);
        self.launch_with(name, (root, others), limits, kind)
    }

    fn launch_with(
        &self,
        name: &str,
        (root, others): (OwnedFd, Vec<OpenGrant>),
        limits: &Limits,
        kind: Kind,
    ) -> Result<(Guest, SandboxGroup)> {
        let is_nested = kind.is_nested;
        let guest_id = ids::next_guest_id();
        let cgroup = self.cgroups.create(name, limits, guest_id)?;
        let (socket, guest_end) = channel::pair()?;
        let guest_cgroup = cgroup.as_ref().map_or(Ok(None), |cgroup| cgroup.guest_folder())?;
        let process = self.launcher.launch(guest_id, guest_end, guest_cgroup)?;
        let set_up = || {
            if others.len() >= channel::MAX_DESCRIPTORS {
                let most = channel::MAX_DESCRIPTORS - 1;
                let message = format!(
                    "its grants, tools, volumes and its image's top folders are over {most}"
                );
                return Err(Error::new(ErrorCode::LimitExceeded, message));
            }
            let trees: Vec<BorrowedFd> = [root.as_fd()]
                .into_iter()
                .chain(others.iter().map(|other| other.tree.as_fd()))
                .collect();
            let mount_paths =
                others.iter().map(|it| (it.path.clone(), it.role != Role::Required)).collect();
            let seat = Seat::new(limits.cpus);
            let cores = seat.cores().to_vec();
            let setup = Setup { mount_paths, memory: limits.memory, cores, kind };
            channel::send(socket.as_fd(), &setup, &trees)?;
            let shown = cgroup.as_ref().map(|cgroup| cgroup.shown()).transpose();
            let (shown, cgroups) = shown.during("showing its cgroups")?.unwrap_or_default();
            let cgroups: Vec<_> = cgroups.iter().map(AsFd::as_fd).collect();
            channel::send(socket.as_fd(), &shown, &cgroups)?;
            // No command has run yet, so this one message can be believed.
            let ready = channel::receive::<Result<Ready>>(socket.as_fd())?
                .ok_or_else(|| Error::internal("the guest ended while it was starting"))?;
            let Ready { shared_memory_mount, skipped } = ready.body?;
            for error in skipped {
                tracing::warn!(sandbox = name, %error, "left out a tool");
            }
            let mut data_mounts = vec![shared_memory_mount];
            let [proc, covers] = <[OwnedFd; 2]>::try_from(ready.descriptors)
                .map_err(|_| Error::internal("no /proc came"))?;
            let size = Size::new(covers, shown, *limits, seat).during("showing its size")?;
            for tree in trees {
                data_mounts.push(mount_id(tree)?);
            }
            Ok::<_, Error>((data_mounts, proc, size))
        };
        let (data_mounts, proc, size) = set_up().during("cannot start the sandbox")?;
        let holders = Holders::new(proc.try_clone()?);
        let group = match cgroup {
            Some(cgroup) => SandboxGroup::Cgroup(cgroup),
            None => SandboxGroup::Roll(Roll::new(proc, is_nested)),
        };
        Ok((
            Guest {
                socket,
                process,
                data_mounts,
                size,
                holders,
                tools: ToolOverlays::among(others),
            },
            group,
        ))
    }

    /// Returns once every guest has ended and the cgroups are gone.
    pub fn close(&self) {
        self.launcher.stop();
        self.unmounts.finish();
    }
}

/// Makes a folder that only the server's user can enter, with any missing above it.
pub fn make_private_folder(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.during(format_args!("cannot make {}", path.display()))
}

/// Removes a file or a tree of any depth, if it exists.
pub fn remove_path(path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let removed = match File::open(parent) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        parent => parent.and_then(|parent| remove_entry(parent.as_fd(), name.as_encoded_bytes())),
    };
    removed.during(format_args!("cannot remove {}", path.display()))
}

fn remove_entry(folder: BorrowedFd, name: &[u8]) -> io::Result<()> {
    match sandbank_folder::remove_tree(folder, name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
