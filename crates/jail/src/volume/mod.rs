//! A volume's files: a plain folder, or one on a filesystem of its own if its size is limited.
//!
//! Every sandbox has the same host ids, so owners need no mapping.

mod copy;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Gid, Mode, Uid, fchmod, fchown, mkdirat, renameat, statat, syncfs};
use rustix::mount::{MountAttrFlags, UnmountFlags, unmount};
use sandbank_api::{Context, Error, ErrorCode, Limits, RawPath, Result};
use sandbank_folder::open_folder;
use sandbank_guest::USER_ID;

use crate::disk::{self, Space};
use crate::enter::Kind;
use crate::grant::Role;
use crate::mounts::{MountNamespace, clone_tree, new_tmpfs, restrict};
use crate::{
    FIRST_HOST_ID, Guest, Jail, OpenGrant, Privilege, SandboxGroup, make_private_folder,
    remove_entry,
};

const FILES: &str = "files";
const UNFINISHED: &str = "filling";
/// Where a copy keeps a name for each file that has several.
const LINKS: &str = "links";
/// Where the guest that serves a volume alone has it.
const SERVED_AT: &str = "/volume";

/// Usable until it is dropped.
pub struct VolumeFolder {
    mounts: Arc<MountNamespace>,
    /// Relative to the data folder.
    folder: PathBuf,
    has_own_disk: bool,
}

impl Jail {
    /// Opens the volume kept in `folder` (relative to the data folder). A new one is yet to be filled.
    pub fn open_volume(&self, folder: &Path, size_limit: Option<u64>) -> Result<VolumeFolder> {
        if size_limit.is_some() && Privilege::current() != Privilege::Root {
            let message = "a volume's size_limit needs a server that runs as root";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let volume = VolumeFolder {
            mounts: Arc::clone(&self.mounts),
            folder: folder.to_owned(),
            has_own_disk: size_limit.is_some(),
        };
        self.mounts.inside(|| {
            make_private_folder(folder)?;
            size_limit.map_or(Ok(()), |size| {
                disk::mount(&folder.join("disk.img"), size, Space::Sparse, &volume.storage())
            })
        })?;
        Ok(volume)
    }

    /// Starts a guest for file calls alone. Its `/` is the volume's, and it has no other file.
    pub fn launch_on_volume(
        &self,
        name: &str,
        volume: &VolumeFolder,
    ) -> Result<(Guest, SandboxGroup)> {
        let root = new_tmpfs(MountAttrFlags::empty())?;
        for point in ["/proc", SERVED_AT] {
            mkdirat(&root, &point[1..], Mode::from_raw_mode(0o755)).typed()?;
        }
        let mounts = (root, vec![volume.mount_at(SERVED_AT.into(), false)?]);
        let kind = Kind { top: Some(SERVED_AT.into()), is_nested: false, is_durable: true };
        self.launch_with(name, mounts, &Limits::default(), kind)
    }
}

impl VolumeFolder {
    fn storage(&self) -> PathBuf {
        if self.has_own_disk { self.folder.join("disk") } else { self.folder.clone() }
    }

    fn open_storage(&self) -> Result<OwnedFd> {
        self.mounts.inside(|| Ok(File::open(self.storage())?.into()))
    }

    fn open_files(&self) -> Result<OwnedFd> {
        Ok(open_folder(self.open_storage()?.as_fd(), FILES.as_bytes())?)
    }

    pub fn is_filled(&self) -> Result<bool> {
        Ok(statat(self.open_storage()?, FILES, AtFlags::SYMLINK_NOFOLLOW).is_ok())
    }

    /// Gives it the files of `source`, which must hold still, or else an empty folder of `user`'s.
    /// They appear whole or not at all.
    pub fn fill(&self, source: Option<&Self>, stop: &dyn Fn() -> bool) -> Result<()> {
        let storage = self.open_storage()?;
        let fresh = |name: &str| {
            remove_entry(storage.as_fd(), name.as_bytes())?;
            mkdirat(&storage, name, Mode::RWXU)?;
            open_folder(storage.as_fd(), name.as_bytes())
        };
        let top = fresh(UNFINISHED)?;
        if let Some(source) = source {
            let (source, links) = (source.open_files()?, fresh(LINKS)?);
            copy::copy_tree(source.as_fd(), top.as_fd(), links.as_fd(), stop)?;
            remove_entry(storage.as_fd(), LINKS.as_bytes())?;
        } else {
            let user = FIRST_HOST_ID + USER_ID;
            fchown(&top, Some(Uid::from_raw(user)), Some(Gid::from_raw(user))).typed()?;
            fchmod(&top, Mode::from_raw_mode(0o755)).typed()?;
        }
        renameat(&storage, UNFINISHED, &storage, FILES).typed()
    }

    /// Forces the folders that lead to it to the disk and, with `with_content`, all that it holds.
    pub fn sync(&self, with_content: bool) -> Result<()> {
        if with_content {
            syncfs(self.open_storage()?).typed()?;
        }
        self.mounts.inside(|| {
            let files = Path::new(".").join(self.storage()).join(FILES);
            let mut folders = files.ancestors().filter(|folder| !folder.as_os_str().is_empty());
            Ok(folders.try_for_each(|folder| File::open(folder)?.sync_all())?)
        })
    }

    /// A detached mount of it.
    pub fn mount_at(&self, path: RawPath, read_only: bool) -> Result<OpenGrant> {
        let tree = self.mounts.inside(|| Ok(clone_tree(CWD, self.storage().join(FILES))?))?;
        let mut flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, read_only);
        restrict(tree.as_fd(), flags, None)?;
        Ok(OpenGrant { tree, path, role: Role::Required })
    }

    /// A mount that is left then shows a folder in which nothing can be made.
    pub fn remove_files(&self) -> Result<()> {
        Ok(remove_entry(self.open_storage()?.as_fd(), FILES.as_bytes())?)
    }
}

impl Drop for VolumeFolder {
    fn drop(&mut self) {
        if self.has_own_disk {
            // A failure means that it never got as far as mounting.
            let _ = self.mounts.inside(|| unmount(self.storage(), UnmountFlags::DETACH).typed());
        }
    }
}
