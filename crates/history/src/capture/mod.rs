//! Turns a sandbox's files into a snapshot's tree. Nothing may change them meanwhile.
//!
//! The overlay's upper folder says what has changed since the sandbox started, so only that is
//! walked, and laid over the snapshot that it started from. The one thing that the upper folder
//! leaves out, the other names of a changed file, is put there first. A plain folder has no
//! such record, so all of it is walked, and laid over the image.

mod assemble;
mod contents;
mod links;
mod scan;
mod unchanged;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{FsWord, fstatfs};
use sandbank_api::{Context, RawPath, Result, TransferReport};
use sandbank_store::{Root, Writer};

pub use contents::KnownFiles;

use crate::{Exclusions, Plain, Stop, View};

/// The folder of an overlay or a plain folder that is the sandbox's `/`.
pub(crate) const ROOT_NAME: &[u8] = b"fs";

/// The folders of a sandbox's overlay.
pub struct Overlay {
    pub merged: OwnedFd,
    pub upper: OwnedFd,
    pub work: OwnedFd,
}

/// Where a sandbox's files are.
pub enum Files {
    Overlay(Overlay),
    Plain(Plain),
}

impl Files {
    /// The folders that no restore can change.
    pub fn read_only_paths(&self) -> Vec<RawPath> {
        if let Self::Plain(plain) = self { plain.read_only_paths() } else { Vec::new() }
    }

    /// The folder above `/`, as the sandbox has it.
    pub(crate) fn as_shown(&self) -> BorrowedFd<'_> {
        match self {
            Self::Overlay(overlay) => overlay.merged.as_fd(),
            Self::Plain(plain) => plain.folder.as_fd(),
        }
    }

    /// The folder above `/`, with only what is the sandbox's own.
    fn as_written(&self) -> BorrowedFd<'_> {
        if let Self::Overlay(overlay) = self { overlay.upper.as_fd() } else { self.as_shown() }
    }
}

pub struct Captured {
    pub root: Root,
    /// What was left out.
    pub report: TransferReport,
    /// For the next capture, once this one has been committed.
    pub known: KnownFiles,
}

/// `base` is what an overlay's lower layers show, or the bare image for a plain folder. The files in
/// `known` are not read again, so the writer must vouch for the snapshot that they came from, and
/// for `base`.
pub fn capture(
    files: &Files,
    base: &View,
    known: &KnownFiles,
    exclusions: &Exclusions,
    writer: &Writer,
    stop: Stop,
) -> Result<Captured> {
    let look = || scan::Upper::scan(files, base, exclusions, stop);
    let mut upper = look()?;
    if let Files::Overlay(overlay) = files
        && links::copy_up_other_names(overlay, base, &upper, stop)?
    {
        upper = look()?;
    }
    // tmpfs moves no time for a store to a mapped page that was read first.
    let nothing = KnownFiles::default();
    let is_in_memory = fstatfs(files.as_written()).typed()?.f_type == libc::TMPFS_MAGIC as FsWord;
    let known = if is_in_memory { &nothing } else { known };
    let files = contents::read(&upper, base.image.ids, known, writer, stop)?;
    let links = writer.put_links(&links::groups(base, &upper, exclusions)?)?;
    let (meta, tree) = assemble::trees(base, &upper, &files, writer, stop)?;
    let mut report = TransferReport::default();
    upper.skipped.sort();
    upper.skipped.into_iter().for_each(|(path, reason)| report.skip(path, reason));
    Ok(Captured { root: Root { meta, tree, links }, report, known: files })
}
