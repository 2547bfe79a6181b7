//! The bytes of a write, on their way into place.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_folder::mount_id;

/// An append up to this size is one `write`, so not even a command's appends can split it.
const APPEND_PIECE_BYTES: u64 = 8 * 1024 * 1024;

pub enum Content {
    Inline(Vec<u8>),
    /// An unnamed file that the server has filled.
    Staged(File),
}

impl Content {
    pub fn new(payload: Vec<u8>, staged: Option<OwnedFd>) -> Self {
        staged.map_or(Self::Inline(payload), |file| Self::Staged(file.into()))
    }

    pub fn size(&self) -> io::Result<u64> {
        match self {
            Self::Inline(bytes) => Ok(bytes.len() as u64),
            Self::Staged(file) => Ok(file.metadata()?.len()),
        }
    }

    pub fn copy_to(&self, mut target: &File) -> io::Result<()> {
        match self {
            Self::Inline(bytes) => target.write_all(bytes),
            Self::Staged(file) => io::copy(&mut rewound(file)?, &mut target).map(drop),
        }
    }

    pub fn append_to(&self, mut target: &File) -> io::Result<()> {
        let Self::Staged(file) = self else { return self.copy_to(target) };
        let source = rewound(file)?;
        let mut piece = Vec::with_capacity(self.size()?.min(APPEND_PIECE_BYTES) as usize);
        while source.take(APPEND_PIECE_BYTES).read_to_end(&mut piece)? > 0 {
            target.write_all(&piece)?;
            piece.clear();
        }
        Ok(())
    }

    /// These bytes in an unnamed file that can be linked into `folder`.
    pub fn unnamed_for(&self, folder: BorrowedFd) -> Result<File> {
        if let Self::Staged(file) = self
            && mount_id(file.as_fd())? == mount_id(folder)?
        {
            return Ok(file.try_clone()?);
        }
        let file = unnamed_in(folder)?;
        self.copy_to(&file)?;
        Ok(file)
    }
}

fn rewound(mut file: &File) -> io::Result<&File> {
    file.rewind()?;
    Ok(file)
}

/// A new file with no name, which vanishes unless it is linked.
pub fn unnamed_in(folder: BorrowedFd) -> Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    match openat(folder, ".", flags, Mode::from_raw_mode(0o666)) {
        Err(Errno::OPNOTSUPP) => Err(Error::new(
            ErrorCode::Unsupported,
            "its filesystem has no unnamed files, which a safe write needs",
        )),
        opened => Ok(opened.typed()?.into()),
    }
}

/// Gives an unnamed file a name. This never replaces anything.
pub fn link(file: &File, folder: BorrowedFd, name: &[u8]) -> Result<(), Errno> {
    // `AT_EMPTY_PATH` would fail, as the thread's credentials may differ from the opener's.
    linkat(CWD, sandbank_folder::proc_path(file.as_fd()), folder, name, AtFlags::SYMLINK_FOLLOW)
}
