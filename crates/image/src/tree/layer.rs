//! Lays one layer over those before it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::fs::FileType;
use sandbank_api::{Error, ErrorCode, Result};
use sandbank_archive::stream::{Kind, Member, Remarks, read_layer, shown, split_path, too_large};
use sandbank_folder::{Descent, Identity, names, open_folder, remove_own_tree};

use super::{Folder, Looks, Tree, clean};
use crate::Stop;
use crate::digest::{Checker, Digest};
use crate::limits::{MAX_IMAGE_BYTES, MAX_PATH_BYTES};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

impl Tree {
    pub fn apply(&mut self, mut layer: File, diff_id: &Digest, stop: Stop) -> Result<()> {
        self.fresh.clear();
        self.last = None;
        let mut tar = Bounded { checker: Checker::new(diff_id), before: self.tar_bytes };
        let receive = |member: Member, remarks, content: &mut dyn Read| {
            let path = shown(&member.path[..member.path.len().min(MAX_PATH_BYTES)]);
            self.receive(member, remarks, content).map_err(|error| error.during(path))
        };
        if layer.metadata()?.len() > 0 {
            read_layer(&mut layer, &mut tar, receive, stop)?;
        }
        self.tar_bytes += tar.checker.bytes;
        tar.checker
            .finish()
            .map_err(|error| error.during("it is not the one in the image's config"))
    }

    fn receive(&mut self, member: Member, remarks: Remarks, content: &mut dyn Read) -> Result<()> {
        self.count_member()?;
        let path = clean(&member.path)?;
        let (above, name) = split_path(&path);
        let (user, group) = (remarks.user.unwrap_or(0), remarks.group.unwrap_or(0));
        let looks = Looks { attributes: member.attributes, user, group };
        // The top is the same in every sandbox, and AUFS kept records in folders named like whiteouts.
        if path.is_empty()
            || above.split(|byte| *byte == b'/').any(|name| name.starts_with(WHITEOUT))
        {
            return Ok(());
        } else if name == OPAQUE {
            return self.make_opaque(above);
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            return self.white_out(above, hidden);
        }
        let parent = self.make_way(above)?;
        self.fresh.insert(self.key(parent.identity, name));
        match member.kind {
            Kind::File(layout) => {
                self.file_bytes = within_limit(self.file_bytes.saturating_add(layout.size))?;
                self.put_file(&parent, name, &looks, &layout, content)
            }
            Kind::Folder => self.put_folder(&parent, name, &looks).map(drop),
            Kind::Symlink(target) => self.put_symlink(&parent, name, &looks, &target),
            Kind::HardLink(target) => self.put_hard_link(&parent, name, &clean(&target)?),
            Kind::Fifo => self.put_fifo(&parent, name, &looks),
        }
    }

    fn white_out(&mut self, above: &[u8], name: &[u8]) -> Result<()> {
        if matches!(name, b"" | b"." | b"..") {
            return Err(Error::new(ErrorCode::UnsafeArchive, "it is a whiteout of no name"));
        }
        match self.find_folder(above)? {
            Some(parent) if parent.kind_of(name)?.is_some() => {
                self.hide(&parent, vec![name.into()])
            }
            _ => Ok(()),
        }
    }

    fn make_opaque(&mut self, path: &[u8]) -> Result<()> {
        let (above, name) = split_path(path);
        // A link here is about to be replaced by a folder, and what it leads to must stay.
        let folder = match self.find_folder(above)? {
            Some(top) if path.is_empty() => top,
            Some(parent) if parent.kind_of(name)? == Some(FileType::Directory) => {
                parent.open(name)?
            }
            _ => return Ok(()),
        };
        self.hide(&folder, names(folder.handle.as_fd())?)
    }

    /// Removes, at these names in `folder` and below, all that came from lower layers.
    fn hide(&mut self, folder: &Folder, hidden: Vec<Vec<u8>>) -> Result<()> {
        self.last = None;
        let mut descent = Descent::new(folder.handle.as_fd(), hidden);
        loop {
            let Some(name) = descent.state().pop() else {
                match descent.leave()? {
                    Some(_) => continue,
                    None => return Ok(()),
                }
            };
            if !self.fresh.contains(&self.key(Identity::of(descent.folder())?, &name)) {
                remove_own_tree(descent.folder(), &name)?;
                continue;
            }
            match open_folder(descent.folder(), &name) {
                Ok(inner) => {
                    let inside = names(inner.as_fd())?;
                    descent.enter(&name, inner, inside)?;
                }
                Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn within_limit(bytes: u64) -> Result<u64> {
    if bytes > MAX_IMAGE_BYTES {
        return Err(too_large("the image unpacks to too many bytes", MAX_IMAGE_BYTES));
    }
    Ok(bytes)
}

/// Counts the bytes that make no file too, such as those after the tar's end.
struct Bounded<'a> {
    checker: Checker<'a>,
    before: u64,
}

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        within_limit(self.before + self.checker.bytes)?;
        self.checker.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
