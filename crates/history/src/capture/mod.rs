//! Turns a sandbox's files into a snapshot's tree. Nothing may change them meanwhile.
//!
//! The overlay's upper folder says what has changed since the sandbox started, so only that is
//! walked, and laid over the snapshot that it started from. The one thing that the upper folder
//! leaves out, the other names of a changed file, is put there first. A plain folder has no
//! such record, so all of it is walked, and laid over the image.
//!
//! Each capture starts from the last one's picture, and stores only what differs from it. For a large
//! upper folder, a journal says where to look.

mod assemble;
mod contents;
mod folder;
mod known;
mod leads;
mod links;
mod partial;
mod rejoin;
mod scan;
mod survey;
mod unchanged;
mod upper;
mod writers;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;
use sandbank_api::{RawPath, Result, TransferReport};
use sandbank_folder::Identity;
use sandbank_store::{Root, Writer};

use contents::Live;
use known::KnownFiles;
pub use partial::{Partial, capture_partly};
pub use rejoin::{rejoin, settle};
pub(crate) use scan::OPAQUE;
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
    /// Whether a process has a file open for direct writes, which can land while it is frozen.
    pub has_direct_writers: &'a (dyn Fn() -> bool + Sync),
    /// Whether a process can store to the inode with this number, through a mapping.
    pub is_mapped: &'a (dyn Fn(u64) -> bool + Sync),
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
/// from, and for the subject's base. `thaw` is called once the files are free to change again.
pub fn capture(
    Subject { files, base, exclusions, has_processes, has_direct_writers, is_mapped }: Subject,
    memory: &mut Recollection,
    journals: Option<&Journals>,
    writer: &Writer,
    thaw: impl FnOnce(),
    stop: Stop,
) -> Result<Captured> {
    // It is taken out, so that after any failure the next capture starts afresh.
    let (last, nothing) = (memory.picture.take(), KnownFiles::default());
    let has_true_stamps = !is_in_memory(files.as_written())?;
    let known = if has_true_stamps { &memory.known } else { &nothing };
    let scanner = Scanner { files, base, exclusions, known, stop, examined: 0.into() };
    let mut survey = Survey::new(&scanner, last, journals)?;
    if let Files::Overlay(overlay) = files
        && links::copy_up_other_names(overlay, base, &survey.upper, stop)?
    {
        survey.repeat(&scanner)?;
    }
    let put = |file: &_, size| writer.put_file(file, size, stop);
    let live = Live { has_processes, has_direct_writers, is_mapped };
    let mut read = contents::read(&scanner, &survey.upper, Some(live), &put)?;
    thaw();
    read.store_clones(&put)?;
    let links = links::table(base, &mut survey.upper, exclusions, writer)?;
    let (meta, tree) = assemble::trees(base, &mut survey.upper, &read.files, writer, stop)?;
    let root = Root { meta, tree, links };
    Ok(Captured {
        report: survey.upper.report(),
        method: survey.method,
        lesson: match has_true_stamps {
            true => survey.into_lesson(exclusions, &root, read),
            false => Lesson::default(),
        },
        root,
        examined: scanner.examined.into_inner(),
    })
}
