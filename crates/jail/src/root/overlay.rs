//! A root filesystem with root: an overlay of the sandbox's changes on its image.
//!
//! The sandbox's `/` is the overlay's folder `fs`. That lets the host's `/usr` be a layer of the
//! same overlay, so that renames and links work across the whole tree.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ffi::CString, thread};

use rustix::fs::{CWD, removexattr};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use sandbank_api::{Context, Error, ErrorCode, Result};

use super::RootFolders;
use crate::image::{HOST_USR, is_host_layer, layer_folder};
use crate::mounts::{MountNamespace, clone_tree, mount_table};
use crate::{Jail, disk, make_private_folder, remove_path};

/// - `redirect_dir` lets folders of the image be renamed, and `index` keeps its hard links linked.
/// - `volatile` makes `fsync` inside do nothing. Without it, each unmount would wait for all the
///   unwritten data on the whole of the host's filesystem.
const OPTIONS: &str = "redirect_dir=on,index=on,metacopy=off,xino=auto,volatile";

/// Below the data folder: the layers that snapshots are unpacked to.
pub const LAYERS: &str = "layers";

/// How long the mount of an earlier server may take to go.
const RELEASE_WAIT: Duration = Duration::from_secs(30);

/// Mounted, in the server's own namespace, until it is dropped.
pub struct OverlayRoot {
    mounts: Arc<MountNamespace>,
    /// Relative to the data folder.
    folder: PathBuf,
    has_own_disk: bool,
}

impl Jail {
    pub(super) fn mount_overlay(
        &self,
        folder: &Path,
        layers: &[String],
        image_layer: &str,
        disk: Option<u64>,
    ) -> Result<OverlayRoot> {
        let root = OverlayRoot {
            mounts: Arc::clone(&self.mounts),
            folder: folder.to_owned(),
            has_own_disk: disk.is_some(),
        };
        let lowers = layers
            .iter()
            .map(|name| format!("{LAYERS}/{name}:"))
            .chain([image_layers(image_layer)]);
        let lowers: String = lowers.collect();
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
            root.mount_overlay(&lowers)
        })?;
        Ok(root)
    }

    pub(super) fn open_host_overlay(&self, image_layer: &str) -> Result<OwnedFd> {
        let options =
            format!("lowerdir={},redirect_dir=follow,xino=auto", image_layers(image_layer));
        let options = CString::new(options).typed()?;
        self.mounts.inside(|| {
            let point = layer_folder(image_layer).with_extension("view");
            make_private_folder(&point)?;
            mount("sandbank", &point, "overlay", MountFlags::RDONLY | MountFlags::NODEV, &*options)
                .typed()?;
            let top = fs::File::open(point.join("fs"));
            // The handle keeps the mount.
            unmount(&point, UnmountFlags::DETACH).typed()?;
            fs::remove_dir(point)?;
            Ok(top?.into())
        })
    }
}

fn image_layers(image_layer: &str) -> String {
    let own = layer_folder(image_layer).display().to_string();
    if is_host_layer(image_layer) { format!("{own}:{HOST_USR}") } else { own }
}

impl OverlayRoot {
    fn merged(&self) -> PathBuf {
        self.folder.join("merged")
    }

    fn storage(&self) -> PathBuf {
        if self.has_own_disk { self.folder.join("disk") } else { self.folder.clone() }
    }

    fn mount_overlay(&self, lowers: &str) -> Result<()> {
        let (upper, work) = (self.storage().join("upper"), self.storage().join("work"));
        make_private_folder(&upper)?;
        make_private_folder(&work)?;
        let (upper_name, work_name) = (upper.display(), work.display());
        let options =
            format!("lowerdir={lowers},upperdir={upper_name},workdir={work_name},{OPTIONS}");
        let options = CString::new(options).typed()?;
        let deadline = Instant::now() + RELEASE_WAIT;
        let mut relocated = false;
        loop {
            // The kernel's note that the last mount was volatile; it refuses to mount over one.
            remove_path(&work.join("work/incompat"))?;
            match mount("sandbank", self.merged(), "overlay", MountFlags::NODEV, &*options) {
                Ok(()) => return Ok(()),
                Err(Errno::BUSY) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(20));
                }
                // The data folder was copied, so the inodes that the overlay noted are others now.
                Err(Errno::STALE) if !relocated => {
                    relocated = true;
                    let _ = removexattr(&upper, "trusted.overlay.origin");
                    let _ = removexattr(work.join("index"), "trusted.overlay.upper");
                }
                Err(Errno::INVAL | Errno::NODEV) => {
                    let message = "cannot mount an overlay: it needs Linux 5.19 with overlayfs, and \
                        the data folder on a local filesystem such as ext4, XFS or Btrfs";
                    return Err(Error::new(ErrorCode::Unsupported, message));
                }
                Err(errno) => return Err(errno).during("cannot mount the root filesystem"),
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
            let _ = unmount(self.merged(), UnmountFlags::DETACH);
            if self.has_own_disk {
                let _ = unmount(self.storage(), UnmountFlags::DETACH);
            }
            Ok(())
        });
    }
}
