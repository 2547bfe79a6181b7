//! The read-only tree that snapshots lie over.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, OFlags, fstat, readlinkat, statat};
use rustix::io::Errno;
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::{entries, names, read_xattrs};

use crate::attributes::{Ids, Owners, xattrs_at};
use crate::place::{FOLDER, open_below};
use crate::{Body, FileData, Folder, Node, Stop, check_stop};

/// Paths are absolute, with the image's top as `/`.
pub struct Image {
    top: OwnedFd,
    pub(crate) ids: Ids,
    linked: Mutex<Option<Arc<Vec<RawPath>>>>,
}

impl Image {
    /// `first_id` is the id that a sandbox's root has on disk.
    pub fn new(top: OwnedFd, first_id: u32) -> Self {
        Self { top, ids: Ids { first: first_id, owners: Owners::Any }, linked: Mutex::default() }
    }

    /// For a server without root.
    pub fn with_owners(self, owners: Owners) -> Self {
        Self { ids: Ids { owners, ..self.ids }, ..self }
    }

    fn open(&self, path: &RawPath, flags: OFlags) -> Result<OwnedFd, Errno> {
        open_below(self.top.as_fd(), path.as_bytes().get(1..).unwrap_or_default(), flags)
    }

    /// `None` if this image has no folder there; a snapshot may come from another.
    fn folder(&self, path: &RawPath) -> Result<Option<OwnedFd>> {
        match self.open(path, FOLDER) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
            opened => opened.map(Some).during(format_args!("the image's {path}")),
        }
    }

    pub(crate) fn root(&self) -> Result<Node> {
        let top = self.open(&"/".into(), FOLDER).typed()?;
        let meta =
            self.ids.image_meta(&"/".into(), &fstat(&top).typed()?, read_xattrs(top.as_fd())?);
        Ok(Node { meta, body: Body::Folder(Folder { tree: None, image: Some("/".into()) }) })
    }

    pub(crate) fn names(&self, folder: &RawPath) -> Result<Vec<Vec<u8>>> {
        self.folder(folder)?.map_or(Ok(Vec::new()), |handle| Ok(names(handle.as_fd())?))
    }

    pub(crate) fn child(&self, folder: &RawPath, name: &[u8]) -> Result<Option<Node>> {
        let Some(handle) = self.folder(folder)? else { return Ok(None) };
        let path = folder.join(name);
        let stat = match statat(&handle, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT | Errno::NAMETOOLONG) => return Ok(None),
            stat => stat.during(format_args!("the image's {path}"))?,
        };
        let meta = self.ids.image_meta(&path, &stat, xattrs_at(handle.as_fd(), name)?);
        let body = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                let shared_inode = (stat.st_nlink > 1).then_some(stat.st_ino);
                Body::File(FileData::Image { path, size: stat.st_size as u64, shared_inode })
            }
            FileType::Directory => Body::Folder(Folder { tree: None, image: Some(path) }),
            FileType::Symlink => {
                Body::Symlink(readlinkat(&handle, name, Vec::new()).typed()?.into_bytes())
            }
            FileType::Fifo => Body::Fifo,
            _ => return Ok(None),
        };
        Ok(Some(Node { meta, body }))
    }

    pub(crate) fn open_file(&self, path: &RawPath) -> Result<File> {
        let file = self.open(path, OFlags::RDONLY | OFlags::NONBLOCK);
        Ok(file.during(format_args!("the image's {path}"))?.into())
    }

    /// Every name of a file that has several. Finding them takes a walk of the whole image, once.
    pub(crate) fn linked_paths(&self, stop: Stop) -> Result<Arc<Vec<RawPath>>> {
        let mut known = self.linked.lock();
        if let Some(linked) = &*known {
            return Ok(Arc::clone(linked));
        }
        let (mut linked, mut pending) = (Vec::new(), vec![RawPath::from("/")]);
        while let Some(folder) = pending.pop() {
            check_stop(stop)?;
            let Some(handle) = self.folder(&folder)? else { continue };
            for entry in entries(handle.as_fd())? {
                match statat(&handle, &*entry.name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_dir() => {
                        pending.push(folder.join(entry.name))
                    }
                    Ok(stat) if stat.st_nlink > 1 => linked.push(folder.join(entry.name)),
                    _ => {}
                }
            }
        }
        Ok(Arc::clone(known.insert(Arc::new(linked))))
    }
}
