//! A sandbox's root filesystem, and the image below it.

mod overlay;
mod plain;
mod unmounts;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use sandbank_api::{Context, Result};

use crate::image::{is_host_layer, layer_folder};
use crate::{Jail, Privilege, remove_path};
pub use overlay::LAYERS;
use overlay::OverlayRoot;
use plain::PlainRoot;
pub use unmounts::Unmounts;

/// Usable until it is dropped.
pub enum RootFs {
    /// Root's server: all of it is writable.
    Overlay(OverlayRoot),
    /// An ordinary user's: the image's system folders are read-only.
    Plain(PlainRoot),
}

/// Where a sandbox's files are. No mount of the sandbox's shows there.
pub enum RootFolders {
    Overlay {
        merged: OwnedFd,
        upper: OwnedFd,
        work: OwnedFd,
    },
    /// The caller fills `folder/fs` before the first launch, with an empty folder for each of the
    /// `read_only` names.
    Plain {
        folder: OwnedFd,
        read_only: Vec<OsString>,
    },
}

/// How a sandbox's own files are kept.
#[derive(Clone, Copy, Default)]
pub struct Storage {
    /// On a filesystem of this size.
    pub disk: Option<u64>,
    /// Whether writes are flushed. If not, `fsync` in an overlay does nothing.
    pub durable: bool,
}

impl Jail {
    /// Opens the root filesystem kept in `folder` (relative to the data folder), making it first
    /// if it is new. An overlay stands on `layers`, top first, over the image.
    pub fn mount_root(
        &self,
        folder: &Path,
        layers: &[String],
        image_layer: &str,
        storage: Storage,
    ) -> Result<RootFs> {
        match Privilege::current() {
            Privilege::Root => {
                self.mount_overlay(folder, layers, image_layer, storage).map(RootFs::Overlay)
            }
            _ => self.open_plain(folder, image_layer, storage).map(RootFs::Plain),
        }
    }

    /// The `/` of the bare image, to be read.
    pub fn open_image(&self, image_layer: &str) -> Result<OwnedFd> {
        let top = layer_folder(image_layer).join("fs");
        let open = |path| Ok(std::fs::File::open(path)?.into());
        let opened = match Privilege::current() {
            _ if !is_host_layer(image_layer) => open(self.data_dir.join(top)),
            Privilege::Root => self.open_host_overlay(image_layer),
            _ => self.mounts.inside(|| {
                self.host_image.show_usr(image_layer)?;
                open(top)
            }),
        };
        opened.during("cannot open the image")
    }
}

impl RootFs {
    /// Of the overlay that is kept in `folder`, and has no disk of its own.
    pub fn upper_in(folder: &Path) -> PathBuf {
        folder.join("upper")
    }

    /// Lets a new overlay be mounted from `folder` while the last one is still being closed.
    pub fn discard_upper_in(folder: &Path) -> Result<()> {
        remove_path(&Self::upper_in(folder))?;
        remove_path(&folder.join("work"))
    }

    pub fn open_folders(&self) -> Result<RootFolders> {
        match self {
            Self::Overlay(root) => root.open_folders(),
            Self::Plain(root) => root.open_folders(),
        }
    }

    /// For when its folder has been renamed to `folder`, which is below the data folder.
    pub fn moved_to(&mut self, folder: &Path) {
        match self {
            Self::Overlay(root) => root.folder = folder.to_owned(),
            Self::Plain(root) => root.files = folder.join("files"),
        }
    }

    /// Below the data folder: where what the sandbox writes is kept, within its disk limit.
    pub(crate) fn storage(&self) -> PathBuf {
        match self {
            Self::Overlay(root) => root.storage(),
            Self::Plain(root) => root.files.with_file_name(""),
        }
    }

    pub(crate) fn is_durable(&self) -> bool {
        match self {
            Self::Overlay(root) => root.is_durable,
            Self::Plain(root) => root.is_durable,
        }
    }

    /// A detached mount of the sandbox's `/`, and those that go on top of it.
    pub(crate) fn clone_mounts(&self) -> Result<(OwnedFd, Vec<crate::OpenGrant>)> {
        match self {
            Self::Overlay(root) => Ok((root.clone_mount()?, Vec::new())),
            Self::Plain(root) => root.clone_mounts(),
        }
    }
}
