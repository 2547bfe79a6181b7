//! Builds the archive's tree inside the staging folder.
//!
//! Only folders that were made here are ever entered, so no member can go through a link.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, FileType};
use rustix::io::Errno;
use sandbank_api::{ImportRules, Result, TransferReport};
use sandbank_folder::{Descent, open_folder, remove_own_tree};

use super::admit::Admission;
use super::create::{USUAL_FOLDER_MODE, set_modified, set_owner_at, skip_xattr};
use super::folders::{FolderId, Folders};
use super::workers::{MAX_SMALL_FILE_BYTES, Workers};
use super::{below_link, failed, link_to_no_member, split_path};
use crate::member::{Attributes, Found, Kind, Layout, Member};
use crate::pace::Pace;
use crate::tar_format::read_all;

const COPY_BYTES: usize = 256 << 10;

pub struct Stage<'a> {
    root: BorrowedFd<'a>,
    root_id: FolderId,
    /// The folder of the last member, which is most often the next one's too.
    here: Descent<'a, FolderId>,
    folders: Folders,
    admission: Admission,
    workers: Workers,
    pace: &'a Pace<'a>,
    report: TransferReport,
    buffer: Vec<u8>,
}

impl<'a> Stage<'a> {
    pub fn new(
        root: &'a OwnedFd,
        root_id: FolderId,
        folders: Folders,
        admission: Admission,
        workers: Workers,
        pace: &'a Pace<'a>,
    ) -> Self {
        let (root, report, buffer) = (root.as_fd(), Default::default(), vec![0; COPY_BYTES]);
        let here = Descent::new(root, root_id);
        Self { root, root_id, here, folders, admission, workers, pace, report, buffer }
    }

    pub fn report(&mut self) -> &mut TransferReport {
        &mut self.report
    }

    pub fn finish(mut self) -> Result<(Folders, TransferReport)> {
        self.workers.wait(&mut self.report)?;
        Ok((self.folders, self.report))
    }

    pub fn add(&mut self, found: Found, content: &mut dyn Read) -> Result<()> {
        self.pace.count_member()?;
        let Some(member) = self.admission.admit(found, &mut self.report)? else { return Ok(()) };
        let Member { path, kind, attributes } = member;
        if path.is_empty() {
            return self.describe_folder(self.root_id, attributes);
        }
        self.report.entries += 1;
        let (parent_path, name) = split_path(&path);
        self.go_to(parent_path, &path)?;
        let parent_id = *self.here.state();
        self.workers.settle(parent_id, name, &mut self.report)?;
        if !matches!(kind, Kind::Folder) && self.folders.remove(parent_id, name) {
            self.workers.creator.allow_repeat().map_err(failed(&path))?;
            self.workers.wait(&mut self.report)?;
            remove_own_tree(self.here.folder(), name).map_err(failed(&path))?;
        }
        let (parent, creator) = (self.here.folder(), self.workers.creator);
        match kind {
            Kind::File(layout) => {
                self.report.bytes = self.report.bytes.saturating_add(layout.size);
                if layout.sparse.is_some() || layout.size > MAX_SMALL_FILE_BYTES {
                    return self.add_large_file(&path, &layout, &attributes, content);
                }
                let (folder, content) = ((parent, parent_id), (content, layout.size));
                self.workers.add(folder, path, attributes, content, &mut self.report)
            }
            Kind::Folder => {
                let id = match self.folders.child(parent_id, name) {
                    Some(id) => id,
                    None => {
                        creator
                            .replacing(parent, name, || {
                                creator.folder(parent, name, USUAL_FOLDER_MODE)
                            })
                            .map_err(failed(&path))?;
                        self.folders.add(parent_id, name)?
                    }
                };
                self.describe_folder(id, attributes)
            }
            Kind::HardLink(first) => self.add_hard_link(&path, &first),
            Kind::Symlink(target) => self.add_special(&path, &attributes, |parent| {
                Ok(rustix::fs::symlinkat(&target[..], parent, name)?)
            }),
            Kind::Fifo => self.add_special(&path, &attributes, |parent| {
                creator.fifo(parent, name, attributes.mode)
            }),
        }
    }

    fn describe_folder(&mut self, id: FolderId, attributes: Attributes) -> Result<()> {
        match self.workers.creator.rules {
            ImportRules::Plain => Ok(()),
            _ => self.folders.set_attributes(id, attributes),
        }
    }

