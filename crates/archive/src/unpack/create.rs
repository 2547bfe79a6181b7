//! Makes files and folders with exact modes, and gives them their attributes.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, Uid, XattrFlags};
use rustix::io::Errno;
use sandbank_api::{Error, ErrorCode, ImportRules, RawPath, TransferReport};

use crate::member::{Attributes, shown};
use crate::tar_format::Owner;

/// The mode of a folder that an archive implies but does not list.
pub const USUAL_FOLDER_MODE: u32 = 0o755;

#[derive(Clone, Copy)]
pub struct Creator {
    /// The bits that the umask or a default ACL takes from a new file's mode.
    pub masked: u32,
    /// Whom a new file belongs to.
    pub owner: Owner,
    pub rules: ImportRules,
}

impl Creator {
    pub fn folder(self, parent: BorrowedFd, name: &[u8], mode: u32) -> io::Result<()> {
        rustix::fs::mkdirat(parent, name, to_mode(mode))?;
        self.unmask(parent, name, mode)
    }

    #[cfg(target_os = "linux")]
    pub fn fifo(self, parent: BorrowedFd, name: &[u8], mode: u32) -> io::Result<()> {
        rustix::fs::mkfifoat(parent, name, to_mode(mode))?;
        self.unmask(parent, name, mode)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn fifo(self, _parent: BorrowedFd, _name: &[u8], _mode: u32) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes an empty file, in place of any other that has the name.
    pub fn file(self, parent: BorrowedFd, name: &[u8], wanted: &Attributes) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let open = || Ok(rustix::fs::openat(parent, name, flags, to_mode(wanted.mode))?);
        self.replacing(parent, name, open).map(File::from)
    }

    /// Sets the attributes of a file from [`Self::file`], after its last write.
    pub fn finish_file(
        self,
        file: &File,
        path: &[u8],
        attributes: &Attributes,
        report: &mut TransferReport,
    ) -> io::Result<()> {
        set_owner(file.as_fd(), attributes.owner.filter(|owner| *owner != self.owner))?;
        let has_xattrs = !attributes.xattrs.is_empty();
        if has_xattrs {
            // Setting one needs write permission, however the file was opened.
            set_mode(file.as_fd(), attributes.mode | 0o200)?;
            set_xattrs(file.as_fd(), path, &attributes.xattrs, report)?;
        }
        if has_xattrs || attributes.mode & self.masked != 0 {
            set_mode(file.as_fd(), attributes.mode)?;
        }
        Ok(rustix::fs::futimens(file, &only_modified(attributes.modified))?)
    }

    fn unmask(self, parent: BorrowedFd, name: &[u8], mode: u32) -> io::Result<()> {
        if mode & self.masked == 0 {
            return Ok(());
        }
        // Linux's `fchmodat` follows links, so the name is pinned by a handle first.
        #[cfg(target_os = "linux")]
        {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let handle = rustix::fs::openat(parent, name, flags, Mode::empty())?;
            // A folder keeps the setgid bit that it inherited.
            let inherited = rustix::fs::fstat(&handle)?.st_mode & Mode::SGID.bits();
            let path = sandbank_folder::proc_path(handle.as_fd());
            Ok(rustix::fs::chmod(path, to_mode(mode | inherited))?)
        }
        #[cfg(not(target_os = "linux"))]
        Ok(rustix::fs::chmodat(parent, name, to_mode(mode), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Runs `create`, and if `name` is taken by anything but a folder, removes that and runs it again.
    pub fn replacing<T>(
        self,
        parent: BorrowedFd,
        name: &[u8],
        create: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        match create() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.allow_repeat()?;
                rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
                create()
            }
            other => other,
        }
    }

    /// Whether a member may take the name of an earlier one.
    pub fn allow_repeat(self) -> io::Result<()> {
        match self.rules {
            ImportRules::Any => Ok(()),
            _ => Err(Error::new(ErrorCode::UnsafeArchive, "the archive has it twice").into()),
        }
    }
}

/// Sets all the attributes of a folder that its owner may still write.
pub fn finish_folder(
    folder: BorrowedFd,
    path: &[u8],
    attributes: &Attributes,
    report: &mut TransferReport,
) -> io::Result<()> {
    set_owner(folder, attributes.owner)?;
    set_xattrs(folder, path, &attributes.xattrs, report)?;
    set_mode(folder, attributes.mode)?;
    Ok(rustix::fs::futimens(folder, &only_modified(attributes.modified))?)
}

pub fn set_mode(file: BorrowedFd, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::fchmod(file, to_mode(mode))?)
}

pub fn set_owner(file: BorrowedFd, owner: Option<Owner>) -> io::Result<()> {
    let Some((user, group)) = owner.map(ids) else { return Ok(()) };
    Ok(rustix::fs::fchown(file, user, group)?)
}

pub fn set_owner_at(parent: BorrowedFd, name: &[u8], owner: Option<Owner>) -> io::Result<()> {
    let Some((user, group)) = owner.map(ids) else { return Ok(()) };
    Ok(rustix::fs::chownat(parent, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn ids(owner: Owner) -> (Option<Uid>, Option<Gid>) {
    (Some(Uid::from_raw(owner.user)), Some(Gid::from_raw(owner.group)))
}

pub fn set_modified(parent: BorrowedFd, name: &[u8], time: Timespec) -> io::Result<()> {
    Ok(rustix::fs::utimensat(parent, name, &only_modified(time), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Sets what it can, and reports the rest.
pub fn set_xattrs(
    file: BorrowedFd,
    path: &[u8],
    xattrs: &[(Vec<u8>, Vec<u8>)],
    report: &mut TransferReport,
) -> io::Result<()> {
    // Backwards, `user.*` comes before the ACL, which may take write permission away.
    for (name, value) in xattrs.iter().rev() {
        // Like setuid bits, these would let an archive grant privileges.
        let outcome = if name.starts_with(b"security.") || name.starts_with(b"trusted.") {
            Err(Errno::PERM)
        } else {
            rustix::fs::fsetxattr(file, &name[..], value, XattrFlags::empty())
        };
        match outcome {
            Ok(()) => {}
            Err(Errno::IO) => return Err(Errno::IO.into()),
            Err(errno) => skip_xattr(path, name, errno, report),
        }
    }
    Ok(())
}

pub fn skip_xattr(path: &[u8], name: &[u8], errno: Errno, report: &mut TransferReport) {
    let name = RawPath::from(&name[..name.len().min(255)]);
    let cause = Error::from(io::Error::from(errno));
    report.skip(shown(path), format!("its extended attribute {name}: {cause}"));
}

fn to_mode(mode: u32) -> Mode {
    Mode::from_raw_mode(mode as _)
}

fn only_modified(time: Timespec) -> Timestamps {
    Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification: time }
}
