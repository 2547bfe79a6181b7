//! A root filesystem with root: an overlay of the sandbox's changes on its image.
//!
//! The sandbox's `/` is the overlay's folder `fs`. That lets the host's `/usr` be a layer of the
//! same overlay, so that renames and links work across the whole tree.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{ffi::CString, thread};
use std::{fs, io};

use rustix::fs::{CWD, lremovexattr};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use sandbank_api::{Context, Error, ErrorCode, Result};

use super::{RootFolders, Storage, Unmounts};
use crate::image::{HOST_USR, USR_MASK, is_host_layer, layer_folder};
use crate::mounts::{
    MountNamespace, attach, clone_tree, drop_cache, empty_folder, kernel_reason, mount_table,
};
use crate::{Jail, disk, make_private_folder, remove_path};

/// `redirect_dir` lets folders of the image be renamed, and `index` keeps its hard links linked.
const OPTIONS: &str = "redirect_dir=on,index=on,metacopy=off,xino=auto";
/// In the upper folder: where the index goes once its handles mean nothing. History takes it in.
const OLD_INDEX: &str = "old-index";

/// Below the data folder: the layers that snapshots are unpacked to.
pub const LAYERS: &str = "layers";

/// How long the mount of an earlier server may take to go.
const RELEASE_WAIT: Duration = Duration::from_secs(30);

/// Set once the kernel has refused the host's `/usr` as a layer, and taken it wrapped.
static WRAPS_USR: AtomicBool = AtomicBool::new(false);

/// Mounted, in the server's own namespace, until it is dropped.
pub struct OverlayRoot {
    mounts: Arc<MountNamespace>,
    /// Relative to the data folder.
    pub(super) folder: PathBuf,
    has_own_disk: bool,
    pub(super) is_durable: bool,
    unmounts: Arc<Unmounts>,
}

impl Jail {
    pub(super) fn mount_overlay(
        &self,
        folder: &Path,
        layers: &[String],
        image_layer: &str,
        Storage { disk, durable }: Storage,
    ) -> Result<OverlayRoot> {
        let root = OverlayRoot {
            mounts: Arc::clone(&self.mounts),
            folder: folder.to_owned(),
            has_own_disk: disk.is_some(),
            is_durable: durable,
            unmounts: Arc::clone(&self.unmounts),
        };
        let lowers = layers.iter().map(|name| format!("{LAYERS}/{name}:")).chain([layer_folder(
            image_layer,
        )
        .display()
        .to_string()]);
        let lowers: String = lowers.collect();
        if is_host_layer(image_layer) {
            self.host_image.mask_usr(&self.mounts)?;
        }
        self.mounts.inside(|| {
            make_private_folder(&root.merged())?;
            if let Some(size) = disk {
                disk::mount(
                    &folder.join("disk.img"),
                    size,
                    disk::Space::SetAside,
                    &root.storage(),
                )?;
            }
            match is_host_layer(image_layer) {
                true => root.mount_over_usr(&format!("{lowers}:{USR_MASK}")),
                false => root.mount_overlay(&lowers),
            }
        })?;
        Ok(root)
    }

    pub(super) fn open_host_overlay(&self, image_layer: &str) -> Result<OwnedFd> {
        self.host_image.mask_usr(&self.mounts)?;
        let own = layer_folder(image_layer);
        let layers = format!("{}:{USR_MASK}:{HOST_USR}", own.display());
        self.mounts.inside(|| {
            // It stays mounted, so that a change of the mask reaches it.
            let point = own.with_extension("view");
            make_private_folder(&point)?;
            mount_read_only(&point, &format!("lowerdir={layers},redirect_dir=follow,xino=auto"))?;
            Ok(fs::File::open(point.join("fs"))?.into())
        })
    }
}

fn try_mount(point: &Path, flags: MountFlags, options: &str) -> Result<(), Errno> {
    let options = CString::new(options).map_err(|_| Errno::INVAL)?;
    mount("sandbank", point, "overlay", flags | MountFlags::NODEV, &*options)
}

fn mount_read_only(point: &Path, options: &str) -> Result<()> {
    let attempt = || try_mount(point, MountFlags::RDONLY, options);
    attempt().or_else(|_| explained(attempt))
}

/// Repeats a mount that failed, to hear the kernel's reason.
fn explained(attempt: impl FnOnce() -> Result<(), Errno>) -> Result<()> {
    let (Err(errno), reason) = kernel_reason("overlay", attempt) else { return Ok(()) };
    let reason = reason.map_or_else(
        || "it needs overlayfs, and the data folder on ext4, XFS or Btrfs".to_owned(),
        |reason| format!("the kernel says {reason:?}"),
    );
    let code = match errno {
        Errno::INVAL | Errno::NODEV => ErrorCode::Unsupported,
        _ => Error::from(std::io::Error::from(errno)).code,
    };
    Err(Error::new(code, format!("cannot mount an overlay ({errno}): {reason}")))
}

/// The data folder was copied or the layers built again, so the inodes that the overlay noted are
/// others now.
fn forget_handles(upper: &Path, work: &Path) -> io::Result<()> {
    let (index, old_index) = (work.join("index"), upper.join(OLD_INDEX));
    for entry in fs::read_dir(&index).into_iter().flatten() {
        let entry = entry?;
        // The overlay keeps scratch files here too.
        if entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_hexdigit) {
            for name in ["trusted.overlay.origin", "trusted.overlay.nlink"] {
                let _ = lremovexattr(entry.path(), name);
            }
            fs::create_dir_all(&old_index)?;
            fs::rename(entry.path(), old_index.join(entry.file_name()))?;
        }
    }
    let _ = lremovexattr(upper, "trusted.overlay.origin");
    let _ = lremovexattr(index, "trusted.overlay.upper");
    Ok(())
}

