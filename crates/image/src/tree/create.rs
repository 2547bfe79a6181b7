//! Makes one entry, in place of whatever has its name.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags, chownat, fchmod,
    fchown, fremovexattr, fsetxattr, futimens, linkat, mkdirat, mknodat, openat, symlinkat,
    utimensat,
};
use rustix::io::Errno;
use sandbank_api::{Context, Result};
use sandbank_archive::stream::{Attributes, Layout, shown, split_path};
use sandbank_folder::{read_xattrs, remove_own_tree};

use super::{Folder, Tree, capabilities};
use crate::corrupt;

const IDS: u64 = 65_536;
const NOBODY: u32 = 65_534;
const CAPABILITIES: &[u8] = b"security.capability";
/// For what no layer gives a time: the first day that a zip archive can record.
const FIXED_TIME: Timespec = Timespec { tv_sec: 315_619_200, tv_nsec: 0 };

/// All that an entry has besides its content. The ids are the sandbox's.
pub struct Looks {
    pub attributes: Attributes,
    pub user: u64,
    pub group: u64,
}

impl Looks {
    /// For an entry that Sandbank adds.
    pub fn own(mode: u32, owner: u64) -> Self {
        let attributes = Attributes { mode, modified: FIXED_TIME, xattrs: Vec::new(), owner: None };
        Self { attributes, user: owner, group: owner }
    }
}

impl Tree {
    /// A folder that is there keeps what it holds.
    pub(super) fn put_folder(
        &mut self,
        parent: &Folder,
        name: &[u8],
        looks: &Looks,
    ) -> Result<Folder> {
        if parent.kind_of(name)? != Some(FileType::Directory) {
            self.replace(parent, name, || mkdirat(&parent.handle, name, Mode::RWXU))?;
        }
        let folder = parent.open(name)?;
        self.dress_folder(&folder, looks)?;
        Ok(folder)
    }

    pub(super) fn dress_folder(&mut self, folder: &Folder, looks: &Looks) -> Result<()> {
        for (name, _) in read_xattrs(folder.handle.as_fd())? {
            if is_users(&name) {
                fremovexattr(&folder.handle, &*name).typed()?;
            }
        }
        self.folder_times.insert(folder.identity, looks.attributes.modified);
        self.dress(folder.handle.as_fd(), looks, Mode::RWXU)
    }

    pub(super) fn put_file(
        &mut self,
        parent: &Folder,
        name: &[u8],
        looks: &Looks,
        layout: &Layout,
        content: &mut dyn Read,
    ) -> Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create = || openat(&parent.handle, name, flags, Mode::RUSR | Mode::WUSR);
        let file = File::from(self.replace(parent, name, create)?);
        write_content(&file, layout, content, &mut self.buffer)?;
        self.dress(file.as_fd(), looks, Mode::RUSR)
    }

    pub(super) fn put_fifo(&mut self, parent: &Folder, name: &[u8], looks: &Looks) -> Result<()> {
        self.replace(parent, name, || {
            mknodat(&parent.handle, name, FileType::Fifo, Mode::RUSR, 0)
        })?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let fifo = openat(&parent.handle, name, flags, Mode::empty()).typed()?;
        let attributes = Attributes { xattrs: Vec::new(), ..looks.attributes };
        self.dress(fifo.as_fd(), &Looks { attributes, ..*looks }, Mode::RUSR)
    }

    pub(super) fn put_symlink(
        &mut self,
        parent: &Folder,
        name: &[u8],
        looks: &Looks,
        target: &[u8],
    ) -> Result<()> {
        self.replace(parent, name, || symlinkat(target, &parent.handle, name))?;
        if let Some((user, group)) = self.owner(looks) {
            chownat(&parent.handle, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)
                .typed()?;
        }
        let times = times(looks.attributes.modified);
        utimensat(&parent.handle, name, &times, AtFlags::SYMLINK_NOFOLLOW).typed()
    }

    /// `target` is a clean path, in this layer or a lower one.
    pub(super) fn put_hard_link(
        &mut self,
        parent: &Folder,
        name: &[u8],
        target: &[u8],
    ) -> Result<()> {
        let (above, first_name) = split_path(target);
        let missing =
            || corrupt(format!("it links to {}, which is no file of the image", shown(target)));
        let first = self.find_folder(above)?.ok_or_else(missing)?;
        first.kind_of(first_name)?.filter(|kind| !kind.is_dir()).ok_or_else(missing)?;
        if (first.identity, first_name) == (parent.identity, name) {
            return Ok(());
        }
        let link = || linkat(&first.handle, first_name, &parent.handle, name, AtFlags::empty());
        self.replace(parent, name, link)
    }

    /// Never writes into what is there, which may have other names.
    fn replace<T>(
        &mut self,
        parent: &Folder,
        name: &[u8],
        create: impl Fn() -> Result<T, Errno>,
    ) -> Result<T> {
        match create() {
            Err(Errno::EXIST) => {
                self.last = None;
                remove_own_tree(parent.handle.as_fd(), name)?;
                create().typed()
            }
            outcome => outcome.typed(),
        }
    }

    fn owner(&self, looks: &Looks) -> Option<(Uid, Gid)> {
        let on_host = |id| self.owners.first_id + if id < IDS { id as u32 } else { NOBODY };
        (!self.owners.is_single)
            .then(|| (Uid::from_raw(on_host(looks.user)), Gid::from_raw(on_host(looks.group))))
    }

    /// A server with a single id cannot overrule modes, so it keeps `needed` for itself.
    fn dress(&self, entry: BorrowedFd, looks: &Looks, needed: Mode) -> Result<()> {
        let mut mode = Mode::from_raw_mode(looks.attributes.mode);
        // A change of owner clears setuid bits and capabilities, so it comes first.
        match self.owner(looks) {
            Some((user, group)) => fchown(entry, Some(user), Some(group)).typed()?,
            None => mode |= needed,
        }
        for (name, value) in &looks.attributes.xattrs {
            let set = |value: &[u8]| {
                fsetxattr(entry, &**name, value, XattrFlags::empty())
                    .during(format_args!("the attribute {}", shown(name)))
            };
            if is_users(name) {
                set(value)?;
            } else if name == CAPABILITIES
                && !self.owners.is_single
                && let Some(value) = capabilities::for_sandbox(self.owners.first_id, value)?
            {
                set(&value)?;
            }
        }
        fchmod(entry, mode).typed()?;
        futimens(entry, &times(looks.attributes.modified)).typed()
    }
}

/// An overlay obeys attributes of its own in its layers, so an image must not bring any.
fn is_users(name: &[u8]) -> bool {
    name.starts_with(b"user.")
        && !name.starts_with(b"user.overlay.")
        && !name.starts_with(b"user.fuseoverlayfs.")
}

pub fn times(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

pub fn write_content(
    file: &File,
    layout: &Layout,
    content: &mut dyn Read,
    buffer: &mut [u8],
) -> Result<()> {
    for mut range in layout.ranges() {
        while !range.is_empty() {
            let length = (range.end - range.start).min(buffer.len() as u64);
            let piece = &mut buffer[..length as usize];
            content.read_exact(piece)?;
            file.write_all_at(piece, range.start)?;
            range.start += length;
        }
    }
    if layout.sparse.is_some() {
        file.set_len(layout.size)?;
    }
    Ok(())
}
