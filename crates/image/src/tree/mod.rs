//! The files of an image, while they are being unpacked.
//!
//! The kernel is never given a path of more than one name to write to, and follows no link. Links
//! on the way to a member are followed here, as if the tree were the whole filesystem.

mod adapt;
mod capabilities;
mod create;
mod layer;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{AtFlags, FileType, Timespec, futimens, readlinkat, statat};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_archive::stream::{too_large, without_dots};
use sandbank_folder::{Descent, Identity, names, open_folder};

use crate::limits::{MAX_LINKS, MAX_MEMBERS, MAX_PATH_BYTES};
use crate::{Owners, Stop};
pub use create::write_content;
use create::{Looks, times};

pub struct Tree {
    top: Folder,
    owners: Owners,
    /// Set last, because adding to a folder changes its time.
    folder_times: HashMap<Identity, Timespec>,
    /// The entries that the present layer has made or passed through, which its whiteouts spare.
    /// They are hashed so that long names take no more memory.
    fresh: HashSet<[u64; 2]>,
    hashers: [RandomState; 2],
    /// The folder of the last member, and its path. The next is most often in the same one.
    last: Option<(Vec<u8>, Folder)>,
    members: u64,
    /// The lengths of all files so far, and of all tars.
    file_bytes: u64,
    tar_bytes: u64,
    buffer: Vec<u8>,
}

#[derive(Clone)]
struct Folder {
    handle: Rc<OwnedFd>,
    identity: Identity,
}

impl Folder {
    fn new(handle: OwnedFd) -> Result<Self> {
        Ok(Self { identity: Identity::of(handle.as_fd())?, handle: Rc::new(handle) })
    }

    fn open(&self, name: &[u8]) -> Result<Self> {
        Self::new(open_folder(self.handle.as_fd(), name)?)
    }

    fn kind_of(&self, name: &[u8]) -> Result<Option<FileType>> {
        match statat(&self.handle, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(status) => Ok(Some(FileType::from_raw_mode(status.st_mode))),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno).typed(),
        }
    }
}

impl Tree {
    pub fn create(path: &Path, owners: Owners) -> Result<Self> {
        fs::create_dir(path)?;
        Ok(Self {
            top: Folder::new(File::open(path)?.into())?,
            owners,
            folder_times: HashMap::new(),
            fresh: HashSet::new(),
            hashers: Default::default(),
            last: None,
            members: 0,
            file_bytes: 0,
            tar_bytes: 0,
            buffer: vec![0; 256 << 10],
        })
    }

    /// Gives the folders their times. Returns the bytes in all files.
    pub fn finish(self, stop: Stop) -> Result<u64> {
        let top = self.top.handle.as_fd();
        let (mut descent, mut size, mut linked) =
            (Descent::new(top, names(top)?), 0, HashSet::new());
        loop {
            if let Some(name) = descent.state().pop() {
                let status = statat(descent.folder(), &*name, AtFlags::SYMLINK_NOFOLLOW).typed()?;
                let kind = FileType::from_raw_mode(status.st_mode);
                if kind.is_dir() {
                    let folder = open_folder(descent.folder(), &name)?;
                    let inside = names(folder.as_fd())?;
                    descent.enter(&name, folder, inside)?;
                } else if kind.is_file() && (status.st_nlink == 1 || linked.insert(status.st_ino)) {
                    size += status.st_size as u64;
                }
                continue;
            }
            if let Some(time) = self.folder_times.get(&Identity::of(descent.folder())?) {
                futimens(descent.folder(), &times(*time)).typed()?;
            }
            if stop() {
                return Err(Error::cancelled());
            } else if descent.leave()?.is_none() {
                return Ok(size);
            }
        }
    }

    /// The folder at `path`, made if need be. What is in the way, other than a link, is replaced.
    fn make_way(&mut self, path: &[u8]) -> Result<Folder> {
        if let Some((_, folder)) = self.last.as_ref().filter(|(last, _)| last == path) {
            return Ok(folder.clone());
        }
        let folder = self.walk(path, true)?.ok_or_else(|| Error::internal("no folder was made"))?;
        self.last = Some((path.to_vec(), folder.clone()));
        Ok(folder)
    }

    fn find_folder(&mut self, path: &[u8]) -> Result<Option<Folder>> {
        self.walk(path, false)
    }

    fn walk(&mut self, path: &[u8], is_making: bool) -> Result<Option<Folder>> {
        let backwards =
            |path: &[u8]| Vec::from_iter(path.rsplit(|byte| *byte == b'/').map(Vec::from));
        let (mut ahead, mut folder, mut links) = (backwards(path), self.top.clone(), 0);
        while let Some(name) = ahead.pop() {
            match &name[..] {
                b"" | b"." => continue,
                b".." if folder.identity == self.top.identity => continue,
                b".." => {
                    folder = folder.open(b"..")?;
                    continue;
                }
                _ => {}
            }
            let next = match folder.kind_of(&name)? {
                Some(FileType::Directory) => folder.open(&name)?,
                Some(FileType::Symlink) => {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Error::new(
                            ErrorCode::InvalidPath,
                            "it is behind a loop of links",
                        ));
                    }
                    let target = readlinkat(&folder.handle, &*name, Vec::new()).typed()?;
                    if target.as_bytes().starts_with(b"/") {
                        folder = self.top.clone();
                    }
                    ahead.extend(backwards(target.as_bytes()));
                    continue;
                }
                _ if is_making => {
                    self.count_member()?;
                    self.put_folder(&folder, &name, &Looks::own(0o755, 0))?
                }
                _ => return Ok(None),
            };
            if is_making {
                self.fresh.insert(self.key(folder.identity, &name));
            }
            folder = next;
        }
        Ok(Some(folder))
    }

    fn key(&self, folder: Identity, name: &[u8]) -> [u64; 2] {
        self.hashers.each_ref().map(|hasher| hasher.hash_one((folder, name)))
    }

    fn count_member(&mut self) -> Result<()> {
        self.members += 1;
        if self.members > MAX_MEMBERS {
            return Err(too_large("the image has too many files", MAX_MEMBERS));
        }
        Ok(())
    }
}

/// Spells `path` from the top, with single slashes and without `.` or `..`.
pub fn clean(path: &[u8]) -> Result<Vec<u8>> {
    if path.len() > MAX_PATH_BYTES {
        return Err(too_large("a path has too many bytes", MAX_PATH_BYTES));
    }
    let outside = || Error::new(ErrorCode::UnsafeArchive, "a path leads outside the image");
    without_dots(path).ok_or_else(outside)
}
