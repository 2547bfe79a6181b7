//! A root filesystem without root: a plain folder, with the image's system folders mounted on it.
//!
//! An ordinary user's overlay cannot rename a lower folder, and splits hard links. So all that is
//! writable is a copy. It is one mount, so that renames and links work from `/tmp` to `/workspace`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::CWD;
use sandbank_api::{Error, ErrorCode, RawPath, Result};

use super::{RootFolders, Storage};
use crate::grant::Role;
use crate::image::{is_host_layer, layer_folder};
use crate::mounts::{MountNamespace, clone_read_only, clone_tree};
use crate::{Jail, OpenGrant, make_private_folder};

/// These are copied whatever they hold, as is all at the image's top that is not a folder, or is an
/// empty one.
const WRITABLE: [&str; 9] =
    ["dev", "home", "mnt", "proc", "root", "run", "sys", "tmp", "workspace"];

pub struct PlainRoot {
    mounts: Arc<MountNamespace>,
    /// Both are relative to the data folder.
    pub(super) files: PathBuf,
    image: PathBuf,
    read_only: Vec<OsString>,
    pub(super) is_durable: bool,
}

const FILES: &str = "files";

impl Jail {
    /// The folder that holds the `/` of the plain root in `folder`, if there is one.
    pub fn plain_files(&self, folder: &Path) -> Option<OwnedFd> {
        File::open(self.data_dir.join(folder).join(FILES)).ok().map(OwnedFd::from)
    }

    pub(super) fn open_plain(
        &self,
        folder: &Path,
        image_layer: &str,
        Storage { disk, durable }: Storage,
    ) -> Result<PlainRoot> {
        if disk.is_some() {
            let message = "a disk limit needs a server that runs as root";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let (files, image) = (folder.join(FILES), layer_folder(image_layer).join("fs"));
        let is_host = is_host_layer(image_layer);
        let read_only = self.mounts.inside(|| {
            make_private_folder(&files)?;
            if is_host {
                self.host_image.show_usr(image_layer)?;
            }
            let mut read_only = Vec::new();
            for entry in fs::read_dir(&image)? {
                let entry = entry?;
                let name = entry.file_name();
                // The host image's `/var` is generated, and holds no file.
                let is_copied =
                    WRITABLE.iter().any(|writable| name == *writable) || (is_host && name == "var");
                if !is_copied
                    && entry.file_type()?.is_dir()
                    && fs::read_dir(entry.path())?.next().is_some()
                {
                    read_only.push(name);
                }
            }
            read_only.sort();
            Ok(read_only)
        })?;
        Ok(PlainRoot {
            mounts: Arc::clone(&self.mounts),
            files,
            image,
            read_only,
            is_durable: durable,
        })
    }
}

impl PlainRoot {
    pub(super) fn open_folders(&self) -> Result<RootFolders> {
        let folder = self.mounts.inside(|| Ok(File::open(&self.files)?.into()))?;
        Ok(RootFolders::Plain { folder, read_only: self.read_only.clone() })
    }

    pub(super) fn clone_mounts(&self) -> Result<(OwnedFd, Vec<OpenGrant>)> {
        self.mounts.inside(|| {
            let from_image = self.read_only.iter().map(|name| {
                let path = RawPath::from("/").join(name.as_encoded_bytes());
                let tree = clone_read_only(&self.image.join(name))?;
                Ok(OpenGrant { tree, path, role: Role::Required })
            });
            Ok((clone_tree(CWD, self.files.join("fs"))?, from_image.collect::<Result<_>>()?))
        })
    }
}
