//! The host's side. Every path is walked one name at a time, from a handle that was opened before
//! the command ran, and through no link.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result};
use sandbank_client::Client;
use sandbank_folder::open_folder;

use super::state::{PERMISSIONS, State};
use crate::arguments::local_name;
use crate::copies::{Folder, Sent, Stamp, take_turn};
use crate::progress::with_bar;

/// A folder, or a single file, that was copied into the sandbox.
pub struct Origin {
    top: File,
    top_path: RawPath,
    /// Absolute, and through no link.
    real_top: PathBuf,
    /// The name of the single file in `top`; else empty.
    pub start: RawPath,
}

pub fn conflict(reason: &str) -> Error {
    Error::new(ErrorCode::VersionConflict, reason)
}

impl Origin {
    pub fn open(local: &Path) -> Result<Self> {
        let step = format!("copying back to {}", RawPath::from(local));
        let real = fs::canonicalize(local).during(&step)?;
        let (top, shown, start) = match real.parent() {
            _ if real.is_dir() => (&*real, local, RawPath::default()),
            Some(parent) if real.is_file() => (parent, parent, local_name(&real).into()),
            _ => return Err(Error::invalid(format!("{step}: it is no folder or regular file"))),
        };
        let is_here = std::env::current_dir().is_ok_and(|here| here == top);
        Ok(Self {
            top: File::open(top).during(&step)?,
            top_path: if is_here { RawPath::default() } else { shown.into() },
            real_top: top.into(),
            start,
        })
    }

    /// Lasts for as long as this does.
    pub fn take_turn(&self) -> Result<()> {
        take_turn(&self.top)
    }

    /// Sends it as it is now, by the rules of `source`.
    pub fn send(&self, client: &Client, source: &Folder) -> Result<Sent> {
        with_bar(|control| match self.start.is_empty() {
            true => source.send(client, self.top.as_fd(), control),
            false => source.send_file(client, self.top.as_fd(), &self.start, control),
        })
    }

    pub fn real_path(&self, path: &RawPath) -> PathBuf {
        let mut real = self.real_top.clone();
        real.extend(path.names().map(OsStr::from_bytes));
        real
    }

    pub fn shown(&self, path: &RawPath) -> RawPath {
        self.top_path.join(path)
    }

    pub fn place<'a>(&self, path: &'a RawPath) -> Result<Place<'a>> {
        let mut names = path.names();
        let last = names.next_back().filter(|_| path.names().all(|name| name != b".."));
        let name = last.ok_or_else(|| Error::invalid("it is not inside the folder"))?;
        let mut folder = OwnedFd::from(self.top.try_clone().typed()?);
        for name in names {
            use ErrorCode::{InvalidPath, NotADirectory, NotFound};
            folder = match open_folder(folder.as_fd(), name).typed() {
                Err(Error { code: NotFound | NotADirectory | InvalidPath, .. }) => {
                    return Err(conflict("its folder is not on the host"));
                }
                result => result?,
            };
        }
        Ok(Place { folder, name })
    }
}

/// One name in an open folder.
pub struct Place<'a> {
    pub folder: OwnedFd,
    pub name: &'a [u8],
}

pub struct Found {
    pub state: State,
    pub status: Option<Stat>,
}

impl Found {
    /// Fails unless this is what was sent. Removing one hard link changes the ctime and the count
    /// of the others, so `while_writing` those do not count.
    pub fn require(&self, sent: Option<&Stamp>, while_writing: bool) -> Result<()> {
        let is_same = match (self.status.as_ref().map(Stamp::of), sent) {
            (Some(now), Some(sent)) if sent.is_folder() => now.is_folder(),
            (Some(now), Some(sent)) if while_writing && sent.links > 1 => {
                Stamp { changed_ns: sent.changed_ns, links: sent.links, ..now } == *sent
            }
            (now, sent) => now.as_ref() == sent,
        };
        is_same.then_some(()).ok_or_else(|| conflict("it is being changed on the host"))
    }
}

impl Place<'_> {
    pub fn look(&self) -> Result<Found> {
        let status = match rustix::fs::statat(&self.folder, self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(Found { state: State::Absent, status: None }),
            result => result.typed()?,
        };
        let mode = mode_of(&status) & PERMISSIONS;
        let state = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => State::File { mode, size: status.st_size as u64 },
            FileType::Directory => State::Folder { mode },
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(&self.folder, self.name, Vec::new()).typed()?;
                State::Link(target.into_bytes().into())
            }
            _ => State::Special,
        };
        Ok(Found { state, status: Some(status) })
    }

    pub fn open_file(&self) -> Result<File> {
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.folder, self.name, flags, Mode::empty()).typed()?.into())
    }

    pub fn open_folder(&self) -> Result<OwnedFd> {
        open_folder(self.folder.as_fd(), self.name).typed()
    }
}

#[allow(clippy::useless_conversion, reason = "the type differs between platforms")]
pub fn mode_of(status: &Stat) -> u32 {
    u32::from(status.st_mode) & 0o7777
}

pub fn set_mode(file: BorrowedFd, mode: u32) -> Result<()> {
    rustix::fs::fchmod(file, Mode::from_raw_mode(mode as _)).typed()
}
