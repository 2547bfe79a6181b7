//! Finds out what one name in a folder is, and opens it if it is a file or a folder.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat, fstat};
use rustix::io::Errno;
use sandbank_api::Result;
use sandbank_folder::{names, open_folder, read_xattrs};

use super::content::{Content, changed};
use crate::member::{Attributes, Layout};

/// How often a name is looked at again when it is replaced by another kind of thing.
const ATTEMPTS: usize = 8;

pub struct Item {
    pub status: Stat,
    pub attributes: Attributes,
    pub body: Body,
    /// A folder, and the names that it holds.
    pub inside: Option<(OwnedFd, Vec<Vec<u8>>)>,
}

impl Item {
    /// For a file that may have waited its turn for long. Describes it again if it has changed.
    pub fn refreshed(self) -> io::Result<Self> {
        match self.body {
            Body::File(content, _) if content.has_changed()? => describe_file(content.into_file()),
            _ => Ok(self),
        }
    }
}

pub enum Body {
    File(Box<Content>, Layout),
    Folder,
    Symlink(Vec<u8>),
    Fifo,
}

/// Something to pack, or the reason why it is left out.
pub type Inspected = std::result::Result<Item, &'static str>;

/// `is_excluded` is told whether the name is a folder.
pub fn inspect(
    parent: BorrowedFd,
    name: &[u8],
    is_excluded: impl Fn(bool) -> bool,
) -> Result<Inspected> {
    for _ in 0..ATTEMPTS {
        match inspect_once(parent, name, &is_excluded) {
            Ok(inspected) => return Ok(inspected),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::NOENT) => return Ok(Err("it vanished while the folder was packed")),
                Some(Errno::LOOP | Errno::NOTDIR | Errno::NXIO | Errno::INVAL) => {}
                _ => return Err(error.into()),
            },
        }
    }
    Err(changed())
}

fn inspect_once(
    parent: BorrowedFd,
    name: &[u8],
    is_excluded: impl Fn(bool) -> bool,
) -> io::Result<Inspected> {
    // The listing's own type is not enough: a device can be mounted on a plain file.
    let status = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let kind = FileType::from_raw_mode(status.st_mode);
    if is_excluded(kind == FileType::Directory) {
        return Ok(Err(crate::exclude::EXCLUDED));
    }
    let body = match kind {
        FileType::RegularFile => return inspect_file(parent, name).map(Ok),
        FileType::Directory => return inspect_folder(open_folder(parent, name)?),
        FileType::Symlink => {
            Body::Symlink(rustix::fs::readlinkat(parent, name, Vec::new())?.into_bytes())
        }
        FileType::Fifo => Body::Fifo,
        FileType::Socket => return Ok(Err("a socket")),
        _ => return Ok(Err("a device")),
    };
    Ok(Ok(item(status, Vec::new(), body)))
}

fn inspect_file(parent: BorrowedFd, name: &[u8]) -> io::Result<Item> {
    // If a FIFO or a terminal has just taken the name, the open neither waits nor adopts it.
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    describe_file(rustix::fs::openat(parent, name, OFlags::RDONLY | flags, Mode::empty())?.into())
}

fn describe_file(file: File) -> io::Result<Item> {
    let status = fstat(&file)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
        return Err(Errno::NXIO.into());
    }
    let xattrs = read_xattrs(file.as_fd())?;
    let content = Box::new(Content::new(file, status));
    let layout = content.layout()?;
    Ok(item(status, xattrs, Body::File(content, layout)))
}

pub fn inspect_folder(folder: OwnedFd) -> io::Result<Inspected> {
    if is_generated(folder.as_fd())? {
        return Ok(Err("a filesystem that the kernel generates"));
    }
    let (status, xattrs) = (fstat(&folder)?, read_xattrs(folder.as_fd())?);
    let names = names(folder.as_fd())?;
    Ok(Ok(Item { inside: Some((folder, names)), ..item(status, xattrs, Body::Folder) }))
}

fn item(status: Stat, xattrs: Vec<(Vec<u8>, Vec<u8>)>, body: Body) -> Item {
    Item {
        attributes: Attributes { xattrs, ..Attributes::of(&status) },
        status,
        body,
        inside: None,
    }
}

/// Whether `folder` is on a filesystem like `/proc`, whose files have no true size or no end.
#[cfg(target_os = "linux")]
fn is_generated(folder: BorrowedFd) -> io::Result<bool> {
    /// From `<linux/magic.h>` and statfs(2).
    const GENERATED: [u32; 16] = [
        0x0000_9fa0, // proc
        0x6265_6572, // sysfs
        0x0000_1cd1, // devpts
        0x0027_e0eb, // cgroup
        0x6367_7270, // cgroup2
        0x6462_6720, // debugfs
        0x7472_6163, // tracefs
        0x7363_6673, // securityfs
        0xf97c_ff8c, // selinuxfs
        0xcafe_4a11, // bpf
        0x1980_0202, // mqueue
        0x6165_676c, // pstore
        0xde5e_81e4, // efivarfs
        0x4249_4e4d, // binfmt_misc
        0x6265_6570, // configfs
        0x6573_5543, // fusectl
    ];
    Ok(GENERATED.contains(&(rustix::fs::fstatfs(folder)?.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_generated(_folder: BorrowedFd) -> io::Result<bool> {
    Ok(false)
}