    /// Makes `folder` the present folder, creating what is missing of it.
    pub fn go_to(&mut self, folder: &[u8], member: &[u8]) -> Result<()> {
        let rest = loop {
            match folder.strip_prefix(self.here.path()) {
                Some(rest) if self.here.depth() == 0 => break rest,
                Some(rest @ [] | [b'/', rest @ ..]) => break rest,
                _ => _ = self.here.leave().map_err(failed(member))?,
            }
        };
        for name in rest.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            let parent_id = *self.here.state();
            let id = match self.folders.child(parent_id, name) {
                Some(id) => id,
                None => self.add_implied_folder(parent_id, name, member)?,
            };
            let folder = open_folder(self.here.folder(), name).map_err(failed(member))?;
            self.here.enter(name, folder, id).map_err(failed(member))?;
        }
        Ok(())
    }

    fn add_implied_folder(&mut self, id: FolderId, name: &[u8], member: &[u8]) -> Result<FolderId> {
        self.pace.count_member()?;
        self.workers.settle(id, name, &mut self.report)?;
        let parent = self.here.folder();
        match self.workers.creator.folder(parent, name, USUAL_FOLDER_MODE) {
            Ok(()) => self.folders.add(id, name),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let status = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
                let mode = status.map_err(failed(member))?.st_mode;
                if FileType::from_raw_mode(mode) != FileType::Symlink {
                    return Err(failed(member)(Errno::NOTDIR));
                }
                Err(below_link(member, &self.here.path_of(name)))
            }
            Err(error) => Err(failed(member)(error)),
        }
    }

    fn add_large_file(
        &mut self,
        path: &[u8],
        layout: &Layout,
        attributes: &Attributes,
        content: &mut dyn Read,
    ) -> Result<()> {
        let creator = self.workers.creator;
        let file = creator.file(self.here.folder(), split_path(path).1, attributes);
        let file = file.map_err(failed(path))?;
        for range in layout.ranges() {
            for start in range.clone().step_by(COPY_BYTES) {
                let piece = &mut self.buffer[..(range.end - start).min(COPY_BYTES as u64) as usize];
                read_all(content, piece)?;
                file.write_all_at(piece, start).map_err(failed(path))?;
            }
        }
        if layout.sparse.is_some() {
            file.set_len(layout.size).map_err(failed(path))?;
        }
        creator.finish_file(&file, path, attributes, &mut self.report).map_err(failed(path))
    }

    /// Adds a symlink or a FIFO, neither of which can hold a user's xattrs.
    fn add_special(
        &mut self,
        path: &[u8],
        attributes: &Attributes,
        create: impl Fn(BorrowedFd) -> io::Result<()>,
    ) -> Result<()> {
        let (parent, name) = (self.here.folder(), split_path(path).1);
        self.workers.creator.replacing(parent, name, || create(parent)).map_err(failed(path))?;
        set_owner_at(parent, name, attributes.owner).map_err(failed(path))?;
        for (xattr, _) in &attributes.xattrs {
            skip_xattr(path, xattr, Errno::NOTSUP, &mut self.report);
        }
        set_modified(parent, name, attributes.modified).map_err(failed(path))
    }

    fn add_hard_link(&mut self, path: &[u8], first: &[u8]) -> Result<()> {
        let not_a_member = || link_to_no_member(path, first);
        let (first_folder, first_name) = split_path(first);
        let (mut id, mut folder) = (self.root_id, self.root.try_clone_to_owned()?);
        for name in first_folder.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            id = self.folders.child(id, name).ok_or_else(not_a_member)?;
            folder = open_folder(folder.as_fd(), name).map_err(failed(path))?;
        }
        self.workers.settle(id, first_name, &mut self.report)?;
        let exists = rustix::fs::statat(&folder, first_name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        if !exists || self.folders.child(id, first_name).is_some() {
            return Err(not_a_member());
        }
        // GNU tar links a file to itself when it is named twice.
        if first == path {
            return Ok(());
        }
        let (parent, name) = (self.here.folder(), split_path(path).1);
        let link = || Ok(rustix::fs::linkat(&folder, first_name, parent, name, AtFlags::empty())?);
        self.workers.creator.replacing(parent, name, link).map_err(failed(path))
    }
}
