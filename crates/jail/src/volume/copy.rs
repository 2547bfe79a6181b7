//! Copies a tree with its owners, modes, times, attributes, holes and hard links.
//!
//! This runs with privilege on what sandboxes made, so it goes by handles and follows no link.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags, chmod,
    chownat, fsetxattr, fstat, ioctl_ficlone, linkat, mkdirat, mknodat, openat, readlinkat,
    symlinkat, utimensat,
};
use sandbank_api::{Context, Error, RawPath, Result};
use sandbank_folder::{
    Descent, STAGING_PREFIX, data_ranges, names, open_folder, proc_path, read_xattrs,
};

/// How much is copied between two looks at `stop`.
const PIECE_BYTES: u64 = 16 << 20;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// `target` and `links` are empty folders on one filesystem, which nobody else can reach.
pub fn copy_tree(
    source: BorrowedFd,
    target: BorrowedFd,
    links: BorrowedFd,
    stop: &dyn Fn() -> bool,
) -> Result<()> {
    let mut copier = Copier { links, linked: HashSet::new(), stop };
    let (mut from, mut into) = (Descent::new(source, names(source)?), Descent::new(target, ()));
    loop {
        let Some(name) = from.state().pop() else {
            // Last, so that its time stays and its default access list reaches nothing in it.
            copy_xattrs(from.folder(), into.folder())?;
            copy_status(&fstat(from.folder()).typed()?, into.folder())?;
            match from.leave()?.zip(into.leave()?) {
                Some(_) => continue,
                None => return Ok(()),
            }
        };
        if name.starts_with(STAGING_PREFIX.as_bytes()) {
            continue;
        }
        let is_folder =
            copier.copy_entry(from.folder(), into.folder(), &name).map_err(|error| {
                error.during(format_args!("/{}", RawPath::from(from.path_of(&name))))
            })?;
        if is_folder {
            let folder = open_folder(from.folder(), &name)?;
            let names = names(folder.as_fd())?;
            from.enter(&name, folder, names)?;
            into.enter(&name, open_folder(into.folder(), &name)?, ())?;
        }
    }
}

struct Copier<'a> {
    /// Has a name for each of `linked`, so that no path is needed however deep the first one lies.
    links: BorrowedFd<'a>,
    linked: HashSet<u64>,
    stop: &'a dyn Fn() -> bool,
}

impl Copier<'_> {
    fn check_stop(&self) -> Result<()> {
        if (self.stop)() { Err(Error::cancelled()) } else { Ok(()) }
    }

    /// Says whether it is a folder, which is then made but left empty.
    fn copy_entry(&mut self, from: BorrowedFd, into: BorrowedFd, name: &[u8]) -> Result<bool> {
        self.check_stop()?;
        let original = openat(from, name, HANDLE, Mode::empty()).typed()?;
        let stat = fstat(&original).typed()?;
        let (kind, inode) = (FileType::from_raw_mode(stat.st_mode), stat.st_ino.to_string());
        if self.linked.contains(&stat.st_ino) {
            return linkat(self.links, inode, into, name, AtFlags::empty()).typed().map(|()| false);
        }
        match kind {
            FileType::Directory => return mkdirat(into, name, Mode::RWXU).typed().map(|()| true),
            FileType::Symlink => {
                symlinkat(readlinkat(&original, "", Vec::new()).typed()?, into, name)
            }
            _ => mknodat(into, name, kind, Mode::RUSR | Mode::WUSR, stat.st_rdev),
        }
        .typed()?;
        let copy = openat(into, name, HANDLE, Mode::empty()).typed()?;
        if kind.is_file() {
            let source = File::open(proc_path(original.as_fd()))?;
            let target = File::options().write(true).open(proc_path(copy.as_fd()))?;
            self.copy_content(&source, &target, stat.st_size as u64)?;
            copy_status(&stat, copy.as_fd())?;
            // After the owner, whose change clears capabilities.
            copy_xattrs(source.as_fd(), target.as_fd())?;
        } else {
            copy_status(&stat, copy.as_fd())?;
        }
        if stat.st_nlink > 1 {
            linkat(into, name, self.links, inode, AtFlags::empty()).typed()?;
            self.linked.insert(stat.st_ino);
        }
        Ok(false)
    }

    fn copy_content(&self, mut source: &File, mut target: &File, size: u64) -> Result<()> {
        if size == 0 || ioctl_ficlone(target, source).is_ok() {
            return Ok(());
        }
        for range in data_ranges(source.as_fd(), size)? {
            source.seek(SeekFrom::Start(range.start))?;
            target.seek(SeekFrom::Start(range.start))?;
            for start in range.clone().step_by(PIECE_BYTES as usize) {
                self.check_stop()?;
                io::copy(&mut source.take(PIECE_BYTES.min(range.end - start)), &mut target)?;
            }
        }
        Ok(target.set_len(size)?)
    }
}

fn copy_xattrs(source: BorrowedFd, target: BorrowedFd) -> Result<()> {
    let mut xattrs = read_xattrs(source)?.into_iter();
    xattrs.try_for_each(|(name, value)| match &name[..] {
        b"security.selinux" => Ok(()),
        name => fsetxattr(target, name, &value, XattrFlags::empty())
            .during(format_args!("the attribute {}", name.escape_ascii())),
    })
}

/// The owner goes first, because a change of owner clears setuid bits.
fn copy_status(stat: &Stat, copy: BorrowedFd) -> Result<()> {
    let (owner, group) = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
    chownat(copy, "", Some(owner), Some(group), AtFlags::EMPTY_PATH).typed()?;
    if !FileType::from_raw_mode(stat.st_mode).is_symlink() {
        chmod(proc_path(copy), Mode::from_raw_mode(stat.st_mode)).typed()?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: stat.st_atime, tv_nsec: stat.st_atime_nsec as _ },
        last_modification: Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ },
    };
    // The path leads to the very inode, even where that is a link.
    utimensat(CWD, proc_path(copy), &times, AtFlags::empty()).typed()
}
