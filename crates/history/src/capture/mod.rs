//! Turns a sandbox's files into a snapshot's tree. Nothing may change them meanwhile.
//!
//! The overlay's upper folder says what has changed since the sandbox started, so only that is
//! walked, and laid over the snapshot that it started from. The one thing that the upper folder
//! leaves out, the other names of a changed file, is put there first. A plain folder has no
//! such record, so all of it is walked, and laid over the image.
//!
//! A large upper folder is walked once. From then on a journal says where to look.

mod assemble;
mod contents;
mod folder;
mod links;
mod partial;
mod rejoin;
mod scan;
mod survey;
mod unchanged;
mod upper;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;
use sandbank_api::{RawPath, Result, TransferReport};
use sandbank_folder::Identity;
use sandbank_store::{Root, Writer};

use contents::KnownFiles;
pub use partial::{Partial, capture_partly};
pub use rejoin::{rejoin, settle};
use scan::Scanner;
use survey::{Lesson, Survey};
pub use survey::{Method, Recollection};

use crate::journal::is_in_memory;
use crate::place::Place;
use crate::{Exclusions, Journals, Plain, Stop, View};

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

    /// The sandbox's `/`.
    pub fn open_root(&self) -> Result<OwnedFd> {
        Ok(sandbank_folder::open_folder(self.as_shown(), ROOT_NAME)?)
    }

    /// What is at an absolute path, if it can be reached without following a link.
    pub fn identity_of(&self, path: &RawPath) -> Option<Identity> {
        let place = Place::top(self.open_root().ok()?).at(path).ok()?;
        Identity::of(place.open(OFlags::PATH).ok()?.as_fd()).ok()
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

/// What is captured.
pub struct Subject<'a> {
    pub files: &'a Files,
    /// What an overlay's lower layers show, or the bare image for a plain folder.
    pub base: &'a View,
    pub exclusions: &'a Exclusions,
    pub has_processes: bool,
}

pub struct Captured {
    pub root: Root,
    /// What was left out.
    pub report: TransferReport,
    pub method: Method,
    /// How many names were looked up on disk.
    pub examined: usize,
    /// For the next capture, once this one has been committed.
    pub lesson: Lesson,
}

/// What `memory` holds is not stored again, so the writer must vouch for the snapshot that it came
/// from, and for the subject's base.
pub fn capture(
    Subject { files, base, exclusions, has_processes }: Subject,
    memory: &mut Recollection,
    journals: Option<&Journals>,
    writer: &Writer,
    stop: Stop,
) -> Result<Captured> {
    let scanner = Scanner { files, base, exclusions, stop, examined: 0.into() };
    let mut survey = Survey::new(&scanner, memory, journals)?;
    if let Files::Overlay(overlay) = files
        && links::copy_up_other_names(overlay, base, &survey.upper, stop)?
    {
        survey.repeat(&scanner)?;
    }
    let nothing = KnownFiles::default();
    let known = if is_in_memory(files.as_written())? { &nothing } else { &memory.known };
    let put = |file: &_, size| writer.put_file(file, size, stop);
    let read = contents::read(&survey.upper, base.image.ids, known, &put, stop)?;
    let links = links::table(base, &mut survey.upper, exclusions, writer)?;
    let (meta, tree) = assemble::trees(base, &mut survey.upper, &read, writer, stop)?;
    Ok(Captured {
        root: Root { meta, tree, links },
        report: survey.upper.report(),
        method: survey.method,
        lesson: survey.into_lesson(&scanner, (known, read), has_processes)?,
        examined: scanner.examined.into_inner(),
    })
}