impl OverlayRoot {
    fn merged(&self) -> PathBuf {
        self.folder.join("merged")
    }

    pub(super) fn storage(&self) -> PathBuf {
        if self.has_own_disk { self.folder.join("disk") } else { self.folder.clone() }
    }

    /// With `index=on`, a kernel may refuse layers that share a filesystem but not an id map, as
    /// `/usr` and the data folder do on a machine with one disk. An overlay around `/usr` makes it
    /// a filesystem of its own. Each sandbox gets a new one, since it would cache an old `/usr`.
    fn mount_over_usr(&self, lowers: &str) -> Result<()> {
        if !WRAPS_USR.load(Ordering::Relaxed) {
            match self.mount_overlay(&format!("{lowers}:{HOST_USR}")) {
                Err(error) if error.code == ErrorCode::Unsupported => {}
                mounted => return mounted,
            }
        }
        let (wrapped, nothing) = (self.folder.join("usr"), self.folder.join("nothing"));
        make_private_folder(&wrapped)?;
        make_private_folder(&nothing)?;
        // An overlay with no upper folder needs two layers, and the index needs file handles.
        attach(empty_folder()?.as_fd(), &nothing)?;
        let options = "nfs_export=on,redirect_dir=nofollow,metacopy=off,xino=off";
        let options = format!("lowerdir={HOST_USR}:{},{options}", nothing.display());
        let mounted = mount_read_only(&wrapped, &options)
            .and_then(|()| self.mount_overlay(&format!("{lowers}:{}", wrapped.display())));
        // The overlay holds its layers by itself.
        let _ = [wrapped, nothing].map(|point| unmount(point, UnmountFlags::DETACH));
        mounted.inspect(|()| WRAPS_USR.store(true, Ordering::Relaxed))
    }

    fn mount_overlay(&self, lowers: &str) -> Result<()> {
        let (upper, work) = (self.storage().join("upper"), self.storage().join("work"));
        make_private_folder(&upper)?;
        make_private_folder(&work)?;
        let (upper_name, work_name) = (upper.display(), work.display());
        let volatile = if self.is_durable { "" } else { ",volatile" };
        let options = format!(
            "lowerdir={lowers},upperdir={upper_name},workdir={work_name},{OPTIONS}{volatile}"
        );
        let attempt = || {
            // The kernel's note that the last mount was volatile; it refuses to mount over one.
            let _ = remove_path(&work.join("work/incompat"));
            try_mount(&self.merged(), MountFlags::empty(), &options)
        };
        let deadline = Instant::now() + RELEASE_WAIT;
        let mut relocated = false;
        loop {
            match attempt() {
                Ok(()) => return Ok(()),
                Err(Errno::BUSY) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(20));
                }
                Err(Errno::STALE) if !relocated => {
                    relocated = true;
                    forget_handles(&upper, &work).during("cannot take over a copied sandbox")?;
                }
                Err(_) => return explained(attempt),
            }
        }
    }

    pub(super) fn open_folders(&self) -> Result<RootFolders> {
        self.mounts.inside(|| {
            let open = |path| fs::File::open(path).map(OwnedFd::from);
            Ok(RootFolders::Overlay {
                merged: open(self.merged())?,
                upper: open(self.storage().join("upper"))?,
                work: open(self.storage().join("work"))?,
            })
        })
    }

    /// A detached mount of the sandbox's `/`.
    pub(super) fn clone_mount(&self) -> Result<OwnedFd> {
        self.mounts.inside(|| Ok(clone_tree(CWD, self.merged().join("fs"))?))
    }

    /// The options that the kernel dropped, which it does in silence.
    pub(crate) fn dropped_options(&self) -> Result<Vec<&'static str>> {
        self.mounts.inside(|| {
            let point = fs::canonicalize(self.merged())?;
            let mount = mount_table()?.into_iter().rfind(|mount| mount.point == point);
            let options = mount.map(|mount| mount.options).unwrap_or_default();
            // An option is listed only where it differs from the module's default.
            let is_on = |name: &str| {
                let default = fs::read_to_string(format!("/sys/module/overlay/parameters/{name}"));
                match options.iter().find_map(|option| option.strip_prefix(&format!("{name}="))) {
                    Some(value) => value == "on",
                    None => default.is_ok_and(|value| value.starts_with('Y')),
                }
            };
            Ok(["redirect_dir", "index"].into_iter().filter(|name| !is_on(name)).collect())
        })
    }
}

impl Drop for OverlayRoot {
    fn drop(&mut self) {
        // A failure means that the step never got as far as mounting.
        let _ = self.mounts.inside(|| {
            let last_handle = (self.is_durable && !self.has_own_disk).then(|| {
                // Its cache would keep deleted files on the disk.
                drop_cache(&self.merged());
                fs::File::open(self.merged())
            });
            let _ = unmount(self.merged(), UnmountFlags::DETACH);
            last_handle.into_iter().flatten().for_each(|handle| self.unmounts.add(handle.into()));
            if self.has_own_disk {
                let _ = unmount(self.storage(), UnmountFlags::DETACH);
            }
            Ok(())
        });
    }
}
